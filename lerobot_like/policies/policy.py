"""What the training loop, evaluation and users see of a policy."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lerobot_like.errors import InputError
from lerobot_like.features import Batch, renamed
from lerobot_like.pictures import resize
from lerobot_like.policies.config import PolicyConfig
from lerobot_like.policies.episode_noise import EpisodeNoise
from lerobot_like.policies.normalizer import Normalizer


class Policy(nn.Module, abc.ABC):
    """Takes and gives raw units: normalisation is inside, and is saved with the weights."""

    def __init__(self, config: PolicyConfig) -> None:
        super().__init__()
        self.config = config
        self.normalizer = Normalizer(config.features, config.normalization_mapping, config.normalization_eps)
        self.noise = EpisodeNoise(None)

    @abc.abstractmethod
    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """The "loss" and its parts, each a mean over samples. Apart from dropout, a pure function."""

    def reset(self, seeds: Sequence[int] | None = None) -> None:
        """Forget the episode so far. With a seed for each episode of the batch, any sampling follows from those."""
        self.noise = EpisodeNoise(seeds)

    @abc.abstractmethod
    def select_action(self, observation: Mapping[str, Any]) -> Tensor:
        """The next (batch, action) from batched observations. Images are uint8, or float in [0, 1]."""

    @property
    def needs_observation(self) -> bool:
        """Whether the next `select_action` will read its argument. If not, nothing need be rendered."""
        return True

    def load_pretrained_parts(self) -> None:
        """Fetch the published weights that a new run starts from."""

    def normalized_inputs(self, observation: Mapping[str, Any]) -> Batch:
        """A user's observation, checked, on the policy's device and normalised."""
        device = next(self.parameters()).device
        inputs, observation = {}, renamed(observation, self.config.rename_map)
        for key, feature in self.config.input_features.items():
            if key not in observation:
                raise InputError(f"the policy reads {key}, but the observation has only {list(observation)}.")
            values = torch.as_tensor(observation[key])
            values = values.to(device, torch.float32 if values.is_floating_point() else None)
            if self.config.resize_inputs and values.ndim == 4 and values.shape[1:2] == feature.shape[:1]:
                values = resize(values if values.is_floating_point() else values / 255, feature.shape[1:])
            if values.shape[1:] != feature.shape:
                expected = ", ".join(map(str, feature.shape))
                raise InputError(f"the policy expects {key} as (batch, {expected}), but got {tuple(values.shape)}.")
            inputs[key] = self.normalizer.normalize(key, values)
        return inputs
