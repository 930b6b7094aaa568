"""A request to end one run early. The monitor, the evaluator, the watchdog and the loader workers share it."""

import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from lerobot_like.errors import RunError, Stopped
from lerobot_like.runtime.launcher import STOP_SIGNALS

_SAME_KEYPRESS_S = 1.0  # One Ctrl-C can arrive twice: from the terminal, and from a launcher.


class Diverged(RunError):
    """The loss or its gradient was not finite. All ranks raise it together."""


class StopRequest:
    def __init__(self) -> None:
        self.signal_number = 0  # The first that this rank has received, or that the watchdog has heard of.
        self.failure = ""  # Why this rank cannot continue, as found by another thread while the main one is busy.
        self._first_interrupt_at = math.inf

    def request(self, signal_number: int) -> None:
        self.signal_number = self.signal_number or signal_number

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Turn stop signals into a request, so that the run can save first. A second Ctrl-C stops it at once."""
        handlers = {number: signal.signal(number, self._on_signal) for number in STOP_SIGNALS}
        # A handler has to wait for the main thread, which may sit in a collective while another rank evaluates.
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        previous_wakeup = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        threading.Thread(target=self._listen, args=[reader], daemon=True).start()
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
            signal.set_wakeup_fd(previous_wakeup)
            os.close(writer)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self.request(number)
        if number == signal.SIGINT:
            if time.monotonic() - self._first_interrupt_at > _SAME_KEYPRESS_S:
                raise Stopped(number)
            self._first_interrupt_at = min(self._first_interrupt_at, time.monotonic())

    def _listen(self, descriptor: int) -> None:
        with os.fdopen(descriptor, "rb", buffering=0) as pipe:
            while number := pipe.read(1):
                if number[0] in STOP_SIGNALS:
                    self.request(number[0])
