import sys
from typing import Any

from lerobot_like import console, files
from lerobot_like.errors import InputError
from lerobot_like.scripts.command import Job, run_command
from lerobot_like.settings import build, user_path
from lerobot_like.training.config import ReportConfig
from lerobot_like.training.report.page import is_report, write_report
from lerobot_like.training.run_folder import default_output_dir


def prepare(flags: dict[str, Any]) -> Job:
    config = build(ReportConfig, flags)
    if not config.runs:
        raise InputError("there is no run to report on. Set --runs=[FOLDER,...].")
    folders = [user_path(run) for run in ([config.runs] if isinstance(config.runs, str) else config.runs)]
    path = config.output or default_output_dir("report", "runs") / "report.html"
    files.check_can_create(path.parent, "--output")
    if path.exists() and not is_report(path):
        raise InputError(f"{path} exists, and is not a report. Choose another --output.")

    def work() -> None:
        write_report(folders, path)
        console.say(f"wrote {path}")

    return Job(work)


def main(arguments: list[str] | None = None) -> int:
    return run_command("report", arguments, ReportConfig, {}, prepare)


if __name__ == "__main__":
    sys.exit(main())
