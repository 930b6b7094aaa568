"""Reads LeRobot v3.0: many episodes per parquet file, with pictures in mp4 files or in the table."""

import functools
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from lerobot_like.datasets.decoding import decode_frames
from lerobot_like.datasets.reader import Reader
from lerobot_like.errors import InputError, first_line
from lerobot_like.features import Arrays
from lerobot_like.files import read_json

VERSION = "v3.0"


class LeRobotV3Reader(Reader):
    def __init__(self, root: Path) -> None:
        self.root = root
        info_path = root / "meta" / "info.json"
        if not info_path.is_file():
            raise InputError(f"{root} is not a LeRobot dataset. Give the folder that holds meta/info.json.")
        self._info = read_json(info_path)
        if (version := self._info.get("codebase_version")) != VERSION:
            raise InputError(
                f"{root} is a LeRobot {version} dataset, and only {VERSION} can be read. "
                "Convert it with LeRobot's conversion script."
            )
        self._index_files = sorted(root.glob("meta/episodes/*/*.parquet"))
        if not self._index_files:
            raise InputError(f"{root} has no files under meta/episodes. Copy or download it again.")
        try:
            self.fps = float(self._info["fps"])
            self._dtypes = {key: entry["dtype"] for key, entry in self._info["features"].items()}
            self._episodes = {row["episode_index"]: row for row in self._index_rows()}
            self.lengths = {episode: row["length"] for episode, row in sorted(self._episodes.items())}
            self.tasks = self._read_tasks()
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise InputError(f"the metadata in {root}/meta lacks or garbles {error}. Mend or restore it.") from error
        if not self.fps > 0:
            raise InputError(f"{info_path} gives fps as {self.fps}. Set it to the recording's rate.")
        self.camera_keys = [key for key, dtype in self._dtypes.items() if dtype in ("video", "image")]

    def read_columns(self, episodes: list[int]) -> Arrays:
        keys = tuple(key for key, dtype in self._dtypes.items() if dtype not in ("video", "image", "string"))
        read = functools.lru_cache(maxsize=1)(lambda path: _numeric_columns(path, keys))
        pieces = []
        for episode in episodes:
            columns = read(self._table_path(episode))
            rows = self._rows_of(episode, columns["episode_index"])
            pieces.append({key: column[rows] for key, column in columns.items()})
        try:
            return {key: np.concatenate([piece[key] for piece in pieces]) for key in pieces[0]}
        except (KeyError, ValueError) as error:
            raise InputError(f"the tables in {self.root} differ in their columns: {first_line(error)}.") from error

    def read_frames(self, key: str, episode: int, rows: range) -> Iterator[np.ndarray]:
        if self._dtypes[key] == "video":
            start = self._entry(episode, f"videos/{key}/from_timestamp")
            yield from decode_frames(self._video_path(key, episode), [start + row / self.fps for row in rows])
            return
        path = self._table_path(episode)
        table = _picture_table(path, key, path.stat().st_mtime_ns)
        for row in self._rows_of(episode, table["episode_index"].to_numpy())[rows.start : rows.stop]:
            try:
                yield np.asarray(Image.open(io.BytesIO(table[key][row]["bytes"].as_py())).convert("RGB"))
            except (OSError, KeyError, TypeError) as error:
                raise InputError(f"row {row} of {path} holds no readable picture for {key}. Restore it.") from error

    def frame_sources(self, key: str, episode: int) -> list[Path]:
        holder = self._video_path(key, episode) if self._dtypes[key] == "video" else self._table_path(episode)
        return [holder, self.root / "meta" / "info.json", *self._index_files]

    def _index_rows(self) -> Iterator[dict[str, Any]]:
        for path in self._index_files:
            table = _read_table(path)
            yield from table.select([name for name in table.column_names if not name.startswith("stats/")]).to_pylist()

    def _read_tasks(self) -> dict[int, str]:
        rows = _read_table(self.root / "meta" / "tasks.parquet").to_pylist()
        return {row["task_index"]: row["task" if "task" in row else "__index_level_0__"] for row in rows}

    def _rows_of(self, episode: int, episode_column: np.ndarray) -> np.ndarray:
        rows = np.flatnonzero(episode_column == episode)
        if len(rows) != self.lengths[episode]:
            raise InputError(
                f"{self._table_path(episode)} has {len(rows)} rows of episode {episode}, but meta/episodes says "
                f"{self.lengths[episode]}. Restore the dataset, or leave the episode out with --dataset.episodes."
            )
        return rows

    def _entry(self, episode: int, column: str) -> Any:
        if self._episodes[episode].get(column) is None:
            raise InputError(f"{self.root}/meta/episodes has no {column} for episode {episode}. Restore it.")
        return self._episodes[episode][column]

    def _table_path(self, episode: int) -> Path:
        return self._path("data_path", episode, "data")

    def _video_path(self, key: str, episode: int) -> Path:
        return self._path("video_path", episode, f"videos/{key}", video_key=key)

    def _path(self, template: str, episode: int, group: str, **names: str) -> Path:
        numbers = {name: self._entry(episode, f"{group}/{name}") for name in ("chunk_index", "file_index")}
        try:
            relative = Path(self._info[template].format(**numbers, **names))
        except (KeyError, IndexError, ValueError, AttributeError) as error:
            raise InputError(f"{template} in {self.root}/meta/info.json is not a {VERSION} template.") from error
        if relative.is_absolute() or ".." in relative.parts:
            raise InputError(f"{template} in {self.root}/meta/info.json leads outside the dataset: {relative}.")
        if not (self.root / relative).is_file():
            raise InputError(
                f"{self.root / relative} is missing, and episode {episode} needs it. "
                "Restore it, or leave the episode out with --dataset.episodes."
            )
        return self.root / relative


def _read_table(path: Path, columns: tuple[str, ...] | None = None) -> pa.Table:
    try:
        with pq.ParquetFile(path) as file:
            return file.read(columns and list(dict.fromkeys(columns)), use_threads=False)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"cannot read {path}: {first_line(error)}. Copy or download it again.") from error


@functools.lru_cache(maxsize=8)
def _picture_table(path: Path, key: str, modified: int) -> pa.Table:
    """`modified` only keeps a rewritten file out of the memo."""
    return _read_table(path, (key, "episode_index"))


def _numeric_columns(path: Path, keys: tuple[str, ...]) -> Arrays:
    table = _read_table(path, (*keys, "episode_index"))
    if "episode_index" not in table.column_names:
        raise InputError(f"{path} has no episode_index column, so its episodes cannot be told apart.")
    columns = {}
    for key in table.column_names:
        values, shape = table[key].combine_chunks(), [table.num_rows]
        if isinstance(values, pa.ExtensionArray):
            values = values.storage
        while hasattr(values, "value_lengths"):
            widths = values.value_lengths().unique().to_pylist()
            if len(widths) != 1 or widths[0] is None:
                raise InputError(f"the rows of {key} in {path} differ in size or are empty. Mend them.")
            values, shape = values.flatten(), [*shape, widths[0]]
        array = values.to_numpy(zero_copy_only=False)
        if array.dtype.kind in "fiub":
            columns[key] = array.reshape(shape)
    return columns
