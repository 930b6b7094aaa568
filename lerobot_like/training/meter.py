"""Averaging metrics over steps and ranks, without making a plain step wait for the device."""

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.features import Batch
from lerobot_like.training.config import TrainConfig

T = TypeVar("T")

Totals = dict[str, list[float]]  # A metric's sum and count.
_MOST_UNREAD_STEPS = 1000


class Meter:
    def __init__(self, devices: DeviceEnv, config: TrainConfig, totals: Totals) -> None:
        self._devices, self._batch_size, self._totals = devices, config.batch_size, totals
        self._enabled, self._may_skip = config.log_freq > 0 or config.validates, config.precision == "fp16"
        self._names: list[str] = []
        self._scalars: list[torch.Tensor] = []  # Each step's scalars in turn, still on the device.
        self._waits: list[float] = []
        self._since, self._steps_timed, self._paused_s = 0.0, 0, 0.0

    def timing(self, batches: Iterable[T]) -> Iterator[T]:
        """Pass `batches` on, and note how long each was waited for."""
        self._since = asked = self._clock()
        for batch in batches:
            if self._enabled:
                self._waits.append(self._clock() - asked)
            yield batch
            asked = self._clock()

    def add(self, metrics: Batch) -> None:
        if self._enabled:
            self._names = list(metrics)
            self._scalars.extend(metrics.values())
            self._steps_timed += 1
            if len(self._waits) == _MOST_UNREAD_STEPS:
                self.totals()

    def totals(self) -> Totals:
        """All that has not been logged yet, over all ranks. A checkpoint keeps it. Call it on every rank."""
        if self._scalars:
            rows = self._devices.to_host(self._scalars).view(-1, len(self._names))
            rows = torch.cat([rows, rows.new_tensor(self._waits)[:, None]], dim=1)
            for row in self._devices.mean(rows).tolist():
                for name, value in zip([*self._names, "data_wait_s"], row, strict=True):
                    total = self._totals.setdefault(name, [0.0, 0])
                    if math.isfinite(value):  # A step that fp16's scaler skips has no gradient norm.
                        total[:] = total[0] + value, total[1] + 1
            self._scalars, self._waits = [], []
        return self._totals

    def take_means(self) -> dict[str, float | None]:
        """Since the last call. Call it on every rank."""
        means = {name: total / count if count else None for name, (total, count) in self.totals().items()}
        if self._may_skip:
            means["skipped_steps"] = int(self._totals["data_wait_s"][1] - self._totals["grad_norm"][1])
        now = self._clock()
        means["samples_per_s"] = self._steps_timed * self._batch_size / (now - self._since)
        self._totals, self._since, self._steps_timed = {}, now, 0
        return means

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Keeps saves and evaluations out of the throughput."""
        started = time.perf_counter()
        yield
        self._paused_s += time.perf_counter() - started

    def _clock(self) -> float:
        return time.perf_counter() - self._paused_s
