"""A dataset that is never held whole: only the block of samples that is being served is in memory."""

import dataclasses
import hashlib
from collections.abc import Iterable

import numpy as np

from lerobot_like import console
from lerobot_like.datasets.dataset import Dataset, Rows, not_finite
from lerobot_like.datasets.frames import Frames
from lerobot_like.datasets.memo import Memo
from lerobot_like.datasets.signature import Signature
from lerobot_like.datasets.source import Source
from lerobot_like.datasets.stream_order import EPISODES_IN_A_GROUP
from lerobot_like.datasets.windows import window_rows
from lerobot_like.errors import InputError
from lerobot_like.features import Stats, Windows

EPISODES_LOOKED_AT = 200


class Stream(Rows):
    """Its features and statistics come from evenly spaced episodes. The others are checked when they are reached."""

    def __init__(self, source: Source, episodes: list[int]) -> None:
        super().__init__(source)
        self.episodes = episodes
        self.starts = np.cumsum([0, *map(source.length, episodes)])
        self._sample = Dataset(source, spread(episodes, EPISODES_LOOKED_AT))
        self.keys, self.features = self._sample.keys, self._sample.features
        self._held: dict[str, tuple[np.ndarray, np.ndarray]] = {}  # For each key: rising rows, and their values.
        self._columns = Memo(2 * EPISODES_IN_A_GROUP)

    def hold(self, rows: np.ndarray, windows: Windows) -> None:
        """Load all that the samples at `rows` need, in place of what was held."""
        self._held = {}
        for key, offsets in windows.items():
            wanted = np.unique(rows if offsets is None else window_rows(rows, offsets, self.starts)[0])
            if key in self.source.camera_keys:
                self._held[key] = wanted, Frames(self.source, key, self.episodes, self.starts).read(wanted)
            elif key in self.keys:
                slots = np.searchsorted(self.starts, wanted, side="right") - 1
                pieces = [self._column(key, slot, wanted[slots == slot]) for slot in np.unique(slots).tolist()]
                self._held[key] = wanted, np.concatenate(pieces)

    def stats(self, keys: Iterable[str], use_imagenet_stats: bool) -> Stats:
        if len(self._sample.episodes) < len(self.episodes):
            console.say(f"statistics come from {len(self._sample.episodes)} evenly spaced episodes")
        return self._sample.stats(keys, use_imagenet_stats)

    def check_finite(self, keys: Iterable[str]) -> None:
        self._sample.check_finite(keys)

    def fingerprint(self) -> str:
        return hashlib.sha256(self.starts.astype("<i8").tobytes() + self._sample.fingerprint().encode()).hexdigest()[
            :16
        ]

    def signature(self) -> Signature:
        return dataclasses.replace(self._sample.signature(), n_episodes=len(self.episodes), n_frames=len(self))

    def _values(self, key: str, rows: np.ndarray) -> np.ndarray:
        held_rows, values = self._held[key]
        return values[np.searchsorted(held_rows, rows)]

    def _column(self, key: str, slot: int, rows: np.ndarray) -> np.ndarray:
        episode = self.episodes[slot]
        column = self._columns.get(episode, lambda: self.source.columns(episode)).get(key)
        if column is None or (key in self.features and column.shape[1:] != self.features[key].shape):
            raise InputError(f"{self.source.where(episode)} lacks {key}, or has it in another size. Leave it out.")
        if len(broken := np.argwhere(~np.isfinite(column))):
            raise not_finite(self.source, key, episode, broken[0, 0])
        return column[rows - self.starts[slot]]


def spread(items: list[int], most: int) -> list[int]:
    return [items[index] for index in np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)]
