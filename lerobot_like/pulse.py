"""Signs of life. Long work gives them as it goes, so that the watchdog can tell slow from stuck."""

import mmap
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from typing import NamedTuple


class Life(Enum):
    """What counts as a sign of life in an activity."""

    BEATS = "beats alone"
    WORK = "beats, or the use of a processor"  # For a library's long calls, such as an import or a compilation.
    SHARED = "beats, or another rank's signs"  # For what may be a wait for the other ranks.
    SHARED_WORK = "any of those"
    ALWAYS = "nothing is needed"  # For downloads, whose clients have time-outs of their own.


class Activity(NamedTuple):
    name: str  # It follows "while".
    life: Life


PATIENCE_S = 1800  # For how long one call may go without a beat of its own, before the time-out starts.
_INTERRUPTED = "interrupted_activity"

activity = Activity("setting up", Life.SHARED_WORK)
stop_signal = 0  # The signal that asked this rank to stop, or that the watchdog has heard of from another.
fault = ""  # Why this rank cannot go on, as found by another thread while the main one is busy.
_latest = memoryview(mmap.mmap(-1, 8)).cast("d")  # Shared memory, so that forked loader workers beat for their rank.


def beat() -> None:
    _latest[0] = time.monotonic()


def latest_beat() -> float:
    return _latest[0]


@contextmanager
def doing(name: str, life: Life) -> Iterator[None]:
    global activity
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before, activity = activity, Activity(name, life)
    beat()
    try:
        yield
    except Exception as error:
        vars(error).setdefault(_INTERRUPTED, name)
        raise
    finally:
        activity = before
        beat()


@contextmanager
def patiently() -> Iterator[None]:
    """Beats on behalf of a call that may be slow without working, such as a disk's. For any thread or worker."""

    def keep_beating() -> None:
        while not has_ended.wait(0.1) and time.monotonic() < deadline:
            beat()

    has_ended, deadline = threading.Event(), time.monotonic() + PATIENCE_S
    threading.Thread(target=keep_beating, daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()


def interrupted_by(error: Exception) -> str:
    """The innermost activity that `error` has come out of."""
    return vars(error).get(_INTERRUPTED, activity.name)


def reset() -> None:
    global activity, stop_signal
    activity, stop_signal = Activity("setting up", Life.SHARED_WORK), 0
