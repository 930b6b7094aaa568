"""Finding joints that jump or wrap around, among those that are fast, noisy, or snap between two positions."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from lerobot_like.inspection.finding import Finding, spread, usual
from lerobot_like.inspection.measures import Measures, Motion

# A jump exceeds all of these multiples of what the joint does in the dataset.
_TIMES_USUAL_JUMP = 2
_DEVIATIONS, _MAX_TIMES_USUAL_JUMP = 8, 4  # Among a few episodes, the jumps themselves widen the spread.
_TIMES_TOP_SPEED = 2
_TIMES_TRAVEL = 0.3
_TIMES_SIMILAR_JOINTS_JUMP = 4
_TIMES_NEARBY_STEPS = 3  # A flick of the hand takes several large steps. This spares it up to twice the limit.
_TIMES_USUAL_JOINT_TRAVEL = 0.1  # So that a twitch of a joint that never moves does not count.

_SNAP_RATIO = 4  # A joint snaps if its jump is so many times its other travel.
_EXTENT_OF_NOISE = 15  # Noise alone spans less than so many times its usual size.
_SIMILAR_SCALE = 10  # The ratio of two joints' travel, beyond which they may have different units.
_FULL_TURNS = (2 * math.pi, 360)
_TURN_TOLERANCE = 0.05


def find_jumps(peers: Sequence[Measures], signal: str, joints: Sequence[str]) -> Iterator[Finding]:
    """Yield the worst jump of each episode that has one."""
    motions = [each.motions[signal] for each in peers]
    jumps = np.array([motion.jump for motion in motions])
    # Jumps do not affect a joint's speed and travel, so their upper quantiles are safe even among a few episodes.
    top_speed = np.quantile([motion.speed for motion in motions], 0.95, axis=0)
    travel = np.quantile([motion.travel for motion in motions], 0.95, axis=0)
    usual_jump = usual(jumps)
    limit = np.maximum.reduce(
        [
            _TIMES_USUAL_JUMP * usual_jump,
            _TIMES_USUAL_JUMP * _usual_snap(motions, joints),
            np.minimum(usual_jump + _DEVIATIONS * spread(jumps), _MAX_TIMES_USUAL_JUMP * usual_jump),
            _TIMES_TOP_SPEED * top_speed,
            _TIMES_TRAVEL * travel,
            _TIMES_SIMILAR_JOINTS_JUMP * _jump_of_similar_joints(usual_jump, travel),
        ]
    )
    if travel.any():
        limit = np.maximum(limit, _TIMES_USUAL_JOINT_TRAVEL * usual(travel[travel > 0]))
    wraps = np.zeros(jumps.shape, bool)
    for turn in _FULL_TURNS:
        is_smooth = np.maximum(usual_jump, top_speed) < turn / 8
        wraps |= (np.abs(jumps / turn - 1) < _TURN_TOLERANCE) & is_smooth & (travel < 2 * turn)
    # Many recorders take the first row from before the reset. That matters only if the joint is far out of range.
    usual_first_step = usual([motion.first_step for motion in motions])
    first_limit = 2 * np.maximum(np.maximum(travel, usual_first_step), limit)
    first_limit = np.maximum(first_limit, np.median(travel))

    for each, motion, wrapped in zip(peers, motions, wraps, strict=True):
        stands_out = (motion.jump > _TIMES_NEARBY_STEPS * motion.steps_near_jump) | (motion.jump > 2 * limit)
        if (is_jump := wrapped | (stands_out & (motion.jump > limit))).any():
            joint = int(np.argmax(is_jump * motion.jump))
            size, row = motion.jump[joint], int(motion.jump_row[joint])
            verb = "wraps around" if wrapped[joint] else "jumps"
        elif (is_jump := motion.first_step > first_limit).any():
            joint = int(np.argmax(is_jump * motion.first_step))
            size, row, verb = motion.first_step[joint], 1, "jumps"
        else:
            continue
        reason = f"{joints[joint]} of the {signal} {verb} by {size:.3g} at frame {row}"
        yield Finding(each.episode, "jump", reason, range(row - 1, row + 1), signal, joint)


def _jump_of_similar_joints(usual_jump: np.ndarray, travel: np.ndarray) -> np.ndarray:
    """A joint that few episodes use is as jerky, when it is used, as those of its scale that all episodes use."""
    similar = (travel > travel[:, None] / _SIMILAR_SCALE) & (travel < travel[:, None] * _SIMILAR_SCALE)
    return np.array([np.median(usual_jump[joints]) if joints.any() else 0 for joints in similar])


def _usual_snap(motions: Sequence[Motion], joints: Sequence[str]) -> np.ndarray:
    """Return the size of each joint's snaps, or 0. A gripper may snap shut in only a few of the episodes."""
    jumps, travels, extents, noises = np.array(
        [(motion.jump, motion.travel, motion.extent, motion.noise) for motion in motions]
    ).swapaxes(0, 1)
    is_snap = jumps > _SNAP_RATIO * travels
    is_gripper = np.array(["grip" in name.lower() for name in joints])
    is_usually_still = usual(extents) <= _EXTENT_OF_NOISE * usual(noises)
    snaps = (is_gripper & is_snap.any(0)) | (is_usually_still & (is_snap.sum(0) >= 2))
    return np.array([usual(jumps[is_snap[:, joint], joint]) if snaps[joint] else 0 for joint in range(len(joints))])
