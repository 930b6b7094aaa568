"""Finding episodes whose state and action repeat another's: exactly, trimmed, or but for rounding."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lerobot_like.inspection.finding import Finding

_WINDOW = 8  # Rows that are hashed together. Single rows recur by chance where the values are discrete.
_MIN_REPEATED = 0.9  # Scripted episodes may well share their start.
_MIN_FROM_ONE_EPISODE = 0.5
_SKETCH_ROWS = 32
_SKETCH_SIZE = 16
_MAX_RELATIVE_DISTANCE = 0.002  # Of the distance between two typical episodes.
_MAX_SHARE_OF_NEAREST = 0.02  # Of the usual distance to the nearest one, which is small among many scripted episodes.
_BLOCK = 256


class _Fingerprint(NamedTuple):
    episode: int
    length: int
    hashes: np.ndarray  # Of each distinct window of rows.
    sketch: np.ndarray  # A random projection, which keeps distances.


class RepeatFinder:
    def __init__(self) -> None:
        self._fingerprints: defaultdict[int, list[_Fingerprint]] = defaultdict(list)  # By the number of joints.
        self._weights: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def add(self, episode: int, values: np.ndarray) -> None:
        """`values` is the state beside the action, (rows, joints)."""
        length, width = values.shape
        if width not in self._weights:
            generator = np.random.default_rng(0)
            multipliers = generator.integers(2**63, size=width + _WINDOW, dtype=np.uint64) * np.uint64(2) + np.uint64(1)
            self._weights[width] = multipliers, generator.normal(size=(_SKETCH_ROWS * width, _SKETCH_SIZE))
        multipliers, projection = self._weights[width]
        row_hashes = values.astype(np.float32).view(np.uint32).astype(np.uint64) @ multipliers[:width]
        window = min(_WINDOW, length)
        hashes = np.unique(np.lib.stride_tricks.sliding_window_view(row_hashes, window) @ multipliers[-window:])
        if len(np.unique(row_hashes)) > 1:  # Episodes without any motion are frozen, not copies of one another.
            sketch = values[np.linspace(0, length - 1, _SKETCH_ROWS).astype(int)].ravel() @ projection
            self._fingerprints[width].append(_Fingerprint(episode, length, hashes, sketch))

    def findings(self) -> Iterator[Finding]:
        """Of two episodes that are alike, the longer or else the earlier is the original."""
        for fingerprints in self._fingerprints.values():
            copies = dict(_exact_copies(fingerprints))
            by_length = defaultdict(list)
            for each in fingerprints:
                if each.episode in copies:
                    yield Finding(each.episode, "repeat", f"repeats episode {copies[each.episode]}")
                else:
                    by_length[each.length].append(each)
            for alike in by_length.values():
                for episode, original in _near_copies(alike, fingerprints):
                    yield Finding(episode, "repeat", f"repeats episode {original} almost exactly")


def _exact_copies(fingerprints: list[_Fingerprint]) -> Iterator[tuple[int, int]]:
    ordered = sorted(fingerprints, key=lambda each: -each.length)
    counts = [len(each.hashes) for each in ordered]
    holders = np.repeat(np.array([each.episode for each in ordered]), counts)
    _, first, inverse = np.unique(
        np.concatenate([each.hashes for each in ordered]), return_index=True, return_inverse=True
    )
    first_holders = np.split(holders[first][inverse], np.cumsum(counts)[:-1])
    for each, owners in zip(ordered, first_holders, strict=True):
        others = owners[owners != each.episode]
        if len(others) >= _MIN_REPEATED * len(owners):
            episodes, shared = np.unique(others, return_counts=True)
            if shared.max() >= _MIN_FROM_ONE_EPISODE * len(owners):
                yield each.episode, int(episodes[shared.argmax()])


def _near_copies(alike: list[_Fingerprint], everything: list[_Fingerprint]) -> Iterator[tuple[int, int]]:
    """Compare the episodes in `alike`, which have the same length."""
    if len(alike) < 2:
        return
    sample = np.array([each.sketch for each in everything[:: len(everything) // _BLOCK + 1]])
    limit = _MAX_RELATIVE_DISTANCE * np.median(np.linalg.norm(sample - sample.mean(0), axis=1))
    sketches = np.array([each.sketch for each in alike]) - sample.mean(0)
    squares = (sketches**2).sum(1)
    nearest, distances = np.zeros(len(alike), int), np.zeros(len(alike))
    for start in range(0, len(alike), _BLOCK):
        stop = min(start + _BLOCK, len(alike))
        squared = squares[start:stop, None] + squares[:stop] - 2 * sketches[start:stop] @ sketches[:stop].T
        squared[:, start:][np.triu_indices(stop - start)] = np.inf  # Only an earlier episode can be the original.
        nearest[start:stop] = squared.argmin(1)
        distances[start:stop] = np.sqrt(squared.min(1).clip(0))
    if len(alike) > 4:
        limit = min(limit, _MAX_SHARE_OF_NEAREST * np.quantile(distances[1:], 0.75))
    for index in np.flatnonzero(distances < limit):
        yield alike[index].episode, alike[nearest[index]].episode
