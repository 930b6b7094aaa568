"""MPPI in the latent space, for a batch of episodes at once. Plans are (batch, candidate, time, action)."""

import torch
from torch import Tensor

from lerobot_like.features import ACTION
from lerobot_like.policies.episode_noise import EpisodeNoise
from lerobot_like.policies.tdmpc.config import TDMPCConfig
from lerobot_like.policies.tdmpc.model import WorldModel, lower_of_pair


class Planner:
    """Lasts for one batch of episodes, since each plan starts from the one before."""

    def __init__(self, config: TDMPCConfig, noise: EpisodeNoise) -> None:
        self._config, self._noise = config, noise
        self._action_size = config.features[ACTION].shape[0]
        self._caution = config.uncertainty_regularizer_coeff if config.q_ensemble_size > 1 else 0.0
        self._last_mean: Tensor | None = None

    def plan(self, model: WorldModel, latent: Tensor) -> Tensor:
        """(batch, time, action) from `latent` (batch, latent)."""
        config, shape = self._config, (self._config.horizon, self._action_size)
        proposed = self._policy_plans(model, latent)
        proposed_outcomes = self._unroll(model, latent, proposed)  # The same in every round.
        mean = latent.new_zeros(len(latent), 1, *shape)
        if self._last_mean is not None:
            mean[:, :, :-1] = self._last_mean[:, :, 1:]
        spread = torch.full_like(mean, config.max_std)
        for _ in range(config.cem_iterations):
            drawn = mean + spread * self._noise.normal(latent, config.n_gaussian_samples, *shape)
            plans = torch.cat([drawn.clamp_(-1, 1), proposed], dim=1)
            outcomes = zip(self._unroll(model, latent, drawn), proposed_outcomes, strict=True)
            rewards, ends = (torch.cat(both, dim=1) for both in outcomes)
            returns, ranking = (rewards + self._value_at(model, ends)).nan_to_num(0).topk(config.n_elites)
            elites = plans.take_along_dim(ranking[..., None, None], dim=1)
            weights = (config.elite_weighting_temperature * returns).softmax(1)[..., None, None]
            centre = (weights * elites).sum(1, keepdim=True)
            spread = (weights * (elites - centre).square()).sum(1, keepdim=True).sqrt()
            spread = spread.clamp(config.min_std, config.max_std)
            mean = centre.lerp(mean, config.gaussian_mean_momentum)
        self._last_mean = mean
        # One elite, drawn by its weight.
        chosen = (weights.cumsum(1)[:, :-1] < self._noise.uniform(latent, 1, 1, 1)).sum(1, keepdim=True)
        return elites.take_along_dim(chosen, dim=1)[:, 0]

    def _unroll(self, model: WorldModel, latent: Tensor, plans: Tensor) -> tuple[Tensor, Tensor]:
        """For each plan, the rewards along it less the Q heads' doubt, and the latent at its end."""
        latent, total = latent[:, None].expand(-1, plans.shape[1], -1), plans.new_zeros(plans.shape[:2])
        for time, action in enumerate(plans.unbind(2)):
            doubt = self._caution * _deviation(model.q(latent, action)) if self._caution else 0.0
            total += self._config.discount**time * (model.reward(latent, action) - doubt)
            latent = model.next(latent, action)
        return total, latent

    def _value_at(self, model: WorldModel, ends: Tensor) -> Tensor:
        """(batch, candidate): the discounted value of what follows each plan, less the doubt."""
        q = model.q(ends, self._noisy_action(model, ends))
        pairs = (self._noise.uniform(ends, 2) * self._config.q_ensemble_size).long()
        doubt = self._caution * _deviation(q) if self._caution else 0.0
        return self._config.discount**self._config.horizon * (lower_of_pair(q, pairs) - doubt)

    def _policy_plans(self, model: WorldModel, latent: Tensor) -> Tensor:
        latent = latent[:, None].expand(-1, self._config.n_pi_samples, -1)
        actions = [self._noisy_action(model, latent)]
        while len(actions) < self._config.horizon:
            latent = model.next(latent, actions[-1])
            actions.append(self._noisy_action(model, latent))
        return torch.stack(actions, dim=2)

    def _noisy_action(self, model: WorldModel, latent: Tensor) -> Tensor:
        noise = self._noise.normal(latent, latent.shape[1], self._action_size)
        return model.policy_head(latent) + self._config.min_std * noise


def _deviation(q: Tensor) -> Tensor:
    """q.std(-1), which on a CPU is many times slower for so short an axis."""
    return ((q - q.mean(-1, keepdim=True)).square().sum(-1) / (q.shape[-1] - 1)).sqrt()
