"""Deriving gym-pusht's keypoints and reward, which the PushT demonstrations lack, from the block's pose."""

import numpy as np
import shapely

from lerobot_like.features import ENV_STATE, REWARD, STATE, SUCCESS, Arrays

# The corners of the T's bar and then of its stem, in the block's frame and in the simulator's order.
_KEYPOINTS = np.array([(-60, 0), (60, 0), (60, 30), (-60, 30), (-15, 30), (15, 30), (15, 120), (-15, 120)], float)
_OUTLINE = [0, 1, 2, 5, 6, 7, 4, 3]  # The keypoints in order around the T.
_GOAL_POSE = np.array([256, 256, np.pi / 4])
_SUCCESS_COVERAGE = 0.95


def derived_columns(states: np.ndarray) -> Arrays:
    """Return one episode's columns from its `states` (rows, 5): the agent's x and y, and the block's x, y and angle."""
    keypoints = _keypoints(states[:, 2:].astype(np.float64))
    goal = shapely.polygons(_keypoints(_GOAL_POSE[None])[0, _OUTLINE])
    blocks = shapely.polygons(np.nan_to_num(keypoints[:, _OUTLINE]))  # A NaN is reported later, in the keypoints.
    coverage = shapely.area(shapely.intersection(blocks, goal)) / goal.area
    # An action's reward is the next row's coverage. The last action's outcome was not recorded, so it keeps its own.
    coverage = np.append(coverage[1:], coverage[-1])
    return {
        STATE: states[:, :2],
        ENV_STATE: keypoints.reshape(-1, 16).astype(np.float32),
        REWARD: np.minimum(coverage / _SUCCESS_COVERAGE, 1).astype(np.float32),
        SUCCESS: coverage > _SUCCESS_COVERAGE,
    }


def _keypoints(poses: np.ndarray) -> np.ndarray:
    """Return the keypoints in world coordinates, shape (rows, 8, 2)."""
    rotated = (_KEYPOINTS[:, 0] + 1j * _KEYPOINTS[:, 1]) * np.exp(1j * poses[:, 2:])
    return np.stack([rotated.real, rotated.imag], axis=-1) + poses[:, None, :2]
