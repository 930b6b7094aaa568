"""What the training loop, evaluation and users see of a policy."""

import abc
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lerobot_like.errors import InputError
from lerobot_like.features import Batch
from lerobot_like.policies.config import PolicyConfig
from lerobot_like.policies.normalizer import Normalizer


class Policy(nn.Module, abc.ABC):
    """Takes and gives raw units: normalisation is inside, and is saved with the weights."""

    def __init__(self, config: PolicyConfig) -> None:
        super().__init__()
        self.config = config
        self.normalizer = Normalizer(config.features, config.normalization_mapping)

    @abc.abstractmethod
    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """The "loss" and its parts, each a mean over samples. Apart from dropout, a pure function."""

    @abc.abstractmethod
    def reset(self) -> None:
        """Forget the episode so far."""

    @abc.abstractmethod
    def select_action(self, observation: Mapping[str, Any]) -> Tensor:
        """The next (batch, action) from batched observations. Images are uint8, or float in [0, 1]."""

    @property
    def needs_observation(self) -> bool:
        """Whether the next `select_action` will read its argument. If not, nothing need be rendered."""
        return True

    def load_pretrained_parts(self) -> None:
        """Fetch the published weights that a new run starts from."""

    def _inputs(self, observation: Mapping[str, Any]) -> Batch:
        """A user's observation, checked, on the policy's device and normalised."""
        device = next(self.parameters()).device
        inputs = {}
        for key, feature in self.config.input_features.items():
            if key not in observation:
                raise InputError(f"the policy reads {key}, but the observation has only {list(observation)}.")
            values = torch.as_tensor(observation[key])
            if values.shape[1:] != feature.shape:
                expected = ", ".join(map(str, feature.shape))
                raise InputError(f"the policy expects {key} as (batch, {expected}), but got {tuple(values.shape)}.")
            inputs[key] = self.normalizer.normalize(
                key, values.to(device, torch.float32 if values.is_floating_point() else None)
            )
        return inputs
