"""What LeRobot's v2 and v3 formats share: parquet tables, with images either in the tables or in separate videos."""

import abc
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from lerobot_like.datasets.formats import lerobot_meta, matching, templates
from lerobot_like.datasets.formats.lerobot_meta import INFO
from lerobot_like.datasets.formats.reader import Reader
from lerobot_like.datasets.formats.segments import Segment
from lerobot_like.datasets.formats.table_images import TableImages
from lerobot_like.datasets.formats.templates import FileId
from lerobot_like.datasets.io.decoding import VideoFile
from lerobot_like.datasets.io.lru_cache import LRUCache
from lerobot_like.datasets.io.store import FolderStore, Store
from lerobot_like.datasets.io.tables import Table, as_array, element_type
from lerobot_like.errors import InputError
from lerobot_like.features import Arrays
from lerobot_like.utils.text import plural


class LeRobotReader(Reader):
    """Whatever is "declared" comes from the metadata, and may disagree with the files."""

    DEFAULT_TEMPLATES: ClassVar[dict[str, str]]
    _declared_lengths: dict[int, int]
    _declared_tasks: dict[int, Any]

    def __init__(self, store: Store, info: dict[str, Any]) -> None:
        super().__init__(store)
        self._info = info
        self._tables = LRUCache(4)
        self._videos = LRUCache(16)
        self._pts = LRUCache(512)
        self._templates: dict[str, str] = {}
        try:
            self.fps = float(info["fps"])
            self._features: dict[str, Any] = {key: dict(feature) for key, feature in info["features"].items()}
            self._paths = self._find_files("data_path") | self._find_files("video_path")  # Only files that exist.
            self._video_keys = {file_id.video_key for file_id in self._paths if file_id.video_key}
            self._read_index()
            self.tasks = lerobot_meta.read_tasks(self, self._declared_tasks.values())
            self.column_names = lerobot_meta.column_names(self._features)
            self.robot_type = info.get("robot_type")
        except (KeyError, TypeError, AttributeError, ValueError, OverflowError) as error:
            raise InputError(
                f"the metadata in {store.where('meta')} has a missing or malformed entry: {error}. Fix or restore it."
            ) from error
        if not 0 < self.fps < math.inf:
            raise InputError(f"{store.where(INFO)} gives fps as {self.fps}. Set it to the recording's frame rate.")
        self._table_images = TableImages(store, self._features, self._video_keys, self.note)
        lerobot_meta.check_info(self, info, self._declared_lengths)

    @abc.abstractmethod
    def _read_index(self) -> None:
        """Set `episodes`, `_declared_lengths` and `_declared_tasks`."""

    @abc.abstractmethod
    def _file_id(self, episode: int, key: str = "") -> FileId:
        """Return the id of an episode's video for the camera `key`, or of its table if there is no key."""

    @abc.abstractmethod
    def _rows(self, episode: int) -> tuple[Table, np.ndarray]:
        """Return an episode's table, and its rows in that table."""

    @abc.abstractmethod
    def _segment(self, key: str, episode: int) -> Segment | None:
        """Return an episode's segment of its video, or None if the video holds no other episode."""

    def cameras(self, episodes: list[int]) -> list[str]:
        table, image_keys = self._find_image_columns(episodes)
        candidates = dict.fromkeys([*self._features, *sorted(self._video_keys), *image_keys])
        cameras = [key for key in candidates if key in self._video_keys or key in image_keys]
        for key, feature in self._features.items():
            if table and lerobot_meta.is_visual(feature) and key not in (*cameras, *table.schema.names):
                self.note(
                    f"no files {key}", f"{self.store.where(INFO)} declares {key}, which has no files. It is left out."
                )
        if undeclared := self._video_keys - self._features.keys():
            self.note(
                "undeclared videos", f"{self.store.where(INFO)} does not declare {min(undeclared)}. It is read anyway."
            )
        for key in [key for key in cameras if self._is_depth_map(key, episodes)]:
            problem = f"{key} in {self.store.name} is a depth map"
            if self.is_legacy and not lerobot_meta.video_info(self._features.get(key, {})).get("video.is_depth_map"):
                self.note(f"depth {key}", f"{problem}. A policy that was trained on it still gets it as colour.")
            else:
                cameras.remove(key)
                self.note(f"depth {key}", f"{problem}, so it is left out.")
        return cameras

    def length(self, episode: int) -> int:
        declared = self._declared_lengths.get(episode)
        if declared and self.store.is_remote:  # Counting would fetch every table. The length is checked on reading.
            return declared
        table, rows = self._rows(episode)
        if declared not in (None, len(rows)):
            self.note(
                "lengths",
                f"{self.store.where(table.file)} has {plural(len(rows), 'row')} of episode {episode}, but the metadata "
                f"says {declared}. The files' own lengths are used.",
            )
        return len(rows)

    def read_columns(self, episode: int) -> Arrays:
        table, rows = self._rows(episode)
        keys = [field.name for field in table.schema if self._is_numeric_column(table, field)]
        data = table.read(keys, rows)
        columns = {}
        for key in keys:
            try:
                columns[key] = as_array(data[key])
            except ValueError as error:
                self.note(f"ragged {key}", f"{key} in {self.store.where(table.file)} is left out: {error}.")
        lerobot_meta.check_columns(self, self._features, columns, table)
        if "task_index" not in columns:
            columns["task_index"] = np.full(len(rows), self._declared_task_index(episode))
        if self.tasks and set(columns["task_index"].ravel().tolist()) - self.tasks.keys():
            self.note(
                "undefined tasks",
                f"episode {episode} in {self.store.where(table.file)} has a task that meta/tasks does not list, as "
                "may happen when datasets are merged. Such rows have no task.",
            )
        return columns

    def read_frames(self, key: str, episode: int, rows: range) -> Iterator[np.ndarray]:
        if key in self._video_keys:
            frames = self._video(key, episode).decode(self._row_pts(key, episode)[rows.start : rows.stop])
        else:
            table, episode_rows = self._rows(episode)
            frames = self._table_images.read(table, key, episode_rows[rows.start : rows.stop], episode)
        for frame in frames:
            lerobot_meta.check_shape(self, key, self._features.get(key, {}), frame.shape)
            yield frame

    def files(self, episode: int, cameras: list[str]) -> dict[str, bool]:
        file_ids = [self._file_id(episode)]
        file_ids += [self._file_id(episode, key) for key in cameras if key in self._video_keys]
        return {self._path(file_id): file_id in self._paths for file_id in file_ids}

    def shared_files(self, key: str) -> list[str]:
        folders = self._table_images.folders
        image_files = self.store.files(folders[key]) if key in folders else []
        return [INFO, *self.store.files("meta/episodes"), *image_files]

    def check_frames(self, key: str, episode: int) -> None:
        if key not in self._video_keys:
            return
        video = self._video(key, episode)
        row_times = self._row_times(episode)
        segment = self._segment(key, episode)
        lerobot_meta.check_codec(self, key, self._features.get(key, {}), video.codec)
        if isinstance(segment, tuple):
            start_s, stop_s = segment
            n_frames = round((min(stop_s, video.end_s) - start_s) * video.fps)
        else:
            n_frames = len(segment) if segment else video.n_frames
        if n_frames == len(row_times):
            self._report_rule(matching.BY_ROW, video, row_times, n_frames)
        else:  # The header does not settle it, so demux the video.
            self._row_pts(key, episode)

    def _declared_task_index(self, episode: int) -> int:
        """Return the index of the task that the metadata gives an episode, or an index that no task has."""
        if declared := self._declared_tasks.get(episode):
            text = str(lerobot_meta.first_task(declared))
            matches = [index for index, task in self.tasks.items() if task == text]
        else:
            matches = list(self.tasks) if len(self.tasks) == 1 else []
        return matches[0] if matches else max(self.tasks, default=-1) + 1

    def _is_depth_map(self, key: str, episodes: list[int]) -> bool:
        if lerobot_meta.is_declared_depth(self._features.get(key, {})):
            return True
        # Opening a remote video may download it, for a camera that is not even selected.
        if key in self._video_keys and (isinstance(self.store, FolderStore) or "depth" in key.lower()):
            with suppress(InputError):  # The error is reported when the episode is read.
                for episode in episodes:
                    if self._file_id(episode, key) in self._paths:
                        return lerobot_meta.is_depth_format(self._video(key, episode).pix_fmt)
        return False

    def _find_image_columns(self, episodes: list[int]) -> tuple[Table | None, list[str]]:
        """Return the first readable table of `episodes`, and its columns that hold images."""
        table = None
        for episode in episodes:
            if self._file_id(episode) in self._paths:
                with suppress(InputError):  # The error is reported when the episode is read.
                    table, _ = self._rows(episode)
                    return table, [key for key in table.schema.names if self._table_images.is_camera(table, key)]
        return table, []

    def _is_numeric_column(self, table: Table, field: pa.Field) -> bool:
        dtype, _ = element_type(field.type)
        return (
            (pa.types.is_floating(dtype) or pa.types.is_integer(dtype) or pa.types.is_boolean(dtype))
            and not self._table_images.is_camera(table, field.name)
            and not field.name.startswith("__index_level")  # A pandas index.
            and not lerobot_meta.is_visual(self._features.get(field.name, {}))
        )

    def _find_files(self, name: str) -> dict[FileId, str]:
        """Return the files that match the template `name` of info.json or, if none do, the version's default one."""
        declared = str(self._info.get(name) or "")
        default = self.DEFAULT_TEMPLATES[name]
        self.store.check_inside(declared, f"{name} of {INFO}")
        for template in declared, default:
            folder = template.partition("/")[0] if "/" in template.partition("{")[0] else ""
            if template and (found := templates.find(template, self.store.files(folder))):
                if template != declared or templates.placeholders(template) - templates.placeholders(default):
                    self.note(
                        "templates",
                        f"{name} in {self.store.where(INFO)} does not follow {self.format}, but the files were found.",
                    )
                self._templates[name] = template
                return self._with_video_keys(found) if name == "video_path" else found
        self._templates[name] = declared or default
        return {}

    def _with_video_keys(self, videos: dict[FileId, str]) -> dict[FileId, str]:
        """Fill in the camera's key where the template spells out its only camera instead of having {video_key}."""
        declared = [key for key, feature in self._features.items() if feature.get("dtype") == "video"]
        if len(declared) != 1 and not all(file_id.video_key for file_id in videos):
            raise InputError(
                f"video_path in {self.store.where(INFO)} has no {{video_key}} to tell the cameras apart. Add it."
            )
        return {file_id._replace(video_key=file_id.video_key or declared[0]): path for file_id, path in videos.items()}

    def _path(self, file_id: FileId) -> str:
        """Return a file's path, or the path that it should have if it is missing."""
        template = self._templates["video_path" if file_id.video_key else "data_path"]
        return self._paths.get(file_id) or templates.fill(template, file_id)

    def _table(self, file_id: FileId) -> Table:
        return self._tables.get(file_id, lambda: Table(self.store, self._path(file_id)))

    def _video(self, key: str, episode: int) -> VideoFile:
        return self._open_video(self._file_id(episode, key))

    def _open_video(self, file_id: FileId) -> VideoFile:
        return self._videos.get(file_id, lambda: VideoFile(self.store, self._path(file_id)))

    def _row_times(self, episode: int) -> np.ndarray:
        """Return each row's time in seconds, from the best column that the table has."""
        table, rows = self._rows(episode)
        for key, units_per_second in ("timestamp", 1), ("frame_index", self.fps):
            if key in table.schema.names:
                with self.store.reading(table.file):
                    values = as_array(table.read([key], rows)[key]).reshape(len(rows))
                    return values.astype(np.float64) / units_per_second
        return np.arange(len(rows)) / self.fps

    def _row_pts(self, key: str, episode: int) -> np.ndarray:
        """Return the pts of each row's video frame."""
        return self._pts.get((key, episode), lambda: self._match_rows_to_frames(key, episode))

    def _match_rows_to_frames(self, key: str, episode: int) -> np.ndarray:
        video = self._video(key, episode)
        row_times = self._row_times(episode)
        segment = self._segment(key, episode)
        if isinstance(segment, tuple):
            tolerance = 0.5 / video.fps  # The declared times are rounded.
            pts = video.pts_between(segment[0] - tolerance, segment[1] - tolerance)
        else:
            pts = self._pts.get(video.file, lambda: video.pts_between(-math.inf, math.inf))
            pts = pts[segment.start : segment.stop] if segment else pts
        try:
            frame_indices, rule = matching.match((pts - pts[:1]) * video.time_base, row_times, self.fps)
        except ValueError as error:
            raise InputError(
                f"{self.store.where(video.file)} does not fit episode {episode}: {error}. It may be truncated. "
                "Restore it, or leave the episode out with --dataset.exclude_episodes."
            ) from error
        self._report_rule(rule, video, row_times, len(pts))
        return pts[frame_indices]

    def _report_rule(self, rule: str, video: VideoFile, row_times: np.ndarray, n_frames: int) -> None:
        self.frame_rules.add(rule)
        where = self.store.where(video.file)
        drift = np.abs(row_times - np.arange(len(row_times)) / self.fps).max()
        if rule == matching.BY_TIME:
            counts = f"{plural(n_frames, 'frame')} for {plural(len(row_times), 'row')}"
            self.note(rule, f"{where} has {counts}, so frames are matched by time.")
        elif drift > 0.5 / self.fps:
            self.note(
                rule,
                f"timestamps drift from the {self.fps:g} Hz grid, by {drift:.2f} s for {where}. It has one frame "
                "for each row, so frames are matched by row number.",
            )
