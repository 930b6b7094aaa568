"""A mirrored run normalizes with the statistics of the data and its mirror image together."""

import numpy as np

from lerobot_like.datasets.config import DatasetConfig
from lerobot_like.datasets.mirror import VectorMirror, parse_mirror
from lerobot_like.features import Arrays, Stats

_BOUNDS = ("min", "max"), ("q01", "q99"), ("q10", "q90")


def with_mirror(stats: Stats, config: DatasetConfig) -> Stats:
    """Without this, an arm that never moves in the data would stay a constant, although its mirror image moves."""
    vectors, _ = parse_mirror(config.mirror)
    return stats | {key: _pooled(stats[key], mirror) for key, mirror in vectors.items() if key in stats}


def _pooled(stats: Arrays, mirror: VectorMirror) -> Arrays:
    """The quantiles cannot be pooled exactly, so each pair spans those of both halves."""
    mean, other_mean = stats["mean"], mirror(stats["mean"])
    variance = (stats["std"] ** 2 + stats["std"][mirror.sources] ** 2) / 2 + ((mean - other_mean) / 2) ** 2
    pooled = {"mean": (mean + other_mean) / 2, "std": np.sqrt(variance)}
    for low, high in _BOUNDS:
        if low in stats:
            bounds = np.stack([stats[low], stats[high], mirror(stats[low]), mirror(stats[high])])
            pooled[low], pooled[high] = bounds.min(0), bounds.max(0)
    return stats | pooled
