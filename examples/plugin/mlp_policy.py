"""A policy of your own: an MLP from the state to the action, which acts with a slow copy of itself."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lerobot_like.extend import ACTION, Feature, Policy, PolicyConfig, Recipe, setting


@dataclass
class MlpConfig(PolicyConfig):
    width: int = setting(64, "Of the hidden layers.", at_least=1)
    jitter: float = setting(0.01, "Noise on the inputs, in training.", at_least=0)

    def can_read(self, key: str, feature: Feature) -> bool:
        return feature.type != "VISUAL" and super().can_read(key, feature)

    def windows(self) -> dict[str, range | None]:
        return dict.fromkeys(self.features)  # The present row of each key.

    def draw_noise(self, generator: np.random.Generator, batch_size: int) -> dict[str, np.ndarray]:
        """Drawn here and not in the loss, so that it does not depend on the device or on how the batch is split."""
        return {"noise.jitter": generator.standard_normal((batch_size, self.n_inputs), dtype=np.float32)}

    def recipe(self) -> Recipe:
        return Recipe(lr=3e-3, weight_decay=0.0, grad_clip_norm=10.0)

    def make(self) -> Policy:
        return MlpPolicy(self)

    @property
    def n_inputs(self) -> int:
        return sum(feature.shape[0] for feature in self.input_features.values())


class MlpPolicy(Policy):
    config: MlpConfig

    def __init__(self, config: MlpConfig) -> None:
        super().__init__(config)
        n_actions = config.features[ACTION].shape[0]
        self.net = nn.Sequential(
            nn.Linear(config.n_inputs, config.width), nn.ReLU(), nn.Linear(config.width, n_actions)
        )
        self.slow_net = copy.deepcopy(self.net).requires_grad_(False)

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        seen = torch.cat([self.normalizer.normalize(key, batch[key]) for key in self.config.input_features], dim=-1)
        predicted = self.net(seen + self.config.jitter * batch["noise.jitter"])
        return {"loss": (predicted - self.normalizer.normalize(ACTION, batch[ACTION])).square().mean()}

    def update(self) -> None:
        """Called after each optimizer step, with whole weights on every backend."""
        for slow, live in zip(self.slow_net.parameters(), self.net.parameters(), strict=True):
            slow.lerp_(live, 0.1)

    @torch.no_grad()
    def select_action(self, observation: Mapping[str, Any]) -> Tensor:
        seen = torch.cat(list(self.normalized_inputs(observation).values()), dim=-1)
        return self.normalizer.unnormalize(ACTION, self.slow_net(seen))
