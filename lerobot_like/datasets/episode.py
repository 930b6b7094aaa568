"""An episode on its way to a dataset, with its pictures encoded as they arrive."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from lerobot_like.datasets import statistics
from lerobot_like.features import Arrays
from lerobot_like.video import VideoEncoder

_FRAMES_PER_STATS_SAMPLE = 10


@dataclass
class Clip:
    """One episode of one camera: a video, or else a PNG for each row."""

    shape: tuple[int, ...]
    is_video: bool
    colour_counts: np.ndarray
    encoded: list[bytes] = field(default_factory=list)
    n_frames: int = 0


@dataclass
class Episode:
    """Encoded and ready to write. It is small enough to send between processes."""

    tasks: Sequence[str]  # One for each row.
    columns: Arrays
    clips: dict[str, Clip]

    def __len__(self) -> int:
        return len(self.tasks)


class EpisodeBuilder:
    def __init__(self, task: str | Sequence[str], fps: float, use_videos: bool = True) -> None:
        self._task, self._fps, self._use_videos = task, fps, use_videos
        self._columns: dict[str, list[np.ndarray]] = {}
        self._clips: dict[str, Clip] = {}
        self._encoders: dict[str, VideoEncoder] = {}

    def add(self, row: Arrays) -> None:
        """A uint8 value with three axes is a picture."""
        for key, value in row.items():
            if value.dtype == np.uint8 and value.ndim == 3:
                self.add_picture(key, value)
            else:
                self._columns.setdefault(key, []).append(value)

    def add_picture(self, key: str, picture: np.ndarray) -> None:
        if key not in self._clips:
            self._clips[key] = Clip(picture.shape, self._use_videos, statistics.colour_counts([]))
            if self._use_videos:
                self._encoders[key] = VideoEncoder.for_dataset(self._fps)
        clip = self._clips[key]
        if self._use_videos:
            self._encoders[key].add(picture)
        else:
            Image.fromarray(picture).save(png := io.BytesIO(), "PNG")
            clip.encoded.append(png.getvalue())
        if clip.n_frames % _FRAMES_PER_STATS_SAMPLE == 0:
            clip.colour_counts += statistics.colour_counts([picture])
        clip.n_frames += 1

    def finish(self, whole_columns: Arrays | None = None) -> Episode:
        columns = {key: np.stack(values) for key, values in self._columns.items()} | (whole_columns or {})
        for key, encoder in self._encoders.items():
            self._clips[key].encoded = [encoder.finish()]
        tasks = [self._task] * len(next(iter(columns.values()))) if isinstance(self._task, str) else self._task
        return Episode(tasks, columns, self._clips)
