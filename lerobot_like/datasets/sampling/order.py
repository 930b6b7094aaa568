"""The samples in each step's global batch, as a function of the seed and the step alone."""

import numpy as np

from lerobot_like.datasets.sampling.windows import episode_of
from lerobot_like.utils import seeding

_MAX_STORED_PERMUTATION = 2**18  # Samples. Each worker has its own copy, so a longer one would cost too much memory.
_FEISTEL_ROUNDS = 6


class SampleOrder:
    """An endless sequence of shuffled epochs, cut into batches. A batch may span two epochs."""

    def __init__(self, n_rows: int, batch_size: int, seed: int) -> None:
        self._n_rows = n_rows
        self._batch_size = batch_size
        self._seed = seed
        self._epoch = -1
        self._shuffle_state: np.ndarray = np.empty(0)  # That epoch's permutation, or the keys to compute it from.

    def at(self, step: int) -> np.ndarray:
        """Return the sample indices of the global batch of `step`, which counts from 1."""
        return self.between((step - 1) * self._batch_size, step * self._batch_size)

    def between(self, start: int, stop: int) -> np.ndarray:
        """Return the sample indices at these positions of the endless sequence."""
        epochs, indices = np.divmod(np.arange(start, stop), self._n_rows)
        spanned_epochs = range(epochs[0], epochs[-1] + 1)
        return np.concatenate([self._shuffle(epoch, indices[epochs == epoch]) for epoch in spanned_epochs])

    def _shuffle(self, epoch: int, indices: np.ndarray) -> np.ndarray:
        stores_permutation = self._n_rows <= _MAX_STORED_PERMUTATION
        if epoch != self._epoch:
            generator = seeding.generator(self._seed, seeding.Stream.ORDER, epoch)
            if stores_permutation:
                self._shuffle_state = generator.permutation(self._n_rows)
            else:
                self._shuffle_state = generator.integers(2**63, size=_FEISTEL_ROUNDS)
            self._epoch = epoch
        if stores_permutation:
            return self._shuffle_state[indices]
        return feistel_permute(indices, self._n_rows, self._shuffle_state)


def rank_slice(batch_size: int, rank: int, world_size: int) -> slice:
    """Return a rank's positions in the global batch. The ranks' sizes differ by at most one."""
    return slice(rank * batch_size // world_size, (rank + 1) * batch_size // world_size)


def rank_sizes(batch_size: int, world_size: int) -> list[int]:
    """Return each rank's number of samples."""
    parts = (rank_slice(batch_size, rank, world_size) for rank in range(world_size))
    return [part.stop - part.start for part in parts]


def feistel_permute(indices: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    """Apply a pseudorandom permutation of range(size) without storing it: a Feistel network with cycle walking."""
    half_bits = ((size - 1).bit_length() + 1) // 2
    shift = np.uint64(half_bits)
    mask = np.uint64(2**half_bits - 1)
    values = indices.astype(np.uint64)
    pending = np.ones(len(indices), bool)
    while pending.any():
        left = values[pending] >> shift
        right = values[pending] & mask
        for key in keys.astype(np.uint64):
            mixed = (right ^ key) * np.uint64(0xBF58476D1CE4E5B9)  # SplitMix64's constants.
            mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0x94D049BB133111EB)
            left, right = right, left ^ ((mixed >> np.uint64(32)) & mask)
        values[pending] = (left << shift) | right
        pending = values >= size
    return values.astype(np.int64)


def rows_of_samples(samples: np.ndarray, sample_starts: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Map sample indices to rows. The two differ when an episode's last rows start no sample."""
    episodes = episode_of(samples, sample_starts)
    return samples - sample_starts[episodes] + starts[episodes]
