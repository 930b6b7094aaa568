"""The errors that reach a user as one message, without a traceback."""

import difflib
import importlib.util
import signal
from collections.abc import Iterable


class InputError(Exception):
    """Bad input (exit status 2). The message names the cause and the fix."""


class RunError(Exception):
    """A run that cannot go on, for a known reason (exit status 1)."""


class Stopped(BaseException):
    """A signal asked us to stop."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.exit_status = stop_status(signal_number)


def stop_status(signal_number: int) -> int:
    """130 for Ctrl-C. A scheduler's warning, whichever signal it is, counts as SIGTERM."""
    return 128 + (signal.SIGINT if signal_number == signal.SIGINT else signal.SIGTERM)


def require_extra(extra: str, module: str, purpose: str) -> None:
    """Refuse `purpose` unless `module` is installed, without paying for its import."""
    if importlib.util.find_spec(module) is None:
        raise InputError(f"{purpose} needs the '{extra}' extra, which is not installed. {install_command(extra)}")


def install_command(extra: str) -> str:
    return f'Run: pip install "lerobot_like[{extra}]" (in a clone: pip install -e ".[{extra}]")'


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """The choice that `word` is most likely a typo of."""
    return next(iter(difflib.get_close_matches(word, list(choices), n=1)), None)


def first_line(error: BaseException) -> str:
    """A library's error, cut down to fit inside one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__
