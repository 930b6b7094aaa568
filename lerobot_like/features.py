"""The shared vocabulary: keys, shapes and statistics, under LeRobot's names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias

if TYPE_CHECKING:
    import numpy as np
    import torch

ACTION = "action"
STATE = "observation.state"
ENV_STATE = "observation.environment_state"
REWARD = "next.reward"
DONE = "next.done"
SUCCESS = "next.success"

FeatureType = Literal["VISUAL", "STATE", "ENV", "ACTION"]

Arrays: TypeAlias = "dict[str, np.ndarray]"
Batch: TypeAlias = "dict[str, torch.Tensor]"
# Key -> "mean", "std", "min" or "max" -> one value per column; for images (3, 1, 1), on a 0..1 scale.
Stats: TypeAlias = "dict[str, dict[str, np.ndarray]]"
# Key -> the rows that a sample holds, counted from its own. None is its own row alone, with no time axis.
Windows: TypeAlias = Mapping[str, range | None]


@dataclass(frozen=True)
class Feature:
    """What a policy reads or writes under one key. Images are (channels, height, width)."""

    type: FeatureType
    shape: tuple[int, ...]

    @property
    def size_text(self) -> str:
        if self.type == "VISUAL":
            return "x".join(map(str, self.shape[1:]))
        return "size " + "x".join(map(str, self.shape))


def camera_keys(features: Mapping[str, Feature]) -> list[str]:
    return [key for key, feature in features.items() if feature.type == "VISUAL"]


def pad_key(key: str) -> str:
    """Names the mask that is true where `key`'s window reaches outside the episode."""
    return f"{key}_is_pad"


def valid_steps_key(key: str) -> str:
    """Names the mean number of unpadded steps in `key`'s window, over the *global* batch.

    A masked loss divides by it, and so does not depend on how the batch is split.
    """
    return f"{key}_valid_steps"
