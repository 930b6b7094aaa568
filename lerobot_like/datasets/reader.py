"""What a dataset format has to offer. Everything else is built on this."""

import abc
from collections.abc import Iterator

import numpy as np

from lerobot_like import console
from lerobot_like.datasets.store import Store
from lerobot_like.features import Arrays


class Reader(abc.ABC):
    """Episodes go by their number in the dataset, and rows count from 0 in each. Readers can be pickled.

    What is wrong but can be read right gets a `note`. What cannot raises an InputError that names the file.
    """

    format: str
    fps: float
    episodes: list[int]  # All that it should have, in order.

    def __init__(self, store: Store) -> None:
        self.store = store
        self.tasks: dict[int, str] = {}
        self.column_names: dict[str, list[str]] = {}
        self.robot_type: str | None = None
        self.frame_rules: set[str] = set()  # How rows have been matched to video frames.
        self.notes: dict[str, str] = {}

    @abc.abstractmethod
    def cameras(self, episodes: list[int]) -> list[str]:
        """Their keys. Any of `episodes` may be looked into."""

    @abc.abstractmethod
    def length(self, episode: int) -> int: ...

    @abc.abstractmethod
    def read_columns(self, episode: int) -> Arrays:
        """Every numeric column."""

    @abc.abstractmethod
    def read_frames(self, key: str, episode: int, rows: range) -> Iterator[np.ndarray]:
        """A camera's (height, width, 3) uint8 pictures for consecutive rows."""

    @abc.abstractmethod
    def files(self, episode: int, cameras: list[str]) -> dict[str, bool]:
        """The files that hold an episode, and whether each is there."""

    def shared_files(self, key: str) -> list[str]:
        """Any others that decide a camera's pictures."""
        return []

    def check_frames(self, key: str, episode: int) -> None:  # noqa: B027
        """Find what faults can be found without decoding."""

    def note(self, kind: str, message: str) -> None:
        """Warn once of each kind."""
        if kind not in self.notes:
            self.notes[kind] = message
            console.warn(message)
