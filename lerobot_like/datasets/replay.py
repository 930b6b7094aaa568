"""The replay buffer of online training."""

from collections.abc import Mapping

import numpy as np
import torch

from lerobot_like.datasets.sampling.windows import WindowReader, episode_of
from lerobot_like.features import ACTION, REWARD, TERMINAL, Arrays, Batch

_TRANSITION_KEYS = (ACTION, REWARD, TERMINAL)  # An episode's final row has no values for these.
_LENGTHS = "episode_rows"


class ReplayBuffer(WindowReader):
    """A ring buffer of at most `capacity` rows, which evicts the oldest episodes first and never keeps part of one.

    An episode of n steps has n + 1 rows. The last holds only the final observation, so that the last transition can
    be trained on. Row 0 is the oldest row in the buffer. Images are stored as (height, width, 3) uint8.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._columns: Arrays = {}
        self.starts = np.zeros(1, np.int64)
        self._head = 0  # The index of row 0 in the ring.

    @property
    def n_steps(self) -> int:
        n_episodes = len(self.starts) - 1
        return int(self.starts[-1]) - n_episodes

    def add(self, episode: Mapping[str, np.ndarray]) -> None:
        """Append an episode whose columns all have n + 1 rows. Its last action and reward are always masked."""
        n_rows = len(episode[ACTION])
        if n_rows > self._capacity:
            raise ValueError(f"an episode of {n_rows} rows does not fit in a buffer of {self._capacity}")
        kept = self.starts[self.starts >= self.starts[-1] + n_rows - self._capacity]
        self._head = (self._head + int(kept[0])) % self._capacity
        self.starts = np.append(kept, kept[-1] + n_rows) - kept[0]
        indices = self._ring_indices(np.arange(self.starts[-2], self.starts[-1]))
        for key, values in episode.items():
            if key not in self._columns:  # Zeroed pages take no memory until they are written.
                self._columns[key] = np.zeros((self._capacity, *values.shape[1:]), values.dtype)
            self._columns[key][indices] = values

    def rows_of(self, steps: np.ndarray) -> np.ndarray:
        """Map transition indices, from 0 to `n_steps` - 1, to rows. No episode's final row is among the results."""
        first_steps = self.starts - np.arange(len(self.starts))
        return steps + episode_of(steps, first_steps)

    def column(self, key: str) -> np.ndarray:
        """Return every row of `key`, oldest first."""
        return self._values(key, np.arange(self.starts[-1]))

    def state(self) -> Batch:
        columns = {key: self.column(key) for key in self._columns} | {_LENGTHS: np.diff(self.starts)}
        return {key: torch.from_numpy(values) for key, values in columns.items()}

    def restore(self, state: Batch) -> None:
        lengths = state[_LENGTHS].tolist()
        columns = {key: values.split(lengths) for key, values in state.items() if key != _LENGTHS}
        for index in range(len(lengths)):
            self.add({key: episodes[index].numpy() for key, episodes in columns.items()})

    def _window(self, key: str, rows: np.ndarray, offsets: range) -> tuple[np.ndarray, np.ndarray]:
        window, is_pad = super()._window(key, rows, offsets)
        if key not in _TRANSITION_KEYS:
            return window, is_pad
        final_rows = self.starts[episode_of(rows, self.starts) + 1] - 1
        is_final = window == final_rows[:, None]
        return window - is_final, is_pad | is_final

    def _values(self, key: str, rows: np.ndarray) -> np.ndarray:
        return self._columns[key][self._ring_indices(rows)]

    def _ring_indices(self, rows: np.ndarray) -> np.ndarray:
        return (rows + self._head) % self._capacity
