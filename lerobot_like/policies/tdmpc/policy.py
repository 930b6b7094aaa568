"""TD-MPC's loss, target network and inference."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor

from lerobot_like.features import ACTION, REWARD, STATE, TERMINAL, Batch, camera_keys, pad_key
from lerobot_like.policies.common.chunk_player import Chunk, ChunkPlayer
from lerobot_like.policies.common.episode_noise import EpisodeNoise
from lerobot_like.policies.kernels.swap import use_cpu_kernels
from lerobot_like.policies.policy import ChunkingPolicy
from lerobot_like.policies.tdmpc.config import PRIOR_NOISE, Q_PAIRS, SHIFTS, TDMPCConfig
from lerobot_like.policies.tdmpc.layers import symlog
from lerobot_like.policies.tdmpc.model import WorldModel, min_q
from lerobot_like.policies.tdmpc.planner import Planner
from lerobot_like.utils.images import crop

_MAX_ADVANTAGE_WEIGHT = 100.0


class TDMPCPolicy(ChunkingPolicy):
    config: TDMPCConfig

    def __init__(self, config: TDMPCConfig) -> None:
        super().__init__(config)
        self.model = WorldModel(config)
        use_cpu_kernels(self.model)
        self.model_target = copy.deepcopy(self.model).requires_grad_(False)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return TD-MPC's loss over a latent rollout, with FOWM's value and policy losses or TD-MPC2's.

        Observations are (B, horizon + 1, ...), actions (B, horizon, A) and rewards (B, horizon).
        """
        config, model = self.config, self.model
        observations = self._with_sin_cos(self._augment_and_normalize(batch))
        actions = self.normalizer.normalize(ACTION, batch[ACTION])
        rewards = batch[REWARD]

        rollout = [model.encode({key: values[:, 0] for key, values in observations.items()})]
        for action in actions.unbind(1):
            rollout.append(model.next(rollout[-1], action))
        z = torch.stack(rollout[:-1], dim=1)
        next_z = torch.stack(rollout[1:], dim=1)
        next_observations = {key: values[:, 1:] for key, values in observations.items()}
        with torch.no_grad():
            next_z_target = self.model_target.encode(next_observations)

        # Each step's weight decays with time. It is zero if the action, or the next observation, is padding.
        temporal_decay = config.temporal_decay_coeff ** torch.arange(config.horizon, device=actions.device)
        step_weight = temporal_decay * ~batch[pad_key(ACTION)]
        transition_weight = step_weight * ~batch[pad_key(model.input_keys[0])][:, 1:]
        if config.use_max_entropy_prior:
            next_value, own_losses = self._max_entropy_losses(batch, next_z_target, transition_weight)
        else:
            next_value, own_losses = self._fowm_losses(batch, z, actions, next_observations, step_weight)
        td_target = rewards + config.discount * next_value.masked_fill(batch[TERMINAL], 0.0)
        step_losses = {
            "consistency_loss": transition_weight * (next_z - next_z_target).square().mean(-1),
            "reward_loss": step_weight * model.reward_loss(z, actions, rewards),
            "Q_value_loss": transition_weight * model.q_loss(z, actions, td_target),
            **own_losses,
        }
        losses = {name: values.sum(1).mean() for name, values in step_losses.items()}
        loss = (
            config.consistency_coeff * losses["consistency_loss"]
            + config.reward_coeff * losses["reward_loss"]
            + config.value_coeff * (losses["Q_value_loss"] + losses.get("V_value_loss", 0.0))
            + config.pi_coeff * losses["pi_loss"]
        )
        return {"loss": loss, **losses}

    @torch.no_grad()
    def update(self) -> None:
        """Move the target network, an EMA of the model. The Updater calls this after each optimizer step."""
        targets: list[Tensor] = list(self.model_target.parameters())
        torch._foreach_lerp_(targets, list(self.model.parameters()), 1 - self.config.target_model_momentum)

    def predict_chunk(self, history: Sequence[Batch], noise: EpisodeNoise, warm_start: Tensor | None = None) -> Chunk:
        z = self.model.encode(self._with_sin_cos(history[-1]))
        if self.config.use_mpc:
            actions, warm_start = Planner(self.config, self.model, noise).plan(z, warm_start)
        else:
            actions = self.model.mean_action(z)[:, None]
        return Chunk(self.normalizer.unnormalize(ACTION, actions.clamp(-1, 1)), warm_start)

    def make_player(self) -> ChunkPlayer:
        return ChunkPlayer(self.config.n_action_steps, n_action_repeats=self.config.n_action_repeats)

    def _fowm_losses(
        self, batch: Batch, z: Tensor, actions: Tensor, next_observations: Batch, weight: Tensor
    ) -> tuple[Tensor, Batch]:
        """Return the next states' values, and each step's losses of V and the policy head (FOWM, Section 3.1)."""
        config, model = self.config, self.model
        value = model.value(z)
        with torch.no_grad():
            # As in implicit Q-learning, V replaces the maximum over actions, so Q is never queried out of sample.
            next_value = model.value(model.encode(next_observations))
            value_target, q = self.model_target.min_q_of_pairs(z, actions, batch[Q_PAIRS])
            advantage_weight = (config.advantage_scaling * (q - value)).exp().clamp(max=_MAX_ADVANTAGE_WEIGHT)
        value_residual = value_target - value
        expectile_weight = torch.where(value_residual > 0, config.expectile_weight, 1 - config.expectile_weight)
        action_error = (model.mean_action(z.detach()) - actions).square().sum(-1)
        return next_value, {
            "V_value_loss": weight * expectile_weight * value_residual.square(),  # FOWM, Eq. 3.
            "pi_loss": weight * advantage_weight * action_error / config.horizon,
        }

    def _max_entropy_losses(self, batch: Batch, next_z: Tensor, weight: Tensor) -> tuple[Tensor, Batch]:
        """Return the next states' values, and each step's loss of the policy prior (TD-MPC2, Eq. 4).

        One pass through the target Q heads serves both. The paper scales Q by its percentiles in the batch, which
        would depend on how the batch is split. Its symlog is as free of the rewards' scale, sample by sample.
        """
        next_actions, log_density = self.model.sample_action(next_z, batch[PRIOR_NOISE])
        q = self.model_target.q(next_z, next_actions)
        pi_loss = self.config.entropy_coeff * log_density - symlog(q.mean(-1))
        return min_q(q.detach(), batch[Q_PAIRS][:, 0]), {"pi_loss": weight * pi_loss}

    def _with_sin_cos(self, inputs: Batch) -> Batch:
        """Replace each angle in the normalized state by its sine, and append its cosine, so that full turns agree."""
        if not (dims := self.config.angle_dims):
            return inputs
        raw = self.normalizer.unnormalize(STATE, inputs[STATE]).unbind(-1)
        columns = [raw[dim].sin() if dim in dims else column for dim, column in enumerate(inputs[STATE].unbind(-1))]
        return inputs | {STATE: torch.stack([*columns, *(raw[dim].cos() for dim in dims)], dim=-1)}

    def _augment_and_normalize(self, batch: Batch) -> Batch:
        """Return the normalized observations, in training with DrQ's random image shifts (Kostrikov et al., 2020)."""
        observations = {key: batch[key] for key in self.config.input_features}
        if SHIFTS in batch and self.training:
            for index, key in enumerate(camera_keys(self.config.input_features)):
                images = observations[key]
                shifted = crop(images.flatten(0, 1), batch[SHIFTS][:, :, index].flatten(0, 1), images.shape[-2:])
                observations[key] = shifted.unflatten(0, images.shape[:2])
        return {key: self.normalizer.normalize(key, values) for key, values in observations.items()}
