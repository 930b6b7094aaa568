"""Reading samples from concatenated episodes.

A window is the range of offsets, from a sample's own row, at which a key is read: LeRobot's delta indices.
`starts` has each episode's first row, and then the number of rows.
"""

import abc

import numpy as np
import torch

from lerobot_like.features import Batch, Windows, pad_key


def episode_of(rows: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return the index into `starts` of the episode that holds each row."""
    return np.searchsorted(starts, rows, side="right") - 1


def window_rows(rows: np.ndarray, offsets: range, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows at `offsets` from each of `rows`, and their padding mask, both (len(rows), len(offsets)).

    A row outside the episode is replaced by the episode's first or last row, and is true in the mask.
    """
    episodes = episode_of(rows, starts)
    unclipped = rows[:, None] + np.arange(offsets.start, offsets.stop, offsets.step)
    clipped = np.clip(unclipped, starts[episodes, None], starts[episodes + 1, None] - 1)
    return clipped, clipped != unclipped


class WindowReader(abc.ABC):
    """The base of everything that batches are read from: datasets, streams and the replay buffer."""

    starts: np.ndarray

    def read(self, rows: np.ndarray, windows: Windows) -> Batch:
        """Return one sample for each row. A key with a window has shape (batch, time, ...) and a padding mask."""
        batch = {}
        for key, offsets in windows.items():
            key_rows = rows
            if offsets is not None:
                key_rows, is_pad = self._window(key, rows, offsets)
                batch[pad_key(key)] = torch.from_numpy(is_pad)
            values = self._values(key, key_rows)
            batch[key] = torch.from_numpy(values)
            if self._is_image(key, values):  # This is a view: the memory stays channels-last, which suits convolutions.
                batch[key] = batch[key].movedim(-1, -3)
        return batch

    def count_unpadded(self, key: str, rows: np.ndarray, offsets: range) -> int:
        """Count the steps in `key`'s windows that are not padding, without reading any values."""
        _, is_pad = self._window(key, rows, offsets)
        return int(np.count_nonzero(~is_pad))

    def _window(self, key: str, rows: np.ndarray, offsets: range) -> tuple[np.ndarray, np.ndarray]:
        return window_rows(rows, offsets, self.starts)

    def _is_image(self, key: str, values: np.ndarray) -> bool:
        return values.dtype == np.uint8

    @abc.abstractmethod
    def _values(self, key: str, rows: np.ndarray) -> np.ndarray:
        """Return the values of `key` at `rows`, shape (*rows.shape, ...). Images are channels-last."""
