"""Scripted experts. Each is a generator of actions that reads the true object poses during the episode.

Both begin with a motion that is the same in every episode. Until it ends, the joint positions carry no information
about the objects, so a policy that imitates them has to use the camera.
"""

from collections.abc import Iterator

import numpy as np
from scipy.spatial.transform import Rotation

from lerobot_like.envs.aloha import upstream
from lerobot_like.envs.aloha.arms import CLOSED, OPEN, Arm, Arms, Goal

_X = np.array([1.0, 0.0, 0.0])
_Z = np.array([0.0, 0.0, 1.0])


def _facing(side: str, pitch: float, roll: float = 0.0) -> Rotation:
    """Return the orientation of a gripper that points at the other arm, `pitch` degrees below the horizon."""
    return Rotation.from_euler("ZYX", [180 if side == "right" else 0, pitch, roll], degrees=True)


def _position(physics: upstream.Physics, body: str) -> np.ndarray:
    return np.array(physics.named.data.xpos[body])


def transfer_cube(physics: upstream.Physics) -> Iterator[np.ndarray]:
    arms = Arms(physics)
    down = _facing("right", 60)
    sideways = _facing("left", 0, roll=90)
    handover = np.array([0.0, 0.5, 0.22])
    waiting = Goal(handover - 0.13 * _X, sideways, OPEN)
    yield from arms.move(50, waiting, Goal(np.array([0.22, 0.5, 0.18]), down, OPEN))

    cube = _position(physics, "box")
    yield from arms.move(40, right=Goal(cube + 0.08 * _Z, down, OPEN))
    yield from arms.move(35, right=Goal(cube, down, OPEN))
    yield from arms.move(25, right=Goal(cube, down, CLOSED))
    yield from arms.move(70, right=Goal(handover, down, CLOSED))

    yield from arms.move(40, left=Goal(handover, sideways, OPEN))
    yield from arms.move(25, left=Goal(handover, sideways, CLOSED))
    yield from arms.move(20, right=Goal(handover, down, OPEN))
    yield from arms.move(35, right=Goal(handover + 0.1 * _X + 0.05 * _Z, down, OPEN))
    yield from arms.hold()


def insertion(physics: upstream.Physics, margin: float = 0.0) -> Iterator[np.ndarray]:
    arms = Arms(physics)
    left = _facing("left", 60)
    right = _facing("right", 60)
    ready = np.array([0.0, 0.5, 0.2])
    yield from arms.move(50, Goal(ready - 0.18 * _X, left, OPEN), Goal(ready + 0.18 * _X, right, OPEN))

    socket = _position(physics, "socket")
    peg = _position(physics, "peg") + 0.025 * _X + 0.005 * _Z  # Grasp it near its end, clear of the socket.
    yield from arms.move(40, Goal(socket + 0.08 * _Z, left, OPEN), Goal(peg + 0.08 * _Z, right, OPEN))
    yield from arms.move(40, Goal(socket, left, OPEN), Goal(peg, right, OPEN))
    yield from arms.move(30, Goal(socket, left, CLOSED), Goal(peg, right, CLOSED))

    midpoint = np.array([0.0, 0.5, 0.15])
    # Lift, align and insert. The distance is between the centres of the peg and the socket.
    for steps, distance in (60, 0.17), (25, 0.14), (45, 0.092 - margin):
        yield from arms.move(
            steps,
            _carry(physics, arms.left, "socket", midpoint - distance / 2 * _X),
            _carry(physics, arms.right, "peg", midpoint + distance / 2 * _X),
        )
    yield from arms.hold()


def _carry(physics: upstream.Physics, arm: Arm, body: str, target: np.ndarray) -> Goal:
    """Return the goal that brings the grasped `body` to `target`, allowing for its offset in the gripper."""
    gripper, _ = arm.measured_pose()
    return arm.goal._replace(position=target + gripper - _position(physics, body))
