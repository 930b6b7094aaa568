"""Normalisation statistics, compared with numpy's."""

import numpy as np
import pytest

from lerobot_like.datasets import statistics
from tests.helpers import read_json, write_dataset

NAMES = "min", "max", "mean", "std"


@pytest.mark.parametrize("shape", [(300,), (300, 4), (300, 2, 3)])
def test_column_stats_equal_numpys_bit_for_bit_and_leave_their_input_alone(shape):
    values = np.random.default_rng(0).normal(3, 2, shape)
    original = values.copy()
    stats = statistics.column_stats(values)
    assert np.array_equal(values, original)
    columns = values[:, None] if values.ndim == 1 else values
    for name in NAMES:
        assert np.array_equal(stats[name], getattr(columns, name)(0))


def test_column_stats_ignore_nan_and_infinity():
    stats = statistics.column_stats(np.array([[1, np.nan], [np.inf, np.nan], [5, -np.inf]]))
    assert [stats[name].tolist() for name in NAMES] == [[1, 0], [5, 0], [3, 0], [2, 0]]


def test_camera_stats_equal_those_of_the_pixels():
    images = np.random.default_rng(0).integers([0, 50, 200], [100, 250, 256], (4, 20, 20, 3)).astype(np.uint8)
    pixels = images.reshape(-1, 3) / 255
    stats = statistics.camera_stats(images, use_imagenet_stats=False)
    for name in NAMES:
        np.testing.assert_allclose(stats[name].ravel(), getattr(pixels, name)(0))
    for name, q in {"q01": 0.01, "q10": 0.1, "q90": 0.9, "q99": 0.99}.items():
        np.testing.assert_allclose(stats[name].ravel(), np.quantile(pixels, q, axis=0), atol=1 / 255)


def test_the_written_statistics_cover_every_episode(tmp_path):
    rows = []
    root = write_dataset(tmp_path / "data", [5, 3, 4], edit=lambda row: rows.append(row) or row)
    actions = np.float64([row["action"] for row in rows])
    stored = read_json(root / "meta/stats.json")["action"]
    assert stored["count"] == [12]
    for name in NAMES:
        np.testing.assert_allclose(stored[name], getattr(actions, name)(0))
