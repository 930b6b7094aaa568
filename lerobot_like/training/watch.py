"""Stop signals and non-finite losses, on which all ranks must act at the same step."""

import math
import os
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from types import FrameType
from typing import Self

import torch

from lerobot_like import pulse
from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.backends.launch import STOP_SIGNALS
from lerobot_like.errors import RunError, Stopped
from lerobot_like.features import Batch
from lerobot_like.pulse import Life
from lerobot_like.training.config import TrainConfig

POLL_EVERY = 10  # Steps, at most. A poll is one small all-reduce and one read from the device.
_POLL_WITHIN_S = 10  # Slow steps are polled more often: torchrun kills a rank 30 s after it asks it to stop.
_WARM_UP_STEPS = 3  # They may compile.
_NEVER = 2**62
_SAME_KEYPRESS_S = 1.0  # One Ctrl-C can arrive twice: from the terminal, and from a launcher.


class Diverged(RunError):
    """All ranks raise it together."""


class Watch:
    def __init__(self, devices: DeviceEnv, config: TrainConfig) -> None:
        self._devices, self._compiles = devices, config.compile
        self._watched = ["loss"] if config.precision == "fp16" else ["loss", "grad_norm"]  # fp16 skips an overflow.
        self._unread: dict[int, list[torch.Tensor]] = {}
        self._interrupted_at = math.inf
        self._n_noted, self._next_poll = 0, _NEVER
        self._noted_at, self._quickest_step_s = time.monotonic(), math.inf

    def over(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Pass `batches` on, and tell the watchdog whether one is being waited for or learnt from."""
        batches = iter(batches)
        while True:
            with pulse.doing("waiting for a batch", Life.WORK):
                batch = next(batches, None)
            if batch is None:
                return
            # An accelerator's driver keeps a processor busy while it waits, even for ever.
            is_warm = self._n_noted >= _WARM_UP_STEPS
            life = Life.SHARED if is_warm and self._devices.device.type != "cpu" else Life.SHARED_WORK
            in_a_compiler = pulse.patiently() if self._compiles and not is_warm else nullcontext()  # Another process.
            with pulse.doing("training", life), in_a_compiler:
                yield batch

    def note(self, step: int, metrics: Batch) -> None:
        self._unread[step] = [metrics[name] for name in self._watched]
        before, self._noted_at, self._n_noted = self._noted_at, time.monotonic(), self._n_noted + 1
        self._quickest_step_s = min(self._quickest_step_s, self._noted_at - before)
        if self._n_noted == _WARM_UP_STEPS or step % POLL_EVERY == 0:
            self._next_poll = min(self._next_poll, step)

    def poll(self, step: int, force: bool) -> int:
        """The number of the signal that any rank has received, or 0. Raises if any has diverged."""
        is_due = step >= self._next_poll or (self._devices.world_size == 1 and pulse.stop_signal)
        if not (force or (is_due and step % self._devices.config.steps_in_a_round == 0)):
            return 0
        news = [pulse.stop_signal, -self._first_bad_step(), round(1000 * min(self._quickest_step_s, _POLL_WITHIN_S))]
        signal_number, negated_step, step_ms = self._devices.max(torch.tensor(news)).tolist()
        if -negated_step != _NEVER:
            raise Diverged(
                f"the loss or its gradient was not finite at step {-negated_step}, and nothing from there on was "
                "saved. Try a lower --optimizer.lr, or a wider --precision."
            )
        self._next_poll = step + max(1, 1000 * _POLL_WITHIN_S // max(1, step_ms))
        return signal_number

    def __enter__(self) -> Self:
        self._handlers = {number: signal.signal(number, self._on_signal) for number in STOP_SIGNALS}
        # A handler waits for the main thread, which may be in a collective for as long as another rank evaluates.
        heard, self._told = os.pipe()
        os.set_blocking(self._told, False)
        self._wakeup_before = signal.set_wakeup_fd(self._told, warn_on_full_buffer=False)
        threading.Thread(target=_listen, args=[heard], daemon=True).start()
        return self

    def __exit__(self, *details: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(self._wakeup_before)
        os.close(self._told)

    def _first_bad_step(self) -> int:
        unread, self._unread = self._unread, {}
        if not unread:
            return _NEVER
        scalars = self._devices.to_host([scalar for row in unread.values() for scalar in row]).view(len(unread), -1)
        is_finite = scalars.isfinite().all(1).tolist()
        return next((step for step, is_good in zip(unread, is_finite, strict=True) if not is_good), _NEVER)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        pulse.stop_signal = pulse.stop_signal or number
        if number == signal.SIGINT:
            if time.monotonic() - self._interrupted_at > _SAME_KEYPRESS_S:
                raise Stopped(number)
            self._interrupted_at = min(self._interrupted_at, time.monotonic())


def _listen(descriptor: int) -> None:
    with os.fdopen(descriptor, "rb", buffering=0) as pipe:
        while number := pipe.read(1):
            if number[0] in STOP_SIGNALS:
                pulse.stop_signal = pulse.stop_signal or number[0]
