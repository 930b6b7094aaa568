"""Building an episode for the dataset writer. Its images are encoded as they arrive."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from lerobot_like.datasets import statistics
from lerobot_like.features import Arrays
from lerobot_like.utils.video import VideoEncoder

_STATS_STRIDE = 10  # One frame in so many counts towards the image statistics.


@dataclass
class Clip:
    """One camera's frames in one episode. `encoded` holds either one video or a PNG for each frame."""

    shape: tuple[int, ...]
    is_video: bool
    histogram: np.ndarray
    encoded: list[bytes] = field(default_factory=list)
    n_frames: int = 0


@dataclass
class Episode:
    """An encoded episode, ready to write. It is small enough to send between processes."""

    tasks: Sequence[str]  # One for each row.
    columns: Arrays
    clips: dict[str, Clip]

    def __len__(self) -> int:
        return len(self.tasks)

    @property
    def video_keys(self) -> list[str]:
        return [key for key, clip in self.clips.items() if clip.is_video]

    @property
    def n_bytes(self) -> int:
        image_bytes = sum(len(part) for clip in self.clips.values() for part in clip.encoded)
        return image_bytes + sum(values.nbytes for values in self.columns.values())


class EpisodeBuilder:
    """`task` is the episode's task, or one task for each row."""

    def __init__(self, task: str | Sequence[str], fps: float, use_videos: bool = True) -> None:
        self._task = task
        self._fps = fps
        self._use_videos = use_videos
        self._columns: dict[str, list[np.ndarray]] = {}
        self._clips: dict[str, Clip] = {}
        self._encoders: dict[str, VideoEncoder] = {}

    def add(self, row: Arrays) -> None:
        """Append a row. A uint8 value with three dimensions is taken to be an image."""
        for key, value in row.items():
            if value.dtype == np.uint8 and value.ndim == 3:
                self.add_image(key, value)
            else:
                self._columns.setdefault(key, []).append(value)

    def add_image(self, key: str, image: np.ndarray) -> None:
        if key not in self._clips:
            self._clips[key] = Clip(image.shape, self._use_videos, statistics.colour_histogram([]))
            if self._use_videos:
                self._encoders[key] = VideoEncoder.for_dataset(self._fps)
        clip = self._clips[key]
        if self._use_videos:
            self._encoders[key].add(image)
        else:
            png = io.BytesIO()
            Image.fromarray(image).save(png, "PNG")
            clip.encoded.append(png.getvalue())
        if clip.n_frames % _STATS_STRIDE == 0:
            clip.histogram += statistics.colour_histogram([image])
        clip.n_frames += 1

    def finish(self, extra_columns: Arrays | None = None) -> Episode:
        """Return the episode, with any `extra_columns` that were not added row by row."""
        columns = {key: np.stack(values) for key, values in self._columns.items()} | (extra_columns or {})
        for key, encoder in self._encoders.items():
            self._clips[key].encoded = [encoder.finish()]
        tasks = self._task
        if isinstance(tasks, str):
            length = len(next(iter(columns.values())))
            tasks = [tasks] * length
        return Episode(tasks, columns, self._clips)
