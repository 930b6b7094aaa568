"""Messages and progress bars. Only the main process shows them."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Self, TextIO

from tqdm import tqdm

from lerobot_like import pulse

_SECONDS_BETWEEN_PLAIN_LINES = 30

_is_muted = False


def _is_main() -> bool:
    return "WORLD_SIZE" not in os.environ or os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    _write(message, sys.stdout)


def warn(message: str) -> None:
    _write(f"warning: {message}", sys.stderr)


@contextmanager
def muted() -> Iterator[None]:
    global _is_muted
    before, _is_muted = _is_muted, True
    try:
        yield
    finally:
        _is_muted = before


def _write(line: str, stream: TextIO) -> None:
    if not _is_main() or _is_muted:
        return
    try:
        tqdm.write(line, file=stream)
        stream.flush()
    except OSError:  # Ctrl-C also ends the `tee` behind us, or the log's disk is full. There is still a run to save.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class Progress:
    """A bar on a terminal, and now and then a plain line in a log file."""

    def __init__(self, label: str, total: int, unit: str, done: int = 0) -> None:
        self._label, self._total, self._unit, self._done = label, total, unit, done
        self._last_line = time.monotonic()
        self._bar = None
        if _is_main() and sys.stderr.isatty():
            self._bar = tqdm(desc=label, total=total, initial=done, unit=f" {unit}", leave=False)

    def advance(self, count: int = 1) -> None:
        pulse.beat()
        self._done += count
        if self._bar is not None:
            self._bar.update(count)
        elif time.monotonic() - self._last_line > _SECONDS_BETWEEN_PLAIN_LINES:
            self._last_line = time.monotonic()
            say(f"{self._label}: {self._done} of {self._total} {self._unit}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        if self._bar is not None:
            self._bar.close()
