"""Writes LeRobot v3.0."""

import io
import json
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lerobot_like.datasets import statistics
from lerobot_like.datasets.lerobot_v3 import VERSION
from lerobot_like.features import Arrays
from lerobot_like.files import write_json
from lerobot_like.video import VideoEncoder

_DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
_FILES_PER_CHUNK = 1000
_FILE_SIZE_MB = 100
_FRAMES_PER_STATS_SAMPLE = 10

# LeRobot reads the tasks with pandas, and expects their text to be the index.
_TASKS_AS_INDEX = {
    "index_columns": ["task"],
    "column_indexes": [],
    "columns": [
        {"name": name, "field_name": name, "pandas_type": kind, "numpy_type": dtype, "metadata": None}
        for name, kind, dtype in [("task_index", "int64", "int64"), ("task", "unicode", "object")]
    ],
}


@dataclass
class Clip:
    """One episode of one camera."""

    mp4: bytes
    shape: tuple[int, ...]
    colour_counts: np.ndarray


@dataclass
class Episode:
    """Encoded and ready to write. It is small enough to send between processes."""

    task: str
    columns: Arrays
    clips: dict[str, Clip] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))


class EpisodeBuilder:
    """Collects an episode row by row. A uint8 value with three axes is a picture, and is encoded at once."""

    def __init__(self, task: str, fps: int) -> None:
        self._task, self._fps, self._length = task, fps, 0
        self._columns: dict[str, list[np.ndarray]] = {}
        self._cameras: dict[str, tuple[VideoEncoder, Clip]] = {}

    def add(self, row: Arrays) -> None:
        for key, value in row.items():
            if value.dtype != np.uint8 or value.ndim != 3:
                self._columns.setdefault(key, []).append(value)
                continue
            if key not in self._cameras:
                empty = Clip(b"", value.shape, statistics.colour_counts([]))
                self._cameras[key] = VideoEncoder.for_dataset(self._fps), empty
            encoder, clip = self._cameras[key]
            encoder.add(value)
            if self._length % _FRAMES_PER_STATS_SAMPLE == 0:
                clip.colour_counts += statistics.colour_counts([value])
        self._length += 1

    def finish(self) -> Episode:
        episode = Episode(self._task, {key: np.stack(values) for key, values in self._columns.items()})
        for key, (encoder, clip) in self._cameras.items():
            clip.mp4 = encoder.finish()
            episode.clips[key] = clip
        return episode


class DatasetWriter:
    """Gathers episodes until they fill a file. The dataset can be read once `finish` has run."""

    def __init__(self, root: Path, fps: int, robot_type: str, column_names: dict[str, list[str]]) -> None:
        self._root, self._fps, self._robot_type, self._column_names = root, fps, robot_type, column_names
        self._tasks: dict[str, int] = {}
        self._episodes: list[Episode] = []
        self._index: list[dict[str, Any]] = []  # One row per episode that is on disk.
        self._n_files = self._n_rows = 0

    def add(self, episode: Episode) -> None:
        rows = np.arange(len(episode))
        bookkeeping: Arrays = {
            "timestamp": (rows / self._fps).astype(np.float32),
            "frame_index": rows,
            "episode_index": np.full_like(rows, len(self._episodes)),
            "index": self._n_rows + rows,
            "task_index": np.full_like(rows, self._tasks.setdefault(episode.task, len(self._tasks))),
        }
        self._episodes.append(Episode(episode.task, episode.columns | bookkeeping, dict(episode.clips)))
        self._n_rows += len(rows)
        if sum(map(_n_bytes, self._episodes[len(self._index) :])) >= _FILE_SIZE_MB * 2**20:
            self._write_files()

    def finish(self) -> None:
        if len(self._index) < len(self._episodes):
            self._write_files()
        pq.write_table(pa.Table.from_pylist(self._index), self._new("meta/episodes/chunk-000/file-000.parquet"))
        tasks = pa.table({"task_index": list(self._tasks.values()), "task": list(self._tasks)})
        tasks = tasks.replace_schema_metadata({"pandas": json.dumps(_TASKS_AS_INDEX)})
        pq.write_table(tasks, self._new("meta/tasks.parquet"))
        write_json(self._new("meta/stats.json"), _stats(self._episodes))
        write_json(self._new("meta/info.json"), self._info())

    def _write_files(self) -> None:
        episodes = self._episodes[len(self._index) :]
        chunk_index, file_index = divmod(self._n_files, _FILES_PER_CHUNK)
        place = {"chunk_index": chunk_index, "file_index": file_index}
        tables = [pa.table({key: _to_arrow(values) for key, values in each.columns.items()}) for each in episodes]
        pq.write_table(pa.concat_tables(tables), self._new(_DATA_PATH.format(**place)))
        for key in episodes[0].clips:
            _join_clips(
                [each.clips[key].mp4 for each in episodes],
                self._fps,
                self._new(_VIDEO_PATH.format(video_key=key, **place)),
            )
        frames_before = 0
        for episode in episodes:
            self._index.append(self._index_row(episode, place, frames_before))
            frames_before += len(episode)
            # Only the statistics are needed from here on.
            episode.clips = {key: Clip(b"", clip.shape, clip.colour_counts) for key, clip in episode.clips.items()}
        self._n_files += 1

    def _index_row(self, episode: Episode, place: dict[str, int], frames_before: int) -> dict[str, Any]:
        first = int(episode.columns["index"][0])
        row = {
            "episode_index": len(self._index),
            "tasks": [episode.task],
            "length": len(episode),
            **{f"data/{name}": number for name, number in place.items()},
            "dataset_from_index": first,
            "dataset_to_index": first + len(episode),
        }
        span = {"from_timestamp": frames_before / self._fps, "to_timestamp": (frames_before + len(episode)) / self._fps}
        for key in episode.clips:
            row |= {f"videos/{key}/{name}": value for name, value in {**place, **span}.items()}
        for key, stats in _stats([episode]).items():
            row |= {f"stats/{key}/{name}": value for name, value in stats.items()}
        return row | {"meta/episodes/chunk_index": 0, "meta/episodes/file_index": 0}

    def _info(self) -> dict[str, Any]:
        features: dict[str, Any] = {}
        for key, clip in self._episodes[0].clips.items():
            height, width, channels = clip.shape
            video = {"height": height, "width": width, "channels": channels, "fps": self._fps}
            video_info = {**video, "codec": "h264", "pix_fmt": "yuv444p", "is_depth_map": False}
            features[key] = {
                "dtype": "video",
                "shape": clip.shape,
                "names": ["height", "width", "channels"],
                "info": {"has_audio": False, **{f"video.{name}": value for name, value in video_info.items()}},
            }
        for key, values in self._episodes[0].columns.items():
            features[key] = {
                "dtype": values.dtype.name,
                "shape": values.shape[1:] or (1,),
                "names": self._column_names.get(key),
            }
        return {
            "codebase_version": VERSION,
            "robot_type": self._robot_type,
            "fps": self._fps,
            "total_episodes": len(self._episodes),
            "total_frames": self._n_rows,
            "total_tasks": len(self._tasks),
            "chunks_size": _FILES_PER_CHUNK,
            "data_files_size_in_mb": _FILE_SIZE_MB,
            "video_files_size_in_mb": _FILE_SIZE_MB,
            "splits": {"train": f"0:{len(self._episodes)}"},
            "data_path": _DATA_PATH,
            "video_path": _VIDEO_PATH if self._episodes[0].clips else None,
            "features": features,
        }

    def _new(self, relative: str) -> Path:
        path = self._root / relative
        path.parent.mkdir(parents=True, exist_ok=True)
        return path


def _n_bytes(episode: Episode) -> int:
    return sum(values.nbytes for values in episode.columns.values()) + sum(
        len(clip.mp4) for clip in episode.clips.values()
    )


def _stats(episodes: list[Episode]) -> dict[str, Any]:
    stats = {
        key: statistics.column_stats(np.concatenate([episode.columns[key] for episode in episodes]))
        for key in episodes[0].columns
    }
    for key in episodes[0].clips:
        stats[key] = statistics.picture_stats(
            np.sum([episode.clips[key].colour_counts for episode in episodes], axis=0)
        )
    count = [sum(map(len, episodes))]
    return {
        key: {name: values.tolist() for name, values in each.items()} | {"count": count} for key, each in stats.items()
    }


def _to_arrow(values: np.ndarray) -> pa.Array:
    array = pa.array(values.ravel())
    for width in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, width)
    return array


def _join_clips(clips: list[bytes], fps: int, path: Path) -> None:
    """One after the other, without encoding again. They have no B-frames, so packets come in frame order."""
    with av.open(str(path), "w", format="mp4") as joined:
        n_frames = 0
        for clip in clips:
            with av.open(io.BytesIO(clip), "r") as source:
                if n_frames == 0:
                    stream = joined.add_stream_from_template(source.streams.video[0])
                for packet in source.demux(video=0):
                    if packet.size:
                        packet.stream, packet.time_base, packet.duration = stream, Fraction(1, fps), 1
                        packet.pts = packet.dts = n_frames
                        joined.mux(packet)
                        n_frames += 1
