"""Enough about a dataset to say how another differs from it, whatever the format or the decoder."""

import hashlib
from dataclasses import dataclass

import numpy as np

from lerobot_like.features import Arrays

PICTURES_LOOKED_AT = 4
_SAME_LEVEL = 12  # Of 255. Codecs and decoders move a mean by less.


@dataclass
class Signature:
    n_episodes: int
    n_frames: int
    digests: dict[str, str]
    levels: dict[str, list[float]]  # For each camera: in a few pictures, each quarter's mean colour.

    def changes_since(self, before: "Signature") -> list[str]:
        if (self.n_episodes, self.n_frames) != (before.n_episodes, before.n_frames):
            return [
                f"it had {before.n_episodes} episodes of {before.n_frames} frames in all, and now has "
                f"{self.n_episodes} of {self.n_frames}"
            ]
        changes = [f"{key} is gone" for key in before.digests if key not in self.digests]
        changes += [f"{key} is new" for key in self.digests if key not in before.digests]
        changes += [
            f"{key} has other values" for key, now in self.digests.items() if before.digests.get(key, now) != now
        ]
        for key in sorted(self.levels.keys() & before.levels.keys()):
            now, then = self.levels[key], before.levels[key]
            if len(now) != len(then) or not np.allclose(now, then, rtol=0, atol=_SAME_LEVEL):
                changes.append(f"{key} shows other pictures")
        return changes


def sign(starts: np.ndarray, columns: Arrays, pictures: Arrays) -> Signature:
    """`pictures` are (n, height, width, 3) for each camera."""
    columns = {"the episodes' length": np.diff(starts).astype("<i8"), **columns}
    digests = {key: hashlib.sha256(np.ascontiguousarray(each).data).hexdigest()[:16] for key, each in columns.items()}
    levels = {}
    for key, each in pictures.items():
        quarters = [part for half in np.array_split(each, 2, axis=1) for part in np.array_split(half, 2, axis=2)]
        levels[key] = np.round([part.mean((1, 2)) for part in quarters if part.size], 1).ravel().tolist()
    return Signature(len(starts) - 1, int(starts[-1]), digests, levels)
