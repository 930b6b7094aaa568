"""A custom policy: an MLP from the state to the action, which acts with an EMA copy of its weights."""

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
    width: int = setting(64, "The width of the hidden layer.", at_least=1)
    jitter: float = setting(0.01, "The standard deviation of the input noise in training.", at_least=0)

    def can_read(self, key: str, feature: Feature) -> bool:
        return feature.type != "VISUAL" and super().can_read(key, feature)

    def windows(self) -> dict[str, range | None]:
        return dict.fromkeys(self.features)  # The current frame of each key, with no time axis.

    def draw_noise(self, generator: np.random.Generator, batch_size: int) -> dict[str, np.ndarray]:
        """Draw the noise here, not in the loss, so that it does not depend on the device or the batch's sharding."""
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
        inputs = torch.cat([self.normalizer.normalize(key, batch[key]) for key in self.config.input_features], dim=-1)
        predicted = self.net(inputs + self.config.jitter * batch["noise.jitter"])
        return {"loss": (predicted - self.normalizer.normalize(ACTION, batch[ACTION])).square().mean()}

    def update(self) -> None:
        """Update the EMA. This runs after each optimizer step, and sees full tensors on every backend."""
        for averaged, current in zip(self.slow_net.parameters(), self.net.parameters(), strict=True):
            averaged.lerp_(current, 0.1)

    @torch.no_grad()
    def select_action(self, observation: Mapping[str, Any]) -> Tensor:
        inputs = torch.cat(list(self.normalized_inputs(observation).values()), dim=-1)
        return self.normalizer.unnormalize(ACTION, self.slow_net(inputs))
