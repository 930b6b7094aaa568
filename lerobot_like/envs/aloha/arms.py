"""Moving both grippers along straight lines, by damped least-squares inverse kinematics."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from lerobot_like.envs.aloha import stock
from lerobot_like.envs.aloha.stock import mujoco

OPEN, CLOSED = 1.0, 0.0

_PINCH_POINT = np.array([0.14, 0.0, 0.0])  # Between the fingertips, in the gripper's frame.
_DAMPING = 1e-3
_METRES_PER_RADIAN = 0.3  # How much a wrong angle counts against a wrong position.
_ITERATIONS = 2  # Enough, since each step starts from the last one's solution.


class Goal(NamedTuple):
    """Where a gripper's pinch point should be, in the world. Its x axis runs along the fingers."""

    position: np.ndarray
    rotation: Rotation
    opening: float


class Arm:
    """Tracks what one arm has been told to do, on a scratch copy of the scene."""

    def __init__(self, physics: stock.Physics, side: str) -> None:
        self._model, self._scene = physics.model.ptr, physics.data.ptr
        self._scratch = mujoco.MjData(self._model)
        self._gripper = self._model.body(f"vx300s_{side}/gripper_link").id
        first = self._model.joint(f"vx300s_{side}/waist").qposadr[0]
        self._joints = slice(first, first + 6)
        self._scratch.qpos[:] = self._scene.qpos
        self.goal = Goal(*self.measured_pose(), opening=CLOSED)

    def measured_pose(self) -> tuple[np.ndarray, Rotation]:
        """Where the gripper really is: friction keeps the joints behind their commands."""
        position, matrix = self._pose(self._scene)
        return position, Rotation.from_matrix(matrix)

    def path_to(self, goal: Goal, steps: int) -> Iterator[np.ndarray]:
        """Six joints and the opening for each step, starting and ending at rest."""
        start, self.goal = self.goal, goal
        progress = (1 - np.cos(np.pi * np.arange(1, steps + 1) / steps)) / 2
        turn = (goal.rotation * start.rotation.inv()).as_rotvec()
        quaternions = (Rotation.from_rotvec(progress[:, None] * turn) * start.rotation).as_quat()
        for share, quaternion in zip(progress, np.roll(quaternions, 1, axis=1), strict=True):
            joints = self._solve(start.position + share * (goal.position - start.position), quaternion)
            yield np.append(joints, start.opening + share * (goal.opening - start.opening))

    def _pose(self, data: mujoco.MjData) -> tuple[np.ndarray, np.ndarray]:
        matrix = data.xmat[self._gripper].reshape(3, 3).copy()
        return data.xpos[self._gripper] + matrix @ _PINCH_POINT, matrix

    def _solve(self, position: np.ndarray, quaternion: np.ndarray) -> np.ndarray:
        model, data = self._model, self._scratch
        jacobian, turn = np.zeros((6, model.nv)), np.zeros(3)
        for _ in range(_ITERATIONS):
            mujoco.mj_kinematics(model, data)
            mujoco.mj_comPos(model, data)
            point, matrix = self._pose(data)
            mujoco.mju_subQuat(turn, quaternion, data.xquat[self._gripper])
            mujoco.mj_jac(model, data, jacobian[:3], jacobian[3:], point, self._gripper)
            jacobian[3:] *= _METRES_PER_RADIAN
            error = np.concatenate([position - point, _METRES_PER_RADIAN * matrix @ turn])
            arm = jacobian[:, self._joints]
            change = arm.T @ np.linalg.solve(arm @ arm.T + _DAMPING * np.eye(6), error)
            data.qpos[self._joints] = np.clip(data.qpos[self._joints] + change, *model.jnt_range[self._joints].T)
        return data.qpos[self._joints]


class Arms:
    def __init__(self, physics: stock.Physics) -> None:
        self.left, self.right = Arm(physics, "left"), Arm(physics, "right")

    def move(self, steps: int, left: Goal | None = None, right: Goal | None = None) -> Iterator[np.ndarray]:
        """The environment's actions. An arm with no new goal keeps its last."""
        paths = (self.left.path_to(left or self.left.goal, steps), self.right.path_to(right or self.right.goal, steps))
        for both in zip(*paths, strict=True):
            yield np.concatenate(both).astype(np.float32)

    def hold(self) -> Iterator[np.ndarray]:
        (action,) = self.move(1)
        while True:
            yield action
