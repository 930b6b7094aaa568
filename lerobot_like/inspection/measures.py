"""Reducing an episode to the few numbers by which it is compared with the others."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from PIL import Image

_BLACK_THRESHOLD = 12  # No uint8 value in a black frame is higher.
_MOTION_THRESHOLD = 6  # A lossy codec changes a frozen image's uint8 values by up to about this much.
_COMPARED_IMAGE_SIDE = 48
_KEYFRAME_BLOCK, _KEYFRAME_THRESHOLD, _MIN_STILL_ROWS = 4, 10, 4
_STEP_WINDOW = 5  # The median of so many steps ignores both edges of a spike.


class Stretch(NamedTuple):
    """Consecutive rows, and how much of the robot's motion in the episode falls in them, from 0 to 1."""

    rows: range = range(0)
    motion: float = 0.0


class Motion(NamedTuple):
    """How the state or the action moves in one episode. Each array has a value for each joint."""

    holds: dict[str, Stretch]  # The longest run of equal rows at the "start", in the "middle" and at the "end".
    joint_hold: np.ndarray  # The length of the longest run of equal values.
    joint_hold_stop: np.ndarray
    first_step: np.ndarray
    jump: np.ndarray  # The most by which a later step differs from those around it.
    jump_row: np.ndarray
    steps_near_jump: np.ndarray  # The third largest step around the jump. A spike makes two.
    noise: np.ndarray  # By how much a step usually differs from those around it.
    speed: np.ndarray  # The largest step, jumps aside.
    travel: np.ndarray  # The range of values, jumps aside.
    extent: np.ndarray  # The range of values.


class Footage(NamedTuple):
    """What one camera shows in one episode."""

    n_black: int
    black_rows: range  # From the first black frame to the last.
    longest_still: range
    stuck: Stretch  # Of the runs of equal frames, the one in which the robot moves most.


@dataclass
class Measures:
    episode: int
    task: int
    length: int
    gap: float = 0.0  # The time step of the largest magnitude, in units of the episode's median step.
    gap_row: int = 0
    motions: dict[str, Motion] = field(default_factory=dict)
    cameras: dict[str, Footage] = field(default_factory=dict)


def measure_episode(episode: int, task: int, timestamps: np.ndarray, signals: dict[str, np.ndarray]) -> Measures:
    """`signals` has the state and the action, if they are finite, as (rows, joints)."""
    measures = Measures(episode, task, len(timestamps))
    if len(timestamps) < 2:
        return measures
    steps = np.diff(timestamps.astype(np.float64)) if timestamps.ndim == 1 else np.zeros(1)
    if np.isfinite(steps).all() and (period := np.median(steps)) > 0:
        measures.gap_row = int(np.abs(steps).argmax()) + 1
        measures.gap = float(steps[measures.gap_row - 1] / period)
    for name, values in signals.items():
        other = signals.get("action" if name == "state" else "state")
        measures.motions[name] = _measure_motion(values, other)
    return measures


def _measure_motion(values: np.ndarray, other: np.ndarray | None) -> Motion:
    steps = np.diff(values, axis=0)
    padded = np.pad(steps, ((_STEP_WINDOW // 2, _STEP_WINDOW // 2), (0, 0)), mode="reflect")
    windows = np.lib.stride_tricks.sliding_window_view(padded, _STEP_WINDOW, axis=0)
    smooth_steps = np.sort(windows)[..., _STEP_WINDOW // 2]
    jumps = np.abs(steps - smooth_steps)
    jumps[0] = 0
    around_jump = jumps.argmax(0) + np.arange(_STEP_WINDOW)[:, None]
    rows = np.arange(1, len(values))[:, None]
    held_for = rows + 1 - np.maximum.accumulate(np.where(steps != 0, rows, 0))
    return Motion(
        holds=_longest_holds(steps, other),
        joint_hold=held_for.max(0),
        joint_hold_stop=held_for.argmax(0) + 2,
        first_step=np.abs(steps[0]),
        jump=jumps.max(0),
        jump_row=jumps.argmax(0) + 1,
        steps_near_jump=np.sort(np.abs(np.take_along_axis(padded, around_jump, 0)), axis=0)[-3],
        noise=np.median(jumps, axis=0),
        speed=np.abs(smooth_steps).max(0),
        travel=np.ptp(smooth_steps.cumsum(0), axis=0),
        extent=np.ptp(values, axis=0),
    )


def _longest_holds(steps: np.ndarray, other: np.ndarray | None) -> dict[str, Stretch]:
    """A hold's `motion` is the other signal's, which tells a frozen signal from a robot that pauses."""
    edges = [0, *(np.flatnonzero(steps.any(1)) + 1).tolist(), len(steps) + 1]
    longest = int(np.diff(edges[1:-1]).argmax()) + 1 if len(edges) > 3 else None
    runs = {
        "start": range(edges[0], edges[1]),
        "middle": range(edges[longest], edges[longest + 1]) if longest else range(0),
        "end": range(edges[-2], edges[-1]) if len(edges) > 2 else range(0),
    }
    # The state lags behind the action, so either may well move at the edges of the other's hold.
    cores = {place: rows[len(rows) // 5 : len(rows) - len(rows) // 5] for place, rows in runs.items()}
    return {place: Stretch(rows, _share_of_extent(other, cores[place])) for place, rows in runs.items()}


def _share_of_extent(values: np.ndarray | None, rows: range) -> float:
    if values is None or len(rows) < 2:
        return 0.0
    whole = np.linalg.norm(np.ptp(values, axis=0))
    return float(np.linalg.norm(np.ptp(values[rows.start : rows.stop], axis=0)) / whole) if whole else 0.0


class CameraWatcher:
    """Takes one camera's frames of one episode in order, and keeps only the latest that showed a change."""

    def __init__(self) -> None:
        self._is_black: list[bool] = []
        self._changes: list[int] = []
        self._reference: np.ndarray = np.empty(0)
        self._coarse_reference: np.ndarray = np.empty(0)
        self._is_drifting = False

    def add(self, frame: np.ndarray) -> None:
        # Averaging blocks of pixels removes most of a codec's and a sensor's noise.
        image = Image.fromarray(frame).reduce(max(1, min(frame.shape[:2]) // _COMPARED_IMAGE_SIDE))
        small, row = np.asarray(image, np.int16), len(self._is_black)
        difference = np.abs(small - self._reference).max() if row else np.inf
        if difference > _MOTION_THRESHOLD:
            coarse = np.asarray(image.reduce(_KEYFRAME_BLOCK), np.int16)
            # A keyframe redraws the details of a stuck image at once, but leaves its coarse structure.
            was_still = row > 0 and row - self._changes[-1] >= _MIN_STILL_ROWS and not self._is_drifting
            if not was_still or np.abs(coarse - self._coarse_reference).max() > _KEYFRAME_THRESHOLD:
                self._changes.append(row)
                self._coarse_reference = coarse
            self._reference = small
        self._is_drifting = _MOTION_THRESHOLD / 2 < difference <= _MOTION_THRESHOLD
        self._is_black.append(small.max() <= _BLACK_THRESHOLD)

    def footage(self, robot: np.ndarray | None) -> Footage:
        """`robot` is the state or else the action. Without either, the robot is taken to move all the time."""
        length = len(self._is_black)
        steps = np.zeros(length - 1) if robot is None else np.linalg.norm(np.diff(robot, axis=0), axis=1)
        path = np.append(0, np.cumsum(steps)) / steps.sum() if steps.any() else np.linspace(0, 1, length)
        stills = [range(start, stop) for start, stop in zip(self._changes, [*self._changes[1:], length], strict=True)]
        lit = [Stretch(rows, path[rows[-1]] - path[rows[0]]) for rows in stills if not self._is_black[rows[0]]]
        stuck = max(lit, key=lambda stretch: stretch.motion, default=Stretch())
        if steps.any():  # A sensor's noise lengthens the path of a robot that pauses, but hardly widens its range.
            stuck = Stretch(stuck.rows, min(stuck.motion, _share_of_extent(robot, stuck.rows)))
        black = np.flatnonzero(self._is_black)
        return Footage(
            n_black=len(black),
            black_rows=range(black[0], black[-1] + 1) if len(black) else range(0),
            longest_still=max(stills, key=len),
            stuck=stuck,
        )
