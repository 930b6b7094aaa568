"""Ending a job in which a rank has stopped getting on. The ranks tell each other how they do, beside their work.

A collective's own time-out cannot tell a stuck rank from one in a long evaluation, and names neither.
"""

import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from lerobot_like import pulse
from lerobot_like.backends import launch
from lerobot_like.pulse import Life

_WORKING = 0.02  # Of a processor. A blocked process uses less, with all of its libraries' threads.
_COLLECTIVES = ("torch/distributed", "torch/autograd", "torch/nn/parallel", "deepspeed")


@dataclass(frozen=True)
class Report:
    count: int  # Of the rank's reports. It stands still when the whole process does.
    idle_s: float
    activity: str
    may_wait: bool
    place: str = ""
    is_in_collective: bool = False
    stop_signal: int = 0


def verdict(reports: Mapping[int, Report], silences: Mapping[int, float], limit_s: float) -> str | None:
    """Which rank has stalled and how, if any has. `silences` says how long ago each one's report was new."""
    for rank, silence in sorted(silences.items()):
        if silence > limit_s:
            return f"rank {rank} stopped answering: it is frozen, or its host cannot be reached"
    idle = {rank: report for rank, report in sorted(reports.items()) if report.idle_s > limit_s}
    stalled = [rank for rank, report in idle.items() if not report.may_wait]
    if not stalled and len(idle) == len(silences):  # Then nobody is being waited for with good reason.
        stalled = [rank for rank, report in idle.items() if not report.is_in_collective] or list(idle)
    return (
        "; ".join(f"rank {rank} stalled while {idle[rank].activity}, in {idle[rank].place}" for rank in stalled) or None
    )


class Watchdog:
    """Runs from `__enter__` to `__exit__`. With several ranks, call `connect` once they have joined."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s, self._tick_s = timeout_s, min(0.5, timeout_s / 40)
        self._world = launch.launched_world() or launch.World()
        self._reports = {self._world.rank: Report(0, 0.0, "", may_wait=False)}
        self._ranks, self._judges_waits = [self._world.rank], True
        self._has_ended = threading.Event()
        self._threads: list[threading.Thread] = []

    def connect(self, store: Any, attempt: str) -> None:
        """`store` is torch's, on a connection of its own. It may outlast a restart, so `attempt` names this one."""
        self._ranks = list(range(self._world.size))
        self._start(self._exchange, store, attempt)

    def excuse_waits(self) -> None:
        """For ranks that cannot hear from each other, and so leave waits to their collectives' own time-out."""
        self._judges_waits = False

    def __enter__(self) -> Self:
        self._start(self._watch)
        return self

    def __exit__(self, *details: object) -> None:
        self.stop()

    def stop(self) -> None:
        self._has_ended.set()
        for thread in self._threads:
            thread.join(1)

    def _start(self, job: Any, *arguments: Any) -> None:
        self._threads.append(threading.Thread(target=job, args=arguments, daemon=True))
        self._threads[-1].start()

    def _watch(self) -> None:
        me, idle_s, unbeaten_s, faulty_s = self._world.rank, 0.0, 0.0, 0.0
        silences: dict[int, float] = {}
        counts: dict[int, int] = {}
        clock, beat, work = time.monotonic(), pulse.latest_beat(), _work_done()
        while not self._has_ended.wait(self._tick_s):
            before = clock, beat, work
            clock, beat, work = time.monotonic(), pulse.latest_beat(), _work_done()
            passed = min(clock - before[0], 2 * self._tick_s)  # Time that the whole job spent suspended does not count.
            name, life = pulse.activity
            may_wait = life in (Life.SHARED, Life.SHARED_WORK)
            unbeaten_s = 0.0 if beat != before[1] else unbeaten_s + passed
            is_working = life in (Life.WORK, Life.SHARED_WORK) and work - before[2] > _WORKING * passed
            is_excused = life is Life.ALWAYS or (may_wait and not self._judges_waits)
            # Work alone does not count for ever, since a hung GPU keeps a processor spinning.
            is_alive = not unbeaten_s or is_excused or (is_working and unbeaten_s < pulse.PATIENCE_S)
            idle_s = 0.0 if is_alive else idle_s + passed
            whereabouts = _whereabouts() if idle_s > self._timeout_s / 2 else ("", False)
            self._reports[me] = Report(counts.get(me, 0) + 1, idle_s, name, may_wait, *whereabouts, pulse.stop_signal)
            reports = dict(self._reports)
            for rank in self._ranks:
                count = reports[rank].count if rank in reports else 0
                silences[rank] = silences.get(rank, 0.0) + passed if count == counts.get(rank) else 0.0
                counts[rank] = count
            # The main thread ends more gently, if it notices in time. It may be in a long evaluation.
            faulty_s = faulty_s + passed if (fault := pulse.fault) else 0.0
            if faulty_s > self._timeout_s / 2:
                launch.report_once(f"rank {me}: {fault}" if me else fault)
                os._exit(1)
            if found := verdict(reports, silences, self._timeout_s - 6 * self._tick_s):
                self._end(found, [rank for rank in self._ranks if silences[rank] < self._timeout_s / 2])

    def _exchange(self, store: Any, attempt: str) -> None:
        """Apart from `_watch`, since a frozen store blocks whoever asks it."""
        keys = [f"watchdog/{attempt}/{rank}" for rank in self._ranks]
        me, present = self._world.rank, set[str]()
        try:
            while not self._has_ended.wait(self._tick_s):
                store.set(keys[me], json.dumps(asdict(self._reports[me])))
                present |= {key for key in keys if key not in present and store.check([key])}
                ranks = [rank for rank, key in enumerate(keys) if key in present and rank != me]
                for rank, text in zip(ranks, store.multi_get([keys[rank] for rank in ranks]), strict=True):
                    self._reports[rank] = Report(**json.loads(text))
                    pulse.stop_signal = pulse.stop_signal or self._reports[rank].stop_signal
        except RuntimeError:  # Its host has gone, which the silence will show.
            return

    def _end(self, found: str, answering: list[int]) -> None:
        first_here = self._world.rank - self._world.local_rank
        place_in_line = sum(first_here <= rank < self._world.rank for rank in answering)
        launch.report_once(
            f"{found}. The job was ended after --backend.timeout_s={self._timeout_s:g}; raise that if it is only slow.",
            place_in_line,
        )
        os._exit(1)  # The main thread may never return. Loader workers and other ranks end with this process.


def _work_done() -> float:
    """Processor time, less this thread's own, in seconds."""
    return time.process_time() - time.thread_time()


def _whereabouts() -> tuple[str, bool]:
    """Where the main thread is, and whether that may be a wait for other ranks."""
    stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
    is_in_collective = any(name in stack[-1].filename for name in _COLLECTIVES)
    return f"{stack[-1].name} ({Path(stack[-1].filename).name}:{stack[-1].lineno})", is_in_collective
