"""Writing a dataset in the LeRobot v3.0 format."""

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
from lerobot_like.datasets.formats.lerobot_v3 import VERSION, LeRobotV3Reader
from lerobot_like.datasets.tools.episode import Clip, Episode
from lerobot_like.errors import InputError
from lerobot_like.features import Arrays
from lerobot_like.utils.files import write_json
from lerobot_like.utils.video import exact_rate

_DATA_PATH = LeRobotV3Reader.DEFAULT_TEMPLATES["data_path"]
_VIDEO_PATH = LeRobotV3Reader.DEFAULT_TEMPLATES["video_path"]
_FILES_PER_CHUNK = 1000
_FILE_SIZE_MB = 100
_IMAGE_TYPE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])

# LeRobot reads the tasks with pandas, and expects their text to be the index.
_TASKS_PANDAS_METADATA = {
    "index_columns": ["task"],
    "column_indexes": [],
    "columns": [
        {"name": name, "field_name": name, "pandas_type": pandas_type, "numpy_type": numpy_type, "metadata": None}
        for name, pandas_type, numpy_type in [("task_index", "int64", "int64"), ("task", "unicode", "object")]
    ],
}


class DatasetWriter:
    """Buffers episodes until they fill a file. The dataset is readable only after `finish`."""

    def __init__(self, root: Path, fps: float, robot_type: str | None, column_names: dict[str, list[str]]) -> None:
        self._root = root
        self._fps = int(fps) if fps == int(fps) else fps
        self._robot_type = robot_type
        self._column_names = column_names
        self._tasks: dict[str, int] = {}
        self._episodes: list[Episode] = []
        self._index: list[dict[str, Any]] = []  # The rows of meta/episodes: one for each episode on disk.
        self._n_files = 0
        self._n_rows = 0
        self._buffered_bytes = 0

    def add(self, episode: Episode) -> None:
        if bad_keys := [key for key in (*episode.columns, *episode.clips) if "/" in key or key.startswith(".")]:
            raise InputError(f"LeRobot does not allow the key {bad_keys[0]}, which could be a path. Use --rename_map.")
        rows = np.arange(len(episode))
        bookkeeping: Arrays = {
            "timestamp": (rows / self._fps).astype(np.float32),
            "frame_index": rows,
            "episode_index": np.full_like(rows, len(self._episodes)),
            "index": self._n_rows + rows,
            "task_index": np.array([self._tasks.setdefault(task, len(self._tasks)) for task in episode.tasks]),
        }
        episode = Episode(episode.tasks, episode.columns | bookkeeping, dict(episode.clips))
        self._episodes.append(episode)
        self._n_rows += len(episode)
        self._buffered_bytes += episode.n_bytes
        if self._buffered_bytes >= _FILE_SIZE_MB * 2**20:
            self._flush()

    def finish(self) -> None:
        """Write the buffered episodes and the metadata."""
        if len(self._index) < len(self._episodes):
            self._flush()
        pq.write_table(pa.Table.from_pylist(self._index), self._new_path("meta/episodes/chunk-000/file-000.parquet"))
        tasks = pa.table({"task_index": list(self._tasks.values()), "task": list(self._tasks)})
        tasks = tasks.replace_schema_metadata({"pandas": json.dumps(_TASKS_PANDAS_METADATA)})
        pq.write_table(tasks, self._new_path("meta/tasks.parquet"))
        write_json(self._new_path("meta/stats.json"), _stats(self._episodes))
        write_json(self._new_path("meta/info.json"), self._info())

    def _flush(self) -> None:
        """Write the buffered episodes as one table, and one video for each camera."""
        episodes = self._episodes[len(self._index) :]
        chunk_index, file_index = divmod(self._n_files, _FILES_PER_CHUNK)
        file_id = {"chunk_index": chunk_index, "file_index": file_index}
        tables = [_to_table(episode) for episode in episodes]
        with pq.ParquetWriter(self._new_path(_DATA_PATH.format(**file_id)), tables[0].schema) as file:
            for table in tables:  # Each episode is a row group, so that it can be read alone.
                file.write_table(table.cast(tables[0].schema))
        for key in episodes[0].video_keys:
            videos = [episode.clips[key].encoded[0] for episode in episodes]
            _concatenate_videos(videos, self._fps, self._new_path(_VIDEO_PATH.format(video_key=key, **file_id)))
        first_frame = 0
        for episode in episodes:
            self._index.append(self._index_row(episode, file_id, first_frame))
            first_frame += len(episode)
            # Free the encoded frames. Only their statistics are needed from here on.
            episode.clips = {key: dataclasses.replace(clip, encoded=[]) for key, clip in episode.clips.items()}
        self._n_files += 1
        self._buffered_bytes = 0

    def _index_row(self, episode: Episode, file_id: dict[str, int], first_frame: int) -> dict[str, Any]:
        first_row = int(episode.columns["index"][0])
        row = {
            "episode_index": len(self._index),
            "tasks": list(dict.fromkeys(episode.tasks)),
            "length": len(episode),
            **{f"data/{name}": index for name, index in file_id.items()},
            "dataset_from_index": first_row,
            "dataset_to_index": first_row + len(episode),
        }
        segment = {"from_timestamp": first_frame / self._fps, "to_timestamp": (first_frame + len(episode)) / self._fps}
        for key in episode.video_keys:
            row |= {f"videos/{key}/{name}": value for name, value in {**file_id, **segment}.items()}
        for key, stats in _stats([episode]).items():
            row |= {f"stats/{key}/{name}": value for name, value in stats.items()}
        return row | {"meta/episodes/chunk_index": 0, "meta/episodes/file_index": 0}

    def _info(self) -> dict[str, Any]:
        first = self._episodes[0]
        features = {key: self._camera_feature(clip) for key, clip in first.clips.items()}
        for key, values in first.columns.items():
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
            "video_path": _VIDEO_PATH if first.video_keys else None,
            "features": features,
        }

    def _camera_feature(self, clip: Clip) -> dict[str, Any]:
        feature: dict[str, Any] = {"dtype": "image", "shape": clip.shape, "names": ["height", "width", "channels"]}
        if clip.is_video:
            height, width, channels = clip.shape
            feature["dtype"] = "video"
            feature["info"] = {
                "has_audio": False,
                "video.height": height,
                "video.width": width,
                "video.channels": channels,
                "video.fps": self._fps,
                "video.codec": "h264",
                "video.pix_fmt": "yuv444p",
                "video.is_depth_map": False,
            }
        return feature

    def _new_path(self, relative: str) -> Path:
        path = self._root / relative
        path.parent.mkdir(parents=True, exist_ok=True)
        return path


def _stats(episodes: list[Episode]) -> dict[str, Any]:
    stats = {}
    for key in episodes[0].columns:
        stats[key] = statistics.column_stats(np.concatenate([episode.columns[key] for episode in episodes]))
    for key in episodes[0].clips:
        stats[key] = statistics.histogram_stats(np.sum([episode.clips[key].histogram for episode in episodes], axis=0))
    count = [sum(map(len, episodes))]
    return {
        key: {name: values.tolist() for name, values in key_stats.items()} | {"count": count}
        for key, key_stats in stats.items()
    }


def _to_table(episode: Episode) -> pa.Table:
    images = {
        key: pa.array([{"bytes": png} for png in clip.encoded], _IMAGE_TYPE)
        for key, clip in episode.clips.items()
        if not clip.is_video
    }
    return pa.table(images | {key: _to_arrow(values) for key, values in episode.columns.items()})


def _to_arrow(values: np.ndarray) -> pa.Array:
    array = pa.array(values.ravel())
    if values.shape[1:] == (1,):  # LeRobot stores a feature of size 1 as a scalar.
        return array
    for width in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, width)
    return array


def _concatenate_videos(videos: list[bytes], fps: float, path: Path) -> None:
    """Remux the videos into one, without re-encoding. They have no B-frames, so their packets are in frame order."""
    with av.open(str(path), "w", format="mp4") as output:
        n_frames = 0
        for video in videos:
            with av.open(io.BytesIO(video), "r") as source:
                if n_frames == 0:
                    stream = output.add_stream_from_template(source.streams.video[0])
                for packet in source.demux(video=0):
                    if not packet.size:
                        continue
                    packet.stream = stream
                    packet.time_base = 1 / exact_rate(fps)
                    packet.duration = 1
                    packet.pts = packet.dts = n_frames
                    output.mux(packet)
                    n_frames += 1
