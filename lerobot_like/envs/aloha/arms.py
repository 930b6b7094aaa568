"""Straight-line motion of both grippers, by damped least-squares inverse kinematics."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from lerobot_like.envs.aloha import upstream
from lerobot_like.envs.aloha.upstream import mujoco

OPEN = 1.0
CLOSED = 0.0

_TOOL_CENTER = np.array([0.14, 0.0, 0.0])  # The point between the fingertips, in the gripper's frame.
_DAMPING = 1e-3
_METRES_PER_RADIAN = 0.3  # The weight of the orientation error relative to the position error.
_IK_ITERATIONS = 2  # This is enough, because each step is warm-started from the previous solution.


class Goal(NamedTuple):
    """A gripper's target pose in the world frame, and its opening. The gripper's x axis runs along the fingers."""

    position: np.ndarray
    rotation: Rotation
    opening: float


class Arm:
    """Tracks one arm's commanded pose, and solves its inverse kinematics on a scratch copy of the scene."""

    def __init__(self, physics: upstream.Physics, side: str) -> None:
        self._model = physics.model.ptr
        self._scene = physics.data.ptr
        self._scratch = mujoco.MjData(self._model)
        self._gripper = self._model.body(f"vx300s_{side}/gripper_link").id
        first_joint = self._model.joint(f"vx300s_{side}/waist").qposadr[0]
        self._joints = slice(first_joint, first_joint + 6)
        self._scratch.qpos[:] = self._scene.qpos
        self.goal = Goal(*self.measured_pose(), opening=CLOSED)

    def measured_pose(self) -> tuple[np.ndarray, Rotation]:
        """Return the gripper's actual pose, which lags the commanded pose because of joint friction."""
        position, matrix = self._pose(self._scene)
        return position, Rotation.from_matrix(matrix)

    def path_to(self, goal: Goal, steps: int) -> Iterator[np.ndarray]:
        """Yield six joint positions and the opening for each step of a motion that starts and ends at rest."""
        start = self.goal
        self.goal = goal
        progress = (1 - np.cos(np.pi * np.arange(1, steps + 1) / steps)) / 2
        rotation_vector = (goal.rotation * start.rotation.inv()).as_rotvec()
        quaternions = (Rotation.from_rotvec(progress[:, None] * rotation_vector) * start.rotation).as_quat()
        quaternions = np.roll(quaternions, 1, axis=1)  # From SciPy's (x, y, z, w) to MuJoCo's (w, x, y, z).
        for fraction, quaternion in zip(progress, quaternions, strict=True):
            joints = self._solve_ik(start.position + fraction * (goal.position - start.position), quaternion)
            yield np.append(joints, start.opening + fraction * (goal.opening - start.opening))

    def _pose(self, data: mujoco.MjData) -> tuple[np.ndarray, np.ndarray]:
        matrix = data.xmat[self._gripper].reshape(3, 3).copy()
        return data.xpos[self._gripper] + matrix @ _TOOL_CENTER, matrix

    def _solve_ik(self, position: np.ndarray, quaternion: np.ndarray) -> np.ndarray:
        model, data = self._model, self._scratch
        jacobian = np.zeros((6, model.nv))
        rotation_error = np.zeros(3)
        low, high = model.jnt_range[self._joints].T
        for _ in range(_IK_ITERATIONS):
            mujoco.mj_kinematics(model, data)
            mujoco.mj_comPos(model, data)
            point, matrix = self._pose(data)
            mujoco.mju_subQuat(rotation_error, quaternion, data.xquat[self._gripper])
            mujoco.mj_jac(model, data, jacobian[:3], jacobian[3:], point, self._gripper)
            jacobian[3:] *= _METRES_PER_RADIAN
            error = np.concatenate([position - point, _METRES_PER_RADIAN * matrix @ rotation_error])
            arm_jacobian = jacobian[:, self._joints]
            delta = arm_jacobian.T @ np.linalg.solve(arm_jacobian @ arm_jacobian.T + _DAMPING * np.eye(6), error)
            data.qpos[self._joints] = np.clip(data.qpos[self._joints] + delta, low, high)
        return data.qpos[self._joints]


class Arms:
    def __init__(self, physics: upstream.Physics) -> None:
        self.left = Arm(physics, "left")
        self.right = Arm(physics, "right")

    def move(self, steps: int, left: Goal | None = None, right: Goal | None = None) -> Iterator[np.ndarray]:
        """Yield the environment's actions for one motion. An arm without a new goal keeps its previous one."""
        left_path = self.left.path_to(left or self.left.goal, steps)
        right_path = self.right.path_to(right or self.right.goal, steps)
        for left_action, right_action in zip(left_path, right_path, strict=True):
            yield np.concatenate([left_action, right_action]).astype(np.float32)

    def hold(self) -> Iterator[np.ndarray]:
        """Yield the action that keeps both arms at their goals, forever."""
        (action,) = self.move(1)
        while True:
            yield action
