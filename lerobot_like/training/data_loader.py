"""Each step's global batch is a function of the seed and the step. A rank builds only its own slice of it."""

from collections.abc import Callable, Generator, Iterator
from functools import partial

import numpy as np
import torch

from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.config.train import TrainConfig
from lerobot_like.datasets.dataset import Dataset, Rows, RowsWithImageIndices
from lerobot_like.datasets.replay import ReplayBuffer
from lerobot_like.datasets.sampling.augmenter import Augmenter
from lerobot_like.datasets.sampling.mixture import MixtureOrder, StreamMixtureOrder
from lerobot_like.datasets.sampling.order import SampleOrder, rank_sizes, rank_slice, rows_of_samples
from lerobot_like.datasets.sampling.stream_order import StreamOrder
from lerobot_like.datasets.stream import Stream
from lerobot_like.features import Batch, valid_steps_key
from lerobot_like.policies import PolicyConfig
from lerobot_like.policies.language.config import known_sentences
from lerobot_like.policies.policy import Policy
from lerobot_like.runtime import launcher
from lerobot_like.runtime.stop import StopRequest
from lerobot_like.runtime.worker_pool import prefetch
from lerobot_like.training.device_transforms import DeviceTransforms
from lerobot_like.training.online import Collector
from lerobot_like.utils import seeding

_MAX_DEFAULT_WORKERS = 4
_PREFETCH_FACTOR, _MAX_PREFETCH_FACTOR = 2, 16  # Batches that each worker prepares ahead. The second is for streams.

Order = SampleOrder | StreamOrder | MixtureOrder | StreamMixtureOrder
BatchRows = list[tuple[Rows | ReplayBuffer, np.ndarray]]  # The rows of a global batch, source by source.


class DataLoader:
    """Yields this rank's batch for each of `steps`, once. Close it after use, to end its workers."""

    def __init__(
        self,
        dataset: Dataset | Stream | None,
        collector: Collector | None,
        current_policy: Callable[[], Policy],
        config: TrainConfig,
        steps: range,
        devices: DeviceEnv,
        stop: StopRequest,
        noise_std: Batch | None = None,
    ) -> None:
        self._transforms = DeviceTransforms(dataset, config, devices, len(steps), noise_std or {})
        rank, world_size, n_workers = devices.rank, devices.world_size, count_workers(config, devices)
        self.batch_sizes = rank_sizes(config.batch_size, world_size)  # Of every rank.
        self._builder: BatchBuilder
        if collector:
            self._builder = OnlineBatchBuilder(dataset, collector.buffer, config, rank, world_size)
        elif isinstance(dataset, Stream):
            self._builder = StreamBatchBuilder(dataset, config, rank, world_size, n_workers)
        else:
            rows = RowsWithImageIndices(dataset) if dataset and self._transforms.images else dataset
            self._builder = BatchBuilder(rows, config, rank, world_size)

        self._build = partial(self._builder.batch_at, defer_augmentation=self._transforms.is_active)  # It pickles.
        if collector:
            self._batches = self._collecting(steps, collector, current_policy)
        elif n_workers:
            self._batches = prefetch(self._build, steps, n_workers, self._builder.prefetch_factor, devices.device, stop)
        else:
            self._batches = (self._build(step) for step in steps)

    def __iter__(self) -> Iterator[Batch]:
        return map(self._transforms.apply, self._batches)

    def close(self) -> None:
        self._batches.close()

    def _collecting(
        self, steps: range, collector: Collector, current_policy: Callable[[], Policy]
    ) -> Generator[Batch, None, None]:
        """Nothing can be prefetched online, since each batch depends on the weights so far."""
        for step in steps:
            collector.collect_if_due(step, current_policy)
            yield self._build(step)


class BatchBuilder:
    """Builds batches from a dataset that is reshuffled every epoch."""

    prefetch_factor = _PREFETCH_FACTOR

    def __init__(self, dataset: Rows | None, config: TrainConfig, rank: int = 0, world_size: int = 1) -> None:
        self._dataset, self._config = dataset, config
        self._slice = rank_slice(config.batch_size, rank, world_size)
        self._augmenter = Augmenter(config.dataset, config.policy.input_features, known_sentences(config.policy))
        if dataset is not None:
            self._samples_per_episode = dataset.sample_counts(config.policy.skipped_last_rows())
            self._sample_starts = np.append(0, np.cumsum(self._samples_per_episode))
            self._order = self._make_order()

    def batch_at(self, step: int, defer_augmentation: bool = False) -> Batch:
        """The batch carries the state's noise for the device to add, and with `defer_augmentation` the images' too."""
        config = self._config
        noise = seeding.generator(config.seed, seeding.Stream.NOISE, step)
        batch = collate(self._rows_at(step), self._slice, config.policy, noise)
        batch |= self._augmenter.draw(batch, config.seed, step, config.batch_size, self._slice)
        if not defer_augmentation:
            self._augmenter.transform_images(batch)
        return batch

    def _make_order(self) -> Order:
        config = self._config
        if weights := config.dataset.weights:
            return MixtureOrder(self._samples_by_dataset(), weights, config.batch_size, config.seed)
        return SampleOrder(int(self._sample_starts[-1]), config.batch_size, config.seed)

    def _samples_by_dataset(self) -> list[np.ndarray]:
        assert self._dataset is not None
        return [self._samples_per_episode[part] for part in self._dataset.dataset_slices()]

    def _rows_at(self, step: int) -> BatchRows:
        assert self._dataset is not None
        return [(self._dataset, rows_of_samples(self._order.at(step), self._sample_starts, self._dataset.starts))]


class StreamBatchBuilder(BatchBuilder):
    """Workers take the steps in turn, so each one stays within its own shard of the stream."""

    _dataset: Stream
    _order: StreamOrder | StreamMixtureOrder

    def __init__(self, stream: Stream, config: TrainConfig, rank: int, world_size: int, n_workers: int) -> None:
        self._layout = world_size, max(1, n_workers), config.dataset.buffer_size
        super().__init__(stream, config, rank, world_size)
        # Enough to bridge the loading of the next block.
        self.prefetch_factor = max(_PREFETCH_FACTOR, min(_MAX_PREFETCH_FACTOR, self._order.steps_per_block))
        self._rank = rank
        self._loaded_block = np.empty(0)

    def _make_order(self) -> Order:
        settings = self._config.batch_size, self._config.seed, *self._layout
        if weights := self._config.dataset.weights:
            return StreamMixtureOrder(self._samples_by_dataset(), weights, *settings)
        return StreamOrder(self._samples_per_episode, *settings)

    def _rows_at(self, step: int) -> BatchRows:
        block = self._order.block(step, self._rank)
        if not np.array_equal(block, self._loaded_block):
            rows = rows_of_samples(block, self._sample_starts, self._dataset.starts)
            self._dataset.hold(rows, self._config.policy.windows())
            self._loaded_block = block
        return super()._rows_at(step)


class OnlineBatchBuilder(BatchBuilder):
    """Once the replay buffer has episodes, it gives `replay_share` of each batch, or all if there is no dataset."""

    def __init__(
        self, dataset: Rows | None, buffer: ReplayBuffer, config: TrainConfig, rank: int, world_size: int
    ) -> None:
        super().__init__(dataset, config, rank, world_size)
        self._buffer = buffer
        share = 1 if dataset is None else config.online.replay_share
        self._n_replayed = max(1, round(share * config.batch_size))

    def _rows_at(self, step: int) -> BatchRows:
        if not self._buffer.n_steps:
            return super()._rows_at(step)
        generator = seeding.generator(self._config.seed, seeding.Stream.REPLAY, step)
        replayed = self._buffer.rows_of(generator.integers(self._buffer.n_steps, size=self._n_replayed))
        recorded = [] if self._dataset is None else super()._rows_at(step)
        return [(self._buffer, replayed), *((source, rows[self._n_replayed :]) for source, rows in recorded)]


def collate(batch_rows: BatchRows, part: slice, policy: PolicyConfig, generator: np.random.Generator) -> Batch:
    """Read `part` of a global batch, and add its noise and the global counts that a masked loss divides by."""
    windows, pieces, batch_size = policy.windows(), [], 0
    for source, rows in batch_rows:
        own_rows = rows[max(0, part.start - batch_size) : max(0, part.stop - batch_size)]
        if len(own_rows):
            pieces.append(source.read(own_rows, windows))
        batch_size += len(rows)
    batch = pieces[0] if len(pieces) == 1 else {key: torch.cat([piece[key] for piece in pieces]) for key in pieces[0]}
    for key, offsets in windows.items():
        if offsets is not None:
            valid_steps = sum(source.count_unpadded(key, rows, offsets) for source, rows in batch_rows)
            batch[valid_steps_key(key)] = torch.full((len(batch[key]),), valid_steps / batch_size)
    noise = policy.draw_noise(generator, batch_size)
    return batch | {key: torch.from_numpy(values[part]) for key, values in noise.items()}


def count_workers(config: TrainConfig, devices: DeviceEnv) -> int:
    if config.num_workers is not None:
        return config.num_workers
    if devices.device.type == "cpu":
        return 0
    return min(_MAX_DEFAULT_WORKERS, launcher.spare_cores(devices.local_world_size))
