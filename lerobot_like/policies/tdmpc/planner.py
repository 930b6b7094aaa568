"""MPPI in latent space (TD-MPC, Algorithm 1), for a batch of episodes at once.

N is the number of sampled trajectories, and their actions are (B, N, horizon, A).
"""

import torch
from torch import Tensor

from lerobot_like.features import ACTION
from lerobot_like.policies.common.episode_noise import EpisodeNoise
from lerobot_like.policies.tdmpc.config import TDMPCConfig
from lerobot_like.policies.tdmpc.model import WorldModel, min_q


class Planner:
    def __init__(self, config: TDMPCConfig, model: WorldModel, noise: EpisodeNoise) -> None:
        self._config = config
        self._model = model
        self._noise = noise
        self._action_dim = config.features[ACTION].shape[0]
        self._uncertainty_coeff = config.uncertainty_regularizer_coeff if config.q_ensemble_size > 1 else 0.0

    def plan(self, z: Tensor, previous_mean: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Plan from `z`, (B, latent_dim).

        Return the actions, (B, horizon, A), and the Gaussian's mean, (B, 1, horizon, A), to warm-start the next plan.
        """
        config = self._config
        shape = config.horizon, self._action_dim
        pi_actions = self._sample_policy_trajectories(z)
        pi_rewards, pi_final_z = self._rollout(z, pi_actions)  # These are the same in every iteration.
        mean = z.new_zeros(len(z), 1, *shape)
        if previous_mean is not None:
            mean[:, :, :-1] = previous_mean[:, :, 1:]
        std = torch.full_like(mean, config.max_std)

        for _ in range(config.cem_iterations):
            gaussian_actions = (mean + std * self._noise.normal(z, config.n_gaussian_samples, *shape)).clamp_(-1, 1)
            gaussian_rewards, gaussian_final_z = self._rollout(z, gaussian_actions)
            actions = torch.cat([gaussian_actions, pi_actions], dim=1)
            rewards = torch.cat([gaussian_rewards, pi_rewards], dim=1)
            final_z = torch.cat([gaussian_final_z, pi_final_z], dim=1)
            values = (rewards + self._terminal_value(final_z)).nan_to_num(0)

            # Refit the Gaussian to the weighted elites (TD-MPC, Eq. 4).
            elite_values, elite_indices = values.topk(config.n_elites)
            elite_actions = actions.take_along_dim(elite_indices[..., None, None], dim=1)
            weights = (config.elite_weighting_temperature * elite_values).softmax(1)[..., None, None]
            elite_mean = (weights * elite_actions).sum(1, keepdim=True)
            std = (weights * (elite_actions - elite_mean).square()).sum(1, keepdim=True).sqrt()
            std = std.clamp(config.min_std, config.max_std)
            mean = elite_mean.lerp(mean, config.gaussian_mean_momentum)

        # Sample one elite in proportion to its weight, by inverting the CDF.
        chosen = (weights.cumsum(1)[:, :-1] < self._noise.uniform(z, 1, 1, 1)).sum(1, keepdim=True)
        return elite_actions.take_along_dim(chosen, dim=1)[:, 0], mean

    def _rollout(self, z: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the discounted reward minus the uncertainty penalty, (B, N), and the last z, (B, N, latent_dim)."""
        z = z[:, None].expand(-1, actions.shape[1], -1)
        total = actions.new_zeros(actions.shape[:2])
        for t, action in enumerate(actions.unbind(2)):
            penalty = self._uncertainty_penalty(self._model.q(z, action)) if self._uncertainty_coeff else 0.0
            total += self._config.discount**t * (self._model.reward(z, action) - penalty)
            z = self._model.next(z, action)
        return total, z

    def _terminal_value(self, z: Tensor) -> Tensor:
        """Return the discounted Q value beyond the horizon minus the uncertainty penalty, (B, N)."""
        q = self._model.q(z, self._sample_policy(z))
        pair = (self._noise.uniform(z, 2) * self._config.q_ensemble_size).long()
        penalty = self._uncertainty_penalty(q) if self._uncertainty_coeff else 0.0
        return self._config.discount**self._config.horizon * (min_q(q, pair) - penalty)

    def _uncertainty_penalty(self, q: Tensor) -> Tensor:
        """Return the weighted standard deviation of the Q ensemble (FOWM, Eq. 4)."""
        # On a CPU, q.std(-1) is many times slower for so short an axis.
        variance = (q - q.mean(-1, keepdim=True)).square().sum(-1) / (q.shape[-1] - 1)
        return self._uncertainty_coeff * variance.sqrt()

    def _sample_policy_trajectories(self, z: Tensor) -> Tensor:
        z = z[:, None].expand(-1, self._config.n_pi_samples, -1)
        actions = [self._sample_policy(z)]
        while len(actions) < self._config.horizon:
            z = self._model.next(z, actions[-1])
            actions.append(self._sample_policy(z))
        return torch.stack(actions, dim=2)

    def _sample_policy(self, z: Tensor) -> Tensor:
        noise = self._noise.normal(z, z.shape[1], self._action_dim)
        if self._config.use_max_entropy_prior:
            return self._model.sample_action(z, noise)[0]
        return self._model.policy_head(z) + self._config.min_std * noise
