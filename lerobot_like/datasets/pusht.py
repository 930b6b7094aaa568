"""gym-pusht's keypoints and reward, which the PushT demonstrations lack, from the block's pose."""

import numpy as np
import shapely

from lerobot_like.features import ENV_STATE, REWARD, STATE, SUCCESS, Arrays

# The bar's corners and then the stem's, in the block's frame and in the simulator's order.
_CORNERS = np.array([(-60, 0), (60, 0), (60, 30), (-60, 30), (-15, 30), (15, 30), (15, 120), (-15, 120)], float)
_OUTLINE = [0, 1, 2, 5, 6, 7, 4, 3]
_GOAL = np.array([256, 256, np.pi / 4])
_SUCCESS_COVERAGE = 0.95


def derived_columns(states: np.ndarray) -> Arrays:
    """From one episode's (rows, 5): the pusher's x and y, and the block's x, y and angle."""
    corners = _corners(states[:, 2:].astype(np.float64))
    goal = shapely.polygons(_corners(_GOAL[None])[0, _OUTLINE])
    blocks = shapely.polygons(np.nan_to_num(corners[:, _OUTLINE]))  # A NaN is reported with the keypoints.
    coverage = shapely.area(shapely.intersection(blocks, goal)) / goal.area
    # An action earns the next row's coverage. The last one's outcome was not recorded, so its own row stands in.
    coverage = np.append(coverage[1:], coverage[-1])
    return {
        STATE: states[:, :2],
        ENV_STATE: corners.reshape(-1, 16).astype(np.float32),
        REWARD: np.minimum(coverage / _SUCCESS_COVERAGE, 1).astype(np.float32),
        SUCCESS: coverage > _SUCCESS_COVERAGE,
    }


def _corners(poses: np.ndarray) -> np.ndarray:
    """(rows, 8, 2)"""
    turned = (_CORNERS[:, 0] + 1j * _CORNERS[:, 1]) * np.exp(1j * poses[:, 2:])
    return np.stack([turned.real, turned.imag], axis=-1) + poses[:, None, :2]
