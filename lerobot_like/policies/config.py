"""The base class of the policies' configs. It imports no torch."""

import abc
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, get_args

import draccus

from lerobot_like.errors import InputError
from lerobot_like.features import (
    ACTION,
    ENV_STATE,
    MAX_IMAGE_SIDE,
    REWARD,
    STATE,
    Arrays,
    Feature,
    FeatureType,
    Windows,
    renamed,
)
from lerobot_like.utils import plugins
from lerobot_like.utils.columns import TrainedOn, is_ready_made, size_of
from lerobot_like.utils.settings import remembered, setting

if TYPE_CHECKING:
    import numpy as np

Normalization = Literal["MEAN_STD", "MIN_MAX", "QUANTILES", "QUANTILE10", "IDENTITY"]
Decay = Literal["constant", "cosine", "linear"]

MAX_LAYERS = 1000  # The limit on anything built or run one by one: layers, heads, iterations.
MAX_UNITS = 1_000_000  # The limit on any other count or size.
NORMALIZATION_HELP = "The mode for each feature type: MEAN_STD, MIN_MAX, QUANTILES, QUANTILE10 or IDENTITY."

# The files of a saved policy. LeRobot uses the same names.
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
# These fields apply to one command only, and are not saved with the policy.
TRANSIENT_FIELDS = ("path", "device", "push_to_hub", "repo_id", "private", "tags", "license")


@dataclass(frozen=True)
class Recipe:
    """A policy's default optimizer and schedule. `--optimizer.*` and `--scheduler.*` override it."""

    lr: float
    weight_decay: float
    grad_clip_norm: float
    lr_multipliers: Mapping[str, float] = field(default_factory=dict)  # Keyed by a prefix of parameter names.
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    decay: Decay = "constant"
    num_warmup_steps: int = 0


@dataclass
class PolicyConfig(draccus.ChoiceRegistry, abc.ABC):
    """The policy. Its fields have the same names as in LeRobot's config.json."""

    PLUGIN_GROUP: ClassVar[str] = plugins.POLICIES

    path: Path | None = setting(None, "A saved policy: a run, a checkpoint, a pretrained_model folder or a hub id.")
    device: str | None = setting(None, "cpu, cuda, cuda:N or mps. By default the best one available.")
    input_features: dict[str, Feature] = setting({}, "The policy's inputs. By default every feature that it can read.")
    output_features: dict[str, Feature] = setting({}, "The policy's output. By default the dataset's action.")
    normalization_mapping: dict[FeatureType, Normalization] = setting(
        dict.fromkeys(get_args(FeatureType), "MEAN_STD"), NORMALIZATION_HELP
    )
    push_to_hub: bool = setting(False, "When training ends, upload the policy to --policy.repo_id.")
    repo_id: str | None = setting(None, "The policy's id on the hub, as OWNER/NAME.")
    private: bool | None = setting(None, "Whether a new repository is private. By default the owner's setting.")
    tags: list[str] | None = setting(None, "Tags for the model card.")
    license: str | None = setting(None, "The license for the model card, such as apache-2.0.")

    # --rename_map and --dataset.resize were applied to the training data, so they also apply to observations.
    rename_map: dict[str, str] = remembered({})
    resize_inputs: bool = remembered(False)
    # LeRobot's policies have none, nor have those saved before it existed, whose data is read as it was then.
    trained_on: TrainedOn | None = remembered(None)
    # Set for weights trained with LeRobot's normalization, which divides a constant column by this epsilon.
    normalization_eps: float | None = remembered(None, at_least=0)

    def __post_init__(self) -> None:
        default_modes: Any = self.__dataclass_fields__["normalization_mapping"].default_factory
        self.normalization_mapping = default_modes() | self.normalization_mapping
        for key, feature in self.features.items():
            limit = MAX_IMAGE_SIDE if feature.type == "VISUAL" else MAX_UNITS
            if not all(1 <= size <= limit for size in feature.shape):
                raise InputError(
                    f"{key} has shape {feature.shape}, but each size must be from 1 to {limit}. "
                    "Check --policy.*_features."
                )
        for key, feature in self.input_features.items():
            if not self.can_read(key, feature):
                raise InputError(
                    f"the policy reads RGB cameras and the vectors {STATE} and {ENV_STATE}, but not {key} as "
                    f"{feature.type} of shape {feature.shape}. Check --policy.input_features."
                )
        for key, feature in self.output_features.items():
            if key != ACTION or feature.type != "ACTION" or len(feature.shape) != 1:
                raise InputError(
                    f"the policy predicts one vector, named {ACTION}, but not {key} as {feature.type} of shape "
                    f"{feature.shape}. Check --policy.output_features and the dataset."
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

    @property
    def uses_language(self) -> bool:
        return False

    @property
    def action_names(self) -> list[str]:
        """The name of each of the action's dimensions: the dataset's own, or else its number."""
        names = self.trained_on.names.get(ACTION) if self.trained_on else None
        return names or [f"action {dimension}" for dimension in range(self.features[ACTION].shape[0])]

    def raw_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the keys and shapes of the raw observation that the policy takes."""
        shapes: dict[str, tuple[int, ...]] = {}
        for key, feature in self.input_features.items():
            if self.trained_on and key in self.trained_on.parts:
                shapes |= {part.key: self.trained_on.recorded[part.key].shape for part in self.trained_on.parts[key]}
            else:
                shapes[key] = feature.shape
        return {self.raw_key(key): shape for key, shape in shapes.items()}

    def raw_key(self, key: str) -> str:
        """Return the name that the policy's `key` has in the robot or the dataset, before renaming."""
        raw_keys = {new: raw for raw, new in self.rename_map.items()}
        return raw_keys.get(key, key)

    def as_seen(self, raw: Mapping[str, Feature]) -> dict[str, Feature]:
        """Return a robot's or a simulator's features after the policy's renaming, columns and resizing."""
        features = renamed(raw, self.rename_map)
        for key, parts in self.trained_on.parts.items() if self.trained_on else ():
            if key.startswith("observation.") and not is_ready_made(key, parts, features):
                features[key] = Feature("ENV" if key == ENV_STATE else "STATE", (size_of(parts),))
        for key, feature in self.input_features.items():
            if self.resize_inputs and key in features and feature.type == features[key].type == "VISUAL":
                features[key] = feature
        return features

    def fitted_to(self, offered: Mapping[str, Feature], source: str) -> Self:
        """Return a copy that takes its features from `offered`, unless the user has set them."""
        inputs = self.input_features or {key: each for key, each in offered.items() if self.can_read(key, each)}
        if ACTION not in offered:
            raise InputError(f"{source} has no '{ACTION}' to learn, only {', '.join(offered)}. Use --rename_map.")
        if not inputs:
            raise InputError(
                f"{source} has no camera, observation.state or observation.environment_state for the policy to "
                f"read, only {', '.join(offered)}. Use --rename_map or --dataset.columns."
            )
        outputs = self.output_features or {ACTION: offered[ACTION]}
        return dataclasses.replace(self, input_features=inputs, output_features=outputs)

    def can_read(self, key: str, feature: Feature) -> bool:
        if feature.type == "VISUAL":
            return len(feature.shape) == 3 and feature.shape[0] == 3
        return (key, feature.type) in ((STATE, "STATE"), (ENV_STATE, "ENV")) and len(feature.shape) == 1

    def skipped_last_rows(self) -> int:
        """Return the number of frames at the end of each episode that are never the start of a sample."""
        return 0

    def steps_per_plan(self) -> int:
        """Return the number of actions that are executed from each predicted chunk."""
        return 1

    def chunk_length(self) -> int | None:
        """Return the steps that `predict_action_chunk` gives, or None if a chunk cannot follow committed actions."""
        return None

    def unsupported_fields(self, backend: str, is_training: bool) -> list[str]:
        """Return the names of the fields that are set but that `backend` does not support."""
        return []

    def cuda_graph_fix(self) -> str | None:
        """If the policy replays CUDA graphs of its own on a GPU, return the flag that stops it."""
        return None

    @abc.abstractmethod
    def windows(self) -> Windows:
        """Return, for each key, the frames that a training sample holds, as offsets from its own frame."""

    def draw_noise(self, generator: "np.random.Generator", batch_size: int) -> Arrays:
        """Draw all the random numbers that the loss needs, one row per sample. They are added to the batch."""
        return {}

    @abc.abstractmethod
    def recipe(self) -> Recipe: ...

    @abc.abstractmethod
    def make(self) -> Any:
        """Return the `Policy`, with random weights and identity normalization."""
