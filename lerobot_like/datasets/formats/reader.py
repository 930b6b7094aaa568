"""The interface that each dataset format implements."""

import abc
from collections.abc import Iterator

import numpy as np

from lerobot_like.datasets.io.store import Store
from lerobot_like.features import Arrays
from lerobot_like.utils.console import log


class Reader(abc.ABC):
    """Reads one dataset. Episodes are identified by their index in it, and rows count from 0 in each episode.

    A reader must be picklable. It calls `note` for a defect that it can read past correctly, and raises an InputError
    that names the file for one that it cannot.
    """

    format: str
    fps: float
    episodes: list[int]  # In order, including any whose files are missing.
    is_legacy = False  # Whether to find the cameras and columns that a run from before `trained_on` was given.

    def __init__(self, store: Store) -> None:
        self.store = store
        self.tasks: dict[int, str] = {}
        self.column_names: dict[str, list[str]] = {}
        self.robot_type: str | None = None
        self.frame_rules: set[str] = set()  # The rules used so far to match rows to video frames.
        self.notes: dict[str, str] = {}

    @abc.abstractmethod
    def cameras(self, episodes: list[int]) -> list[str]:
        """Return the camera keys. The reader may open any of `episodes` to find them."""

    @abc.abstractmethod
    def length(self, episode: int) -> int:
        """Return the number of rows in an episode."""

    @abc.abstractmethod
    def read_columns(self, episode: int) -> Arrays:
        """Return all numeric columns of an episode."""

    @abc.abstractmethod
    def read_frames(self, key: str, episode: int, rows: range) -> Iterator[np.ndarray]:
        """Yield a camera's frames for consecutive rows, as (height, width, 3) uint8."""

    @abc.abstractmethod
    def files(self, episode: int, cameras: list[str]) -> dict[str, bool]:
        """Return the files that hold an episode, and whether each exists."""

    def shared_files(self, key: str) -> list[str]:
        """Return any other files that a camera's frames depend on. A change to one invalidates the frame cache."""
        return []

    def check_frames(self, key: str, episode: int) -> None:  # noqa: B027
        """Check a camera's frames as far as is possible without decoding them."""

    def note(self, kind: str, message: str) -> None:
        """Log a warning, once for each `kind`."""
        if kind not in self.notes:
            self.notes[kind] = message
            log.warning(message)
