"""TD-MPC's loss, its target network, and how a plan becomes one action per step."""

import copy
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lerobot_like.features import ACTION, REWARD, TERMINAL, Batch, camera_keys, pad_key
from lerobot_like.pictures import cut_out
from lerobot_like.policies.policy import Policy
from lerobot_like.policies.tdmpc.config import Q_PAIRS, SHIFTS, TDMPCConfig
from lerobot_like.policies.tdmpc.model import WorldModel
from lerobot_like.policies.tdmpc.planner import Planner

_MOST_ADVANTAGE_WEIGHT = 100.0


class TDMPCPolicy(Policy):
    config: TDMPCConfig

    def __init__(self, config: TDMPCConfig) -> None:
        super().__init__(config)
        self.model = WorldModel(config)
        self.model_target = copy.deepcopy(self.model).requires_grad_(False)
        self.reset()

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Tensors are (batch, time, ...). Observations have one more moment than actions and rewards."""
        config, model, target = self.config, self.model, self.model_target
        seen, actions, rewards = self._augmented(batch), self.normalizer.normalize(ACTION, batch[ACTION]), batch[REWARD]

        unrolled = [model.encode({key: values[:, 0] for key, values in seen.items()})]
        for action in actions.unbind(1):
            unrolled.append(model.next(unrolled[-1], action))
        before, after = torch.stack(unrolled[:-1], dim=1), torch.stack(unrolled[1:], dim=1)
        value = model.value(before)

        with torch.no_grad():
            later = {key: values[:, 1:] for key, values in seen.items()}
            after_target = target.encode(later)
            # As in implicit Q-learning, V stands in for the best action, so no unseen action is ever judged.
            q_target = rewards + config.discount * model.value(model.encode(later)).masked_fill(batch[TERMINAL], 0.0)
            value_target, q_taken = target.lower_q_of_pairs(before, actions, batch[Q_PAIRS])
            preference = (config.advantage_scaling * (q_taken - value)).exp().clamp(max=_MOST_ADVANTAGE_WEIGHT)

        decay = config.temporal_decay_coeff ** torch.arange(config.horizon, device=actions.device)
        has_action = decay * ~batch[pad_key(ACTION)]
        has_outcome = has_action * ~batch[pad_key(model.input_keys[0])][:, 1:]
        shortfall = value_target - value
        expectile = torch.where(shortfall > 0, config.expectile_weight, 1 - config.expectile_weight)
        imitation = (model.policy_head(before.detach()).float() - actions).square().sum(-1)
        step_losses = {
            "consistency_loss": has_outcome * (after - after_target).square().mean(-1),
            "reward_loss": has_action * (model.reward(before, actions) - rewards).square(),
            "Q_value_loss": has_outcome * (model.q(before, actions) - q_target[..., None]).square().sum(-1),
            "V_value_loss": has_action * expectile * shortfall.square(),
            "pi_loss": has_action * preference * imitation / config.horizon,
        }
        losses = {name: values.sum(1).mean() for name, values in step_losses.items()}
        loss = (
            config.consistency_coeff * losses["consistency_loss"]
            + config.reward_coeff * losses["reward_loss"]
            + config.value_coeff * (losses["Q_value_loss"] + losses["V_value_loss"])
            + config.pi_coeff * losses["pi_loss"]
        )
        return {"loss": loss, **losses}

    @torch.no_grad()
    def update(self) -> None:
        """Move the target network. The Updater calls it once after each optimizer step."""
        slow: list[Tensor] = list(self.model_target.parameters())
        torch._foreach_lerp_(slow, list(self.model.parameters()), 1 - self.config.target_model_momentum)

    def reset(self, seeds: Sequence[int] | None = None) -> None:
        super().reset(seeds)
        self._planned: deque[Tensor] = deque()
        self._planner = Planner(self.config, self.noise)

    @property
    def needs_observation(self) -> bool:
        return not self._planned

    @torch.no_grad()
    def select_action(self, observation: Mapping[str, Any]) -> Tensor:
        config = self.config
        if not self._planned:
            latent = self.model.encode(self.normalized_inputs(observation))
            plan = self._planner.plan(self.model, latent) if config.use_mpc else self.model.policy_head(latent)[:, None]
            plan = self.normalizer.unnormalize(ACTION, plan[:, : config.n_action_steps].clamp(-1, 1))
            self._planned.extend(plan.repeat(1, config.n_action_repeats, 1).unbind(1))
        return self._planned.popleft()

    def _augmented(self, batch: Batch) -> Batch:
        """The observations, normalised, with each picture shifted a little (Kostrikov et al., 2020)."""
        raw = {key: batch[key] for key in self.config.input_features}
        for index, key in enumerate(camera_keys(self.config.input_features) if SHIFTS in batch else []):
            shifted = cut_out(raw[key].flatten(0, 1), batch[SHIFTS][:, :, index].flatten(0, 1), raw[key].shape[-2:])
            raw[key] = shifted.unflatten(0, raw[key].shape[:2])
        return {key: self.normalizer.normalize(key, values) for key, values in raw.items()}
