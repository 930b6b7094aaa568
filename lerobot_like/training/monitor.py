"""Stop signals, non-finite losses and saves by the clock, on which all ranks must act at the same step."""

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import nullcontext

import torch

from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.config.train import TrainConfig
from lerobot_like.features import Batch
from lerobot_like.runtime.stop import Diverged, StopRequest
from lerobot_like.training.schedule import Schedule
from lerobot_like.utils import heartbeat
from lerobot_like.utils.heartbeat import Liveness

POLL_EVERY = 10  # Steps, at most. A poll is one small all-reduce and one read from the device.
_POLL_WITHIN_S = 10  # Slow steps are polled more often: torchrun kills a rank 30 s after it asks it to stop.
_WARMUP_STEPS = 3  # These may compile.
_NEVER = 2**62


class Monitor:
    """Call every method on every rank."""

    def __init__(self, devices: DeviceEnv, config: TrainConfig, schedule: Schedule, stop: StopRequest) -> None:
        self.stop_signal = 0  # Unlike the request itself, this changes on all ranks at the same step.
        self.clock_save_step = 0  # The latest step at which --save_every_s asked for a checkpoint.
        self._devices, self._schedule, self._stop = devices, schedule, stop
        self._compiles = config.compile or getattr(config.policy, "compile_model", False)
        # fp16's scaler skips a step whose gradient overflows, so there that is no failure.
        self._must_be_finite = ["loss"] if config.precision == "fp16" else ["loss", "grad_norm"]
        self._unchecked: dict[int, list[torch.Tensor]] = {}  # By step, still on the device.
        self._n_steps = 0
        self._next_poll = _NEVER
        self._save_every_s = config.save_every_s or math.inf
        self._last_step_at = self._last_save_at = time.monotonic()
        self._fastest_step_s = math.inf

    def watched(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Pass `batches` on, and tell the watchdog whether this rank is waiting for one or training on it."""
        batches = iter(batches)
        while True:
            with heartbeat.activity("waiting for a batch", Liveness.WORK):
                batch = next(batches, None)
            if batch is None:
                return
            is_warm = self._n_steps >= _WARMUP_STEPS
            # An accelerator's driver keeps a core busy while it waits, even in a hang, so CPU use proves nothing.
            liveness = Liveness.SHARED if is_warm and self._devices.device.type != "cpu" else Liveness.SHARED_WORK
            # The compiler works in other processes, whose CPU use the watchdog does not see.
            compiling = heartbeat.keep_alive() if self._compiles and not is_warm else nullcontext()
            with heartbeat.activity("training", liveness), compiling:
                yield batch

    def check(self, step: int, metrics: Batch) -> None:
        """Record a step, and poll the ranks if that is due. It always is before a save or an evaluation."""
        self._unchecked[step] = [metrics[name] for name in self._must_be_finite]
        self._n_steps += 1
        now = time.monotonic()
        self._fastest_step_s = min(self._fastest_step_s, now - self._last_step_at)
        self._last_step_at = now
        if self._n_steps == _WARMUP_STEPS or step % POLL_EVERY == 0:
            self._next_poll = min(self._next_poll, step)

        has_news = self._stop.signal_number or self._clock_wants_save()
        is_due = step >= self._next_poll or (self._devices.world_size == 1 and has_news)
        ranks_are_in_sync = step % self._devices.config.sync_period == 0
        if (is_due and ranks_are_in_sync) or self._schedule.should_save(step) or self._schedule.should_eval(step):
            self.poll(step)

    def poll(self, step: int) -> None:
        """Set `stop_signal` if any rank has received one. Raise Diverged if any has seen a NaN or an infinity."""
        step_ms = round(1000 * min(self._fastest_step_s, _POLL_WITHIN_S))
        own = torch.tensor(
            [self._stop.signal_number, -self._first_non_finite_step(), step_ms, self._clock_wants_save()]
        )
        signal_number, negated_step, step_ms, wants_save = self._devices.max(own).tolist()
        if -negated_step != _NEVER:
            raise Diverged(
                f"the loss or its gradient was not finite at step {-negated_step}, and nothing from there on was "
                "saved. Try a lower --optimizer.lr, or a wider --precision."
            )
        self.stop_signal = signal_number
        if wants_save:
            self.clock_save_step = step
        if wants_save or self._schedule.should_save(step):
            self._last_save_at = time.monotonic()
        poll_within_ms = round(1000 * min(_POLL_WITHIN_S, self._save_every_s / 4))
        self._next_poll = step + max(1, poll_within_ms // max(1, step_ms))

    def _clock_wants_save(self) -> bool:
        return time.monotonic() - self._last_save_at >= self._save_every_s

    def _first_non_finite_step(self) -> int:
        unchecked, self._unchecked = self._unchecked, {}
        if not unchecked:
            return _NEVER
        scalars = self._devices.to_host([scalar for row in unchecked.values() for scalar in row])
        are_finite = scalars.view(len(unchecked), -1).isfinite().all(1).tolist()
        return next((step for step, is_finite in zip(unchecked, are_finite, strict=True) if not is_finite), _NEVER)
