"""`lerobot-like inspect`: summarise a dataset, list its problems and its suspect episodes, and show them."""

import math
import sys
from collections.abc import Iterator
from typing import Any

from lerobot_like.config.commands import InspectConfig
from lerobot_like.config.load import resolve_dataset_job
from lerobot_like.runs.folder import choose_output_dir
from lerobot_like.scripts.common.command import SOURCES, Job, run_command
from lerobot_like.scripts.common.help import Usage
from lerobot_like.utils import console, files
from lerobot_like.utils.text import plural

USAGE = Usage(
    flags=[
        "dataset.root=FOLDER",
        "dataset.repo_id=OWNER/NAME",
        "dataset.episodes=[0,1]",
        "dataset.cameras=[NAME]",
        "dataset.columns=MAP",
        "dataset.fps=HZ",
        "rename_map",
        "output_dir=FOLDER",
    ],
    examples={
        "Check a recording before training on it.": "--dataset.root=my_data",
        "Look at two episodes of a dataset on the hub.": "--dataset.repo_id=lerobot/pusht --dataset.episodes=[0,1]",
    },
)

_FORMAT_VERSION = 1
_SUMMARY, _PAGE, _CONTACT_SHEET = "inspect.json", "inspect.html", "contact_sheet.png"
_MAX_PRINTED_TASKS = 8
_MAX_PRINTED_VALUES = 8
_MAX_PRINTED_PROBLEMS = 100


def prepare(flags: dict[str, Any]) -> Job:
    config = resolve_dataset_job(InspectConfig, flags)
    folder = choose_output_dir(config.output_dir, "inspect", "dataset", (_SUMMARY, _PAGE, _CONTACT_SHEET))
    config.dataset.check_outside(folder)

    def work() -> None:
        from lerobot_like.datasets.source import open_source
        from lerobot_like.inspection.page import write_page
        from lerobot_like.inspection.survey import Inspection

        inspection = Inspection(open_source(config.dataset, config.rename_map))
        inspection.read_all()
        summary = inspection.summary()
        console.echo("\n".join(_summary_lines(summary)))
        folder.mkdir(parents=True, exist_ok=True)
        files.write_json(folder / _SUMMARY, {"format_version": _FORMAT_VERSION, **summary})
        write_page(inspection, summary, folder / _PAGE)
        written = f"{folder / _PAGE} and {_SUMMARY}"
        if sheet := inspection.contact_sheet():
            sheet.save(folder / _CONTACT_SHEET)
            written = f"{folder / _PAGE}, {_SUMMARY} and {_CONTACT_SHEET}"
        console.echo(f"\nwrote {written}")
        if flag := inspection.exclusion_flag():
            console.echo(f"\nLook at the suspect episodes in the page. To train without them, add:\n{flag}")
        elif inspection.findings:
            console.echo("\nEvery episode is suspect, so excluding them would leave nothing to train on.")

    return Job(work)


def _summary_lines(summary: dict[str, Any]) -> Iterator[str]:
    from lerobot_like.datasets.source import format_ranges

    lengths = list(summary["episode_lengths"].values()) or [0]
    episodes = plural(len(summary["episodes"]), "episode")
    yield f"{summary['dataset']}: {summary['format']}, at {summary['fps']:g} Hz"
    yield f"{episodes} of {min(lengths)} to {max(lengths)} frames, {sum(lengths)} in all"
    yield f"episodes without problems: {format_ranges(summary['sound_episodes']) or 'none'}"
    if summary["frames_found_by"]:
        yield f"video frames are matched to rows by {' and by '.join(summary['frames_found_by'])}"
    yield plural(len(summary["tasks"]), "task")
    for task in summary["tasks"][:_MAX_PRINTED_TASKS]:
        yield f"  {task!r}"

    for key, feature in summary["features"].items():
        dtype = "image" if feature["dtype"] == "picture" else feature["dtype"]  # inspect.json's name for it is fixed.
        yield f"\n{key}: {dtype} {list(feature['shape'])}"
        for name in "min", "max", "mean", "std":
            if name in feature:
                yield f"  {name:<4} {_format_values(feature[name])}"

    problems = summary["problems"]
    suspects = [f"episode {each['episode']}: {each['reason']}" for each in summary["suspect_episodes"]]
    yield f"\nproblems: {len(problems) or ('only suspect episodes' if suspects else 'none')}"
    yield from _listed(problems)
    yield f"\nsuspect episodes: {len(suspects) or 'none'}"
    yield from _listed(suspects)


def _listed(lines: list[str]) -> Iterator[str]:
    for line in lines[:_MAX_PRINTED_PROBLEMS]:
        yield f"- {line}"
    if len(lines) > _MAX_PRINTED_PROBLEMS:
        yield f"- and {len(lines) - _MAX_PRINTED_PROBLEMS} more"


def _format_values(values: list[float | None]) -> str:
    text = " ".join(f"{math.nan if value is None else value:>9.4g}" for value in values[:_MAX_PRINTED_VALUES])
    return f"{text} ..." if len(values) > _MAX_PRINTED_VALUES else text


def main(arguments: list[str] | None = None) -> int:
    return run_command("inspect", arguments, InspectConfig, SOURCES, prepare, USAGE)


if __name__ == "__main__":
    sys.exit(main())
