"""`lerobot-like compare`: say which runs or evaluations are better, and whether the data can tell."""

import sys
from typing import Any

from lerobot_like.comparison.command import check_output_dir, compare
from lerobot_like.comparison.config import CompareConfig
from lerobot_like.errors import InputError
from lerobot_like.runs.folder import default_output_dir, find_runs
from lerobot_like.scripts.common.command import Job, run_command
from lerobot_like.scripts.common.help import Usage
from lerobot_like.utils.settings import build

USAGE = Usage(
    flags=["runs=[FOLDER,...]", "output_dir=FOLDER", "metric"],
    examples={
        "Which of two evaluations is better?": "--runs=[outputs/eval_a,outputs/eval_b]",
        "Compare all runs in a folder by their return.": "--runs=outputs/chunks --metric=avg_sum_reward",
    },
)


def prepare(flags: dict[str, Any]) -> Job:
    config = build(CompareConfig, flags)
    folders = find_runs(config.runs or [])
    if len(folders) < 2:
        raise InputError("a comparison needs two or more runs or evaluations. Set --runs=[FIRST,SECOND].")
    output_dir = config.output_dir or default_output_dir("compare", "runs")
    check_output_dir(output_dir)
    return Job(lambda: compare(folders, config.metric, output_dir))


def main(arguments: list[str] | None = None) -> int:
    return run_command("compare", arguments, CompareConfig, {}, prepare, USAGE)


if __name__ == "__main__":
    sys.exit(main())
