"""Online training: collecting the policy's own episodes into a replay buffer.

The ranks share the collecting, and then each keeps every episode. So there is one replay buffer, whatever the layout.
"""

import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.config.train import ONLINE_SEEDS, TrainConfig
from lerobot_like.datasets.replay import ReplayBuffer
from lerobot_like.datasets.statistics import camera_stats, column_stats, quantiles
from lerobot_like.errors import InputError
from lerobot_like.evaluation.rollout import collect_episodes, deterministic_kernels
from lerobot_like.features import ACTION, REWARD, Arrays, Batch, Stats
from lerobot_like.policies.policy import Policy
from lerobot_like.utils import seeding

# Names in replay.safetensors.
_N_EPISODES = "episodes_played"
_RETURNS = "unlogged_returns"


class Collector:
    """Call every method on every rank."""

    def __init__(self, config: TrainConfig, devices: DeviceEnv) -> None:
        assert config.env is not None
        self.buffer = ReplayBuffer(config.online.capacity)
        self._config, self._devices = config, devices
        self._simulators = [config.env.make() for _ in range(min(config.online.batch_size, config.online.n_episodes))]
        self._n_episodes = 0
        self._unlogged_returns: list[float] = []

    def collect_random_episodes(self) -> Stats:
        """With no dataset, random episodes give the first samples and the normalisation statistics."""
        action_space: Any = self._simulators[0].action_space
        if not action_space.is_bounded():
            raise InputError("the environment's actions have no bounds to explore within. Give a dataset to start on.")
        self._collect(None, self._config.online.n_random_episodes)
        stats = {}
        for key, feature in self._config.policy.input_features.items():
            values = self.buffer.column(key)
            if feature.type == "VISUAL":
                stats[key] = camera_stats(values, self._config.dataset.use_imagenet_stats)
            else:
                stats[key] = column_stats(values) | quantiles(values)
        return stats | {ACTION: column_stats(np.stack([action_space.low, action_space.high]))}

    def collect_if_due(self, step: int, current_policy: Callable[[], Policy]) -> None:
        """Call it before `step`, which counts from 1."""
        online = self._config.online
        online_steps = step - 1 - online.offline_steps
        has_random_episodes = step == 1 and self._n_episodes > 0
        if online_steps >= 0 and online_steps % online.steps_between_rollouts == 0 and not has_random_episodes:
            policy = self._devices.place(current_policy()).eval()
            with deterministic_kernels():
                self._collect(policy, online.n_episodes)

    def pop_metrics(self) -> dict[str, float | None]:
        """Return the mean return since the last call, and the number of episodes so far."""
        returns, self._unlogged_returns = self._unlogged_returns, []
        return {"online_return": statistics.fmean(returns) if returns else None, "online_episodes": self._n_episodes}

    def state(self) -> Batch:
        returns = torch.tensor(self._unlogged_returns, dtype=torch.float64)
        return self.buffer.state() | {_N_EPISODES: torch.tensor(self._n_episodes), _RETURNS: returns}

    def restore(self, state: Batch) -> None:
        self._n_episodes = int(state.pop(_N_EPISODES))
        self._unlogged_returns = state.pop(_RETURNS).tolist()
        self.buffer.restore(state)

    def _collect(self, policy: Policy | None, n_episodes: int) -> None:
        config, devices, batch_size = self._config, self._devices, len(self._simulators)
        first = seeding.derived_seed(config.seed, seeding.Stream.EXPLORATION) + self._n_episodes
        seeds = [ONLINE_SEEDS[(first + index) % len(ONLINE_SEEDS)] for index in range(n_episodes)]
        numbered: list[tuple[int, Arrays]] = []
        for start in devices.deal(range(0, n_episodes, batch_size)):
            batch = seeds[start : start + batch_size]
            episodes = collect_episodes(
                policy, config.policy, devices, self._simulators, batch, config.online.action_noise
            )
            numbered += enumerate(episodes, start)
        for _, episode in sorted(devices.collect(numbered), key=lambda pair: pair[0]):
            if len(episode[ACTION]) > 1:  # The physics may have diverged at the first step.
                self.buffer.add(episode)
                self._unlogged_returns.append(float(episode[REWARD].sum()))
        self._n_episodes += n_episodes
