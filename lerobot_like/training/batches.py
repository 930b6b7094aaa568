"""Each step's batch: a function of the seed and the step, of which a rank takes its slice."""

import signal
from collections.abc import Generator
from typing import Any

import torch
from torch.utils.data import DataLoader

from lerobot_like import seeding
from lerobot_like.backends import launch
from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.datasets.dataset import Dataset
from lerobot_like.datasets.order import SampleOrder
from lerobot_like.errors import InputError
from lerobot_like.features import Batch, valid_steps_key
from lerobot_like.policies import PolicyConfig

_MOST_DEFAULT_WORKERS = 4


class Batches:
    def __init__(
        self, dataset: Dataset, policy: PolicyConfig, batch_size: int, seed: int, rank: int = 0, world_size: int = 1
    ) -> None:
        self._dataset, self._policy, self._seed = dataset, policy, seed
        self._order = SampleOrder(len(dataset), batch_size, seed)
        self._mine = slice(rank * batch_size // world_size, (rank + 1) * batch_size // world_size)

    def at(self, step: int) -> Batch:
        rows, windows = self._order.at(step), self._policy.windows()
        batch = self._dataset.read(rows[self._mine], windows)
        for key, offsets in windows.items():
            if offsets is not None:
                valid_steps = self._dataset.count_unpadded(rows, offsets) / len(rows)
                batch[valid_steps_key(key)] = torch.full((len(batch[key]),), valid_steps)
        noise = self._policy.draw_noise(seeding.generator(self._seed, seeding.Stream.NOISE, step), len(rows))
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
