"""Each step's batch: a function of the seed and the step, of which a rank takes its slice."""

from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any

import numpy as np
import torch

from lerobot_like import seeding
from lerobot_like.backends import launch
from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.datasets import augment
from lerobot_like.datasets.dataset import Rows, RowsForPictures
from lerobot_like.datasets.order import SampleOrder, rows_of_samples
from lerobot_like.datasets.replay import ReplayBuffer
from lerobot_like.datasets.stream import Stream
from lerobot_like.datasets.stream_order import StreamOrder
from lerobot_like.features import Batch, camera_keys, valid_steps_key
from lerobot_like.policies import PolicyConfig
from lerobot_like.training.config import TrainConfig
from lerobot_like.training.on_device import DeviceStage, plan_key
from lerobot_like.training.workers import made_ahead

_MOST_DEFAULT_WORKERS = 4
_MOST_BATCHES_AHEAD = 16  # For each streaming worker.

Draw = list[tuple[Rows | ReplayBuffer, np.ndarray]]  # A global batch: rows from each source in turn.
Finish = Callable[[Batch], Batch]


def assemble(draw: Draw, mine: slice, policy: PolicyConfig, generator: np.random.Generator) -> Batch:
    """A slice of a global batch, with the noise and the counts that its loss needs."""
    windows, pieces, size = policy.windows(), [], 0
    for source, rows in draw:
        if len(my_rows := rows[max(0, mine.start - size) : max(0, mine.stop - size)]):
            pieces.append(source.read(my_rows, windows))
        size += len(rows)
    batch = {key: torch.cat([piece[key] for piece in pieces]) for key in pieces[0]} if pieces[1:] else pieces[0]
    for key, offsets in windows.items():
        if offsets is not None:
            valid_steps = sum(source.count_unpadded(key, rows, offsets) for source, rows in draw)
            batch[valid_steps_key(key)] = torch.full((len(batch[key]),), valid_steps / size)
    return batch | {key: torch.from_numpy(values[mine]) for key, values in policy.draw_noise(generator, size).items()}


def count_workers(config: TrainConfig, devices: DeviceEnv) -> int:
    if config.num_workers is not None:
        return config.num_workers
    spare_cores = launch.spare_cores(devices.local_world_size)
    return 0 if devices.device.type == "cpu" else min(_MOST_DEFAULT_WORKERS, spare_cores)


class Batches:
    """From a dataset."""

    _batches_ahead = 2

    def __init__(self, dataset: Rows | None, config: TrainConfig, rank: int = 0, world_size: int = 1) -> None:
        self._dataset, self._config, self._leaves_augmentation = dataset, config, False
        self._mine = slice(rank * config.batch_size // world_size, (rank + 1) * config.batch_size // world_size)
        if dataset is not None:
            self._counts = dataset.sample_counts(config.policy.skipped_last_rows())
            self._sample_starts = np.append(0, np.cumsum(self._counts))
            self._order: Any = SampleOrder(int(self._sample_starts[-1]), config.batch_size, config.seed)

    def at(self, step: int) -> Batch:
        config = self._config
        noise = seeding.generator(config.seed, seeding.Stream.NOISE, step)
        batch = assemble(self._draw(step), self._mine, config.policy, noise)
        if (transforms := config.dataset.image_transforms).enable:
            generator = seeding.generator(config.seed, seeding.Stream.AUGMENTATION, step)
            for key in camera_keys(config.policy.input_features):
                draws = generator.uniform(-1, 1, (config.batch_size, augment.N_DRAWS))[self._mine]
                plans = augment.plan(draws, transforms)
                if self._leaves_augmentation:
                    batch[plan_key(key)] = plans
                else:
                    batch[key] = augment.apply(batch[key], plans, transforms.crop > 0)
        return batch

    def stream(self, steps: range, devices: DeviceEnv) -> Generator[Batch, None, None]:
        """The batches of `steps` in order, made ahead by workers if there are any. Close it after use."""
        stage = DeviceStage(self._dataset, self._config, devices, len(steps))
        self._leaves_augmentation = stage.augments
        if stage.pictures and self._dataset:
            self._dataset = RowsForPictures(self._dataset)
        return self._load(steps, devices, stage.finish)

    def _load(self, steps: range, devices: DeviceEnv, finish: Finish) -> Generator[Batch, None, None]:
        if not (n_workers := count_workers(self._config, devices)):
            yield from (finish(self.at(step)) for step in steps)
            return
        with closing(made_ahead(self.at, steps, n_workers, self._batches_ahead, devices.device)) as batches:
            yield from map(finish, batches)

    def _draw(self, step: int) -> Draw:
        assert self._dataset is not None
        return [(self._dataset, self._rows(self._order.at(step)))]

    def _rows(self, samples: np.ndarray) -> np.ndarray:
        assert self._dataset is not None
        return rows_of_samples(samples, self._sample_starts, self._dataset.starts)


class StreamedBatches(Batches):
    """Workers take the steps in turn, so each stays in one lane of the order."""

    _dataset: Stream

    def __init__(self, stream: Stream, config: TrainConfig, rank: int, world_size: int, n_workers: int) -> None:
        super().__init__(stream, config, rank, world_size)
        lanes = world_size, max(1, n_workers)
        self._order = StreamOrder(self._counts, config.batch_size, config.seed, *lanes, config.dataset.buffer_size)
        self._batches_ahead = max(2, min(_MOST_BATCHES_AHEAD, self._order.turns_in_a_block))  # To bridge a load.
        self._rank, self._held = rank, np.empty(0)

    def _draw(self, step: int) -> Draw:
        if not np.array_equal(block := self._order.block(step, self._rank), self._held):
            self._dataset.hold(self._rows(block), self._config.policy.windows())
            self._held = block
        return super()._draw(step)


class MixedBatches(Batches):
    """Once the buffer has episodes, `replay_share` of each batch comes from it, or all if there is no dataset."""

    def __init__(self, buffer: ReplayBuffer, refill: Callable[[int], None], *others: Any) -> None:
        super().__init__(*others)
        self._buffer, self._refill = buffer, refill
        share = 1 if self._dataset is None else self._config.online.replay_share
        self._n_replayed = max(1, round(share * self._config.batch_size))

    def _load(self, steps: range, devices: DeviceEnv, finish: Finish) -> Generator[Batch, None, None]:
        for step in steps:  # None can be made ahead, since each depends on the weights so far.
            self._refill(step)
            yield finish(self.at(step))

    def _draw(self, step: int) -> Draw:
        if not self._buffer.n_steps:
            return super()._draw(step)
        generator = seeding.generator(self._config.seed, seeding.Stream.REPLAY, step)
        replayed = self._buffer.rows_of(generator.integers(self._buffer.n_steps, size=self._n_replayed))
        recorded = [] if self._dataset is None else super()._draw(step)
        return [(self._buffer, replayed), *((source, rows[self._n_replayed :]) for source, rows in recorded)]
