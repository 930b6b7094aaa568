"""Which rows form each step's global batch: a function of the seed and the step alone."""

import numpy as np

from lerobot_like import seeding

_MOST_TABULATED = 2**18  # Rows. Beyond that, each worker's copy of a shuffled list would start to weigh.
_ROUNDS = 6


class SampleOrder:
    """An endless chain of shuffled passes over the rows, cut into batches. A batch may span two passes."""

    def __init__(self, n_rows: int, batch_size: int, seed: int) -> None:
        self._n_rows, self._batch_size, self._seed = n_rows, batch_size, seed
        self._latest: tuple[int, np.ndarray] = (-1, np.empty(0))

    def at(self, step: int) -> np.ndarray:
        """Steps count from 1."""
        positions = np.arange((step - 1) * self._batch_size, step * self._batch_size)
        epochs, places = np.divmod(positions, self._n_rows)
        passes = range(epochs[0], epochs[-1] + 1)
        return np.concatenate([self._shuffled(epoch, places[epochs == epoch]) for epoch in passes])

    def _shuffled(self, epoch: int, places: np.ndarray) -> np.ndarray:
        is_tabulated = self._n_rows <= _MOST_TABULATED
        if self._latest[0] != epoch:
            generator = seeding.generator(self._seed, seeding.Stream.ORDER, epoch)
            keys = generator.permutation(self._n_rows) if is_tabulated else generator.integers(2**63, size=_ROUNDS)
            self._latest = epoch, keys
        return self._latest[1][places] if is_tabulated else permuted(places, self._n_rows, self._latest[1])


def permuted(places: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    """Where a shuffle of range(size) sends `places`, with no table: a Feistel network, run until it lands inside."""
    bits = ((size - 1).bit_length() + 1) // 2
    half, mask = np.uint64(bits), np.uint64(2**bits - 1)
    values, outside = places.astype(np.uint64), np.ones(len(places), bool)
    while outside.any():
        left, right = values[outside] >> half, values[outside] & mask
        for key in keys.astype(np.uint64):
            mixed = (right ^ key) * np.uint64(0xBF58476D1CE4E5B9)  # SplitMix64's constants.
            mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0x94D049BB133111EB)
            left, right = right, left ^ (mixed >> np.uint64(32)) & mask
        values[outside] = left << half | right
        outside = values >= size
    return values.astype(np.int64)


def rows_of_samples(samples: np.ndarray, sample_starts: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """From numbers that count only the rows that start a sample, to those that count all rows."""
    slots = np.searchsorted(sample_starts, samples, side="right") - 1
    return samples - sample_starts[slots] + starts[slots]
