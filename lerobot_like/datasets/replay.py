"""A policy's own latest episodes, cut into samples as a dataset's are."""

from collections.abc import Mapping

import numpy as np
import torch

from lerobot_like.datasets.windows import window_rows
from lerobot_like.features import ACTION, REWARD, TERMINAL, Arrays, Batch, Windows, pad_key

_STEP_KEYS = (ACTION, REWARD, TERMINAL)
_LENGTHS = "episode_rows"


class ReplayBuffer:
    """A ring of at most `capacity` rows, from which the oldest whole episodes drop out.

    An episode of n steps has n + 1 rows. The last holds the final observation alone, so that the step into it can
    be learnt from. Rows count from the oldest that is kept. Pictures are (height, width, 3) uint8.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._columns: Arrays = {}
        self._starts = np.zeros(1, np.int64)
        self._oldest_place = 0

    @property
    def n_steps(self) -> int:
        return int(self._starts[-1]) - (len(self._starts) - 1)

    def add(self, episode: Mapping[str, np.ndarray]) -> None:
        """Every column has n + 1 rows. The last action and reward are never read unmasked."""
        n_rows = len(episode[ACTION])
        if n_rows > self._capacity:
            raise ValueError(f"an episode of {n_rows} rows does not fit in {self._capacity}")
        kept = self._starts[self._starts >= self._starts[-1] + n_rows - self._capacity]
        self._oldest_place = (self._oldest_place + int(kept[0])) % self._capacity
        self._starts = np.append(kept, kept[-1] + n_rows) - kept[0]
        places = self._places(np.arange(*self._starts[-2:]))
        for key, values in episode.items():
            if key not in self._columns:  # Pages of zeros take no memory until they are written.
                self._columns[key] = np.zeros((self._capacity, *values.shape[1:]), values.dtype)
            self._columns[key][places] = values

    def rows_of(self, steps: np.ndarray) -> np.ndarray:
        """The rows where steps 0 to `n_steps` - 1 begin."""
        first_steps = self._starts - np.arange(len(self._starts))
        return steps + np.searchsorted(first_steps, steps, side="right") - 1

    def read(self, rows: np.ndarray, windows: Windows) -> Batch:
        batch = {}
        for key, offsets in windows.items():
            wanted = rows
            if offsets is not None:
                wanted, padding = self._window(key, rows, offsets)
                batch[pad_key(key)] = torch.from_numpy(padding)
            values = torch.from_numpy(self._columns[key][self._places(wanted)])
            batch[key] = values.movedim(-1, -3) if values.dtype == torch.uint8 else values
        return batch

    def count_unpadded(self, key: str, rows: np.ndarray, offsets: range) -> int:
        return int(np.count_nonzero(~self._window(key, rows, offsets)[1]))

    def column(self, key: str) -> np.ndarray:
        return self._columns[key][self._places(np.arange(self._starts[-1]))]

    def state(self) -> Batch:
        columns = {key: self.column(key) for key in self._columns} | {_LENGTHS: np.diff(self._starts)}
        return {key: torch.from_numpy(values) for key, values in columns.items()}

    def restore(self, state: Batch) -> None:
        pieces = {key: values.split(state[_LENGTHS].tolist()) for key, values in state.items() if key != _LENGTHS}
        for index in range(len(state[_LENGTHS])):
            self.add({key: episodes[index].numpy() for key, episodes in pieces.items()})

    def _window(self, key: str, rows: np.ndarray, offsets: range) -> tuple[np.ndarray, np.ndarray]:
        wanted, padding = window_rows(rows, offsets, self._starts)
        if key not in _STEP_KEYS:
            return wanted, padding
        is_final = wanted + 1 == self._starts[np.searchsorted(self._starts, rows, side="right"), None]
        return wanted - is_final, padding | is_final

    def _places(self, rows: np.ndarray) -> np.ndarray:
        return (rows + self._oldest_place) % self._capacity
