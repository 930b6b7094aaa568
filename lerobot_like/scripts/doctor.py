import sys
from typing import Any

from lerobot_like import console
from lerobot_like.backends import launch
from lerobot_like.errors import InputError
from lerobot_like.scripts.command import Job, run_command
from lerobot_like.settings import build
from lerobot_like.training.config import DoctorConfig


def prepare(flags: dict[str, Any]) -> Job:
    config = build(DoctorConfig, flags)
    if launch.launched_world():
        raise InputError("`doctor` starts its own processes. Run it without a launcher, with --num_processes.")
    config.backend.resolve(config.num_processes)

    def work() -> None:
        from lerobot_like.training.doctor import findings
        from lerobot_like.training.trial import trial

        for is_there, finding in findings():
            console.say(f"{'yes' if is_there else 'no ':<4} {finding}")
        if flags:
            console.say(f"yes  {trial(config)}")
        else:
            console.say("\nAdd --num_processes or --backend.type to check that a short run there matches one process.")

    return Job(work)


def main(arguments: list[str] | None = None) -> int:
    return run_command("doctor", arguments, DoctorConfig, {}, prepare)


if __name__ == "__main__":
    sys.exit(main())
