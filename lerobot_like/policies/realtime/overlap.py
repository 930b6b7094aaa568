"""The part of the previous chunk that a new one overlaps, and blending into it. It needs only NumPy."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lerobot_like.errors import InputError
from lerobot_like.utils.observations import as_numbers, check_finite

COMMITTED_ACTIONS = "committed_actions"  # Those that run from the observation's step until the new chunk arrives.
PLANNED_ACTIONS = "planned_actions"  # What the previous chunk holds after those.

_FADE_PER_COMMITTED_STEP = 2  # A longer delay leaves a larger gap to close.


class Overlap(NamedTuple):
    actions: np.ndarray  # (B, steps, A) in raw units, from the current step on, and no longer than the new chunk.
    n_committed: int

    def soft_mask(self) -> np.ndarray:
        """Return each step's weight: 1 while it is committed, and then falling towards 0 (Black et al., Eq. 5)."""
        n_steps = self.actions.shape[1]
        c = np.minimum(1, (n_steps - np.arange(n_steps)) / (n_steps - self.n_committed + 1))
        return (c * np.expm1(c) / math.expm1(1)).astype(np.float32)

    def blended(self, chunk: np.ndarray) -> np.ndarray:
        """Return `chunk`, (B, T, A), starting with the committed actions and fading from the old plan to its own.

        Where the old plan has ended, its last gap to the new one is what fades.
        """
        steps, n_steps = np.arange(chunk.shape[1]), self.actions.shape[1]
        gaps = (self.actions - chunk[:, :n_steps])[:, np.minimum(steps, n_steps - 1)]
        n_fading = _FADE_PER_COMMITTED_STEP * max(1, self.n_committed)
        weights = np.clip((self.n_committed + n_fading - steps) / (n_fading + 1), 0, 1).astype(np.float32)
        return self.with_committed(chunk + weights[:, None] * gaps)

    def with_committed(self, chunk: np.ndarray) -> np.ndarray:
        return np.concatenate([self.actions[:, : self.n_committed], chunk[:, self.n_committed :]], axis=1)


def checked_overlap(
    observation: Mapping[str, Any], committed: Any, planned: Any, shape: Sequence[Any], is_single: bool = False
) -> Overlap | None:
    """Return the committed and planned actions, as given or else from `observation`, or None if neither has a step.

    `shape` is the new chunk's (B, T, A), where T is None for a policy that takes neither. With `is_single` they have
    no batch axis.
    """
    batch_size, length, action_dim = shape
    committed, planned = (
        _checked(key, observation.get(key) if values is None else values, batch_size, action_dim, is_single)
        for key, values in ((COMMITTED_ACTIONS, committed), (PLANNED_ACTIONS, planned))
    )
    if not (committed.size or planned.size):
        return None
    if length is None:
        raise InputError(
            f"this policy takes no {COMMITTED_ACTIONS} or {PLANNED_ACTIONS}: only ACT, Diffusion and flow can fit a "
            "chunk to them. Leave them out."
        )
    if (n_committed := committed.shape[1]) >= length:
        raise InputError(
            f"{COMMITTED_ACTIONS} has {n_committed} steps, which leaves nothing of a chunk of {length}. Give only "
            "those that will run before the new chunk arrives."
        )
    return Overlap(np.concatenate([committed, planned], axis=1)[:, :length], n_committed)


def _checked(key: str, values: Any, batch_size: int, action_dim: int, is_single: bool) -> np.ndarray:
    if values is None or not math.prod((values := as_numbers(key, values)).shape):
        return np.zeros((batch_size, 0, action_dim), np.float32)
    leading = () if is_single else (batch_size,)
    if values.ndim != len(leading) + 2 or (*values.shape[:-2], values.shape[-1]) != (*leading, action_dim):
        expected = ", ".join(map(str, (*leading, "steps", action_dim)))
        raise InputError(f"{key} must have shape ({expected}), but has {tuple(values.shape)}.")
    check_finite(key, values)
    array = values if isinstance(values, np.ndarray) else values.detach().cpu().float().numpy()
    return array.astype(np.float32).reshape(batch_size, -1, action_dim)
