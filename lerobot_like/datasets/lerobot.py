"""What LeRobot's v2 and v3 layouts share: parquet tables, with pictures in them or in videos beside them."""

import abc
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from lerobot_like.datasets import lerobot_meta, matching, templates
from lerobot_like.datasets.decoding import VideoFile
from lerobot_like.datasets.lerobot_meta import INFO
from lerobot_like.datasets.memo import Memo
from lerobot_like.datasets.reader import Reader
from lerobot_like.datasets.store import Store
from lerobot_like.datasets.table_pictures import TablePictures
from lerobot_like.datasets.tables import Table, as_array, item_type
from lerobot_like.datasets.templates import Place
from lerobot_like.errors import InputError
from lerobot_like.features import Arrays


class LeRobotReader(Reader):
    USUAL_TEMPLATES: ClassVar[dict[str, str]]
    _stated_lengths: dict[int, int]
    _stated_tasks: dict[int, Any]

    def __init__(self, store: Store, info: dict[str, Any]) -> None:
        super().__init__(store)
        self._info = info
        self._tables, self._videos, self._stamps = Memo(4), Memo(16), Memo(512)
        self._templates: dict[str, str] = {}
        try:
            self.fps = float(info["fps"])
            self._declared: dict[str, Any] = {key: dict(entry) for key, entry in info["features"].items()}
            self._found = self._find_files("data_path") | self._find_files("video_path")
            self._filmed = {key for key, _, _ in self._found if key}
            self._read_index()
            self.tasks = lerobot_meta.read_tasks(store, self._stated_tasks.values())
            self.column_names, self.robot_type = lerobot_meta.column_names(self._declared), info.get("robot_type")
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise InputError(f"the metadata in {store.where('meta')} lacks or garbles {error}. Mend it.") from error
        if not 0 < self.fps < math.inf:
            raise InputError(f"{store.where(INFO)} gives fps as {self.fps}. Set it to the recording's rate.")
        self._pictures = TablePictures(store, self._declared, self._filmed, self.note)
        lerobot_meta.check_info(self, info, self._stated_lengths)

    @abc.abstractmethod
    def _read_index(self) -> None:
        """Set `episodes`, `_stated_lengths` and `_stated_tasks`."""

    @abc.abstractmethod
    def _place(self, episode: int, key: str = "") -> Place: ...

    @abc.abstractmethod
    def _rows(self, episode: int) -> tuple[Table, np.ndarray]: ...

    @abc.abstractmethod
    def _span(self, key: str, episode: int) -> tuple[float, float] | range | None:
        """Where an episode lies in its video, in seconds or in frame numbers. None if that is all its own."""

    def cameras(self, episodes: list[int]) -> list[str]:
        table, pictured = None, []
        for episode in (episode for episode in episodes if self._place(episode) in self._found):
            with suppress(InputError):  # It is reported when the episode is read.
                table = self._rows(episode)[0]
                pictured = [key for key in table.schema.names if self._pictures.is_camera(table, key)]
                break
        cameras = [
            key
            for key in dict.fromkeys([*self._declared, *sorted(self._filmed), *pictured])
            if key in self._filmed or key in pictured
        ]
        for key, entry in self._declared.items():
            if lerobot_meta.video_info(entry).get("video.is_depth_map") and key in cameras:
                cameras.remove(key)
                self.note(f"depth {key}", f"{key} in {self.store.name} is a depth map, so it is left out.")
            elif table and entry.get("dtype") in ("video", "image") and key not in (*cameras, *table.schema.names):
                self.note(
                    f"no files {key}", f"{self.store.where(INFO)} declares {key}, which has no files. It is left out."
                )
        if undeclared := self._filmed - self._declared.keys():
            self.note("undeclared videos", f"{self.store.where(INFO)} does not declare {min(undeclared)}. It is read.")
        return cameras

    def length(self, episode: int) -> int:
        stated = self._stated_lengths.get(episode)
        if stated and self.store.is_remote:  # Counting would fetch every table. Reading one checks it.
            return stated
        table, rows = self._rows(episode)
        if stated not in (None, len(rows)):
            self.note(
                "lengths",
                f"{self.store.where(table.file)} has {len(rows)} rows of episode {episode}, but the metadata says "
                f"{stated}. The files' own lengths are used.",
            )
        return len(rows)

    def read_columns(self, episode: int) -> Arrays:
        table, rows = self._rows(episode)
        is_number = pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean
        keys = [field.name for field in table.schema if any(test(item_type(field.type)[0]) for test in is_number)]
        keys = [key for key in keys if not self._pictures.is_camera(table, key) and not key.startswith("__index_level")]
        keys = [key for key in keys if self._declared.get(key, {}).get("dtype") not in ("image", "video")]
        read, columns = table.read(keys, rows), {}
        for key in keys:
            try:
                columns[key] = as_array(read[key])
            except ValueError as error:
                self.note(f"ragged {key}", f"{key} in {self.store.where(table.file)} is left out: {error}.")
        lerobot_meta.check_columns(self, self._declared, columns, table)
        if "task_index" not in columns and (stated := self._stated_tasks.get(episode)):
            text = str(stated[0] if isinstance(stated, list) else stated)
            index = next((index for index, task in self.tasks.items() if task == text), 0)
            columns["task_index"] = np.full(len(rows), index)
        return columns

    def read_frames(self, key: str, episode: int, rows: range) -> Iterator[np.ndarray]:
        if key in self._filmed:
            pictures = self._video(key, episode).decode(self._matched(key, episode)[rows.start : rows.stop])
        else:
            table, all_rows = self._rows(episode)
            pictures = self._pictures.read(table, key, all_rows[rows.start : rows.stop], episode)
        for picture in pictures:
            lerobot_meta.check_shape(self, key, self._declared.get(key, {}), picture.shape)
            yield picture

    def files(self, episode: int, cameras: list[str]) -> dict[str, bool]:
        places = [self._place(episode, key) for key in ("", *cameras) if not key or key in self._filmed]
        return {self._file(place): place in self._found for place in places}

    def shared_files(self, key: str) -> list[str]:
        pictures = self.store.files(self._pictures.folders[key]) if key in self._pictures.folders else []
        return [INFO, *self.store.files("meta/episodes"), *pictures]

    def check_frames(self, key: str, episode: int) -> None:
        if key not in self._filmed:
            return
        video, times, span = self._video(key, episode), self._row_times(episode), self._span(key, episode)
        lerobot_meta.check_codec(self, key, self._declared.get(key, {}), video.codec)
        if isinstance(span, tuple):
            n_frames = round((min(span[1], video.end_s) - span[0]) * video.rate)
        else:
            n_frames = len(span) if span else video.n_frames
        if n_frames == len(times):
            self._say_rule(matching.BY_ROW, video, times, n_frames)
        else:
            self._matched(key, episode)

    def _find_files(self, name: str) -> dict[Place, str]:
        stated, usual = str(self._info.get(name) or ""), self.USUAL_TEMPLATES[name]
        self.store.check_inside(stated, f"{name} of {INFO}")
        for template in stated, usual:
            folder = template.partition("/")[0] if "/" in template.partition("{")[0] else ""
            if template and (found := templates.find(template, self.store.files(folder))):
                if template != stated or templates.placeholders(template) - templates.placeholders(usual):
                    self.note(
                        "templates",
                        f"{name} in {self.store.where(INFO)} is not {self.format}'s, but its files were found.",
                    )
                self._templates[name] = template
                return self._keyed(found) if name == "video_path" else found
        self._templates[name] = stated or usual
        return {}

    def _keyed(self, videos: dict[Place, str]) -> dict[Place, str]:
        """A template may name its one camera outright."""
        declared = [key for key, entry in self._declared.items() if entry.get("dtype") == "video"]
        if len(declared) != 1 and not all(key for key, _, _ in videos):
            raise InputError(f"video_path in {self.store.where(INFO)} has no {{video_key}} to tell cameras apart.")
        return {(key or declared[0], chunk, file): name for (key, chunk, file), name in videos.items()}

    def _file(self, place: Place) -> str:
        return self._found.get(place) or templates.fill(
            self._templates["video_path" if place[0] else "data_path"], place
        )

    def _table(self, place: Place) -> Table:
        return self._tables.get(place, lambda: Table(self.store, self._file(place)))

    def _video(self, key: str, episode: int) -> VideoFile:
        place = self._place(episode, key)
        return self._videos.get(place, lambda: VideoFile(self.store, self._file(place)))

    def _row_times(self, episode: int) -> np.ndarray:
        table, rows = self._rows(episode)
        for key, unit in ("timestamp", 1), ("frame_index", self.fps):
            if key in table.schema.names:
                with self.store.reading(table.file):
                    return as_array(table.read([key], rows)[key]).reshape(len(rows)).astype(np.float64) / unit
        return np.arange(len(rows)) / self.fps

    def _matched(self, key: str, episode: int) -> np.ndarray:
        """The stamp of each row's frame."""

        def match() -> np.ndarray:
            video, times, span = self._video(key, episode), self._row_times(episode), self._span(key, episode)
            slack = 0.5 / video.rate  # The stated times are rounded.
            if isinstance(span, tuple):
                stamps = video.stamps(span[0] - slack, span[1] - slack)
            else:
                stamps = self._stamps.get(video.file, lambda: video.stamps(-math.inf, math.inf))
                stamps = stamps[span.start : span.stop] if span else stamps
            try:
                frames, rule = matching.match((stamps - stamps[:1]) * video.tick_s, times, self.fps)
            except ValueError as error:
                raise InputError(
                    f"{self.store.where(video.file)} does not fit episode {episode}: {error}. Is it cut short? "
                    "Restore it, or leave the episode out with --dataset.episodes."
                ) from error
            self._say_rule(rule, video, times, len(stamps))
            return stamps[frames]

        return self._stamps.get((key, episode), match)

    def _say_rule(self, rule: str, video: VideoFile, times: np.ndarray, n_frames: int) -> None:
        self.frame_rules.add(rule)
        where, drift = self.store.where(video.file), np.abs(times - np.arange(len(times)) / self.fps).max()
        if rule == matching.BY_TIME:
            self.note(rule, f"{where} has {n_frames} frames for {len(times)} rows, so frames are found by time.")
        elif drift > 0.5 / self.fps:
            self.note(
                rule,
                f"timestamps stray from the {self.fps:g} Hz grid, by {drift:.2f} s for {where}. It has one frame "
                "for each row, so frames are found by row number.",
            )
