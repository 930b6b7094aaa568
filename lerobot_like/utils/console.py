"""Messages and progress bars. Only the main process shows them."""

import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self, TextIO

from tqdm import tqdm

from lerobot_like.utils import heartbeat

_SECONDS_BETWEEN_PLAIN_LINES = 30


class _ConsoleHandler(logging.Handler):
    """Information goes to stdout, and warnings to stderr."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING:
            _write(record.getMessage(), sys.stdout)
        else:
            _write(f"{record.levelname.lower()}: {record.getMessage()}", sys.stderr)


log = logging.getLogger("lerobot_like")
log.addHandler(_ConsoleHandler())
log.setLevel(log.level or logging.INFO)
log.propagate = False  # Some simulators give the root logger a handler, which would repeat every line.


def echo(text: str) -> None:
    """Print what a command was asked for, such as its help. No logging level hides it."""
    _write(text, sys.stdout)


def reopen_closed_streams() -> None:
    """Point a closed standard stream at /dev/null. Otherwise the next file to be opened would receive its output."""
    for descriptor in range(3):
        try:
            os.fstat(descriptor)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)  # It gets the lowest free descriptor: this one.
    for name in "stdout", "stderr":
        stream = getattr(sys, name)
        if stream is None or getattr(stream, "closed", False):
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_WRONLY), "w"))


@contextmanager
def muted() -> Iterator[None]:
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was_disabled


class Progress:
    """A bar on a terminal, and now and then a plain line in a log file. Each `advance` is also a heartbeat."""

    def __init__(self, label: str, total: int, unit: str, done: int = 0) -> None:
        self._label, self._total, self._unit, self._done = label, total, unit, done
        self._last_line = time.monotonic()
        self._bar = None
        if _is_main() and sys.stderr.isatty():
            self._bar = tqdm(desc=label, total=total, initial=done, unit=f" {unit}", leave=False)

    def advance(self, count: int = 1) -> None:
        heartbeat.beat()
        self._done += count
        if self._bar is not None:
            self._bar.update(count)
        elif time.monotonic() - self._last_line > _SECONDS_BETWEEN_PLAIN_LINES:
            self._last_line = time.monotonic()
            log.info(f"{self._label}: {self._done} of {self._total} {self._unit}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        if self._bar is not None:
            self._bar.close()


def _is_main() -> bool:
    return "WORLD_SIZE" not in os.environ or os.environ.get("RANK", "0") == "0"


def _write(line: str, stream: TextIO) -> None:
    if not _is_main():
        return
    encoding = getattr(stream, "encoding", None) or "utf-8"  # A name may have letters that it lacks.
    try:
        tqdm.write(line.encode(encoding, "backslashreplace").decode(encoding), file=stream)
        stream.flush()
    except OSError:  # Ctrl-C also ends the `tee` behind us, or the log's disk is full. There is still a run to save.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
