"""LeRobot v3.0: many episodes in each table and in each video."""

import math
from contextlib import suppress
from typing import Any, ClassVar

import numpy as np

from lerobot_like.datasets.formats import relocation
from lerobot_like.datasets.formats.lerobot import LeRobotReader
from lerobot_like.datasets.formats.lerobot_meta import integer_entry
from lerobot_like.datasets.formats.segments import Declared, Segment, VideoSplitter, count_frames
from lerobot_like.datasets.formats.templates import FileId
from lerobot_like.datasets.io.tables import Table
from lerobot_like.errors import InputError
from lerobot_like.utils.text import plural

VERSION = "v3.0"
INDEX = "meta/episodes"


class LeRobotV3Reader(LeRobotReader):
    """A `key` is a camera's, or "" for the tables."""

    format = f"LeRobot {VERSION}"
    DEFAULT_TEMPLATES: ClassVar[dict[str, str]] = {
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    }

    def _read_index(self) -> None:
        self._entries = self._read_entries()
        self.episodes = sorted(self._entries)
        self._declared_tasks = {episode: entry.get("tasks") for episode, entry in self._entries.items()}
        for key in sorted(self._video_keys - self._features.keys()):
            if not any(f"videos/{key}/file_index" in entry for entry in self._entries.values()):
                self._video_keys.remove(key)
                self.note(
                    f"stray {key}",
                    f"nothing in {self.store.where('meta')} refers to the videos of {key}, so they are left out.",
                )
        self._move(relocation.by_content(self._declared_files(""), self._existing_files(""), self._episodes_in))
        self._declared_lengths = {episode: self._declared_length(episode) for episode in self.episodes}
        self._segments: dict[FileId, dict[int, Segment]] = {}
        self._checked_tables: set[str] = set()
        self._episodes_in_file: dict[FileId | None, list[int]] = {}
        for key in "", *sorted(self._video_keys):
            existing = self._existing_files(key)
            self._move(relocation.by_size(self._declared_files(key), existing, self._declared_lengths, self._size_of))
            for episode, file_id in self._declared_files(key).items():
                self._episodes_in_file.setdefault(file_id, []).append(episode)

    def _read_entries(self) -> dict[int, dict[str, Any]]:
        """Return each episode's row of the index, without its statistics."""
        entries: dict[int, dict[str, Any]] = {}
        for file in self.store.files(INDEX):
            if not file.endswith(".parquet") or "/." in file:  # macOS leaves a hidden file beside each real one.
                continue
            table = Table(self.store, file)
            keys = [name for name in table.schema.names if not name.startswith("stats")]
            for number, row in enumerate(table.read(keys).to_pylist()):
                episode = integer_entry(row, "episode_index", f"row {number} of {self.store.where(file)}")
                if entries.setdefault(episode, row) != row:
                    raise InputError(
                        f"{self.store.where(file)} has a second, different entry for episode {episode}. "
                        "Remove one of them."
                    )
        return entries

    def _declared_length(self, episode: int) -> int:
        entry, where = self._entries[episode], self.store.where(INDEX)
        if entry.get("length") is None:
            table = self._table(self._file_id(episode))
            if "episode_index" in table.schema.names:
                self.note("no lengths", f"{where} has no length for episode {episode}, so its rows are counted.")
                return len(table.rows_of(episode))
        return integer_entry(entry, "length", f"episode {episode} in {where}")

    def _declared_file(self, episode: int, key: str) -> FileId | None:
        chunk_index, file_index = (self._number(episode, column) for column in _file_columns(key))
        return None if chunk_index is None or file_index is None else FileId(key, int(chunk_index), int(file_index))

    def _declared_files(self, key: str) -> dict[int, FileId | None]:
        return {episode: self._declared_file(episode, key) for episode in self.episodes}

    def _existing_files(self, key: str) -> set[FileId]:
        return {file_id for file_id in self._paths if file_id.video_key == key}

    def _episodes_in(self, file_id: FileId) -> frozenset[int]:
        with suppress(InputError):  # It is reported if one of the table's episodes is read.
            return self._table(file_id).episodes
        return frozenset()

    def _size_of(self, file_id: FileId) -> int:
        """Return the number of frames or rows in a file, or 0 if that number cannot show which episodes it holds."""
        with suppress(InputError):
            if file_id.video_key:
                return count_frames(self._open_video(file_id))
            if not (table := self._table(file_id)).episodes:
                return table.n_rows
        return 0

    def _move(self, found: dict[int, FileId]) -> None:
        """Correct the index, in memory."""
        for episode, file_id in sorted(found.items()):
            key = file_id.video_key
            declared = self._declared_file(episode, key)
            claim = f"does not say which file holds episode {episode}"
            if declared:
                claim = f"puts episode {episode} in {self._path(declared)}"
            if declared and declared not in self._paths:
                claim += ", which does not exist"
            evidence = "has exactly the frames for it" if key else "has its rows"
            self.note(
                f"moved {key}",
                f"{self.store.where(INDEX)} {claim}. It is read from {self._path(file_id)}, which {evidence}. The "
                "index was probably not updated when files were merged.",
            )
            self._entries[episode].update(zip(_file_columns(key), file_id[1:], strict=True))

    def _file_id(self, episode: int, key: str = "") -> FileId:
        if file_id := self._declared_file(episode, key):
            return file_id
        fix = "Restore them, or leave the camera out with --dataset.cameras" if key else "Restore them"
        raise InputError(
            f"{self.store.where(INDEX)} has no {' and '.join(_file_columns(key))} for episode {episode}, and the "
            f"files do not show where it is. {fix}."
        )

    def _rows(self, episode: int) -> tuple[Table, np.ndarray]:
        file_id = self._file_id(episode)
        table = self._table(file_id)
        if "episode_index" in table.schema.names:
            self._check_all_listed(table)
            rows = table.rows_of(episode)
            return (table, rows) if len(rows) else self._search_all_tables(episode)
        episodes = self._episodes_in_file[file_id]
        starts = np.cumsum([0, *(self._declared_lengths[episode] for episode in episodes)]).tolist()
        if starts[-1] != table.n_rows:
            raise InputError(
                f"{self.store.where(table.file)} has no episode_index to tell its episodes apart, and their lengths "
                f"add up to {starts[-1]} rows, not {table.n_rows}. Restore the column, or fix the lengths in {INDEX}."
            )
        position = episodes.index(episode)
        return table, np.arange(starts[position], starts[position + 1])

    def _check_all_listed(self, table: Table) -> None:
        if table.file in self._checked_tables:
            return
        self._checked_tables.add(table.file)
        if unlisted := [episode for episode in table.episodes if episode not in self._entries]:
            self.note(
                "unlisted",
                f"{self.store.where(table.file)} has rows of {plural(len(unlisted), 'episode')} that {INDEX} does not "
                f"list, from episode {min(unlisted)} on. They are left out. If they were not deleted on purpose, part "
                "of the index is missing.",
            )

    def _search_all_tables(self, episode: int) -> tuple[Table, np.ndarray]:
        """Find an episode that is not in its declared table, as happens after datasets are merged."""
        for file_id in sorted(self._existing_files("")):
            table = self._table(file_id)
            if episode in table.episodes:
                self._move({episode: file_id})
                return table, table.rows_of(episode)
        raise InputError(
            f"{self.store.where(self._path(self._file_id(episode)))} has no rows of episode {episode}. Restore it, or "
            "leave the episode out with --dataset.exclude_episodes."
        )

    def _segment(self, key: str, episode: int) -> Segment:
        file_id = self._file_id(episode, key)
        if file_id not in self._segments:
            video = self._open_video(file_id)
            splitter = VideoSplitter(video, self.store.where(video.file), self.store.where(INDEX), self.fps, self.note)
            declared = {other: self._declared_segment(key, other) for other in self._episodes_in_file[file_id]}
            self._segments[file_id] = splitter.split(declared)
        return self._segments[file_id][episode]

    def _declared_segment(self, key: str, episode: int) -> Declared:
        start_s, stop_s = (self._number(episode, f"videos/{key}/{end}_timestamp") for end in ("from", "to"))
        return Declared(self._declared_lengths[episode], start_s, stop_s)

    def _number(self, episode: int, column: str) -> float | None:
        value = self._entries[episode].get(column)
        return value if isinstance(value, int | float) and math.isfinite(value) else None


def _file_columns(key: str) -> tuple[str, str]:
    prefix = f"videos/{key}" if key else "data"
    return f"{prefix}/chunk_index", f"{prefix}/file_index"
