"""Averaging metrics over steps and ranks, without making a plain step wait for the device."""

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.config.train import TrainConfig
from lerobot_like.features import Batch

Totals = dict[str, list[float]]  # Each metric's sum and count.
_MAX_PENDING_STEPS = 1000


class MetricsAggregator:
    def __init__(self, devices: DeviceEnv, config: TrainConfig, totals: Totals) -> None:
        self._devices, self._batch_size, self._totals = devices, config.batch_size, totals
        self._is_enabled = config.log_freq > 0 or config.validates
        self._counts_skipped_steps = config.precision == "fp16"
        self._names: list[str] = []
        self._pending: list[torch.Tensor] = []  # Each step's scalars in turn, still on the device.
        self._data_waits_s: list[float] = []
        self._period_start = 0.0
        self._period_steps = 0
        self._paused_s = 0.0

    def timed(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Pass `batches` on, and record how long each was waited for."""
        self._period_start = requested = self._clock()
        for batch in batches:
            if self._is_enabled:
                self._data_waits_s.append(self._clock() - requested)
            yield batch
            requested = self._clock()

    def add(self, metrics: Batch) -> None:
        if self._is_enabled:
            self._names = list(metrics)
            self._pending.extend(metrics.values())
            self._period_steps += 1
            if len(self._data_waits_s) == _MAX_PENDING_STEPS:
                self.totals()

    def totals(self) -> Totals:
        """Return what has not been logged yet, over all ranks. A checkpoint keeps it. Call it on every rank."""
        if self._pending:
            rows = self._devices.to_host(self._pending).view(-1, len(self._names))
            rows = torch.cat([rows, rows.new_tensor(self._data_waits_s)[:, None]], dim=1)
            for row in self._devices.mean(rows).tolist():
                for name, value in zip([*self._names, "data_wait_s"], row, strict=True):
                    total = self._totals.setdefault(name, [0.0, 0])
                    if math.isfinite(value):  # A step that fp16's scaler skips has no gradient norm.
                        total[0] += value
                        total[1] += 1
            self._pending, self._data_waits_s = [], []
        return self._totals

    def reduce(self) -> dict[str, float | None]:
        """Return the means since the last call. Call it on every rank."""
        means = {name: total / count if count else None for name, (total, count) in self.totals().items()}
        if self._counts_skipped_steps:
            means["skipped_steps"] = int(self._totals["data_wait_s"][1] - self._totals["grad_norm"][1])
        now = self._clock()
        means["samples_per_s"] = self._period_steps * self._batch_size / (now - self._period_start)
        self._totals, self._period_start, self._period_steps = {}, now, 0
        return means

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Keep saves and evaluations out of the throughput."""
        started = time.perf_counter()
        yield
        self._paused_s += time.perf_counter() - started

    def _clock(self) -> float:
        return time.perf_counter() - self._paused_s
