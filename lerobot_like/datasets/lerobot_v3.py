"""LeRobot v3.0: many episodes in each table and in each video."""

import itertools
import math
from typing import Any, ClassVar

import numpy as np

from lerobot_like.datasets.lerobot import LeRobotReader
from lerobot_like.datasets.tables import Table
from lerobot_like.datasets.templates import Place
from lerobot_like.errors import InputError

VERSION = "v3.0"
INDEX = "meta/episodes"


class LeRobotV3Reader(LeRobotReader):
    format = f"LeRobot {VERSION}"
    USUAL_TEMPLATES: ClassVar[dict[str, str]] = {
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    }

    def _read_index(self) -> None:
        self._entries: dict[int, dict[str, Any]] = {}
        self._tenants: dict[Place, list[int]] = {}
        self._spans: dict[Place, dict[int, tuple[float, float] | range]] = {}
        for file in self.store.files(INDEX):
            if file.endswith(".parquet") and "/." not in file:  # macOS leaves hidden files beside each one.
                table = Table(self.store, file)
                for row in table.read(
                    [name for name in table.schema.names if not name.startswith("stats")]
                ).to_pylist():
                    if self._entries.setdefault(int(row["episode_index"]), row) != row:
                        raise InputError(
                            f"{self.store.where(file)} lists episode {row['episode_index']} again. Mend it."
                        )
        self.episodes = sorted(self._entries)
        self._stated_lengths = {episode: int(self._entries[episode]["length"]) for episode in self.episodes}
        self._stated_tasks = {episode: entry.get("tasks") for episode, entry in self._entries.items()}
        for key in sorted(self._filmed - self._declared.keys()):
            if not any(f"videos/{key}/file_index" in entry for entry in self._entries.values()):
                self._filmed.remove(key)
                self.note(
                    f"stray {key}",
                    f"nothing in {self.store.where('meta')} names the videos of {key}, so they are left out.",
                )
        for episode, entry in sorted(self._entries.items()):
            for key in "", *(key for key in self._filmed if entry.get(f"videos/{key}/file_index") is not None):
                self._tenants.setdefault(self._place(episode, key), []).append(episode)

    def _place(self, episode: int, key: str = "") -> Place:
        group = f"videos/{key}" if key else "data"
        return key, int(self._entry(episode, f"{group}/chunk_index")), int(self._entry(episode, f"{group}/file_index"))

    def _rows(self, episode: int) -> tuple[Table, np.ndarray]:
        table = self._table(self._place(episode))
        if "episode_index" not in table.schema.names:
            tenants = self._tenants[self._place(episode)]
            starts = np.cumsum([0, *(self._stated_lengths[each] for each in tenants)])
            if starts[-1] != table.n_rows:
                raise InputError(f"{self.store.where(table.file)} has no episode_index to tell its episodes apart.")
            return table, np.arange(*starts[tenants.index(episode) :][:2])
        if len(rows := table.rows_of(episode)):
            return table, rows
        return self._search(episode)

    def _search(self, episode: int) -> tuple[Table, np.ndarray]:
        """Merging datasets can leave the index pointing at the wrong table."""
        stated = self.store.where(self._file(self._place(episode)))
        for place in [place for place in self._found if not place[0]]:
            table = self._table(place)
            if "episode_index" in table.schema.names and len(rows := table.rows_of(episode)):
                self.note("moved", f"episode {episode} is not in {stated}, as {INDEX} says. It is read where it is.")
                self._entries[episode] |= {"data/chunk_index": place[1], "data/file_index": place[2]}
                return table, rows
        raise InputError(f"{stated} has no rows of episode {episode}. Restore it, or use --dataset.episodes.")

    def _span(self, key: str, episode: int) -> tuple[float, float] | range:
        place = self._place(episode, key)
        if place not in self._spans:
            self._spans[place] = self._divide(key, self._tenants[place])
        return self._spans[place][episode]

    def _divide(self, key: str, episodes: list[int]) -> dict[int, tuple[float, float] | range]:
        """One video among its episodes. The stated times hold unless they miss its end and the counts explain it."""
        video, spans = self._video(key, episodes[0]), {each: self._stated_span(key, each) for each in episodes}
        ordered, slack = sorted(episodes, key=spans.__getitem__), 0.5 / video.rate
        ordered = episodes if len({start for start, _ in spans.values()}) < len(episodes) else ordered
        gaps = [spans[later][0] - spans[earlier][1] for earlier, later in itertools.pairwise(ordered)]
        tiles_it = all(abs(gap) < slack for gap in (*gaps, spans[ordered[-1]][1] - video.end_s))
        firsts = np.cumsum([0, *(self._stated_lengths[each] for each in ordered)]).tolist()
        where = self.store.where(video.file)
        if not tiles_it and firsts[-1] == video.n_frames:
            self.note(
                "spans", f"the times in {INDEX} do not fit {where}. It has a frame for each row, so they are counted."
            )
            return {each: range(*firsts[index : index + 2]) for index, each in enumerate(ordered)}
        if any(gap < -slack for gap in gaps):
            raise InputError(f"{self.store.where(INDEX)} gives several episodes the same stretch of {where}. Mend it.")
        return dict(spans)

    def _stated_span(self, key: str, episode: int) -> tuple[float, float]:
        start = float(self._entry(episode, f"videos/{key}/from_timestamp"))
        stop = self._entries[episode].get(f"videos/{key}/to_timestamp") or 0.0
        return start, stop if stop > start else start + self._stated_lengths[episode] / self.fps

    def _entry(self, episode: int, column: str) -> Any:
        value = self._entries[episode].get(column)
        if not isinstance(value, int | float) or not math.isfinite(value):
            raise InputError(f"{self.store.where(INDEX)} has no {column} for episode {episode}. Restore it.")
        return value
