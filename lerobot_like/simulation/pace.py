"""Timing a job as it begins, to see whether workers would finish it sooner."""

import math
import time
from typing import NamedTuple

_WINDOW_S = 0.5
_WORKER_START_S = 1.5  # An interpreter and our own imports. A job adds what its simulators and its policy take.
_MAX_SHARE = 0.8  # Of the time that the job would take without workers. The estimates are rough.


class Cost(NamedTuple):
    """Seconds for one unit of work, such as an episode."""

    total_s: float
    serial_s: float  # What this process would still spend on it, if workers simulated.


class Pace:
    """Measures the cost of work in windows of half a second. Each leaves out its longest tick, as a warm-up."""

    def __init__(self) -> None:
        self._clock, self._progress = time.perf_counter(), 0.0
        self._sums = self._longest = (0.0, 0.0, 0.0)

    def tick(self, progress: float, serial_s: float = 0.0) -> Cost | None:
        """`progress` counts all units done so far. Return the cost whenever a window is complete."""
        now = time.perf_counter()
        tick = now - self._clock, serial_s, progress - self._progress
        self._clock, self._progress = now, progress
        counted, self._longest = sorted([tick, self._longest])
        total_s, serial_s, units = (total + part for total, part in zip(self._sums, counted, strict=True))
        self._sums = total_s, serial_s, units
        if total_s < _WINDOW_S or units <= 0:
            return None
        self._sums = self._longest = (0.0, 0.0, 0.0)
        return Cost(total_s / units, serial_s / units)


def time_with_workers(work_s: float, n_parts: int, n_cores: int, start_s: float, serial_s: float = 0.0) -> float:
    """Estimate the duration of work that falls into equal parts. The serial work overlaps with the workers'."""
    return _WORKER_START_S + start_s + max(serial_s, work_s * math.ceil(n_parts / n_cores) / n_parts)


def pays_off(with_workers_s: float, without_s: float) -> bool:
    return with_workers_s < _MAX_SHARE * without_s
