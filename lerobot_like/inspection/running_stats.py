"""A column's statistics over a dataset that does not fit in memory."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass
class RunningStats:
    """A column's statistics over its finite values, merged episode by episode with Chan's parallel algorithm."""

    shape: tuple[int, ...]
    dtype: str
    count: Any = 0
    mean: Any = 0.0
    m2: Any = 0.0  # The sum of squared deviations from the mean.
    min: Any = np.inf
    max: Any = -np.inf

    def update(self, values: np.ndarray) -> None:
        values = values.reshape(len(values), -1).astype(np.float64)
        is_finite = np.isfinite(values)
        count = is_finite.sum(0)
        mean = np.where(is_finite, values, 0).sum(0) / np.maximum(1, count)
        variance = (np.where(is_finite, values - mean, 0) ** 2).sum(0) / np.maximum(1, count)
        delta = mean - self.mean
        weight = count / np.maximum(1, self.count + count)
        self.m2 += variance * count + delta**2 * self.count * weight
        self.mean = self.mean + delta * weight
        self.count = self.count + count
        self.min = np.minimum(self.min, np.where(is_finite, values, np.inf).min(0))
        self.max = np.maximum(self.max, np.where(is_finite, values, -np.inf).max(0))

    def to_dict(self) -> dict[str, list[float | None]]:
        """Return the statistics, with None for a dimension that had no finite value."""
        std = np.sqrt(self.m2 / np.maximum(1, self.count))
        stats = {"min": self.min, "max": self.max, "mean": self.mean, "std": std}
        return {name: np.ma.masked_where(self.count == 0, values).tolist() for name, values in stats.items()}
