"""The sample order of a streaming dataset.

It is a function of the seed, the step and the numbers of ranks and workers, so resuming needs no saved position.
Each epoch shuffles the episodes, splits them into groups, and shuffles short runs of consecutive samples within each
group. That sequence is split into shards of as many batches, one for each worker of each rank. A worker loads its shard
one block at a time, and serves each block in shuffled order. So reads are mostly sequential, and touch few episodes.
"""

import functools

import numpy as np

from lerobot_like.datasets.io.lru_cache import LRUCache
from lerobot_like.datasets.sampling.order import rank_sizes
from lerobot_like.errors import InputError
from lerobot_like.utils import seeding
from lerobot_like.utils.text import plural

EPISODES_PER_GROUP = 32
_RUN_LENGTH = 16  # Samples.
_EPISODE_SHUFFLE, _RUN_SHUFFLE, _BLOCK_SHUFFLE = range(3)  # Each has a random stream of its own.


class StreamOrder:
    """`counts` has the number of samples in each episode. A rank's workers serve the steps round-robin."""

    def __init__(
        self, counts: np.ndarray, batch_size: int, seed: int, world_size: int, n_workers: int, buffer_size: int
    ) -> None:
        self._seed = seed
        self._n_workers = n_workers
        self._rank_sizes = rank_sizes(batch_size, world_size)
        # The remainder, less than one batch for each worker, is dropped. Each epoch drops different samples.
        self._batches_per_shard = int(counts.sum()) // (batch_size * n_workers)
        if not self._batches_per_shard:
            raise InputError(
                f"the dataset has {plural(int(counts.sum()), 'sample')}, but streaming with "
                f"{plural(n_workers, 'worker')} needs a batch of {batch_size} for each. Drop --dataset.streaming."
            )
        self.steps_per_block = max(1, buffer_size // max(self._rank_sizes))
        self._runs = ShuffledRuns(counts, seed, EPISODES_PER_GROUP, n_cached_groups=2 * world_size)
        self._blocks = LRUCache(world_size)

    def at(self, step: int) -> np.ndarray:
        """Return the sample indices of the global batch of `step`, in rank order."""
        _, _, batch = self._position(step)
        blocks = [self.block(step, rank).reshape(-1, size) for rank, size in enumerate(self._rank_sizes)]
        return np.concatenate([block[batch % self.steps_per_block] for block in blocks])

    def block(self, step: int, rank: int) -> np.ndarray:
        """Return the shuffle buffer of the worker that serves `step` on `rank`, in the order that it is served."""
        epoch, worker, batch = self._position(step)
        key = epoch, rank, worker, batch - batch % self.steps_per_block
        return self._blocks.get(key, lambda: self._make_block(*key))

    def _position(self, step: int) -> tuple[int, int, int]:
        """Return the epoch of `step`, the worker that serves it, and the batch's index in that worker's shard."""
        batches_served, worker = divmod(step - 1, self._n_workers)
        epoch, batch = divmod(batches_served, self._batches_per_shard)
        return epoch, worker, batch

    def _make_block(self, epoch: int, rank: int, worker: int, first_batch: int) -> np.ndarray:
        n_batches = min(self.steps_per_block, self._batches_per_shard - first_batch)
        size = self._rank_sizes[rank]
        shard_start = (sum(self._rank_sizes[:rank]) * self._n_workers + worker * size) * self._batches_per_shard
        start = shard_start + first_batch * size
        samples = self._runs.in_epoch(epoch, start, start + n_batches * size)
        return _generator(self._seed, epoch, _BLOCK_SHUFFLE, start).permutation(samples)


class ShuffledRuns:
    """The epochs' sequences of samples, before they are split into shards and blocks."""

    def __init__(self, counts: np.ndarray, seed: int, group_size: int, n_cached_groups: int = 2) -> None:
        self._counts = counts
        self._seed = seed
        self._group_size = group_size
        self._first_samples = np.cumsum(counts) - counts
        self._n_samples = int(counts.sum())
        self._epochs = LRUCache(2)
        self._groups = LRUCache(n_cached_groups)

    def between(self, start: int, stop: int) -> np.ndarray:
        """Return the samples at these positions of all the epochs, one after another."""
        size = self._n_samples
        pieces = [
            self.in_epoch(epoch, max(0, start - epoch * size), min(size, stop - epoch * size))
            for epoch in range(start // size, (stop - 1) // size + 1)
        ]
        return np.concatenate(pieces)

    def in_epoch(self, epoch: int, start: int, stop: int) -> np.ndarray:
        episodes, group_starts = self._epochs.get(epoch, lambda: self._make_epoch(epoch))
        first, last = (np.searchsorted(group_starts, [start, stop - 1], side="right") - 1).tolist()
        groups = [
            self._groups.get((epoch, group), functools.partial(self._make_group, epoch, group, episodes))
            for group in range(first, last + 1)
        ]
        return np.concatenate(groups)[start - group_starts[first] : stop - group_starts[first]]

    def _make_epoch(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the shuffled episodes, and where each group of them starts in the epoch's sequence of samples."""
        episodes = _generator(self._seed, epoch, _EPISODE_SHUFFLE).permutation(len(self._counts))
        counts = self._counts[episodes]
        episode_starts = np.cumsum(counts) - counts
        return episodes, episode_starts[:: self._group_size]

    def _make_group(self, epoch: int, group: int, episodes: np.ndarray) -> np.ndarray:
        runs = [
            self._first_samples[episode] + np.arange(start, min(start + _RUN_LENGTH, self._counts[episode]))
            for episode in episodes[group * self._group_size : (group + 1) * self._group_size]
            for start in range(0, self._counts[episode], _RUN_LENGTH)
        ]
        order = _generator(self._seed, epoch, _RUN_SHUFFLE, group).permutation(len(runs))
        return np.concatenate([runs[index] for index in order])


def _generator(seed: int, *position: int) -> np.random.Generator:
    return seeding.generator(seed, seeding.Stream.STREAM, *position)
