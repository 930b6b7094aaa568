"""A summary of a dataset that can say how another one differs from it, whatever the format or the decoder.

It is stored in a run's progress.json, so its field names and the keys of `digests` must not change.
"""

import hashlib
from dataclasses import dataclass

import numpy as np

from lerobot_like.features import Arrays

N_SIGNATURE_FRAMES = 4
_COLOUR_TOLERANCE = 12  # Out of 255. Codecs and decoders change a mean colour by less.


@dataclass
class Signature:
    n_episodes: int
    n_frames: int
    digests: dict[str, str]
    levels: dict[str, list[float]]  # For each camera, the mean colour of each quadrant of a few frames.

    def changes_since(self, before: "Signature") -> list[str]:
        """Return a phrase for each way in which this dataset differs from `before`."""
        if (self.n_episodes, self.n_frames) != (before.n_episodes, before.n_frames):
            return [
                f"it had {before.n_episodes} episodes of {before.n_frames} frames in all, and now has "
                f"{self.n_episodes} of {self.n_frames}"
            ]
        changes = [f"{key} is gone" for key in before.digests if key not in self.digests]
        changes += [f"{key} is new" for key in self.digests if key not in before.digests]
        for key, digest in self.digests.items():
            if key in before.digests and before.digests[key] != digest:
                changes.append(f"{key} has other values")
        for key in sorted(self.levels.keys() & before.levels.keys()):
            new, old = self.levels[key], before.levels[key]
            if len(new) != len(old) or not np.allclose(new, old, rtol=0, atol=_COLOUR_TOLERANCE):
                changes.append(f"{key} shows other pictures")
        return changes


def compute_signature(starts: np.ndarray, columns: Arrays, images: Arrays) -> Signature:
    """Summarise a dataset. `images` has a few frames of each camera, as (n, height, width, 3)."""
    columns = {"the episodes' length": np.diff(starts).astype("<i8"), **columns}
    digests = {
        key: hashlib.sha256(np.ascontiguousarray(values).data).hexdigest()[:16] for key, values in columns.items()
    }
    colours = {key: _quadrant_colours(frames) for key, frames in images.items()}
    return Signature(len(starts) - 1, int(starts[-1]), digests, colours)


def _quadrant_colours(frames: np.ndarray) -> list[float]:
    halves = np.array_split(frames, 2, axis=1)
    quadrants = [quadrant for half in halves for quadrant in np.array_split(half, 2, axis=2)]
    return np.round([quadrant.mean((1, 2)) for quadrant in quadrants if quadrant.size], 1).ravel().tolist()
