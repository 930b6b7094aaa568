"""Ending a job in which a rank has stopped making progress. The ranks exchange reports in the background.

A collective's own timeout cannot tell a stuck rank from one in a long evaluation, and it names neither.
"""

import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from lerobot_like.runtime import launcher
from lerobot_like.runtime.stop import StopRequest
from lerobot_like.utils import heartbeat
from lerobot_like.utils.heartbeat import Liveness

_MIN_CPU_SHARE = 0.02  # Of one core. A blocked process uses less, even with all of its libraries' threads.
_COLLECTIVE_PATHS = ("torch/distributed", "torch/autograd", "torch/nn/parallel", "deepspeed")


@dataclass(frozen=True)
class Report:
    count: int  # Of the rank's reports so far. It stands still when the whole process does.
    idle_s: float
    activity: str
    may_wait: bool  # Whether the activity may be a wait for other ranks.
    location: str = ""
    is_in_collective: bool = False
    stop_signal: int = 0


def diagnose(reports: Mapping[int, Report], silences: Mapping[int, float], limit_s: float) -> str | None:
    """Say which rank has stalled and how, if any has. `silences` has the age of each rank's latest report."""
    for rank, silence in sorted(silences.items()):
        if silence > limit_s:
            return f"rank {rank} stopped answering: it is frozen, or its host cannot be reached"
    idle = {rank: report for rank, report in sorted(reports.items()) if report.idle_s > limit_s}
    stalled = [rank for rank, report in idle.items() if not report.may_wait]
    if not stalled and len(idle) == len(silences):  # All are idle, so none has a good reason to wait.
        stalled = [rank for rank, report in idle.items() if not report.is_in_collective] or list(idle)
    findings = [f"rank {rank} stalled while {idle[rank].activity}, in {idle[rank].location}" for rank in stalled]
    return "; ".join(findings) or None


class Watchdog:
    """Runs from `__enter__` to `__exit__`. With several ranks, call `connect` once they have joined."""

    def __init__(self, timeout_s: float, stop: StopRequest) -> None:
        self._timeout_s, self._stop = timeout_s, stop
        self._tick_s = min(0.5, timeout_s / 40)
        self._world = launcher.launched_world() or launcher.World()
        self._ranks = [self._world.rank]
        self._reports = {self._world.rank: Report(0, 0.0, "", may_wait=False)}
        self._times_waits = True
        self._has_ended = threading.Event()
        self._threads: list[threading.Thread] = []

    def connect(self, store: Any) -> None:
        """`store` is torch's, on a connection of its own."""
        self._ranks = list(range(self._world.size))
        self._start(self._exchange_reports, store)

    def excuse_waits(self) -> None:
        """Leave waits to the collectives' own timeout, for ranks that cannot exchange reports."""
        self._times_waits = False

    def __enter__(self) -> Self:
        self._start(self._watch)
        return self

    def __exit__(self, *details: object) -> None:
        self.stop()

    def stop(self) -> None:
        self._has_ended.set()
        for thread in self._threads:
            thread.join(1)

    def _start(self, job: Callable[..., None], *arguments: Any) -> None:
        self._threads.append(threading.Thread(target=job, args=arguments, daemon=True))
        self._threads[-1].start()

    def _watch(self) -> None:
        rank, idle_timer, failed_for_s = self._world.rank, IdleTimer(), 0.0
        silences: dict[int, float] = {}
        counts: dict[int, int] = {}
        clock = time.monotonic()
        while not self._has_ended.wait(self._tick_s):
            previous, clock = clock, time.monotonic()
            elapsed_s = min(clock - previous, 2 * self._tick_s)  # Time that the job spent suspended does not count.
            self._reports[rank] = self._own_report(idle_timer, elapsed_s)
            reports = dict(self._reports)
            for other in self._ranks:
                count = reports[other].count if other in reports else 0
                silences[other] = silences.get(other, 0.0) + elapsed_s if count == counts.get(other) else 0.0
                counts[other] = count

            # The main thread exits more cleanly, if it notices in time. It may be in a long evaluation.
            failure = self._stop.failure
            failed_for_s = failed_for_s + elapsed_s if failure else 0.0
            if failed_for_s > self._timeout_s / 2:
                launcher.report_once(f"rank {rank}: {failure}" if rank else failure)
                os._exit(1)
            if finding := diagnose(reports, silences, self._timeout_s - 6 * self._tick_s):
                self._abort(finding, [other for other in self._ranks if silences[other] < self._timeout_s / 2])

    def _own_report(self, idle_timer: "IdleTimer", elapsed_s: float) -> Report:
        name, liveness = heartbeat.current
        may_wait = liveness in (Liveness.SHARED, Liveness.SHARED_WORK)
        idle_s = idle_timer.tick(elapsed_s, Liveness.ALWAYS if may_wait and not self._times_waits else liveness)
        location, is_in_collective = main_thread_location() if idle_s > self._timeout_s / 2 else ("", False)
        count = self._reports[self._world.rank].count + 1
        return Report(count, idle_s, name, may_wait, location, is_in_collective, self._stop.signal_number)

    def _exchange_reports(self, store: Any) -> None:
        """This has a thread of its own, since a frozen store blocks whoever asks it."""
        keys = [f"watchdog/{rank}" for rank in self._ranks]
        own_rank, present = self._world.rank, set[str]()
        try:
            while not self._has_ended.wait(self._tick_s):
                store.set(keys[own_rank], json.dumps(asdict(self._reports[own_rank])))
                present |= {key for key in keys if key not in present and store.check([key])}
                ranks = [rank for rank, key in enumerate(keys) if key in present and rank != own_rank]
                for rank, text in zip(ranks, store.multi_get([keys[rank] for rank in ranks]), strict=True):
                    self._reports[rank] = Report(**json.loads(text))
                    self._stop.request(self._reports[rank].stop_signal)
        except RuntimeError:  # The store's host has gone, which the silence will show.
            return

    def _abort(self, finding: str, answering: list[int]) -> None:
        first_local_rank = self._world.rank - self._world.local_rank
        turn = sum(first_local_rank <= rank < self._world.rank for rank in answering)
        launcher.report_once(
            f"{finding}. The job was ended after --backend.timeout_s={self._timeout_s:g}; raise that if it is only "
            "slow.",
            turn,
        )
        os._exit(1)  # The main thread may never return. Loader workers and other ranks end with this process.


class IdleTimer:
    """How long this process has shown no progress. Use it from one thread."""

    def __init__(self) -> None:
        self._beat, self._cpu_s = heartbeat.latest_beat(), _other_threads_cpu_s()
        self._since_beat_s = 0.0
        self._idle_s = 0.0

    def tick(self, elapsed_s: float, liveness: Liveness) -> float:
        beat, cpu_s = heartbeat.latest_beat(), _other_threads_cpu_s()
        has_beaten = beat != self._beat
        uses_cpu = cpu_s - self._cpu_s > _MIN_CPU_SHARE * elapsed_s
        self._beat, self._cpu_s = beat, cpu_s
        self._since_beat_s = 0.0 if has_beaten else self._since_beat_s + elapsed_s
        # CPU use alone does not count forever, since a hung GPU keeps a core spinning.
        cpu_counts = liveness in (Liveness.WORK, Liveness.SHARED_WORK) and self._since_beat_s < heartbeat.MAX_CALL_S
        is_alive = has_beaten or liveness is Liveness.ALWAYS or (uses_cpu and cpu_counts)
        self._idle_s = 0.0 if is_alive else self._idle_s + elapsed_s
        return self._idle_s


def _other_threads_cpu_s() -> float:
    return time.process_time() - time.thread_time()


def main_thread_location() -> tuple[str, bool]:
    """Return where the main thread is, and whether that may be a wait for other ranks."""
    frame = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])[-1]
    is_in_collective = any(path in frame.filename for path in _COLLECTIVE_PATHS)
    return f"{frame.name} ({Path(frame.filename).name}:{frame.lineno})", is_in_collective
