"""Matching an episode's rows to video frames. No one rule fits all datasets, so the frame count selects the rule."""

import numpy as np

from lerobot_like.utils.text import plural

BY_ROW = "row number"
BY_TIME = "time"

_FPS_TOLERANCE = 0.02  # Relative.


def match(frame_times: np.ndarray, row_times: np.ndarray, fps: float) -> tuple[np.ndarray, str]:
    """Return each row's frame index, and the rule used. Times are in seconds from the start of the episode.

    Raise ValueError if the match is ambiguous.
    """
    if len(frame_times) == len(row_times):
        return np.arange(len(row_times)), BY_ROW
    counts = f"it has {plural(len(frame_times), 'frame')} for {plural(len(row_times), 'row')}"
    if len(frame_times) < 2 or not np.isfinite(row_times).all():
        raise ValueError(counts)
    period = float(np.median(np.diff(frame_times)))
    if len(row_times) > 1 and np.median(np.diff(row_times)) <= 0:
        raise ValueError(f"{counts}, whose timestamps do not increase")
    if abs(len(frame_times) - len(row_times)) <= 2 and frame_times[-1] > 1.5 * np.ptp(row_times) + 3 * period:
        raise ValueError(f"{counts}, but lasts far longer than they do")
    if row_times[0] > frame_times[-1] + period:  # The rows have wall-clock timestamps.
        row_times = row_times - row_times[0]

    following = np.searchsorted(frame_times, row_times).clip(1, len(frame_times) - 1)
    since_previous = row_times - frame_times[following - 1]
    until_following = frame_times[following] - row_times
    # A row halfway between two frames takes the earlier one, however the times were rounded.
    nearest = np.where(since_previous <= until_following + period / 100, following - 1, following)
    # If the video has the table's frame rate, a row between two frames means that their clocks disagree.
    has_same_fps = abs(period * fps - 1) < _FPS_TOLERANCE
    tolerance = period / 4 if has_same_fps else period * 1.01
    unmatched = np.flatnonzero(np.abs(frame_times[nearest] - row_times) > tolerance)
    if len(unmatched):
        row = unmatched[0]
        raise ValueError(f"{counts}, and no frame at {row_times[row]:.3f} s, where row {row} needs one")
    return nearest, BY_TIME
