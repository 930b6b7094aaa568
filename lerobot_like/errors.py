"""The errors that are shown to the user as one message, without a traceback."""

import difflib
import importlib.util
import signal
import traceback
from collections.abc import Iterable
from pathlib import Path

ORIGIN = "raised_in"  # The attribute that stands in for the traceback of an error from another process.


class InputError(Exception):
    """Bad input (exit status 2). The message names the cause and the fix."""


class RunError(Exception):
    """A run that cannot continue, for a known reason (exit status 1)."""


class Stopped(BaseException):
    """The process received a stop signal."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.exit_status = stop_status(signal_number)


def stop_status(signal_number: int) -> int:
    """Return the exit status: 130 for Ctrl-C, and SIGTERM's 143 for any signal that a scheduler warns with."""
    return 128 + (signal.SIGINT if signal_number == signal.SIGINT else signal.SIGTERM)


def require_extra(extra: str, module: str, purpose: str) -> None:
    """Raise InputError unless `module`, which `purpose` needs, is installed. This does not import it."""
    if importlib.util.find_spec(module) is None:
        raise InputError(f"{purpose} needs the '{extra}' extra, which is not installed. {install_command(extra)}")


def install_command(extra: str) -> str:
    return f'Run: pip install "lerobot_like[{extra}]" (in a clone: pip install -e ".[{extra}]")'


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """Return the choice that `word` is most likely a typo of, or None if none is close."""
    return next(iter(difflib.get_close_matches(word, list(choices), n=1)), None)


def first_line(error: BaseException) -> str:
    """Return the first line of a library's error, for quoting inside a message."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


def origin(error: BaseException) -> str:
    """Return the function and the line that raised `error`."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    return vars(error).get(ORIGIN, f"{last.name} ({Path(last.filename).name}:{last.lineno})")
