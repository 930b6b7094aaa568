"""Spreading a dataset's sentences apart. Their embeddings are close together, and differ in a few directions."""

from typing import NamedTuple

import numpy as np

_RIDGE = 0.1  # Of the mean variance. A direction with less than that is shrunk, and not blown up.
_ROUNDING = 1e-5  # Of an embedding's length. A smaller difference tells no sentences apart.


class Whitening(NamedTuple):
    """Maps an embedding e to (e - mean) @ matrix."""

    mean: np.ndarray
    matrix: np.ndarray


def fit_whitening(new: np.ndarray, known: np.ndarray, before: Whitening) -> Whitening:
    """Return a whitening that also spreads the `new` embeddings, and maps the `known` ones as `before` does.

    Both are (sentences, dim). With none known, the new ones come out centered, with a mean square of 1.
    """
    new, known = new.astype(np.float64), known.astype(np.float64)
    mean = before.mean if len(known) else new.mean(0).astype(np.float32)
    tolerance = _ROUNDING * np.linalg.norm(new, axis=1).mean()
    residuals = new - mean
    if len(known):  # Only the directions in which the known ones do not differ are free.
        _, spreads, directions = np.linalg.svd(known - mean, full_matrices=False)
        used = directions[spreads > tolerance]
        residuals -= residuals @ used.T @ used
    matrix = before.matrix if len(known) else np.zeros_like(before.matrix)
    if np.linalg.norm(residuals, axis=1).max() > tolerance:
        matrix = matrix + _zca(residuals)
    return Whitening(mean, matrix.astype(np.float32))


def _zca(residuals: np.ndarray) -> np.ndarray:
    """Return a ZCA matrix that is zero outside the span of `residuals`.

    Unlike a PCA's, it does not depend on the signs or the order of the eigenvectors, which differ between machines.
    """
    variances, vectors = np.linalg.eigh(residuals.T @ residuals / len(residuals))
    variances = np.where(variances > 1e-12 * variances.max(), variances, 0)
    gains = np.sqrt(variances) / (variances + _RIDGE * variances.mean())
    gains /= np.sqrt(np.mean(variances * gains**2))
    return vectors * gains @ vectors.T
