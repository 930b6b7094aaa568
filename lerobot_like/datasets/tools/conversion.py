"""Converting any readable dataset to LeRobot v3.0."""

import re
from collections.abc import Callable
from pathlib import Path

from lerobot_like.datasets.dataset import Dataset
from lerobot_like.datasets.source import Source
from lerobot_like.datasets.tools.episode import Episode, EpisodeBuilder
from lerobot_like.datasets.tools.writer import DatasetWriter
from lerobot_like.features import ACTION, BOOKKEEPING, STATE
from lerobot_like.utils import console, files
from lerobot_like.utils.console import log
from lerobot_like.utils.text import plural

_CONVERTED_METADATA = re.compile(
    r"meta/((info|stats|tasks|episodes|episodes_stats|episode_ends|recording)[./]|(.*/)?\.)"
)
_MAX_NAMED_FILES = 10


def convert(
    source: Source, folder: Path, rename_map: dict[str, str], use_videos: bool, add_files: Callable[[Path], None]
) -> None:
    """Write `source` to `folder`. Episodes are renumbered from 0, with one frame for each row and even timestamps.

    `add_files` may write more into the dataset's folder, before that gets its name.
    """
    source.check_complete()
    dataset = Dataset(source, source.episodes)  # This finds the common columns, and fails before anything is written.
    source.check_renaming(rename_map)
    dataset.check_finite([ACTION, STATE])
    keys = [key for key in dataset.keys if key not in (*source.camera_keys, *BOOKKEEPING)]
    reader = source.readers[0]
    _warn_of_other_metadata(source)
    with files.atomic_folder(folder, seal="meta") as staging:
        add_files(staging)
        writer = DatasetWriter(staging, source.fps, reader.robot_type, source.layout.names)
        with console.Progress("converting", len(source.episodes), "episodes") as progress:
            for episode in source.episodes:
                writer.add(_encode(source, episode, keys, use_videos))
                progress.advance()
        writer.finish()
    log.info(f"wrote {plural(len(source.episodes), 'episode')}, {plural(len(dataset), 'frame')}, to {folder}")


def _warn_of_other_metadata(source: Source) -> None:
    for reader in source.readers:
        if others := [file for file in reader.store.files("meta") if not _CONVERTED_METADATA.match(file)]:
            log.warning(
                f"these files of {reader.store.name} are not converted: {', '.join(others[:_MAX_NAMED_FILES])}."
            )


def _encode(source: Source, episode: int, keys: list[str], use_videos: bool) -> Episode:
    columns = source.columns(episode)
    tasks = [source.tasks.get(index, "") for index in columns["task_index"].tolist()]
    builder = EpisodeBuilder(tasks, source.fps, use_videos)
    for key in source.camera_keys:
        for frame in source.frames(key, episode, range(source.length(episode))):
            builder.add_image(key, frame)
    return builder.finish({key: columns[key] for key in keys})
