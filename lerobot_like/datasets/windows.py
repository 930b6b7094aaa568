"""Which rows a sample's window holds."""

import numpy as np


def window_rows(rows: np.ndarray, offsets: range, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows at `offsets` from each of `rows`, and a mask of those that fell outside the episode.

    Both are (len(rows), len(offsets)). Outside, the episode's first or last row stands in.
    `starts` has each episode's first row, and then the number of rows.
    """
    episode = np.searchsorted(starts, rows, side="right") - 1
    wanted = rows[:, None] + np.arange(offsets.start, offsets.stop, offsets.step)
    inside = np.clip(wanted, starts[episode, None], starts[episode + 1, None] - 1)
    return inside, inside != wanted
