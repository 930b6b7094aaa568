"""--profile: a trace of a few steps, after those that only warm up."""

import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from lerobot_like import console, files
from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.features import Batch

_WARM_UP, _TRACED, _LISTED = 5, 3, 8


def traced(batches: Iterable[Batch], steps: range, devices: DeviceEnv, folder: Path) -> Iterator[Batch]:
    """Pass `batches` on, and trace all that this rank does with a few of them, and to get them."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # It reports its own start and stop.
    batches, chosen = iter(batches), steps[: _WARM_UP + _TRACED][-_TRACED:]
    yield from itertools.islice(batches, chosen[0] - steps[0])
    kinds = [torch.profiler.ProfilerActivity.CPU] + [torch.profiler.ProfilerActivity.CUDA] * (devices.gpu is not None)
    with torch.profiler.profile(activities=kinds, record_shapes=True) as profile:
        for step in chosen:
            with torch.profiler.record_function("waiting for data"):
                batch = next(batches)
            with torch.profiler.record_function(f"step {step}"):
                yield batch
    with files.whole_file(folder / f"rank{devices.rank}.json") as partial:
        profile.export_chrome_trace(str(partial))
    spent = {
        each.key: each.self_cpu_time_total if devices.gpu is None else each.self_device_time_total
        for each in profile.key_averages()
        if not each.key.startswith("step ")
    }
    console.say(f"traced steps {chosen[0]} to {chosen[-1]} into {folder}. The most time per step goes to:")
    for name in sorted(spent, key=spent.__getitem__, reverse=True)[:_LISTED]:
        console.say(f"  {spent[name] / len(chosen) / 1000:9.2f} ms  {name[:100]}")
    yield from batches
