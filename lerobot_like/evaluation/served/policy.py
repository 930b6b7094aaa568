"""A policy whose chunks come from a server."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lerobot_like.errors import InputError
from lerobot_like.evaluation.served.config import TIMEOUT_S, ServedConfig
from lerobot_like.features import ACTION, TASK, Batch, renamed
from lerobot_like.policies.common.chunk_player import Chunk, ChunkPlayer
from lerobot_like.policies.policy import Policy
from lerobot_like.serving import protocol
from lerobot_like.serving.connection import Connection
from lerobot_like.utils.console import log
from lerobot_like.utils.observations import NOISE, NOT_FINITE, STEP_NOISE


class ServedPolicy(Policy):
    """Each episode has a connection of its own, since openpi's protocol has no other way to start one afresh.

    Requests go one at a time. How a server batches them depends on their timing, and would change the rounding.
    """

    config: ServedConfig
    is_served = True

    def __init__(self, config: ServedConfig) -> None:
        super().__init__(config)
        self.n_obs_steps: int = config.metadata.get("n_obs_steps", 1)
        self._connections: list[Connection] = []
        self._has_warned_of_limits = False
        self.reset()

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        raise InputError("a served policy has no loss. Give its checkpoint as --policy.path.")

    def reset(self, seeds: Sequence[int] | None = None) -> None:
        super().reset(seeds)
        while self._connections:
            self._connections.pop().close()
        self._player, self._seeds, self._latest_task = self._make_player(), seeds, ""
        self._previous_action: Tensor | None = None

    @property
    def needs_observation(self) -> bool:
        return self._player.needs_observation

    def select_action(self, observation: Mapping[str, Any]) -> Tensor:
        if self._player.ensembles and (task := str(observation.get(TASK))) != self._latest_task:
            self._player, self._latest_task = self._make_player(), task  # The older chunks were for another task.
        player = self._player
        if player.needs_observation:
            player.observe(dict(observation))
        if player.needs_chunk:
            latest = dict(player.history[-1])
            for key in [key for key in latest if key != TASK and self.n_obs_steps > 1]:
                latest[key] = torch.stack([step[key] for step in player.history], dim=1)
            is_first = self._previous_action is None
            options = {protocol.SEED: self._seeds} if is_first else {protocol.PREVIOUS_ACTION: self._previous_action}
            player.add_chunk(Chunk(self._ask(latest, options | self._draw_noise(latest), resets=is_first)))
        self._previous_action = action = player.pop_action()
        return action

    def predict_action_chunk(self, observation: Mapping[str, Any], *, seeds: Sequence[int], **overlap: Any) -> Tensor:
        return self._ask(observation, {protocol.SEED: seeds, **overlap}, resets=True)

    def _make_player(self) -> ChunkPlayer:
        return ChunkPlayer(self.config.steps_per_plan(), self.n_obs_steps, 1, self.config.temporal_ensemble_coeff)

    def _draw_noise(self, observation: Mapping[str, Any]) -> Batch:
        """Draw what the policy would here, from each episode's stream. A request's seed would give other noise."""
        shapes, like, noise = self.config.metadata.get("noise", {}), next(iter(observation.values())), {}
        if NOISE in shapes:
            noise[NOISE] = self.noise.normal(like, *shapes[NOISE])
        if STEP_NOISE in shapes:
            n_steps, *shape = shapes[STEP_NOISE]
            noise[STEP_NOISE] = torch.stack([self.noise.normal(like, *shape) for _ in range(n_steps)], dim=1)
        return noise

    def _ask(self, observation: Mapping[str, Any], options: Mapping[str, Any], resets: bool) -> Tensor:
        """All values are batched. Only our own server is sent the `options`."""
        config = self.config
        batch = renamed(observation, config.rename_map | {TASK: protocol.PROMPT})
        for key, values in batch.items():
            if isinstance(values, Tensor) and values.ndim == 4 + (self.n_obs_steps > 1):
                batch[key] = values.movedim(-3, -1)  # As a camera gives it, and openpi's robots send it.
        n_rows = len(next(iter(batch.values())))
        if config.metadata:
            batch |= {key: values for key, values in options.items() if values is not None}
            batch[protocol.RESET] = [resets] * n_rows
        while len(self._connections) < n_rows:
            self._connections.append(Connection(config.url, None, TIMEOUT_S))
        chunks = [self._chunk(row, {key: values[row] for key, values in batch.items()}) for row in range(n_rows)]
        return torch.from_numpy(np.stack([chunk[: min(map(len, chunks))] for chunk in chunks]))

    def _chunk(self, row: int, request: Mapping[str, Any]) -> np.ndarray:
        arrays = {key: values.numpy() if isinstance(values, Tensor) else values for key, values in request.items()}
        config, (width,) = self.config, self.config.features[ACTION].shape
        try:
            actions, is_limited = self._connections[row].infer(arrays)
        except InputError as error:
            if config.chunk_size and NOT_FINITE in str(error):  # The simulator's fault, which ends this episode alone.
                return np.full((config.chunk_size, width), np.nan, np.float32)
            raise
        if actions.shape[1] != width:
            raise InputError(
                f"the server's actions have {actions.shape[1]} dimensions, but the environment takes {width}. "
                "Check --env.task."
            )
        if config.n_action_steps and len(actions) < config.n_action_steps:
            raise InputError(
                f"--policy.n_action_steps is more than the {len(actions)} in the server's chunk. Lower it."
            )
        if config.chunk_size and len(actions) != config.chunk_size:
            raise InputError(
                f"the server sent a chunk of {len(actions)} steps after one of {config.chunk_size}, and "
                "--eval.inference_delay needs them all alike. Drop it."
            )
        if is_limited and not self._has_warned_of_limits:
            log.warning("the server's action limits have changed some actions, so this is the score under them.")
            self._has_warned_of_limits = True
        return actions
