"""What is said of a suspect episode, and the robust statistics by which the checks judge one."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

_MAD_TO_STD = 1.4826


class Finding(NamedTuple):
    episode: int
    kind: str
    reason: str
    rows: range = range(0)  # The suspect stretch.
    signal: str | None = None  # "state", "action" or a camera's key. None stands for all of them.
    joint: int | None = None

    def to_dict(self) -> dict[str, Any]:
        frames = [self.rows[0], self.rows[-1]] if self.rows else None
        return {"kind": self.kind, "reason": self.reason, "frames": frames}


def usual(values: ArrayLike) -> np.ndarray:
    """Return the lower median over the first axis, which faults in up to half of the episodes cannot raise."""
    return np.quantile(np.asarray(values, np.float64), 0.5, axis=0, method="lower")


def spread(values: ArrayLike) -> np.ndarray:
    """Return the standard deviation over the first axis, estimated from the median absolute deviation."""
    return _MAD_TO_STD * usual(np.abs(np.asarray(values) - usual(values)))


def in_frames(rows: range) -> str:
    return f"in frame {rows[0]}" if len(rows) == 1 else f"in frames {rows[0]} to {rows[-1]}"
