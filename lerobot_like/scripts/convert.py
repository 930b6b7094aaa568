"""`lerobot-like convert`: write any readable dataset as LeRobot v3.0."""

import functools
import sys
from typing import Any

from lerobot_like.config.commands import ConvertConfig
from lerobot_like.config.load import resolve_dataset_job
from lerobot_like.runs.folder import choose_output_dir
from lerobot_like.scripts.common.command import SOURCES, Job, run_command
from lerobot_like.scripts.common.help import Usage

USAGE = Usage(
    flags=[
        "dataset.root=FOLDER",
        "dataset.repo_id=OWNER/NAME",
        "dataset.episodes=[0,1]",
        "dataset.cameras=[NAME]",
        "dataset.columns=MAP",
        "dataset.fps=HZ",
        "rename_map",
        "lossless",
        "output_dir=FOLDER",
    ],
    examples={
        "Convert HDF5 episodes that were recorded at 30 Hz.": (
            "--dataset.root=my_episodes --dataset.fps=30 --output_dir=converted"
        ),
        "Keep every pixel as it is.": "--dataset.root=replay.zarr --lossless=true --output_dir=converted",
    },
)


def prepare(flags: dict[str, Any]) -> Job:
    config = resolve_dataset_job(ConvertConfig, flags)
    folder = choose_output_dir(config.output_dir, "convert", "dataset", ("*",))
    config.dataset.check_outside(folder)

    def work() -> None:
        from lerobot_like.datasets.source import open_source
        from lerobot_like.datasets.tools.conversion import convert
        from lerobot_like.recording import copy_recording

        source = open_source(config.dataset, config.rename_map)
        convert(source, folder, config.rename_map, not config.lossless, functools.partial(copy_recording, source))

    return Job(work)


def main(arguments: list[str] | None = None) -> int:
    return run_command("convert", arguments, ConvertConfig, SOURCES, prepare, USAGE)


if __name__ == "__main__":
    sys.exit(main())
