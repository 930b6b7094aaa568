"""--profile: a trace of a few steps, after a warm-up."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, record_function

from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.features import Batch
from lerobot_like.training.metrics import MetricsAggregator
from lerobot_like.utils import files
from lerobot_like.utils.console import log
from lerobot_like.utils.text import plural

_WARMUP_STEPS, _TRACED_STEPS, _LISTED_OPERATORS = 5, 3, 8


class Profiler:
    def __init__(self, steps: range, devices: DeviceEnv, metrics: MetricsAggregator, folder: Path) -> None:
        self._steps, self._devices, self._metrics, self._folder = steps, devices, metrics, folder
        self._traced_steps = steps[: _WARMUP_STEPS + _TRACED_STEPS][-_TRACED_STEPS:]
        self._profile: torch.profiler.profile | None = None
        self._n_traced = 0

    def traced(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Pass `batches` on, and for a few of them trace the loading and the step."""
        batches = iter(batches)
        for step in self._steps:
            if step == self._traced_steps[0]:
                self._start()
            with record_function("waiting for data"):
                batch = next(batches)
            if self._profile is not None:
                self._n_traced += 1
            with record_function(f"step {step}"):
                yield batch
            if step == self._traced_steps[-1]:
                with self._metrics.paused():
                    self.finish()

    def finish(self) -> None:
        """Write the trace. It is also called before an evaluation, which would swamp it."""
        if (profile := self._profile) is None:
            return
        self._profile = None
        profile.stop()
        with files.atomic_file(self._folder / f"rank{self._devices.rank}.json") as partial:
            profile.export_chrome_trace(str(partial))
        microseconds = {
            event.key: event.self_cpu_time_total if self._devices.gpu is None else event.self_device_time_total
            for event in profile.key_averages()
            if not event.key.startswith("step ")
        }
        log.info(f"traced {plural(self._n_traced, 'step')} into {self._folder}. The most time per step goes to:")
        for name in sorted(microseconds, key=microseconds.__getitem__, reverse=True)[:_LISTED_OPERATORS]:
            log.info(f"  {microseconds[name] / self._n_traced / 1000:9.2f} ms  {name[:100]}")
        if self._devices.gpu is not None:  # CUPTI's callbacks can outlast the trace (pytorch issue 144455).
            log.info("tracing can slow all later steps on a GPU, so measure the throughput in a run without --profile")

    def _start(self) -> None:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or it reports its own start and stop.
        activities = [ProfilerActivity.CPU]
        if self._devices.gpu is not None:
            activities.append(ProfilerActivity.CUDA)
        with self._metrics.paused():
            self._profile = torch.profiler.profile(activities=activities, record_shapes=True)
            self._profile.start()
