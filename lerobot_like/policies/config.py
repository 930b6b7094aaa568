"""What every policy's config offers, without importing torch."""

import abc
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

import draccus

from lerobot_like.errors import InputError
from lerobot_like.features import ACTION, Arrays, Feature, FeatureType, Windows
from lerobot_like.settings import setting

if TYPE_CHECKING:
    import numpy as np

    from lerobot_like.policies.policy import Policy

Normalization = Literal["MEAN_STD", "MIN_MAX", "IDENTITY"]


@dataclass(frozen=True)
class Recipe:
    """How a policy trains unless `--optimizer.*` says otherwise."""

    lr: float
    weight_decay: float
    grad_clip_norm: float
    lr_multipliers: Mapping[str, float]  # By the start of a parameter's name.


@dataclass
class PolicyConfig(draccus.ChoiceRegistry, abc.ABC):
    """Subclasses register under the name that `--policy.type` takes. Fields have LeRobot's names."""

    path: Path | None = setting(None, "Start from this policy: a run, a checkpoint or a pretrained_model folder.")
    device: str | None = setting(None, "cpu, cuda, cuda:N or mps. By default the best one there is.")
    input_features: dict[str, Feature] = setting({}, "What the policy reads. By default all that it can.")
    output_features: dict[str, Feature] = setting({}, "What it predicts. By default the dataset's action.")
    normalization_mapping: dict[FeatureType, Normalization] = setting({}, "MEAN_STD, MIN_MAX or IDENTITY, by type.")

    @classmethod
    def default_choice_name(cls) -> str:
        return "act"

    @property
    def features(self) -> dict[str, Feature]:
        return self.input_features | self.output_features

    def fitted_to(self, offered: Mapping[str, Feature], source: str) -> Self:
        """A copy whose features, where the user named none, are those on offer."""
        inputs = self.input_features or {key: each for key, each in offered.items() if self.can_read(key, each)}
        if ACTION not in offered:
            raise InputError(f"{source} has no '{ACTION}' to learn, only {', '.join(offered)}. Rename that column.")
        if not inputs:
            raise InputError(
                f"{source} has no camera, observation.state or observation.environment_state for the policy to "
                f"read, only {', '.join(offered)}. Rename its columns."
            )
        outputs = self.output_features or {ACTION: offered[ACTION]}
        return dataclasses.replace(self, input_features=inputs, output_features=outputs)

    @abc.abstractmethod
    def can_read(self, key: str, feature: Feature) -> bool: ...

    @abc.abstractmethod
    def windows(self) -> Windows:
        """The rows of each key that one training sample holds."""

    @abc.abstractmethod
    def draw_noise(self, generator: "np.random.Generator", batch_size: int) -> Arrays:
        """All the randomness in the loss, one row per sample. It travels in the batch."""

    @abc.abstractmethod
    def recipe(self) -> Recipe: ...

    @abc.abstractmethod
    def make(self) -> "Policy":
        """With random weights and neutral statistics."""
