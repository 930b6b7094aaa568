"""Any readable dataset, written as LeRobot v3.0."""

from pathlib import Path

from lerobot_like import console, files
from lerobot_like.datasets.dataset import Dataset
from lerobot_like.datasets.episode import EpisodeBuilder
from lerobot_like.datasets.source import Source
from lerobot_like.datasets.writer import DatasetWriter
from lerobot_like.features import ACTION, BOOKKEEPING, STATE, renamed


def convert(source: Source, folder: Path, rename_map: dict[str, str], use_videos: bool) -> None:
    """Episodes are numbered anew from 0, and each row gets one frame, on an even grid of time stamps."""
    source.check_whole()
    dataset = Dataset(source, source.episodes)  # It finds the columns that all episodes share, and faults early.
    source.check_renaming(rename_map)
    keys = [key for key in dataset.keys if key not in (*source.camera_keys, *BOOKKEEPING)]
    dataset.check_finite([ACTION, STATE])
    first = source.readers[0]
    with files.whole_folder(folder, seal="meta") as partial:
        writer = DatasetWriter(partial, source.fps, first.robot_type, renamed(first.column_names, rename_map))
        with console.Progress("converting", len(source.episodes), "episodes") as progress:
            for episode in source.episodes:
                columns, rows = source.columns(episode), range(source.length(episode))
                tasks = [source.tasks.get(index, "") for index in columns["task_index"].tolist()]
                builder = EpisodeBuilder(tasks, source.fps, use_videos)
                for key in source.camera_keys:
                    for picture in source.frames(key, episode, rows):
                        builder.add_picture(key, picture)
                writer.add(builder.finish({key: columns[key] for key in keys}))
                progress.advance()
        writer.finish()
    console.say(f"wrote {len(source.episodes)} episodes, {len(dataset)} frames, to {folder}")
