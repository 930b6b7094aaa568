"""Writing synthetic datasets, for `doctor`, the tests and the benchmarks."""

from collections.abc import Callable, Iterable
from pathlib import Path

from lerobot_like.datasets.tools.episode import EpisodeBuilder
from lerobot_like.datasets.tools.writer import DatasetWriter
from lerobot_like.features import Arrays


def write_synthetic_dataset(
    root: Path,
    lengths: Iterable[int],
    make_row: Callable[[int], Arrays],
    fps: float = 10,
    task: str = "wiggle",
    robot_type: str | None = None,
) -> None:
    """Write a LeRobot v3.0 dataset with episodes of these lengths. `make_row` gets each row's frame index, in order."""
    writer = DatasetWriter(root, fps, robot_type, column_names={})
    for length in lengths:
        builder = EpisodeBuilder(task, fps)
        for frame_index in range(length):
            builder.add(make_row(frame_index))
        writer.add(builder.finish())
    writer.finish()
