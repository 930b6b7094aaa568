"""A robot's side of a policy server. It needs only NumPy, msgpack and websockets."""

import logging
import math
import time
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple, Self

import numpy as np

from lerobot_like.errors import InputError, RunError
from lerobot_like.serving import protocol
from lerobot_like.serving.connection import Connection, Reply, ServerGone
from lerobot_like.serving.limits import ActionLimits

__all__ = ["PolicyClient", "ServerGone", "ServerLate"]

_N_REMEMBERED_DELAYS = 10  # The next delay is taken to be the longest of these (Black et al., 2025, Algorithm 1).


class ServerLate(RunError):
    """There is no action for this step. Hold the robot, and call again at the next step."""


class _Chunk(NamedTuple):
    start: int  # The step of its observation, and so of its first action.
    actions: np.ndarray

    @property
    def end(self) -> int:
        return self.start + len(self.actions)


class _Pending(NamedTuple):
    step: int
    future: Future[tuple[Reply, float]]  # With the seconds that it took.


class PolicyClient:
    """Call `select_action` once at each step of the control loop. A step is a call, and not a span of time.

    `fps` and `n_action_steps` are by default the server's. A step with no action left waits for up to `patience_s`,
    by default one period, and a server that is silent for `timeout_s` counts as gone. Without `prefetch`, a chunk is
    asked for only when it is due, and waited for.
    """

    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        *,
        fps: float | None = None,
        n_action_steps: int | None = None,
        prefetch: bool = True,
        patience_s: float | None = None,
        timeout_s: float = 10.0,
    ) -> None:
        for name, value in {"fps": fps, "n_action_steps": n_action_steps, "timeout_s": timeout_s}.items():
            if value is not None and not 0 < value < math.inf:
                raise InputError(f"{name} must be above 0 and finite, but is {value}.")
        if patience_s is not None and not 0 <= patience_s < math.inf:
            raise InputError(f"patience_s must be at least 0 and finite, but is {patience_s}.")
        self._connection = Connection(url, api_key, timeout_s)
        self.metadata = self._connection.metadata
        self._served = served = self.metadata if self._connection.is_ours else {}
        if not (rate := fps or served.get("fps")):
            self._connection.close()
            raise InputError(f"the server at {url} does not say at what rate its policy acts. Pass fps=.")
        self.fps: float = rate
        self.n_limited = 0  # The chunks and the steps that the server's action limits have changed.
        self._n_action_steps = n_action_steps or served.get("n_action_steps") or math.inf
        self._ensemble_coeff = served.get("temporal_ensemble_coeff")
        self._prefetch = prefetch
        self._patience_s = 1 / rate if patience_s is None else patience_s
        self._limits = ActionLimits(len(served["joint_names"]), **served["limits"]) if served.get("limits") else None
        self._history: deque[dict[str, Any]] = deque(maxlen=served.get("n_obs_steps", 1))
        self._delays: deque[int] = deque(maxlen=_N_REMEMBERED_DELAYS)
        self._thread = ThreadPoolExecutor(1, "policy client")
        self.reset()

    def reset(self, seed: int | None = None) -> None:
        """Start an episode, or go on after a pause. With a seed, the policy's noise follows from it and the step."""
        if seed is not None and not (isinstance(seed, int | np.integer) and seed >= 0):
            raise InputError(f"a seed must be a whole number, 0 or more, but is {seed!r}.")
        self._seed, self._step = seed, 0
        self._history.clear()
        self._chunks: list[_Chunk] = []  # Oldest first. Only temporal ensembling keeps more than one.
        self._pending: _Pending | None = None  # A reply that is on its way belongs to the last episode.
        self._previous_action: np.ndarray | None = None

    def select_action(self, observation: Mapping[str, Any]) -> np.ndarray:
        """Return this step's action, for one robot's observation. An action is never repeated or made up.

        An episode's first call waits for its chunk. It raises ServerLate, ServerGone, or for a refusal InputError.
        """
        self._connection.check_open()
        self._observe(observation)
        try:
            self._take_reply(0)
            if self._pending is None and self._is_due():
                self._ask()
            if not self._has_action():
                self._take_reply(self._patience_s if self._prefetch and self._chunks else None)
            if not self._has_action():
                raise ServerLate(
                    f"the server at {self._connection.url} is late, and no action is left for step {self._step}."
                )
            return self._next_action()
        finally:
            self._step += bool(self._chunks)  # An episode starts with its first chunk.

    def close(self) -> None:
        self._connection.close()
        self._thread.shutdown(cancel_futures=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    @property
    def _expected_delay(self) -> int:
        """In steps, with one to spare."""
        return max(self._delays, default=0) + 1 if self._prefetch else 0

    def _observe(self, observation: Mapping[str, Any]) -> None:
        if not isinstance(observation, Mapping):
            raise InputError(f"an observation is a dict of arrays, not a {type(observation).__name__}.")
        if not self._chunks:
            self._history.clear()
        own = _copied(observation)  # A camera's driver may write the next frame into the same array.
        self._history.extend([own] * (1 if self._history else self._history.maxlen or 1))

    def _is_due(self) -> bool:
        if not self._chunks:
            return True
        newest = self._chunks[-1]
        return self._step - newest.start >= self._n_action_steps or newest.end - self._step <= self._expected_delay

    def _has_action(self) -> bool:
        if not self._prefetch and self._pending:
            return False
        return bool(self._chunks) and self._step < self._chunks[-1].end

    def _ask(self) -> None:
        request = self._history[-1]
        if self._served:
            request = self._with_history(request) | self._options()
        self._pending = _Pending(self._step, self._thread.submit(self._timed, request))

    def _timed(self, request: dict[str, Any]) -> tuple[Reply, float]:
        started = time.perf_counter()
        return self._connection.infer(request), time.perf_counter() - started

    def _with_history(self, latest: dict[str, Any]) -> dict[str, Any]:
        """Leave out the arrays that the policy does not read. If one is missing, the server's error lists them all."""
        steps = [protocol.flattened(step) for step in self._history]
        if not all(key in step for key in self._served["inputs"] for step in steps):
            return latest
        request = {key: value for key, value in steps[-1].items() if key in protocol.TASK_KEYS}
        for key in self._served["inputs"]:
            try:
                request[key] = np.stack([step[key] for step in steps]) if len(steps) > 1 else steps[0][key]
            except ValueError:
                raise InputError(f"{key} has changed its shape since the last step. Call reset() first.") from None
        return request

    def _options(self) -> dict[str, Any]:
        options: dict[str, Any] = {protocol.RESET: not self._chunks, protocol.PREVIOUS_ACTION: self._previous_action}
        if self._seed is not None:
            options[protocol.SEED] = int(np.random.SeedSequence([self._seed, self._step]).generate_state(1)[0])
        if self._prefetch and self._has_action() and self._ensemble_coeff is None:
            newest = self._chunks[-1]
            remaining = newest.actions[self._step - newest.start :]
            options[protocol.COMMITTED_ACTIONS] = remaining[: self._expected_delay]
        return options

    def _take_reply(self, wait_s: float | None) -> None:
        """Without `wait_s`, wait for as long as the connection does."""
        if self._pending is None or not wait([self._pending.future], wait_s).done:
            return
        (start, future), self._pending = self._pending, None
        reply, seconds = future.result()
        self._delays.append(max(self._step - start, math.ceil(seconds * self.fps)))
        self._note_limits(reply.is_limited)
        unplayed = [chunk for chunk in self._chunks if chunk.end > self._step and self._ensemble_coeff is not None]
        self._chunks = [*unplayed, _Chunk(start, reply.actions)]

    def _next_action(self) -> np.ndarray:
        """Steps that have passed since a chunk's observation are stale, so it is entered that far in."""
        predictions = np.stack(
            [each.actions[self._step - each.start] for each in self._chunks if self._step < each.end]
        )
        weights = np.exp(-(self._ensemble_coeff or 0.0) * np.arange(len(predictions)))  # ACT, Algorithm 2.
        action = (weights / weights.sum() @ predictions).astype(np.float32)
        if self._limits:  # The server cannot know at which step one chunk gives way to the next.
            (action,), acted = self._limits.hold(action[None], self._previous_action)
            self._note_limits(bool(acted))
        self._previous_action = action
        return action.copy()

    def _note_limits(self, have_acted: bool) -> None:
        if have_acted and not self.n_limited:
            logging.getLogger(__name__).warning(f"the server's action limits have acted, first at step {self._step}.")
        self.n_limited += have_acted


def _copied(observation: Mapping[str, Any]) -> dict[str, Any]:
    def copied(value: Any) -> Any:
        if isinstance(value, Mapping):
            return _copied(value)
        if isinstance(value, list):
            return [*map(copied, value)]
        return np.asarray(value).copy() if hasattr(value, "__array__") and not np.isscalar(value) else value

    return {key: copied(value) for key, value in observation.items()}
