"""Which video frame belongs to each row of an episode. No one rule fits all datasets, so the counts choose."""

import numpy as np

BY_ROW, BY_TIME = "row number", "time"

_SAME_RATE = 0.02


def match(frame_times: np.ndarray, row_times: np.ndarray, fps: float) -> tuple[np.ndarray, str]:
    """Each row's frame, and the rule used. Times are seconds from the episode's start.

    Raises ValueError where any choice would be a guess.
    """
    if len(frame_times) == len(row_times):
        return np.arange(len(row_times)), BY_ROW
    counts = f"it has {len(frame_times)} frames for {len(row_times)} rows"
    if len(frame_times) < 2 or not np.isfinite(row_times).all():
        raise ValueError(counts)
    period = float(np.median(np.diff(frame_times)))
    if len(row_times) > 1 and np.median(np.diff(row_times)) <= 0:
        raise ValueError(f"{counts}, whose time stamps do not advance")
    if abs(len(frame_times) - len(row_times)) <= 2 and frame_times[-1] > 1.5 * np.ptp(row_times) + 3 * period:
        raise ValueError(f"{counts}, but lasts far longer than they do")
    if row_times[0] > frame_times[-1] + period:  # A clock's readings.
        row_times = row_times - row_times[0]
    after = np.searchsorted(frame_times, row_times).clip(1, len(frame_times) - 1)
    # A row halfway between two frames takes the one that had been seen by then, however the times are rounded.
    nearest = after - (row_times - frame_times[after - 1] <= frame_times[after] - row_times + period / 100)
    # At the table's own rate, a row that falls between frames means that the two clocks disagree.
    reach = period / 4 if abs(period * fps - 1) < _SAME_RATE else period * 1.01
    if len(strays := np.flatnonzero(np.abs(frame_times[nearest] - row_times) > reach)):
        raise ValueError(f"{counts}, and no frame at {row_times[strays[0]]:.3f} s, where row {strays[0]} needs one")
    return nearest, BY_TIME
