"""A custom dataset format: a folder with one .npz file for each episode, under LeRobot's keys."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lerobot_like.extend import ACTION, Reader, open_store


def open_npz(location: Path | str, fps: float | None) -> Reader | None:
    """Return a reader, or None if `location` is in another format."""
    return NpzReader(location, fps) if isinstance(location, Path) and any(location.glob("*.npz")) else None


class NpzReader(Reader):
    format = "npz"

    def __init__(self, folder: Path, fps: float | None) -> None:
        super().__init__(open_store(folder))
        self.names = [name for name in self.store.files() if name.endswith(".npz")]
        self.fps = fps or 30
        self.episodes = list(range(len(self.names)))

    def cameras(self, episodes: list[int]) -> list[str]:
        return [key for key, values in self.load(episodes[0]).items() if values.ndim == 4]

    def length(self, episode: int) -> int:
        return len(self.load(episode)[ACTION])

    def read_columns(self, episode: int) -> dict[str, np.ndarray]:
        return {key: values for key, values in self.load(episode).items() if values.ndim < 4}

    def read_frames(self, key: str, episode: int, rows: range) -> Iterator[np.ndarray]:
        yield from self.load(episode)[key][rows.start : rows.stop]

    def files(self, episode: int, cameras: list[str]) -> dict[str, bool]:
        return {self.names[episode]: True}

    def load(self, episode: int) -> dict[str, np.ndarray]:
        with self.store.open(self.names[episode]) as file, self.store.reading(self.names[episode]):
            return dict(np.load(file))
