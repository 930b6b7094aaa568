import sys
from typing import Any

from lerobot_like.errors import InputError
from lerobot_like.scripts.command import SOURCES_WITH_PRESET, Job, run_command, world_size
from lerobot_like.training.config import RecordConfig
from lerobot_like.training.resolve.sources import resolve_record
from lerobot_like.training.run_folder import choose_output_dir


def prepare(flags: dict[str, Any]) -> Job:
    config = resolve_record(flags)
    env = config.env
    if env is None or not env.has_expert:
        raise InputError("there is nothing to record: that takes a scripted expert. Set --env.type=aloha.")
    config.backend.resolve(world_size(config.num_processes))

    def work() -> None:
        import torch

        from lerobot_like.backends.factory import watched_devices
        from lerobot_like.training.recording import record

        # Only the rendering uses a GPU, so processes may outnumber the GPUs and share them.
        with watched_devices(config.backend, "cpu") as devices:
            n_gpus = torch.cuda.device_count()
            folder = devices.on_main(lambda: choose_output_dir(config.output_dir, "record", env.task, ("*",)))
            env.check_machine(devices.local_rank % n_gpus if n_gpus else None)
            record(env, config, devices, folder if devices.is_main else None)

    return Job(work, config.num_processes)


def main(arguments: list[str] | None = None) -> int:
    return run_command("record", arguments, RecordConfig, SOURCES_WITH_PRESET, prepare)


if __name__ == "__main__":
    sys.exit(main())
