"""Writes LeRobot v3.0."""

import dataclasses
import io
import json
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lerobot_like.datasets import statistics
from lerobot_like.datasets.episode import Episode
from lerobot_like.datasets.lerobot_v3 import VERSION, LeRobotV3Reader
from lerobot_like.errors import InputError
from lerobot_like.features import Arrays
from lerobot_like.files import write_json
from lerobot_like.video import exact_rate

_DATA_PATH = LeRobotV3Reader.USUAL_TEMPLATES["data_path"]
_VIDEO_PATH = LeRobotV3Reader.USUAL_TEMPLATES["video_path"]
_FILES_PER_CHUNK = 1000
_FILE_SIZE_MB = 100

# LeRobot reads the tasks with pandas, and expects their text to be the index.
_TASKS_AS_INDEX = {
    "index_columns": ["task"],
    "column_indexes": [],
    "columns": [
        {"name": name, "field_name": name, "pandas_type": kind, "numpy_type": dtype, "metadata": None}
        for name, kind, dtype in [("task_index", "int64", "int64"), ("task", "unicode", "object")]
    ],
}


class DatasetWriter:
    """Gathers episodes until they fill a file. The dataset can be read once `finish` has run."""

    def __init__(self, root: Path, fps: float, robot_type: str | None, column_names: dict[str, list[str]]) -> None:
        fps = int(fps) if fps == int(fps) else fps
        self._root, self._fps, self._robot_type, self._column_names = root, fps, robot_type, column_names
        self._tasks: dict[str, int] = {}
        self._episodes: list[Episode] = []
        self._index: list[dict[str, Any]] = []  # One row per episode that is on disk.
        self._n_files = self._n_rows = self._unwritten_bytes = 0

    def add(self, episode: Episode) -> None:
        for key in [key for key in (*episode.columns, *episode.clips) if "/" in key or key.startswith(".")]:
            raise InputError(f"LeRobot does not allow the key {key}, which could be a path. Use --rename_map.")
        rows = np.arange(len(episode))
        bookkeeping: Arrays = {
            "timestamp": (rows / self._fps).astype(np.float32),
            "frame_index": rows,
            "episode_index": np.full_like(rows, len(self._episodes)),
            "index": self._n_rows + rows,
            "task_index": np.array([self._tasks.setdefault(task, len(self._tasks)) for task in episode.tasks]),
        }
        self._episodes.append(Episode(episode.tasks, episode.columns | bookkeeping, dict(episode.clips)))
        self._n_rows += len(rows)
        self._unwritten_bytes += _n_bytes(self._episodes[-1])
        if self._unwritten_bytes >= _FILE_SIZE_MB * 2**20:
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
        tables = [_table(episode) for episode in episodes]
        with pq.ParquetWriter(self._new(_DATA_PATH.format(**place)), tables[0].schema) as file:
            for table in tables:  # A row group for each episode, so that one can be read alone.
                file.write_table(table.cast(tables[0].schema))
        for key in _filmed(episodes[0]):
            _join_clips(
                [each.clips[key].encoded[0] for each in episodes],
                self._fps,
                self._new(_VIDEO_PATH.format(video_key=key, **place)),
            )
        frames_before = 0
        for episode in episodes:
            self._index.append(self._index_row(episode, place, frames_before))
            frames_before += len(episode)
            # Only the statistics are needed from here on.
            episode.clips = {key: dataclasses.replace(clip, encoded=[]) for key, clip in episode.clips.items()}
        self._n_files, self._unwritten_bytes = self._n_files + 1, 0

    def _index_row(self, episode: Episode, place: dict[str, int], frames_before: int) -> dict[str, Any]:
        first = int(episode.columns["index"][0])
        row = {
            "episode_index": len(self._index),
            "tasks": list(dict.fromkeys(episode.tasks)),
            "length": len(episode),
            **{f"data/{name}": number for name, number in place.items()},
            "dataset_from_index": first,
            "dataset_to_index": first + len(episode),
        }
        span = {"from_timestamp": frames_before / self._fps, "to_timestamp": (frames_before + len(episode)) / self._fps}
        for key in _filmed(episode):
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
            features[key] = {"dtype": "image", "shape": clip.shape, "names": ["height", "width", "channels"]}
            if clip.is_video:
                info = {"has_audio": False, **{f"video.{name}": value for name, value in video_info.items()}}
                features[key] |= {"dtype": "video", "info": info}
        for key, values in self._episodes[0].columns.items():
            names = self._column_names.get(key, [])
            features[key] = {
                "dtype": values.dtype.name,
                "shape": values.shape[1:] or (1,),
                "names": names if len(names) == values[0].size else None,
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
            "video_path": _VIDEO_PATH if _filmed(self._episodes[0]) else None,
            "features": features,
        }

    def _new(self, relative: str) -> Path:
        path = self._root / relative
        path.parent.mkdir(parents=True, exist_ok=True)
        return path


def _n_bytes(episode: Episode) -> int:
    pictures = sum(len(part) for clip in episode.clips.values() for part in clip.encoded)
    return pictures + sum(values.nbytes for values in episode.columns.values())


def _filmed(episode: Episode) -> list[str]:
    return [key for key, clip in episode.clips.items() if clip.is_video]


def _table(episode: Episode) -> pa.Table:
    kind = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
    pictures = {
        key: pa.array([{"bytes": png} for png in clip.encoded], kind)
        for key, clip in episode.clips.items()
        if not clip.is_video
    }
    return pa.table(pictures | {key: _to_arrow(values) for key, values in episode.columns.items()})


def _stats(episodes: list[Episode]) -> dict[str, Any]:
    stats = {
        key: statistics.finite_stats(np.concatenate([episode.columns[key] for episode in episodes]))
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
    for width in reversed(values.shape[1:]) if values.shape[1:] != (1,) else ():  # Size 1 is stored as a scalar.
        array = pa.FixedSizeListArray.from_arrays(array, width)
    return array


def _join_clips(clips: list[bytes], fps: float, path: Path) -> None:
    """One after the other, without encoding again. They have no B-frames, so packets come in frame order."""
    with av.open(str(path), "w", format="mp4") as joined:
        n_frames = 0
        for clip in clips:
            with av.open(io.BytesIO(clip), "r") as source:
                if n_frames == 0:
                    stream = joined.add_stream_from_template(source.streams.video[0])
                for packet in source.demux(video=0):
                    if packet.size:
                        packet.stream, packet.time_base, packet.duration = stream, 1 / exact_rate(fps), 1
                        packet.pts = packet.dts = n_frames
                        joined.mux(packet)
                        n_frames += 1
