"""Per-column statistics, in the shapes that LeRobot stores."""

from collections.abc import Iterable

import numpy as np

from lerobot_like.features import Arrays

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q90": 0.9, "q99": 0.99}

IMAGENET_STATS = {
    name: np.array(values).reshape(3, 1, 1)
    for name, values in {
        "mean": (0.485, 0.456, 0.406),
        "std": (0.229, 0.224, 0.225),
        "min": (0.0, 0.0, 0.0),
        "max": (1.0, 1.0, 1.0),
    }.items()
}


def column_stats(values: np.ndarray) -> Arrays:
    """Over the rows of `values`. A scalar column counts as size 1."""
    values = values.astype(np.float64).reshape(len(values), *(values.shape[1:] or (1,)))
    return {"min": values.min(0), "max": values.max(0), "mean": values.mean(0), "std": values.std(0)}


def finite_stats(values: np.ndarray) -> Arrays:
    """The same, leaving out NaN and infinity, which JSON cannot hold. With nothing left, 0."""
    values = np.ma.masked_invalid(values.astype(np.float64).reshape(len(values), *(values.shape[1:] or (1,))))
    return {name: getattr(values, name)(0).filled(0) for name in ("min", "max", "mean", "std")}


def quantiles(values: np.ndarray) -> Arrays:
    return dict(zip(_QUANTILES, np.quantile(values, list(_QUANTILES.values()), axis=0), strict=True))


def camera_stats(pictures: Iterable[np.ndarray], use_imagenet_stats: bool) -> Arrays:
    """What a policy normalises a camera by."""
    if use_imagenet_stats:
        return IMAGENET_STATS | {name: IMAGENET_STATS["max" if q > 0.5 else "min"] for name, q in _QUANTILES.items()}
    counts = colour_counts(pictures)
    below = counts.cumsum(1) / counts.sum(1, keepdims=True)
    return picture_stats(counts) | {name: (below < q).sum(1).reshape(3, 1, 1) / 255 for name, q in _QUANTILES.items()}


def colour_counts(pictures: Iterable[np.ndarray]) -> np.ndarray:
    """(3, 256): how often each channel has each level. Counts from several sources simply add."""
    counts = np.zeros((3, 256), np.int64)
    for picture in pictures:
        for channel in range(3):
            counts[channel] += np.bincount(picture[..., channel].ravel(), minlength=256)
    return counts


def picture_stats(counts: np.ndarray) -> Arrays:
    levels, shares = np.arange(256) / 255, counts / counts.sum(1, keepdims=True)
    mean = shares @ levels
    stats = {
        "min": np.where(counts > 0, levels, 1).min(1),
        "max": np.where(counts > 0, levels, 0).max(1),
        "mean": mean,
        "std": np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(1)),
    }
    return {name: values.reshape(3, 1, 1) for name, values in stats.items()}
