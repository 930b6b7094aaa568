"""`lerobot-like doctor`: report what this machine can run, and try a backend on it."""

import sys
from typing import Any

from lerobot_like.config.commands import DoctorConfig
from lerobot_like.errors import InputError
from lerobot_like.runtime import launcher
from lerobot_like.scripts.common.command import Job, run_command
from lerobot_like.scripts.common.help import Usage
from lerobot_like.utils import console
from lerobot_like.utils.settings import build

USAGE = Usage(
    flags=["num_processes", "backend.type"],
    examples={
        "Say what is installed, and what is missing.": "",
        "Check that FSDP on two processes matches one process.": "--backend.type=fsdp --num_processes=2",
    },
)


def prepare(flags: dict[str, Any]) -> Job:
    config = build(DoctorConfig, flags)
    if launcher.launched_world():
        raise InputError("`doctor` starts its own processes. Run it without a launcher, with --num_processes.")
    config.backend.resolve(config.num_processes)

    def work() -> None:
        from lerobot_like.scripts.diagnostics.machine import check_machine
        from lerobot_like.scripts.diagnostics.trial import run_trial

        for check in check_machine():
            answer = "yes" if check.ok else "no"
            console.echo(f"{answer:<4} {check.message}")
        if flags:
            console.echo(f"yes  {run_trial(config)}")
        else:
            console.echo("\nAdd --num_processes or --backend.type to check that a short run there matches one process.")

    return Job(work)


def main(arguments: list[str] | None = None) -> int:
    return run_command("doctor", arguments, DoctorConfig, {}, prepare, USAGE)


if __name__ == "__main__":
    sys.exit(main())
