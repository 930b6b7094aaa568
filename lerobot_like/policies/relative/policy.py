"""Going between raw, absolute chunks and the normalized ones that a network learns."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lerobot_like.errors import InputError
from lerobot_like.features import ACTION, STATE, Batch, renamed
from lerobot_like.policies.policy import ChunkingPolicy
from lerobot_like.policies.relative.config import RelativeActionsConfig
from lerobot_like.utils.column_tensors import build_inputs

RAW_STATE = "raw_state"  # Beside a step's normalized inputs. Normalizing rounds, and a constant column has no inverse.
_ORIGINS = "action_origins"  # (A, state): 1 where an action's dimension is relative to the state's, and 0 elsewhere.


class RelativeActionsPolicy(ChunkingPolicy):
    config: RelativeActionsConfig

    def __init__(self, config: RelativeActionsConfig) -> None:
        super().__init__(config)
        if origins := config.action_origins():
            matrix = torch.zeros(*config.features[ACTION].shape, *config.features[STATE].shape)
            matrix[list(origins), list(origins.values())] = 1
            # The action's statistics depend on it, so it is saved, kept and replaced with them.
            self.normalizer.register_buffer(_ORIGINS, matrix)

    def normalize_checked(self, observation: Mapping[str, Any]) -> Batch:
        inputs, config = super().normalize_checked(observation), self.config
        if config.use_relative_actions:
            built = build_inputs(renamed(observation, config.rename_map), [STATE], config.trained_on)
            inputs[RAW_STATE] = built[STATE].to(inputs[STATE])
        return inputs

    def normalize_chunk(self, actions: Tensor, state: Tensor | None) -> Tensor:
        """`actions`, (B, T, A), and the current `state`, (B, state), are raw. Absolute actions need no state."""
        if self.config.use_relative_actions:
            actions = actions - self._origin(state)
        return self.normalizer.normalize(ACTION, actions)

    def unnormalize_chunk(self, actions: Tensor, state: Tensor | None) -> Tensor:
        actions = self.normalizer.unnormalize(ACTION, actions)
        return actions + self._origin(state) if self.config.use_relative_actions else actions

    def _origin(self, state: Tensor | None) -> Tensor:
        """Return (B, 1, A). A matrix product would round the state in mixed precision."""
        assert state is not None
        return (state[:, None, None] * getattr(self.normalizer, _ORIGINS)).sum(-1)


def check_same_origins(saved: Batch, expected: Batch, folder: Path) -> None:
    """Given two state dicts, refuse statistics of actions that were relative to something else."""
    before, now = (weights.get(f"normalizer.{_ORIGINS}", torch.empty(0)) for weights in (saved, expected))
    if not torch.equal(before, now):
        raise InputError(
            f"the policy in {folder} learned {_describe(before)}, but its settings now give {_describe(now)}. Drop "
            "--policy.use_relative_actions and --policy.relative_*, or fine-tune it with them and no --keep_stats."
        )


def _describe(origins: Tensor) -> str:
    if not origins.any():
        return "absolute actions"
    actions, states = origins.nonzero().T.tolist()
    return f"{ACTION}{actions} relative to {STATE}{states}"
