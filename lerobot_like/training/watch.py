"""Stop signals and non-finite losses, on which all ranks must act at the same step."""

import signal
import time
from types import FrameType
from typing import Self

import torch

from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.backends.launch import STOP_SIGNALS
from lerobot_like.errors import RunError, Stopped
from lerobot_like.features import Batch

POLL_EVERY = 10  # Steps. A poll is one small all-reduce and one read from the device.

_NEVER = 2**62
_SAME_KEYPRESS_S = 1.0  # One Ctrl-C can arrive twice: from the terminal, and from a launcher.


class Watch:
    def __init__(self, devices: DeviceEnv, gradients_may_overflow: bool) -> None:
        self._devices = devices
        self._watched = ["loss"] if gradients_may_overflow else ["loss", "grad_norm"]
        self._first_bad_step = torch.tensor(_NEVER, device=devices.device)
        self._signal, self._signalled_at = 0, 0.0

    def note(self, step: int, metrics: Batch) -> None:
        is_sound = torch.stack([metrics[name] for name in self._watched]).isfinite().all()
        self._first_bad_step = self._first_bad_step.where(is_sound, self._first_bad_step.clamp(max=step))

    def poll(self, step: int, force: bool) -> int:
        """The number of the signal that any rank has received, or 0. Raises if any has diverged."""
        is_alone_and_asked = self._devices.world_size == 1 and self._signal
        if not (force or step % POLL_EVERY == 0 or is_alone_and_asked):
            return 0
        news = torch.stack([torch.full_like(self._first_bad_step, self._signal), -self._first_bad_step])
        signal_number, negated_step = self._devices.max(news).tolist()
        if -negated_step != _NEVER:
            raise RunError(
                f"the loss or its gradient was not finite at step {-negated_step}, and nothing from there on was "
                "saved. Try a lower --optimizer.lr, or a wider --precision."
            )
        return signal_number

    def __enter__(self) -> Self:
        self._handlers = {number: signal.signal(number, self._on_signal) for number in STOP_SIGNALS}
        return self

    def __exit__(self, *details: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if not self._signal:
            self._signal, self._signalled_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._signalled_at > _SAME_KEYPRESS_S:
            raise Stopped(number)
