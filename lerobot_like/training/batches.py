"""Each step's batch: a function of the seed and the step, of which a rank takes its slice."""

import signal
from collections.abc import Callable, Generator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from lerobot_like import seeding
from lerobot_like.backends import launch
from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.datasets.dataset import Dataset
from lerobot_like.datasets.order import SampleOrder
from lerobot_like.datasets.replay import ReplayBuffer
from lerobot_like.errors import InputError
from lerobot_like.features import Batch, valid_steps_key
from lerobot_like.policies import PolicyConfig

_MOST_DEFAULT_WORKERS = 4

Draw = list[tuple[Dataset | ReplayBuffer, np.ndarray]]  # A global batch: rows from each source in turn.


class Batches:
    """From a dataset."""

    def __init__(
        self,
        dataset: Dataset | None,
        policy: PolicyConfig,
        batch_size: int,
        seed: int,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self._dataset, self._policy, self._batch_size, self._seed = dataset, policy, batch_size, seed
        if dataset is not None:
            self._first_rows = dataset.sample_rows(policy.skipped_last_rows())
            self._order = SampleOrder(len(self._first_rows), batch_size, seed)
        self._mine = slice(rank * batch_size // world_size, (rank + 1) * batch_size // world_size)

    def at(self, step: int) -> Batch:
        draw, windows = self._draw(step), self._policy.windows()
        pieces, passed = [], 0
        for source, rows in draw:
            if len(mine := rows[max(0, self._mine.start - passed) : max(0, self._mine.stop - passed)]):
                pieces.append(source.read(mine, windows))
            passed += len(rows)
        batch = {key: torch.cat([piece[key] for piece in pieces]) for key in pieces[0]} if pieces[1:] else pieces[0]
        for key, offsets in windows.items():
            if offsets is not None:
                valid_steps = sum(source.count_unpadded(key, rows, offsets) for source, rows in draw)
                batch[valid_steps_key(key)] = torch.full((len(batch[key]),), valid_steps / self._batch_size)
        noise = self._policy.draw_noise(seeding.generator(self._seed, seeding.Stream.NOISE, step), self._batch_size)
        return batch | {key: torch.from_numpy(values[self._mine]) for key, values in noise.items()}

    def stream(self, steps: range, devices: DeviceEnv, num_workers: int | None) -> Generator[Batch, None, None]:
        """The batches of `steps` in order, made ahead by workers if there are any. Close it after use."""
        if num_workers is None:
            spare_cores = launch.usable_cores() // devices.local_world_size - 1
            num_workers = 0 if devices.device.type == "cpu" else max(0, min(_MOST_DEFAULT_WORKERS, spare_cores))
        loader = DataLoader(
            _ByStep(self),
            batch_size=None,
            sampler=steps,
            num_workers=num_workers,
            pin_memory=devices.device.type == "cuda",
            worker_init_fn=_ignore_stop_signals,
        )
        batches: Any = iter(loader)
        try:
            for batch in batches:
                if isinstance(batch, InputError):
                    raise batch
                yield batch
        finally:
            if num_workers:
                batches._shutdown_workers()  # They would ignore the SIGTERM that Python sends them at exit.

    def _draw(self, step: int) -> Draw:
        assert self._dataset is not None
        return [(self._dataset, self._first_rows[self._order.at(step)])]


class MixedBatches(Batches):
    """Once the buffer has episodes, `replay_share` of each batch comes from it, or all if there is no dataset."""

    def __init__(self, buffer: ReplayBuffer, replay_share: float, refill: Callable[[int], None], *others: Any) -> None:
        super().__init__(*others)
        self._buffer, self._refill = buffer, refill
        self._n_replayed = self._batch_size if self._dataset is None else round(replay_share * self._batch_size)

    def stream(self, steps: range, devices: DeviceEnv, num_workers: int | None) -> Generator[Batch, None, None]:
        for step in steps:  # None can be made ahead, since each depends on the weights so far.
            self._refill(step)
            yield self.at(step)

    def _draw(self, step: int) -> Draw:
        if not self._buffer.n_steps:
            return super()._draw(step)
        generator = seeding.generator(self._seed, seeding.Stream.REPLAY, step)
        replayed = self._buffer.rows_of(generator.integers(self._buffer.n_steps, size=self._n_replayed))
        recorded = [] if self._dataset is None else super()._draw(step)
        return [(self._buffer, replayed), *((source, rows[self._n_replayed :]) for source, rows in recorded)]


class _ByStep(torch.utils.data.Dataset):
    def __init__(self, batches: Batches) -> None:
        self._batches = batches

    def __getitem__(self, step: int) -> "Batch | InputError":
        try:
            return self._batches.at(step)
        except InputError as error:
            return error  # Raised in a worker, it would reach the user wrapped in a traceback.


def _ignore_stop_signals(worker: int) -> None:
    # Ctrl-C and job schedulers signal every process, and the trainer needs a few more batches before it can save.
    for number in launch.STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
