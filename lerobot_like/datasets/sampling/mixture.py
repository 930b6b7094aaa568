"""The sample order of several datasets that each have a weight.

Each dataset is an endless sequence of its own shuffled epochs. How far each sequence has advanced after any number of
samples follows from the weights alone, so these orders too need no saved position. `counts` has, for each dataset, the
number of samples in each of its episodes, and sample indices run on from one dataset to the next.
"""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from lerobot_like.datasets.io.lru_cache import LRUCache
from lerobot_like.datasets.sampling.order import SampleOrder, rank_slice
from lerobot_like.datasets.sampling.stream_order import EPISODES_PER_GROUP, ShuffledRuns
from lerobot_like.utils import seeding

_SAMPLES_PER_BLOCK = 4096  # Ordering many batches at once spreads the cost of seeding a generator.
_DATASET_SEED, _BLOCK_SHUFFLE = range(2)


def drawn_before(positions: Sequence[int], weights: Sequence[float]) -> np.ndarray:
    """Return how many of the first `position` samples each dataset gives, shape (positions, datasets).

    Each dataset takes its rounded share of what the earlier ones leave, so no count ever decreases.
    """
    exact = [Fraction(str(weight)) for weight in weights]  # From decimal text, so that [0.3,0.1] is exactly [3,1].
    remaining = np.array(list(positions), object)  # Python's integers cannot overflow.
    counts = []
    for index, weight in enumerate(exact):
        numerator, denominator = (weight / (sum(exact[index:]) or 1)).as_integer_ratio()
        counts.append((2 * remaining * numerator + denominator) // (2 * denominator))
        remaining = remaining - counts[-1]
    return np.array(counts, np.int64).T


class MixtureOrder:
    """Every batch holds the datasets in the proportion of their weights, up to rounding, at shuffled positions."""

    def __init__(self, counts: Sequence[np.ndarray], weights: Sequence[float], batch_size: int, seed: int) -> None:
        self._weights, self._batch_size, self._seed = weights, batch_size, seed
        self._first_samples = _first_samples(counts)
        self._orders = [
            SampleOrder(int(each.sum()), batch_size, _dataset_seed(seed, dataset))
            for dataset, each in enumerate(counts)
        ]
        self._steps_per_block = max(1, _SAMPLES_PER_BLOCK // batch_size)
        self._blocks = LRUCache(1)

    def at(self, step: int) -> np.ndarray:
        """Return the sample indices of the global batch of `step`, which counts from 1."""
        block, batch = divmod(step - 1, self._steps_per_block)
        return self._blocks.get(block, lambda: self._make_block(block))[batch]

    def _make_block(self, block: int) -> np.ndarray:
        size = self._steps_per_block * self._batch_size
        drawn = drawn_before(range(block * size, (block + 1) * size + 1, self._batch_size), self._weights)
        per_batch = np.diff(drawn, axis=0)
        datasets = np.repeat(np.indices(per_batch.shape)[1], per_batch.ravel()).reshape(-1, self._batch_size)
        datasets = _block_generator(self._seed, block).permuted(datasets, axis=1)
        samples = np.empty(datasets.shape, np.int64)
        for dataset in np.flatnonzero(per_batch.any(0)):
            own = self._orders[dataset].between(drawn[0, dataset], drawn[-1, dataset])
            samples[datasets == dataset] = self._first_samples[dataset] + own
        return samples


class StreamMixtureOrder:
    """The order of a weighted stream. It depends on the number of workers, but not on the number of ranks.

    Workers take blocks of `buffer_size` samples in turn. A block is cut into one stretch for each position in the
    batch, which serves it in shuffled order. So the positions of any rank need only runs of consecutive samples.
    """

    def __init__(
        self,
        counts: Sequence[np.ndarray],
        weights: Sequence[float],
        batch_size: int,
        seed: int,
        world_size: int,
        n_workers: int,
        buffer_size: int,
    ) -> None:
        self._weights, self._batch_size, self._seed = weights, batch_size, seed
        self._world_size, self._n_workers = world_size, n_workers
        self._first_samples = _first_samples(counts)
        self._runs = []
        for dataset, (each, weight) in enumerate(zip(counts, weights, strict=True)):
            group_size = max(1, round(EPISODES_PER_GROUP * weight / sum(weights)))  # So no more episodes are open.
            self._runs.append(ShuffledRuns(each, _dataset_seed(seed, dataset), group_size))
        self.steps_per_block = max(1, buffer_size // batch_size)
        self._blocks = LRUCache(1)

    def at(self, step: int) -> np.ndarray:
        """Return the sample indices of the global batch of `step`."""
        batches, batch = self._locate(step)
        return batches[batch]

    def block(self, step: int, rank: int) -> np.ndarray:
        """Return the shuffle buffer of the worker that serves `step` on `rank`."""
        batches, _ = self._locate(step)
        return batches[:, rank_slice(self._batch_size, rank, self._world_size)].ravel()

    def _locate(self, step: int) -> tuple[np.ndarray, int]:
        """Return the global batches of the block that holds `step`, and the index of its own among them."""
        batches_served, worker = divmod(step - 1, self._n_workers)
        blocks_served, batch = divmod(batches_served, self.steps_per_block)
        block = blocks_served * self._n_workers + worker
        return self._blocks.get(block, lambda: self._make_block(block)), batch

    def _make_block(self, block: int) -> np.ndarray:
        size = self.steps_per_block * self._batch_size
        starts, stops = drawn_before([block * size, (block + 1) * size], self._weights).tolist()
        pieces = [
            first_sample + runs.between(start, stop)
            for first_sample, runs, start, stop in zip(self._first_samples, self._runs, starts, stops, strict=True)
            if start < stop
        ]
        stretches = np.concatenate(pieces).reshape(self._batch_size, self.steps_per_block)
        generator = _block_generator(self._seed, block)
        return np.ascontiguousarray(generator.permuted(generator.permutation(stretches), axis=1).T)


def _first_samples(counts: Sequence[np.ndarray]) -> list[int]:
    return np.cumsum([0, *(int(each.sum()) for each in counts[:-1])]).tolist()


def _dataset_seed(seed: int, dataset: int) -> int:
    return seeding.derived_seed(seed, seeding.Stream.ORDER, _DATASET_SEED, dataset)


def _block_generator(seed: int, block: int) -> np.random.Generator:
    return seeding.generator(seed, seeding.Stream.ORDER, _BLOCK_SHUFFLE, block)
