"""ACT's loss, and how its chunks become one action per step."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lerobot_like.features import ACTION, Batch, pad_key, valid_steps_key
from lerobot_like.policies import backbones
from lerobot_like.policies.act.config import LATENT_NOISE, ACTConfig
from lerobot_like.policies.act.model import ACT
from lerobot_like.policies.policy import Policy


class ACTPolicy(Policy):
    config: ACTConfig

    def __init__(self, config: ACTConfig) -> None:
        super().__init__(config)
        self.model = ACT(config)
        self.reset()

    def load_pretrained_parts(self) -> None:
        if self.model.cameras and (weights := self.config.pretrained_backbone_weights):
            backbones.load_pretrained(self.model.backbone, backbones.timm_name(self.config.vision_backbone, weights))

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        inputs = {key: self.normalizer.normalize(key, batch[key]) for key in self.config.input_features}
        actions, is_pad = self.normalizer.normalize(ACTION, batch[ACTION]), batch[pad_key(ACTION)]
        style = None
        if self.config.use_vae:
            mean, log_variance = self.model.infer_style(inputs, actions, is_pad)
            style = mean + (log_variance / 2).exp() * batch[LATENT_NOISE]
            kl = (mean.square() + log_variance.exp() - log_variance - 1).sum(-1).mean() / 2
        step_errors = (self.model(inputs, style) - actions).abs().mean(-1).masked_fill(is_pad, 0.0)
        l1 = (step_errors.sum(-1) / batch[valid_steps_key(ACTION)]).mean()
        if not self.config.use_vae:
            return {"loss": l1, "l1_loss": l1}
        return {"loss": l1 + self.config.kl_weight * kl, "l1_loss": l1, "kld_loss": kl}

    def reset(self, seeds: Sequence[int] | None = None) -> None:
        super().reset(seeds)
        self._planned: deque[Tensor] = deque()
        self._recent_chunks: deque[Tensor] = deque(maxlen=self.config.chunk_size)

    @property
    def needs_observation(self) -> bool:
        return not self._planned

    @torch.no_grad()
    def select_action(self, observation: Mapping[str, Any]) -> Tensor:
        if self.needs_observation:
            chunk = self.normalizer.unnormalize(ACTION, self.model(self.normalized_inputs(observation)))
            if self.config.temporal_ensemble_coeff is not None:
                return self._ensemble(chunk, self.config.temporal_ensemble_coeff)
            self._planned.extend(chunk[:, : self.config.n_action_steps].unbind(1))
        return self._planned.popleft()

    def _ensemble(self, chunk: Tensor, coefficient: float) -> Tensor:
        """The mean of all predictions for this step, the i-th oldest weighted by exp(-coefficient * i)."""
        self._recent_chunks.appendleft(chunk)
        newest_first = torch.stack([each[:, age] for age, each in enumerate(self._recent_chunks)], dim=-1)
        ages = torch.arange(len(self._recent_chunks), dtype=chunk.dtype, device=chunk.device)
        return (newest_first * (coefficient * ages).softmax(0)).sum(-1)
