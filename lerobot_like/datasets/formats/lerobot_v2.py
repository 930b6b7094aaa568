"""LeRobot v2.0 and v2.1: one table for each episode, and one video for each episode and camera."""

from typing import Any, ClassVar

import numpy as np

from lerobot_like.datasets.formats import templates
from lerobot_like.datasets.formats.lerobot import LeRobotReader
from lerobot_like.datasets.formats.lerobot_meta import integer_entry
from lerobot_like.datasets.formats.templates import FileId
from lerobot_like.datasets.io.tables import Table
from lerobot_like.errors import InputError

INDEX = "meta/episodes.jsonl"


class LeRobotV2Reader(LeRobotReader):
    format = "LeRobot v2"
    DEFAULT_TEMPLATES: ClassVar[dict[str, str]] = {
        "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    }

    def _read_index(self) -> None:
        self._chunk_size = int(self._info.get("chunks_size") or 1000)
        # A dataset with v3's placeholders may also number its files as v3 does, from 0 in each chunk.
        has_v3_placeholders = "file_index" in templates.placeholders(self._templates["data_path"])
        self._file_ids: dict[tuple[str, int], FileId] = {}
        for file_id in self._paths:
            episode = file_id.file_index
            first_in_chunk = file_id.chunk_index * self._chunk_size
            if has_v3_placeholders and episode < first_in_chunk:
                episode += first_in_chunk
            self._file_ids[file_id.video_key, episode] = file_id

        listed: dict[int, dict[str, Any]] = {}
        self._declared_lengths = {}
        rows = self.store.read_json_lines(INDEX) if INDEX in self.store.files("meta") else {}
        for where, row in rows.items():
            episode = integer_entry(row, "episode_index", where)
            if listed.get(episode, row) != row:
                self.note("repeated", f"{where} has a second, different entry for episode {episode}. The last is used.")
            listed[episode] = row
            if row.get("length"):
                self._declared_lengths[episode] = integer_entry(row, "length", where)
        self._declared_tasks = {episode: row.get("tasks") for episode, row in listed.items()}
        unlisted = {episode for video_key, episode in self._file_ids if not video_key} - listed.keys()
        if unlisted:
            self.note(
                "unlisted", f"{self.store.where(INDEX)} does not list episode {min(unlisted)}. It is read anyway."
            )
        self.episodes = sorted(unlisted | listed.keys())

    def _file_id(self, episode: int, key: str = "") -> FileId:
        return self._file_ids.get((key, episode), FileId(key, episode // self._chunk_size, episode))

    def _rows(self, episode: int) -> tuple[Table, np.ndarray]:
        table = self._table(self._file_id(episode))
        if len(table.episodes) > 1:
            raise InputError(
                f"{self.store.where(table.file)} holds several episodes, as in v3.0, but there is no meta/episodes "
                "to say where their frames are. Restore it, or store each episode in a table of its own."
            )
        return table, table.rows_of(None)

    def _segment(self, key: str, episode: int) -> None:
        return None
