"""Judging episodes against their peers: length, time, freezes and cameras. Jumps and repeats have their own modules.

A measure is suspect if it is both far outside the peers' spread and large enough to matter.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from lerobot_like.inspection.finding import Finding, in_frames, spread, usual
from lerobot_like.inspection.measures import Measures
from lerobot_like.utils.text import plural

_DEVIATIONS = 6

_ALWAYS_SHORT, _NEVER_SHORT = 1 / 3, 0.55  # Shares of the median length. Between them, the spread decides.
_MIN_GAP_STEPS, _MIN_GAP_S = 3.5, 0.1

_MIN_FREEZE_ROWS, _MIN_FREEZE_S = 10, 0.5
_MIN_MOTION = 0.06  # If the other signal covers less of its range during a hold, the robot is only pausing.
_MAX_PAUSE = {"start": 0.5, "middle": 0.1, "end": 0.2}  # Shares of the episode, on top of the usual pause.
_MIN_PAUSE_S = 1.0
_MIN_EXTENT = 0.05  # Of the usual range of motion.
_MAX_JOINT_HOLD, _LIVELY_JOINT_HOLD = 0.4, 0.1  # Shares of the episode.
_MIN_STUCK_MOTION = 0.05
_WORKING_CAMERA, _DEAD_CAMERA = 0.1, 0.8  # The share of an episode in which it is black or stuck.


def find_short(peers: Sequence[Measures]) -> Iterator[Finding]:
    lengths = np.array([each.length for each in peers])
    lengths = lengths[lengths >= _ALWAYS_SHORT * np.median(lengths)]
    median = -usual(-lengths)  # The upper median, since here it is the low values that are suspect.
    share = np.clip(np.exp(-_DEVIATIONS * spread(-np.log(lengths))), _ALWAYS_SHORT, _NEVER_SHORT)
    for each in peers:
        if each.length < share * median:
            reason = f"too short: {plural(each.length, 'frame')}, where {median:.0f} is usual"
            yield Finding(each.episode, "short", reason)


def find_gaps(peers: Sequence[Measures], fps: float) -> Iterator[Finding]:
    gaps = np.abs([each.gap for each in peers])
    limit = max(_MIN_GAP_STEPS, _MIN_GAP_S * fps, 2 * float(usual(gaps)), _upper_limit(gaps))
    for each in peers:
        if abs(each.gap) > limit:
            what = "a gap in time of" if each.gap > 0 else "time goes back by"
            reason = f"{what} {abs(each.gap) / fps:.3g} s before frame {each.gap_row}"
            yield Finding(each.episode, "gap", reason, range(each.gap_row - 1, each.gap_row + 1))


def find_freezes(peers: Sequence[Measures], signal: str, joints: Sequence[str], fps: float) -> Iterator[Finding]:
    """Yield each episode's first finding of: equal rows, no motion to speak of, and one joint that stays put."""
    motions = [each.motions[signal] for each in peers]
    usual_hold, hold_spread = {}, {}
    for place in _MAX_PAUSE:
        lengths = [len(motion.holds[place].rows) for motion in motions]
        usual_hold[place], hold_spread[place] = float(usual(lengths)), float(spread(lengths))
    usual_extent = usual([np.linalg.norm(motion.extent) for motion in motions])
    joint_holds = np.array([motion.joint_hold / each.length for each, motion in zip(peers, motions, strict=True)])
    is_lively = np.quantile(joint_holds, 0.75, axis=0, method="lower") < _LIVELY_JOINT_HOLD
    min_rows = _min_freeze_rows(fps)

    for each, motion, joint_hold in zip(peers, motions, joint_holds, strict=True):
        frozen = []
        for place, (rows, other_motion) in motion.holds.items():
            pause = max(_MAX_PAUSE[place] * each.length, _MIN_PAUSE_S * fps) if other_motion < _MIN_MOTION else 0
            if len(rows) > usual_hold[place] + max(min_rows, pause, _DEVIATIONS * hold_spread[place]):
                frozen.append(rows)
        for rows in frozen:
            yield Finding(each.episode, "frozen", f"the {signal} is frozen {in_frames(rows)}", rows, signal)
        if frozen or each.length < min_rows:
            continue
        if np.linalg.norm(motion.extent) < _MIN_EXTENT * usual_extent:
            yield Finding(each.episode, "frozen", f"the {signal} barely moves", range(each.length), signal)
        elif (dead := is_lively & (joint_hold > _MAX_JOINT_HOLD) & (motion.joint_hold > 2 * min_rows)).any():
            joint = int(np.argmax(dead * joint_hold))
            if motion.joint_hold[joint] > min_rows + max(len(hold.rows) for hold in motion.holds.values()):
                stop = motion.joint_hold_stop[joint]
                rows = range(stop - motion.joint_hold[joint], stop)
                reason = f"{joints[joint]} of the {signal} is frozen {in_frames(rows)}"
                yield Finding(each.episode, "frozen", reason, rows, signal, joint)


def find_camera_faults(peers: Sequence[Measures], key: str, fps: float) -> Iterator[Finding]:
    """A camera that fails for most of an episode is suspect in any number of episodes, if it works in one."""
    footage = [each.cameras[key] for each in peers]
    black_shares = np.array([each.cameras[key].n_black / each.length for each in peers])
    usual_black = usual([each.n_black for each in footage])
    stuck_motions = np.array([each.stuck.motion for each in footage])
    stuck_limit = max(2 * float(usual(stuck_motions)) + _MIN_STUCK_MOTION, _upper_limit(stuck_motions))
    if stuck_motions.min() < _WORKING_CAMERA:
        stuck_limit = min(stuck_limit, _DEAD_CAMERA)
    black_limit = _DEAD_CAMERA if black_shares.min() < _WORKING_CAMERA else 1
    for each, camera, black_share in zip(peers, footage, black_shares, strict=True):
        if camera.n_black > 2 * usual_black or black_share > black_limit:
            rows = camera.black_rows
            count = "" if camera.n_black == len(rows) else f" {camera.n_black} times"
            yield Finding(each.episode, "black camera", f"{key} is black{count} {in_frames(rows)}", rows, key)
        rows = camera.stuck.rows
        if camera.stuck.motion > stuck_limit and len(rows) >= min(_min_freeze_rows(fps), max(4, each.length // 2)):
            yield Finding(each.episode, "stuck camera", f"{key} is stuck {in_frames(rows)}", rows, key)


def _upper_limit(values: np.ndarray) -> float:
    return float(usual(values) + _DEVIATIONS * spread(values))


def _min_freeze_rows(fps: float) -> float:
    return max(_MIN_FREEZE_ROWS, _MIN_FREEZE_S * fps)
