"""--profile: a trace of a few steps, after those that only warm up."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, record_function

from lerobot_like import console, files
from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.features import Batch
from lerobot_like.training.meter import Meter

_WARM_UP, _TRACED, _LISTED = 5, 3, 8


class Tracer:
    def __init__(self, steps: range, devices: DeviceEnv, meter: Meter, folder: Path) -> None:
        self._steps, self._devices, self._meter, self._folder = steps, devices, meter, folder
        self._chosen = steps[: _WARM_UP + _TRACED][-_TRACED:]
        self._profile: torch.profiler.profile | None = None
        self._n_traced = 0

    def over(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Pass `batches` on, and trace all that this rank does with a few of them, and to get them."""
        batches = iter(batches)
        for step in self._steps:
            if step == self._chosen[0]:
                self._start()
            with record_function("waiting for data"):
                batch = next(batches)
            self._n_traced += self._profile is not None
            with record_function(f"step {step}"):
                yield batch
            if step == self._chosen[-1]:
                with self._meter.paused():
                    self.finish()

    def finish(self) -> None:
        """Also before an evaluation, which would swamp the trace."""
        if (profile := self._profile) is None:
            return
        self._profile = None
        profile.stop()
        with files.whole_file(self._folder / f"rank{self._devices.rank}.json") as partial:
            profile.export_chrome_trace(str(partial))
        spent = {
            each.key: each.self_cpu_time_total if self._devices.gpu is None else each.self_device_time_total
            for each in profile.key_averages()
            if not each.key.startswith("step ")
        }
        console.say(f"traced {self._n_traced} steps into {self._folder}. The most time per step goes to:")
        for name in sorted(spent, key=spent.__getitem__, reverse=True)[:_LISTED]:
            console.say(f"  {spent[name] / self._n_traced / 1000:9.2f} ms  {name[:100]}")

    def _start(self) -> None:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # It reports its own start and stop.
        kinds = [ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * (self._devices.gpu is not None)
        with self._meter.paused():
            self._profile = torch.profiler.profile(activities=kinds, record_shapes=True)
            self._profile.start()
