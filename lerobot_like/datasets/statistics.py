"""Normalisation statistics, in the shapes that LeRobot stores."""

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
    """Return the min, max, mean and std over the first axis. A column of scalars gives shape (1,).

    NaN and infinity are ignored, since JSON cannot store them. A dimension with no finite value gets 0.
    """
    # All of the work is done in this one copy. A masked array would make several.
    values = values.astype(np.float64).reshape(len(values), *(values.shape[1:] or (1,)))
    invalid = ~np.isfinite(values)
    count = np.maximum(1, len(values) - invalid.sum(0))

    def filled(value: float) -> np.ndarray:
        values[invalid] = value
        return values

    stats = {"min": filled(np.inf).min(0), "max": filled(-np.inf).max(0)}
    stats["mean"] = filled(0).sum(0) / count
    values -= stats["mean"]
    values *= values
    stats["std"] = np.sqrt(filled(0).sum(0) / count)
    return {name: np.where(np.isfinite(stat), stat, 0.0) for name, stat in stats.items()}


def quantiles(values: np.ndarray) -> Arrays:
    return dict(zip(_QUANTILES, np.quantile(values, list(_QUANTILES.values()), axis=0), strict=True))


def camera_stats(images: Iterable[np.ndarray], use_imagenet_stats: bool) -> Arrays:
    """Return the statistics that a policy normalises a camera with, each of shape (3, 1, 1) on a scale of 0 to 1."""
    if use_imagenet_stats:
        return IMAGENET_STATS | {name: IMAGENET_STATS["max" if q > 0.5 else "min"] for name, q in _QUANTILES.items()}
    histogram = colour_histogram(images)
    cdf = histogram.cumsum(1) / histogram.sum(1, keepdims=True)
    image_quantiles = {name: (cdf < q).sum(1).reshape(3, 1, 1) / 255 for name, q in _QUANTILES.items()}
    return histogram_stats(histogram) | image_quantiles


def colour_histogram(images: Iterable[np.ndarray]) -> np.ndarray:
    """Count each uint8 value in each channel, shape (3, 256). Histograms are combined by adding them."""
    histogram = np.zeros((3, 256), np.int64)
    for image in images:
        for channel in range(3):
            histogram[channel] += np.bincount(image[..., channel].ravel(), minlength=256)
    return histogram


def histogram_stats(histogram: np.ndarray) -> Arrays:
    """Return the min, max, mean and std of each channel of a `colour_histogram`."""
    intensities = np.arange(256) / 255
    probabilities = histogram / histogram.sum(1, keepdims=True)
    mean = probabilities @ intensities
    stats = {
        "min": np.where(histogram > 0, intensities, 1).min(1),
        "max": np.where(histogram > 0, intensities, 0).max(1),
        "mean": mean,
        "std": np.sqrt((probabilities * (intensities - mean[:, None]) ** 2).sum(1)),
    }
    return {name: values.reshape(3, 1, 1) for name, values in stats.items()}
