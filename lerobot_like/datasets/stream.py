"""A streaming dataset, which holds only the current shuffle buffer in memory."""

import dataclasses
import hashlib
from collections.abc import Iterable

import numpy as np

from lerobot_like.datasets import mixing
from lerobot_like.datasets.dataset import Dataset, Rows, non_finite_error
from lerobot_like.datasets.frames import Frames
from lerobot_like.datasets.io.lru_cache import LRUCache
from lerobot_like.datasets.sampling.stream_order import EPISODES_PER_GROUP
from lerobot_like.datasets.sampling.windows import episode_of, window_rows
from lerobot_like.datasets.selection import evenly_spaced
from lerobot_like.datasets.signature import Signature
from lerobot_like.datasets.source import Source
from lerobot_like.errors import InputError
from lerobot_like.features import KNOWN_TASK, TASK_EMBEDDING, Stats, Windows
from lerobot_like.utils.console import log

MAX_SAMPLED_EPISODES = 200


class Stream(Rows):
    """Takes its features and statistics from an evenly spaced subset. Other episodes are checked when they are read."""

    def __init__(self, source: Source, episodes: list[int]) -> None:
        super().__init__(source)
        self.episodes = episodes
        self.starts = np.cumsum([0, *map(source.length, episodes)])
        # A weight can make a small dataset matter, so each one must then be in the subset.
        subset = from_each_dataset(source, episodes) if source.config.weights else None
        self.subset = Dataset(source, subset or evenly_spaced(episodes, MAX_SAMPLED_EPISODES))
        self.keys = self.subset.keys
        self.features = self.subset.features
        self._buffer: dict[str, tuple[np.ndarray, np.ndarray]] = {}  # Key -> sorted rows, and their values.
        self._episode_columns = LRUCache(2 * EPISODES_PER_GROUP)

    def hold(self, rows: np.ndarray, windows: Windows) -> None:
        """Replace the buffer's contents with everything that the samples at `rows` need."""
        self._buffer = {}
        for asked, offsets in windows.items():
            key = "task_index" if asked in (TASK_EMBEDDING, KNOWN_TASK) else asked
            needed = np.unique(rows if offsets is None else window_rows(rows, offsets, self.starts)[0])
            if key in self.source.camera_keys:
                self._buffer[key] = needed, Frames(self.source, key, self.episodes, self.starts).read(needed)
            elif key in self.keys:
                positions = episode_of(needed, self.starts)
                values = [
                    self._read_column(key, position, needed[positions == position])
                    for position in np.unique(positions).tolist()
                ]
                self._buffer[key] = needed, np.concatenate(values)

    @property
    def is_sampled(self) -> bool:
        return len(self.subset.episodes) < len(self.episodes)

    def first_episodes_of_tasks(self) -> dict[int, int]:
        return self.subset.first_episodes_of_tasks()

    def stats(self, keys: Iterable[str], use_imagenet_stats: bool) -> Stats:
        if self.is_sampled:
            log.info(f"statistics come from {len(self.subset.episodes)} evenly spaced episodes")
        return self.subset.stats(keys, use_imagenet_stats)

    def check_finite(self, keys: Iterable[str]) -> None:
        self.subset.check_finite(keys)

    def fingerprint(self) -> str:
        content = self.starts.astype("<i8").tobytes() + self.subset.fingerprint().encode()
        return hashlib.sha256(content).hexdigest()[:16]

    def signature(self) -> Signature:
        return dataclasses.replace(self.subset.signature(), n_episodes=len(self.episodes), n_frames=len(self))

    def _load(self, key: str, rows: np.ndarray) -> np.ndarray:
        buffered_rows, values = self._buffer[key]
        return values[np.searchsorted(buffered_rows, rows)]

    def _read_column(self, key: str, position: int, rows: np.ndarray) -> np.ndarray:
        episode = self.episodes[position]
        column = self._episode_columns.get(episode, lambda: self.source.columns(episode)).get(key)
        if column is None or (key in self.features and column.shape[1:] != self.features[key].shape):
            raise InputError(
                f"{self.source.where(episode)} lacks {key}, or has it in another shape than the other episodes. "
                f"Leave the episode out with {self.source.exclusion_flag([episode])}."
            )
        bad_entries = np.argwhere(~np.isfinite(column))
        if len(bad_entries):
            raise non_finite_error(self.source, key, episode, bad_entries[0, 0])
        return column[rows - self.starts[position]]


def from_each_dataset(source: Source, episodes: list[int]) -> list[int]:
    """Return a subset of `episodes` that is small enough to hold in memory, and in which each dataset has a part."""
    groups = source.by_dataset(episodes)
    counts = mixing.share_out(MAX_SAMPLED_EPISODES, list(map(len, groups)))
    return [episode for group, count in zip(groups, counts, strict=True) for episode in evenly_spaced(group, count)]
