"""Scripted experts. Each is a generator of actions, which reads the scene as the episode unfolds.

Both begin with a move that is the same in every episode. Until it ends the joints say nothing about where
the objects lie, so a policy that imitates them has to learn to look.
"""

from collections.abc import Iterator

import numpy as np
from scipy.spatial.transform import Rotation

from lerobot_like.envs.aloha import stock
from lerobot_like.envs.aloha.arms import CLOSED, OPEN, Arm, Arms, Goal

_X, _Z = np.array([1.0, 0.0, 0.0]), np.array([0.0, 0.0, 1.0])


def _facing(side: str, pitch: float, roll: float = 0.0) -> Rotation:
    """A gripper that points at the other arm, `pitch` degrees below the horizon."""
    return Rotation.from_euler("ZYX", [180 if side == "right" else 0, pitch, roll], degrees=True)


def _position(physics: stock.Physics, body: str) -> np.ndarray:
    return np.array(physics.named.data.xpos[body])


def transfer_cube(physics: stock.Physics) -> Iterator[np.ndarray]:
    arms = Arms(physics)
    down, sideways = _facing("right", 60), _facing("left", 0, roll=90)
    meeting = np.array([0.0, 0.5, 0.22])
    waiting = Goal(meeting - 0.13 * _X, sideways, OPEN)
    yield from arms.move(50, waiting, Goal(np.array([0.22, 0.5, 0.18]), down, OPEN))

    cube = _position(physics, "box")
    yield from arms.move(40, right=Goal(cube + 0.08 * _Z, down, OPEN))
    yield from arms.move(35, right=Goal(cube, down, OPEN))
    yield from arms.move(25, right=Goal(cube, down, CLOSED))
    yield from arms.move(70, right=Goal(meeting, down, CLOSED))

    yield from arms.move(40, left=Goal(meeting, sideways, OPEN))
    yield from arms.move(25, left=Goal(meeting, sideways, CLOSED))
    yield from arms.move(20, right=Goal(meeting, down, OPEN))
    yield from arms.move(35, right=Goal(meeting + 0.1 * _X + 0.05 * _Z, down, OPEN))
    yield from arms.hold()


def insertion(physics: stock.Physics) -> Iterator[np.ndarray]:
    arms = Arms(physics)
    left, right = _facing("left", 60), _facing("right", 60)
    ready = np.array([0.0, 0.5, 0.2])
    yield from arms.move(50, Goal(ready - 0.18 * _X, left, OPEN), Goal(ready + 0.18 * _X, right, OPEN))

    socket = _position(physics, "socket")
    peg = _position(physics, "peg") + 0.025 * _X + 0.005 * _Z  # Held near its end, clear of the socket.
    yield from arms.move(40, Goal(socket + 0.08 * _Z, left, OPEN), Goal(peg + 0.08 * _Z, right, OPEN))
    yield from arms.move(40, Goal(socket, left, OPEN), Goal(peg, right, OPEN))
    yield from arms.move(30, Goal(socket, left, CLOSED), Goal(peg, right, CLOSED))

    meeting = np.array([0.0, 0.5, 0.15])
    for steps, distance in (60, 0.17), (25, 0.14), (45, 0.092):  # Between their centres: lift, aim, push.
        yield from arms.move(
            steps,
            _carry(physics, arms.left, "socket", meeting - distance / 2 * _X),
            _carry(physics, arms.right, "peg", meeting + distance / 2 * _X),
        )
    yield from arms.hold()


def _carry(physics: stock.Physics, arm: Arm, body: str, target: np.ndarray) -> Goal:
    """The goal that brings the held `body` to `target`, however it sits between the fingers."""
    gripper, _ = arm.measured_pose()
    return arm.goal._replace(position=target + gripper - _position(physics, body))
