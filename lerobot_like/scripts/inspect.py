import sys
from collections.abc import Iterator
from typing import Any

from lerobot_like import console, files
from lerobot_like.scripts.command import SOURCES, Job, run_command
from lerobot_like.training.config import InspectConfig
from lerobot_like.training.resolve.sources import resolve_dataset_job
from lerobot_like.training.run_folder import choose_output_dir

_FORMAT_VERSION = 1
_MOST_NUMBERS, _MOST_PROBLEMS = 8, 100


def prepare(flags: dict[str, Any]) -> Job:
    config = resolve_dataset_job(InspectConfig, flags)
    folder = choose_output_dir(config.output_dir, "inspect", "dataset", ("inspect.json", "contact_sheet.png"))
    config.dataset.check_outside(folder)

    def work() -> None:
        from lerobot_like.datasets.inspection import Inspection
        from lerobot_like.datasets.source import open_source

        inspection = Inspection(open_source(config.dataset, config.rename_map))
        inspection.read_all()
        summary = inspection.summary()
        console.say("\n".join(_lines(summary)))
        folder.mkdir(parents=True, exist_ok=True)
        files.write_json(folder / "inspect.json", {"format_version": _FORMAT_VERSION, **summary})
        if sheet := inspection.contact_sheet():
            sheet.save(folder / "contact_sheet.png")
        console.say(f"\nall of it is in {folder}/inspect.json" + ", beside contact_sheet.png" * bool(sheet))

    return Job(work)


def _lines(summary: dict[str, Any]) -> Iterator[str]:
    from lerobot_like.datasets.source import spans

    lengths, problems = list(summary["episode_lengths"].values()) or [0], summary["problems"]
    yield f"{summary['dataset']}: {summary['format']}, at {summary['fps']:g} Hz"
    yield f"{len(summary['episodes'])} episodes of {min(lengths)} to {max(lengths)} frames, {sum(lengths)} in all"
    yield f"episodes with no problem of their own: {spans(summary['sound_episodes']) or 'none'}"
    if summary["frames_found_by"]:
        yield f"video frames are found by {' and by '.join(summary['frames_found_by'])}"
    yield f"{len(summary['tasks'])} tasks" + "".join(f"\n  {task!r}" for task in summary["tasks"][:_MOST_NUMBERS])
    for key, feature in summary["features"].items():
        yield f"\n{key}: {feature['dtype']} {list(feature['shape'])}"
        for name in [name for name in ("min", "max", "mean", "std") if name in feature]:
            shown = " ".join(
                f"{float('nan') if each is None else each:>9.4g}" for each in feature[name][:_MOST_NUMBERS]
            )
            yield f"  {name:<4} {shown}" + " ..." * (len(feature[name]) > _MOST_NUMBERS)
    yield f"\nproblems: {len(problems) or 'none'}"
    yield from (f"- {problem}" for problem in problems[:_MOST_PROBLEMS])
    if problems[_MOST_PROBLEMS:]:
        yield f"- and {len(problems) - _MOST_PROBLEMS} more"


def main(arguments: list[str] | None = None) -> int:
    return run_command("inspect", arguments, InspectConfig, SOURCES, prepare)


if __name__ == "__main__":
    sys.exit(main())
