"""`lerobot-like report`: write an HTML report on one or more runs."""

import sys
from typing import Any

from lerobot_like.config.commands import ReportConfig
from lerobot_like.errors import InputError
from lerobot_like.runs.folder import RunFolder, default_output_dir, find_runs
from lerobot_like.runs.report.page import is_report, write_report
from lerobot_like.scripts.common.command import Job, run_command
from lerobot_like.scripts.common.help import Usage
from lerobot_like.utils import files
from lerobot_like.utils.console import log
from lerobot_like.utils.settings import build

USAGE = Usage(
    flags=["runs=[FOLDER,...]", "output=FILE"],
    examples={
        "Report on one run.": "--runs=outputs/first",
        "Show two runs side by side.": "--runs=[outputs/first,outputs/second] --output=both.html",
    },
)


def prepare(flags: dict[str, Any]) -> Job:
    config = build(ReportConfig, flags)
    if not config.runs:
        raise InputError("there is no run to report on. Set --runs=[FOLDER,...].")
    folders = [RunFolder(run) for run in find_runs(config.runs)]
    path = config.output or default_output_dir("report", "runs") / "report.html"
    files.check_can_create(path.parent, "--output")
    if path.exists() and not is_report(path):
        raise InputError(f"{path} exists and is not a report. Choose another --output.")

    def work() -> None:
        write_report(folders, path)
        log.info(f"wrote {path}")

    return Job(work)


def main(arguments: list[str] | None = None) -> int:
    return run_command("report", arguments, ReportConfig, {}, prepare, USAGE)


if __name__ == "__main__":
    sys.exit(main())
