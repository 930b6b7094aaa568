"""Turning predicted chunks into one action per step."""

from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

from lerobot_like.features import Batch


class Chunk(NamedTuple):
    actions: Tensor  # (B, T, A) in raw units, starting at the current step.
    warm_start: Tensor | None = None  # What a planner wants back for its next prediction.


class ChunkPlayer:
    """Holds what a policy remembers during a batch of episodes: past observations and the actions still to come."""

    def __init__(
        self,
        n_action_steps: int,
        n_obs_steps: int = 1,
        n_action_repeats: int = 1,
        temporal_ensemble_coeff: float | None = None,
    ) -> None:
        self._n_action_steps = n_action_steps
        self._n_obs_steps = n_obs_steps
        self._n_action_repeats = n_action_repeats
        self._temporal_ensemble_coeff = temporal_ensemble_coeff
        self.history: deque[Batch] = deque(maxlen=n_obs_steps)
        self.warm_start: Tensor | None = None
        self._action_queue: deque[Tensor] = deque()
        self._recent_chunks: list[Tensor] = []  # Newest first.

    @property
    def needs_observation(self) -> bool:
        """Whether this step is among the `n_obs_steps` that the next prediction reads."""
        return len(self._action_queue) < self._n_obs_steps

    @property
    def needs_chunk(self) -> bool:
        return not self._action_queue

    @property
    def ensembles(self) -> bool:
        return self._temporal_ensemble_coeff is not None

    def observe(self, inputs: Batch) -> None:
        """Add an observation to the history. An episode's first one also stands in for the steps before it."""
        copies = 1 if self.history else self._n_obs_steps
        self.history.extend([inputs] * copies)

    def add_chunk(self, chunk: Chunk) -> None:
        self.warm_start = chunk.warm_start
        if self._temporal_ensemble_coeff is None:
            actions = chunk.actions[:, : self._n_action_steps].repeat(1, self._n_action_repeats, 1)
            self._action_queue.extend(actions.unbind(1))
        else:
            self._action_queue.append(self._temporal_ensemble(chunk.actions, self._temporal_ensemble_coeff))

    def pop_action(self) -> Tensor:
        return self._action_queue.popleft()

    def _temporal_ensemble(self, actions: Tensor, m: float) -> Tensor:
        """Average all predictions for this step, weighting the i-th oldest by exp(-m * i) (ACT, Algorithm 2)."""
        self._recent_chunks = [actions, *self._recent_chunks][: actions.shape[1]]
        predictions = torch.stack([chunk[:, age] for age, chunk in enumerate(self._recent_chunks)], dim=-1)
        ages = torch.arange(len(self._recent_chunks), dtype=actions.dtype, device=actions.device)
        return (predictions * (m * ages).softmax(0)).sum(-1)
