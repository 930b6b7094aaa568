"""Training the runs as separate processes, each in a free slot."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections import deque
from typing import NamedTuple

from lerobot_like.runtime import launcher
from lerobot_like.sweep.plan import PlannedRun
from lerobot_like.sweep.slots import Slot
from lerobot_like.utils.console import log

LOG_FILE = "train.log"
_POLL_S = 0.05
_PR_SET_PDEATHSIG = 1


class _Job(NamedTuple):
    run: PlannedRun
    process: subprocess.Popen
    started: float
    log_start: int  # Where this attempt begins in the log.


def train_all(runs: list[PlannedRun], slots: list[Slot]) -> list[PlannedRun]:
    """Return the runs that failed. On a signal, let those that are training save first."""
    waiting, jobs, failed, n_ended = deque(runs), dict[int, _Job](), [], 0
    try:
        while waiting or jobs:
            for index, slot in enumerate(slots):
                if index not in jobs and waiting:
                    jobs[index] = _start(waiting.popleft(), slot)
            time.sleep(_POLL_S)
            for index in [index for index, job in jobs.items() if job.process.poll() is not None]:
                job = jobs.pop(index)
                n_ended += 1
                label = f"{n_ended} of {len(runs)}: {job.run.folder.name}"
                if job.process.returncode:
                    failed.append(job.run)
                    log.warning(f"{label} failed: {_cause(job)} See {job.run.folder / LOG_FILE}")
                else:
                    log.info(f"{label} finished in {time.monotonic() - job.started:.0f} s")
    finally:
        for job in jobs.values():
            job.process.terminate()
        for job in jobs.values():
            job.process.wait()
    return failed


def _start(run: PlannedRun, slot: Slot) -> _Job:
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None

    def bind() -> None:
        if prctl:
            prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)  # If the sweep is killed, the run saves and ends.
            os.sched_setaffinity(0, slot.cores)

    run.folder.mkdir(parents=True, exist_ok=True)
    with (run.folder / LOG_FILE).open("ab") as output:
        log_start = output.tell()
        process = subprocess.Popen(
            [sys.executable, "-m", "lerobot_like.scripts.train", *run.arguments],
            env=slot.variables(run.config.num_processes),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,  # Or a Ctrl-C would reach it twice, which stops it without saving.
            preexec_fn=bind,
        )
    return _Job(run, process, time.monotonic(), log_start)


def _cause(job: _Job) -> str:
    with (job.run.folder / LOG_FILE).open("rb") as file:
        file.seek(job.log_start)
        errors = [line for line in file if line.startswith(b"error: ")]
    if errors:
        return errors[-1].decode(errors="replace").removeprefix("error: ").strip()
    return f"it {launcher.describe_exit(job.process.returncode, 'Lower --max_parallel')}."
