"""What every policy's config offers, without importing torch."""

import abc
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, get_args

import draccus

from lerobot_like import plugins
from lerobot_like.errors import InputError
from lerobot_like.features import (
    ACTION,
    ENV_STATE,
    MOST_PICTURE_SIDE,
    REWARD,
    STATE,
    Arrays,
    Feature,
    FeatureType,
    Windows,
    renamed,
)
from lerobot_like.settings import remembered, setting

if TYPE_CHECKING:
    import numpy as np

    from lerobot_like.policies.policy import Policy

Normalization = Literal["MEAN_STD", "MIN_MAX", "QUANTILES", "QUANTILE10", "IDENTITY"]
Decay = Literal["constant", "cosine", "linear"]

MOST_LAYERS, MOST_UNITS = 1000, 1_000_000  # Of what is built or run in turn, and of any other count or size.
# The fields that are about one command, and are not saved with a policy.
PASSING_FIELDS = ("path", "device", "push_to_hub", "repo_id", "private", "tags", "license")
NORMALIZATION_HELP = "By type: MEAN_STD, MIN_MAX, QUANTILES, QUANTILE10 or IDENTITY."


@dataclass(frozen=True)
class Recipe:
    """How a policy trains unless `--optimizer.*` or `--scheduler.*` says otherwise."""

    lr: float
    weight_decay: float
    grad_clip_norm: float
    lr_multipliers: Mapping[str, float] = field(default_factory=dict)  # By the start of a parameter's name.
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    decay: Decay = "constant"
    num_warmup_steps: int = 0


@dataclass
class PolicyConfig(draccus.ChoiceRegistry, abc.ABC):
    """What learns. Fields have the names in LeRobot's config.json."""

    PLUGIN_GROUP: ClassVar[str] = plugins.POLICIES

    path: Path | None = setting(None, "A saved policy: a run, a checkpoint, a pretrained_model folder or a hub id.")
    device: str | None = setting(None, "cpu, cuda, cuda:N or mps. By default the best one there is.")
    input_features: dict[str, Feature] = setting({}, "What the policy reads. By default all that it can.")
    output_features: dict[str, Feature] = setting({}, "What it predicts. By default the dataset's action.")
    normalization_mapping: dict[FeatureType, Normalization] = setting(
        dict.fromkeys(get_args(FeatureType), "MEAN_STD"), NORMALIZATION_HELP
    )
    push_to_hub: bool = setting(False, "When training ends, upload the policy to --policy.repo_id.")
    repo_id: str | None = setting(None, "Its id on the hub, as OWNER/NAME.")
    private: bool | None = setting(None, "For a new repository. By default as the owner has set it.")
    tags: list[str] | None = setting(None, "For the model card.")
    license: str | None = setting(None, "Likewise, such as apache-2.0.")

    # What was done to the training data, and so is done to observations: --rename_map and --dataset.resize.
    rename_map: dict[str, str] = remembered({})
    resize_inputs: bool = remembered(False)
    # Set for weights that learnt with LeRobot's arithmetic, which divides a constant column by this.
    normalization_eps: float | None = remembered(None, at_least=0)

    def __post_init__(self) -> None:
        usual: Any = self.__dataclass_fields__["normalization_mapping"].default_factory
        self.normalization_mapping = usual() | self.normalization_mapping
        for key, feature in self.features.items():
            most = MOST_PICTURE_SIDE if feature.type == "VISUAL" else MOST_UNITS
            if not all(1 <= size <= most for size in feature.shape):
                raise InputError(
                    f"{key} has shape {feature.shape}, but sizes run from 1 to {most}. Check --policy.*_features."
                )
        for key, feature in self.input_features.items():
            if not self.can_read(key, feature):
                raise InputError(
                    f"the policy reads RGB cameras and the vectors {STATE} and {ENV_STATE}, but not {key} as "
                    f"{feature.type} of shape {feature.shape}. Check --policy.input_features."
                )
        if any(
            (key, each.type, len(each.shape)) != (ACTION, "ACTION", 1) for key, each in self.output_features.items()
        ):
            raise InputError(
                f"the policy predicts one vector, named {ACTION}. Check --policy.output_features and the dataset."
            )

    @classmethod
    def default_choice_name(cls) -> str:
        return "act"

    @property
    def features(self) -> dict[str, Feature]:
        return self.input_features | self.output_features

    @property
    def learns_from_reward(self) -> bool:
        return REWARD in self.windows()

    def raw_key(self, key: str) -> str:
        """What the robot or the dataset calls the policy's `key`."""
        return {ours: raw for raw, ours in self.rename_map.items()}.get(key, key)

    def as_seen(self, raw: Mapping[str, Feature]) -> dict[str, Feature]:
        """A robot's or a simulator's features after the policy's renaming and resizing."""
        seen = renamed(raw, self.rename_map)
        for key, feature in self.input_features.items():
            if self.resize_inputs and key in seen and feature.type == seen[key].type == "VISUAL":
                seen[key] = feature
        return seen

    def fitted_to(self, offered: Mapping[str, Feature], source: str) -> Self:
        """A copy whose features, where the user named none, are those on offer."""
        inputs = self.input_features or {key: each for key, each in offered.items() if self.can_read(key, each)}
        if ACTION not in offered:
            raise InputError(f"{source} has no '{ACTION}' to learn, only {', '.join(offered)}. Use --rename_map.")
        if not inputs:
            raise InputError(
                f"{source} has no camera, observation.state or observation.environment_state for the policy to "
                f"read, only {', '.join(offered)}. Use --rename_map."
            )
        outputs = self.output_features or {ACTION: offered[ACTION]}
        return dataclasses.replace(self, input_features=inputs, output_features=outputs)

    def can_read(self, key: str, feature: Feature) -> bool:
        if feature.type == "VISUAL":
            return len(feature.shape) == 3 and feature.shape[0] == 3
        return (key, feature.type) in ((STATE, "STATE"), (ENV_STATE, "ENV")) and len(feature.shape) == 1

    def skipped_last_rows(self) -> int:
        """How many of each episode's last rows start no sample."""
        return 0

    def steps_per_plan(self) -> int:
        """How many actions it takes before it plans again."""
        return 1

    def clashes_with(self, backend: str, is_training: bool) -> list[str]:
        """The fields that are set, and that this backend cannot honour."""
        return []

    @abc.abstractmethod
    def windows(self) -> Windows:
        """The rows of each key that one training sample holds."""

    def draw_noise(self, generator: "np.random.Generator", batch_size: int) -> Arrays:
        """All the randomness in the loss, one row per sample. It travels in the batch."""
        return {}

    @abc.abstractmethod
    def recipe(self) -> Recipe: ...

    @abc.abstractmethod
    def make(self) -> "Policy":
        """With random weights and neutral statistics."""
