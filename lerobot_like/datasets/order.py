"""Which rows form each step's global batch: a function of the seed and the step alone."""

import numpy as np

from lerobot_like import seeding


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
        return np.concatenate([self._shuffled(epoch)[places[epochs == epoch]] for epoch in passes])

    def _shuffled(self, epoch: int) -> np.ndarray:
        if self._latest[0] != epoch:
            generator = seeding.generator(self._seed, seeding.Stream.ORDER, epoch)
            self._latest = epoch, generator.permutation(self._n_rows)
        return self._latest[1]
