"""Learning from the policy's own episodes.

The ranks share the playing, and then each keeps all of it. So there is one replay buffer, whatever the layout.
"""

import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from lerobot_like import seeding
from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.datasets import statistics as column_statistics
from lerobot_like.datasets.replay import ReplayBuffer
from lerobot_like.errors import InputError
from lerobot_like.features import ACTION, REWARD, Arrays, Batch, Stats, camera_keys
from lerobot_like.policies.policy import Policy
from lerobot_like.training.config import ONLINE_SEEDS, TrainConfig
from lerobot_like.training.evaluation import repeatable_kernels
from lerobot_like.training.rollout import play

_PLAYED = "episodes_played"
_RETURNS = "unlogged_returns"


class Experience:
    """Call every method on every rank."""

    def __init__(self, config: TrainConfig, devices: DeviceEnv) -> None:
        assert config.env is not None
        self._config, self._online, self._devices = config, config.online, devices
        self._simulators = [config.env.make() for _ in range(min(config.online.batch_size, self._online.n_episodes))]
        self._bounds: Any = self._simulators[0].action_space
        self.buffer = ReplayBuffer(config.online.capacity)
        self._played = 0
        self._returns: list[float] = []

    def start_at_random(self) -> Stats:
        """With no dataset, random episodes give the first samples and the statistics."""
        if not self._bounds.is_bounded():
            raise InputError("the environment's actions have no bounds to explore within. Give a dataset to start on.")
        self._play(None, self._online.n_random_episodes)
        stats, inputs = {}, self._config.policy.input_features
        for key in inputs:
            values = self.buffer.column(key)
            if key not in camera_keys(inputs):
                stats[key] = column_statistics.column_stats(values) | column_statistics.quantiles(values)
            else:
                stats[key] = column_statistics.camera_stats(values, self._config.dataset.use_imagenet_stats)
        return stats | {ACTION: column_statistics.column_stats(np.stack([self._bounds.low, self._bounds.high]))}

    def play_if_due(self, step: int, current_policy: Callable[[], Policy]) -> None:
        """Before `step`, which counts from 1."""
        online = self._online
        since_start = step - 1 - online.offline_steps
        has_random_ones = step == 1 and self._played
        if since_start >= 0 and since_start % online.steps_between_rollouts == 0 and not has_random_ones:
            policy = self._devices.place(current_policy()).eval()
            with repeatable_kernels():
                self._play(policy, online.n_episodes)

    def take_metrics(self) -> dict[str, float | None]:
        """The mean return since the last call."""
        returns, self._returns = self._returns, []
        return {"online_return": statistics.fmean(returns) if returns else None, "online_episodes": self._played}

    def state(self) -> Batch:
        counts = {_PLAYED: torch.tensor(self._played), _RETURNS: torch.tensor(self._returns, dtype=torch.float64)}
        return self.buffer.state() | counts

    def restore(self, state: Batch) -> None:
        self._played, self._returns = int(state.pop(_PLAYED)), state.pop(_RETURNS).tolist()
        self.buffer.restore(state)

    def _play(self, policy: Policy | None, n_episodes: int) -> None:
        first = seeding.derived_seed(self._config.seed, seeding.Stream.EXPLORATION) + self._played
        seeds = [ONLINE_SEEDS[(first + index) % len(ONLINE_SEEDS)] for index in range(n_episodes)]
        size, devices = len(self._simulators), self._devices
        mine: list[tuple[int, Arrays]] = []
        for start in devices.deal(range(0, n_episodes, size)):
            batch = seeds[start : start + size]
            episodes = play(policy, devices, self._config.policy, self._simulators, batch, self._online.action_noise)
            mine += enumerate(episodes, start)
        for _, episode in sorted(devices.collect(mine), key=lambda numbered: numbered[0]):
            if len(episode[ACTION]) > 1:  # The physics may have diverged at once.
                self.buffer.add(episode)
                self._returns.append(float(episode[REWARD].sum()))
        self._played += n_episodes
