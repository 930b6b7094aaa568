"""This process's heartbeat. Long work beats as it goes, so that the watchdog can tell slow from stuck."""

import mmap
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from typing import Any, NamedTuple


class Liveness(Enum):
    """What shows that an activity is making progress."""

    BEATS = "heartbeats alone"
    WORK = "heartbeats, or CPU use"  # For a library's long calls, such as an import or a compilation.
    SHARED = "heartbeats, or another rank's progress"  # For what may be a wait for the other ranks.
    SHARED_WORK = "any of those"
    ALWAYS = "nothing is needed"  # For downloads, whose clients have timeouts of their own.


class Activity(NamedTuple):
    name: str  # Messages put it after "while".
    liveness: Liveness


MAX_CALL_S = 1800  # How long one call may go without a heartbeat of its own, before the timeout starts.
_SETTING_UP = Activity("setting up", Liveness.SHARED_WORK)
_INTERRUPTED = "interrupted_activity"

current = _SETTING_UP
_latest = memoryview(mmap.mmap(-1, 8)).cast("d")  # Shared memory, so that forked loader workers beat for their rank.


def beat() -> None:
    _latest[0] = time.monotonic()


def share(memory: Any) -> None:
    """Beat in the eight bytes of `memory`, if there is any. A spawned worker and its rank can both map those."""
    global _latest
    if memory is not None:
        _latest = memoryview(memory).cast("B").cast("d")
        beat()


def latest_beat() -> float:
    return _latest[0]


@contextmanager
def activity(name: str, liveness: Liveness) -> Iterator[None]:
    """Say what the main thread is doing, for the watchdog and for error messages."""
    global current
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    outer, current = current, Activity(name, liveness)
    beat()
    try:
        yield
    except Exception as error:
        vars(error).setdefault(_INTERRUPTED, name)
        raise
    finally:
        current = outer
        beat()


@contextmanager
def keep_alive() -> Iterator[None]:
    """Beat on behalf of a call that may be slow without using the CPU, such as a disk's. Any thread may use it."""

    def keep_beating() -> None:
        while not has_ended.wait(0.1) and time.monotonic() < deadline:
            beat()

    has_ended, deadline = threading.Event(), time.monotonic() + MAX_CALL_S
    threading.Thread(target=keep_beating, daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()


def interrupted_activity(error: Exception) -> str:
    """Return the name of the innermost activity that `error` came out of."""
    return vars(error).get(_INTERRUPTED, current.name)


def reset() -> None:
    global current
    current = _SETTING_UP
