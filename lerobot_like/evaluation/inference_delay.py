"""Playing chunks as a robot does whose computer takes some steps to predict each one."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, cast

import torch
from torch import Tensor

from lerobot_like.config.perturbations import steps_between_chunks
from lerobot_like.evaluation.perturbations import Perturbations
from lerobot_like.policies import PolicyConfig
from lerobot_like.policies.policy import Policy
from lerobot_like.policies.realtime.overlap import COMMITTED_ACTIONS
from lerobot_like.utils import seeding


class ChunkSource(Protocol):
    """Whatever predicts chunks without state: a built-in policy, or a server's. Its config has a `chunk_length`."""

    config: PolicyConfig

    @property
    def n_obs_steps(self) -> int: ...

    def predict_action_chunk(self, observation: Mapping[str, Any], *, seeds: Sequence[int], **overlap: Any) -> Any: ...


class DelayedPlayer:
    """Stands in for a policy in one batch of episodes.

    It asks for a chunk every `period` steps, and goes on with the old one for `delay` steps more. The new chunk's
    first `delay` actions are stale by then. During the first chunk's, the simulator's side keeps the robot idle.
    """

    def __init__(self, source: ChunkSource, seeds: Sequence[int], delay: int, period: int, fits_chunks: bool) -> None:
        self.config, self._source, self._seeds = source.config, source, seeds
        self._delay, self._period, self._fits_chunks = delay, period, fits_chunks
        self._history: deque[Mapping[str, Any]] = deque(maxlen=source.n_obs_steps)
        self._plan: Tensor | None = None  # (B, steps, A), from the current step on.
        self._step = 0

    @property
    def needs_observation(self) -> bool:
        return -self._step % self._period < self._source.n_obs_steps

    def select_action(self, observation: Mapping[str, Any]) -> Tensor:
        if self.needs_observation:  # An episode's first also stands in for the steps before it.
            self._history.extend([observation] * (1 if self._history else self._source.n_obs_steps))
        if self._plan is None:
            plan = self._predict()
        elif self._step % self._period == 0:
            # The rest of the old plan is not sent: leaning towards it makes a policy slow to correct itself.
            committed = self._plan[:, : self._delay]
            overlap = {COMMITTED_ACTIONS: committed} if self._fits_chunks else {}
            plan = torch.cat([committed, self._predict(**overlap)[:, self._delay :]], dim=1)
        else:
            plan = self._plan
        self._plan, self._step = plan[:, 1:], self._step + 1
        return plan[:, 0]

    def _predict(self, **overlap: Tensor) -> Tensor:
        observation = dict(self._history[-1])
        if len(self._history) > 1:
            for key in [key for key, values in observation.items() if isinstance(values, Tensor)]:
                observation[key] = torch.stack([step[key] for step in self._history], dim=1)
        seeds = [seeding.derived_seed(seed, seeding.Stream.ACTING, self._step) for seed in self._seeds]
        return torch.as_tensor(self._source.predict_action_chunk(observation, seeds=seeds, **overlap)).cpu()


def with_inference_delay(
    policy: Policy, seeds: Sequence[int], perturbations: Perturbations | None
) -> Policy | DelayedPlayer:
    """Return what acts in a batch of episodes: the policy itself, unless its chunks are to arrive late."""
    if not perturbations or not (delay := perturbations.inference_delay):
        return policy
    period = steps_between_chunks(policy.config, delay)
    return DelayedPlayer(cast(ChunkSource, policy), seeds, delay, period, perturbations.real_time_chunking)
