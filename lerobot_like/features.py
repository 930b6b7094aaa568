"""The shared vocabulary: keys, shapes and statistics, under LeRobot's names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias, TypeVar

if TYPE_CHECKING:
    import numpy as np
    import torch

T = TypeVar("T")

ACTION = "action"
STATE = "observation.state"
ENV_STATE = "observation.environment_state"
REWARD = "next.reward"
DONE = "next.done"
SUCCESS = "next.success"
TERMINAL = "next.terminal"  # No reward can follow. Unlike DONE, it is false at a time limit.
IMAGE = "observation.image"  # The camera, where there is only one.
MOST_PICTURE_SIDE = 8192
BOOKKEEPING = ("timestamp", "frame_index", "episode_index", "index", "task_index")

FeatureType = Literal["VISUAL", "STATE", "ENV", "ACTION"]

Arrays: TypeAlias = dict[str, "np.ndarray"]
Batch: TypeAlias = dict[str, "torch.Tensor"]
# Key -> "mean", "std", "min", "max" or a quantile such as "q01" -> one value per column.
# For images that is (3, 1, 1), on a 0..1 scale.
Stats: TypeAlias = dict[str, Arrays]
# Key -> the rows that a sample holds, counted from its own. None is its own row alone, with no time axis.
Windows: TypeAlias = Mapping[str, range | None]


@dataclass(frozen=True)
class Feature:
    """What a policy reads or writes under one key. Images are (channels, height, width)."""

    type: FeatureType
    shape: tuple[int, ...]

    def resized(self, size: Sequence[int]) -> "Feature":
        return Feature(self.type, (self.shape[0], *size))

    @property
    def size_text(self) -> str:
        if self.type == "VISUAL":
            return "x".join(map(str, self.shape[1:]))
        return "size " + "x".join(map(str, self.shape))


def is_feature(key: str) -> bool:
    """Whether a numeric column is something to observe or to predict."""
    return key == ACTION or key.startswith("observation.")


def camera_keys(features: Mapping[str, Feature]) -> list[str]:
    return [key for key, feature in features.items() if feature.type == "VISUAL"]


def renamed(values: Mapping[str, T], rename_map: Mapping[str, str]) -> dict[str, T]:
    """In the same order. An entry that is renamed to a key displaces the one that had it."""
    taken = {rename_map[key] for key in values if key in rename_map}
    return {rename_map.get(key, key): value for key, value in values.items() if key in rename_map or key not in taken}


def pad_key(key: str) -> str:
    """Names the mask that is true where `key`'s window reaches outside the episode."""
    return f"{key}_is_pad"


def valid_steps_key(key: str) -> str:
    """Names the mean number of unpadded steps in `key`'s window, over the *global* batch.

    A masked loss divides by it, and so does not depend on how the batch is split.
    """
    return f"{key}_valid_steps"
