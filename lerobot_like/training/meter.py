"""Averaging metrics over steps and ranks, without making a plain step wait for the device."""

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.features import Batch

T = TypeVar("T")

Totals = dict[str, list[float]]  # A metric's sum and count.


class Meter:
    def __init__(self, devices: DeviceEnv, batch_size: int, totals: Totals, enabled: bool) -> None:
        self._devices, self._batch_size, self._totals, self._enabled = devices, batch_size, totals, enabled
        self._names: list[str] = []
        self._scalars: list[torch.Tensor] = []  # Each step's scalars in turn, still on the device.
        self._waits: list[float] = []
        self._since, self._steps_timed = time.perf_counter(), 0

    def timing(self, batches: Iterable[T]) -> Iterator[T]:
        """Pass `batches` on, and note how long each was waited for."""
        asked = time.perf_counter()
        for batch in batches:
            if self._enabled:
                self._waits.append(time.perf_counter() - asked)
            yield batch
            asked = time.perf_counter()

    def add(self, metrics: Batch) -> None:
        if self._enabled:
            self._names = list(metrics)
            self._scalars.extend(metrics.values())
            self._steps_timed += 1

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
        now = time.perf_counter()
        means["samples_per_s"] = self._steps_timed * self._batch_size / (now - self._since)
        self._totals, self._since, self._steps_timed = {}, now, 0
        return means

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Keeps saves and evaluations out of the throughput."""
        started = time.perf_counter()
        yield
        self._since += time.perf_counter() - started
