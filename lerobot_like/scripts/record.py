import sys
from typing import Any

from lerobot_like.config.commands import RecordConfig
from lerobot_like.config.load import resolve_record
from lerobot_like.errors import InputError
from lerobot_like.runs.folder import choose_output_dir
from lerobot_like.runtime.stop import StopRequest
from lerobot_like.scripts.common.command import SOURCES_WITH_PRESET, Job, run_command, world_size
from lerobot_like.scripts.common.help import Usage

USAGE = Usage(
    flags=[
        ("preset=NAME", "Record what this preset trains on."),
        ("env.type=NAME", "A simulator that has a scripted expert, such as aloha."),
        ("env.task=TASK", "The simulator's task, or several as FIRST,SECOND. See `--help env`."),
        "n_episodes",
        "seed",
        "output_dir=FOLDER",
        "num_processes",
    ],
    examples={
        "Record the quickstart's demonstrations.": "--preset=quickstart --output_dir=my_data",
        "Record another task, on two cores.": (
            "--env.type=aloha --env.task=AlohaInsertion-v0 --n_episodes=20 --num_processes=2"
        ),
    },
)


def prepare(flags: dict[str, Any]) -> Job:
    config = resolve_record(flags)
    env = config.env
    if env is None or not env.has_expert:
        raise InputError(
            "there is nothing to record: that needs an environment with a scripted expert. Set --env.type=aloha."
        )
    config.backend.resolve(world_size(config.num_processes))

    def work() -> None:
        import torch

        from lerobot_like.backends.factory import watched_devices
        from lerobot_like.recording import record

        # Only the rendering uses a GPU, so processes may outnumber the GPUs and share them.
        with watched_devices(config.backend, "cpu", StopRequest()) as devices:
            n_gpus = torch.cuda.device_count()
            folder = devices.on_main(lambda: choose_output_dir(config.output_dir, "record", env.task, ("*",)))
            env.check_machine(devices.local_rank % n_gpus if n_gpus else None)
            record(env, config, devices, folder if devices.is_main else None, config.num_sim_workers)

    return Job(work, config.num_processes)


def main(arguments: list[str] | None = None) -> int:
    return run_command("record", arguments, RecordConfig, SOURCES_WITH_PRESET, prepare, USAGE)


if __name__ == "__main__":
    sys.exit(main())
