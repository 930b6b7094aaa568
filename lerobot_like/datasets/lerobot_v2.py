"""LeRobot v2.0 and v2.1: one table for each episode, and one video for each episode and camera."""

from typing import ClassVar

import numpy as np

from lerobot_like.datasets import templates
from lerobot_like.datasets.lerobot import LeRobotReader
from lerobot_like.datasets.tables import Table
from lerobot_like.datasets.templates import Place
from lerobot_like.errors import InputError

INDEX = "meta/episodes.jsonl"


class LeRobotV2Reader(LeRobotReader):
    format = "LeRobot v2"
    USUAL_TEMPLATES: ClassVar[dict[str, str]] = {
        "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    }

    def _read_index(self) -> None:
        self._chunk_size = int(self._info.get("chunks_size") or 1000)
        counts_anew = "file_index" in templates.placeholders(self._templates["data_path"])  # In each chunk, as v3 does.
        self._places: dict[tuple[str, int], Place] = {}
        for key, chunk, file in self._found:
            episode = file + chunk * self._chunk_size if counts_anew and file < chunk * self._chunk_size else file
            self._places[key, episode] = key, chunk, file
        rows = self.store.read_json(INDEX) if INDEX in self.store.files("meta") else []
        listed = {int(row["episode_index"]): row.get("length") for row in rows}
        self._stated_lengths = {episode: int(length) for episode, length in listed.items() if length}
        self._stated_tasks = {int(row["episode_index"]): row.get("tasks") for row in rows}
        if unlisted := {episode for key, episode in self._places if not key} - listed.keys():
            self.note(
                "unlisted", f"{self.store.where(INDEX)} does not list episode {min(unlisted)}. Its files are read."
            )
        self.episodes = sorted(unlisted | listed.keys())

    def _place(self, episode: int, key: str = "") -> Place:
        return self._places.get((key, episode), (key, episode // self._chunk_size, episode))

    def _rows(self, episode: int) -> tuple[Table, np.ndarray]:
        table = self._table(self._place(episode))
        if table.n_episodes > 1:
            raise InputError(
                f"{self.store.where(table.file)} holds several episodes, as in v3.0, but there is no meta/episodes "
                "to say where their frames are. Restore it, or store each episode in a table of its own."
            )
        return table, table.rows_of(None)

    def _span(self, key: str, episode: int) -> None:
        return None
