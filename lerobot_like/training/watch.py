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

POLL_EVERY = (
    10  # Steps, and then up to local SGD's next averaging. A poll is one small all-reduce and one read from the device.
)

_NEVER = 2**62
_SAME_KEYPRESS_S = 1.0  # One Ctrl-C can arrive twice: from the terminal, and from a launcher.


class Watch:
    def __init__(self, devices: DeviceEnv, gradients_may_overflow: bool) -> None:
        self._devices = devices
        self._watched = ["loss"] if gradients_may_overflow else ["loss", "grad_norm"]
        self._unread: dict[int, list[torch.Tensor]] = {}
        self._signal, self._signalled_at = 0, 0.0

    def note(self, step: int, metrics: Batch) -> None:
        self._unread[step] = [metrics[name] for name in self._watched]

    def poll(self, step: int, force: bool) -> int:
        """The number of the signal that any rank has received, or 0. Raises if any has diverged."""
        is_alone_and_asked = self._devices.world_size == 1 and self._signal
        is_due = any(each % POLL_EVERY == 0 for each in self._unread) or is_alone_and_asked
        if not (force or (is_due and step % self._devices.config.steps_in_a_round == 0)):
            return 0
        unread, self._unread = self._unread, {}
        scalars = self._devices.to_host([scalar for row in unread.values() for scalar in row]).view(len(unread), -1)
        bad_steps = [each for each, row in zip(unread, scalars, strict=True) if not row.isfinite().all()]
        news = torch.tensor([self._signal, -min(bad_steps, default=_NEVER)])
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
