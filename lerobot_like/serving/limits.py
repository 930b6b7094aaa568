"""Holding actions within a range and a largest change per step. It needs only NumPy."""

from collections.abc import Sequence

import numpy as np

from lerobot_like.errors import InputError

Bound = float | Sequence[float] | None  # For all dimensions, or for each.


class ActionLimits:
    def __init__(self, n_dimensions: int, low: Bound = None, high: Bound = None, max_change: Bound = None) -> None:
        self.settings = {"low": low, "high": high, "max_change": max_change}
        self._low = _for_each_dimension("low", low, -np.inf, n_dimensions)
        self._high = _for_each_dimension("high", high, np.inf, n_dimensions)
        self._max_change = _for_each_dimension("max_change", max_change, np.inf, n_dimensions)
        self.limits_change = max_change is not None
        if crossed := np.flatnonzero(self._low > self._high).tolist():
            raise InputError(f"--limits.low is above --limits.high in dimension {crossed[0]}. Swap them.")

    def hold(self, actions: np.ndarray, previous: np.ndarray | None) -> tuple[np.ndarray, dict[str, list[int]]]:
        """Return `actions`, (steps, dimensions), within the limits, and for each limit that acted, its dimensions.

        `previous` is the action before the first. If it is out of range, the range comes first.
        """
        in_range = actions.clip(self._low, self._high)
        held = in_range.copy()
        if self.limits_change:
            previous = held[0] if previous is None else previous.astype(np.float32).clip(self._low, self._high)
            for action in held:
                previous = action.clip(previous - self._max_change, previous + self._max_change, out=action)
        changes = {"range": in_range != actions, "change": held != in_range}
        return held, {name: np.flatnonzero(where.any(0)).tolist() for name, where in changes.items() if where.any()}


def _for_each_dimension(name: str, bound: Bound, default: float, n_dimensions: int) -> np.ndarray:
    values = np.asarray(default if bound is None else bound, np.float32)
    if values.shape not in ((), (n_dimensions,)):
        raise InputError(
            f"--limits.{name} has {values.size} values, but the action has {n_dimensions} dimensions. Give one number "
            "for all, or a list with one for each."
        )
    return np.broadcast_to(values, n_dimensions)
