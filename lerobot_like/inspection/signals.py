"""The two signals that are judged and plotted, the state and the action, whatever a dataset calls their columns."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lerobot_like.features import ACTION, STATE, Arrays

_MAX_COLUMN_SIZE = 512  # A larger column is a point cloud or an embedding, not a list of joints.
# For each signal, the first pattern that matches any key selects its columns.
_PATTERNS = {
    "state": (re.escape(STATE), r"(observations?\.)?states?([._].*)?", r"observation\..*"),
    "action": (re.escape(ACTION), r"(observation\.)?actions?([._].*)?"),
}


class Signal(NamedTuple):
    """The columns that are joined into the state or the action, and a name for each of their dimensions."""

    keys: list[str]
    joints: list[str]

    def read(self, columns: Arrays) -> np.ndarray | None:
        """Return an episode's values as (rows, joints), or None if it has other columns than the first episode."""
        if not all(key in columns for key in self.keys):
            return None
        values = np.hstack([columns[key].reshape(len(columns[key]), -1) for key in self.keys], dtype=np.float64)
        return values if values.shape[1] == len(self.joints) else None


def find_signals(columns: Arrays, column_names: Mapping[str, Sequence[str]]) -> dict[str, Signal]:
    """Return "state" and "action", if one episode's `columns` have them."""
    sizes = {key: values[0].size for key, values in columns.items() if 0 < values[0].size <= _MAX_COLUMN_SIZE}
    signals = {}
    for name, patterns in _PATTERNS.items():
        matches = ([key for key in sizes if re.fullmatch(pattern, key)] for pattern in patterns)
        if keys := next(filter(None, matches), None):
            joints: list[str] = []
            for key in keys:
                names = column_names.get(key, ())
                prefix = key if len(keys) > 1 else "dimension"
                joints += names if len(names) == sizes[key] else [f"{prefix} {index}" for index in range(sizes[key])]
            signals[name] = Signal(keys, joints)
    return signals
