"""Feature keys, shapes and statistics that all packages share, under LeRobot's names."""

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
TERMINAL = "next.terminal"  # The next state is terminal. Unlike DONE, it is false at a time limit.
IMAGE = "observation.image"  # The key of the camera if there is only one.
TASK = "task"  # In an observation: a sentence for each row.
TASK_EMBEDDING = "task_embedding"  # That sentence, as a language encoder gives it.
KNOWN_TASK = "known_task"  # In a training batch: where that sentence is among the policy's own, or -1.
MAX_IMAGE_SIDE = 8192
BOOKKEEPING = ("timestamp", "frame_index", "episode_index", "index", "task_index")  # Columns, not features.

FeatureType = Literal["VISUAL", "STATE", "ENV", "ACTION"]

Arrays: TypeAlias = dict[str, "np.ndarray"]
Batch: TypeAlias = dict[str, "torch.Tensor"]
# Key -> "mean", "std", "min", "max" or a quantile such as "q01" -> one value per column.
# For images the shape is (3, 1, 1), and the values are on a scale of 0 to 1.
Stats: TypeAlias = dict[str, Arrays]
# Key -> the frame offsets that a sample holds, like LeRobot's delta indices.
# None means the current frame only, with no time axis.
Windows: TypeAlias = Mapping[str, range | None]


@dataclass(frozen=True)
class Feature:
    """The type and shape of one input or output of a policy. An image's shape is (channels, height, width)."""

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
    """Return whether a numeric column is an observation or the action."""
    return key == ACTION or key.startswith("observation.")


def camera_keys(features: Mapping[str, Feature]) -> list[str]:
    return [key for key, feature in features.items() if feature.type == "VISUAL"]


def renamed(values: Mapping[str, T], rename_map: Mapping[str, str]) -> dict[str, T]:
    """Return `values` with renamed keys, in the same order. A renamed entry replaces one that had its new key."""
    new_keys = {rename_map[key] for key in values if key in rename_map}
    kept = [key for key in values if key in rename_map or key not in new_keys]
    return {rename_map.get(key, key): values[key] for key in kept}


def pad_key(key: str) -> str:
    """Return the key of the mask that is true where `key`'s window reaches outside the episode."""
    return f"{key}_is_pad"


def valid_steps_key(key: str) -> str:
    """Return the key of the mean number of unpadded steps in `key`'s window, over the *global* batch.

    A masked loss divides by that mean, so the loss does not depend on how the batch is split.
    """
    return f"{key}_valid_steps"
