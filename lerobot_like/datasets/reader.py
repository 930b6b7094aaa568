"""What a dataset format has to offer. Everything else is built on this."""

import abc
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lerobot_like.features import Arrays


class Reader(abc.ABC):
    """Episodes go by their number in the dataset, and rows count from 0 in each. Readers can be pickled."""

    root: Path
    fps: float
    tasks: dict[int, str]
    lengths: dict[int, int]  # Rows in each episode.
    camera_keys: list[str]

    @abc.abstractmethod
    def read_columns(self, episodes: list[int]) -> Arrays:
        """Every numeric column, over these episodes one after the other."""

    @abc.abstractmethod
    def read_frames(self, key: str, episode: int, rows: range) -> Iterator[np.ndarray]:
        """A camera's (height, width, 3) uint8 pictures for consecutive rows."""

    @abc.abstractmethod
    def frame_sources(self, key: str, episode: int) -> list[Path]:
        """The files that decide an episode's pictures. If one changes, so may they."""
