"""The mapping from a Gymnasium environment's nested observations to LeRobot's keys."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces

from lerobot_like.errors import InputError
from lerobot_like.features import ACTION, ENV_STATE, IMAGE, STATE, Arrays, Feature

_DEFAULT_FPS = 30


class Leaf(NamedTuple):
    """A space inside nested Dict and Tuple spaces, with the keys and indices that lead to it."""

    path: tuple[Any, ...]
    space: spaces.Space

    def value_in(self, observation: Any) -> Any:
        for key in self.path:
            observation = observation[key]
        return observation


@dataclass(frozen=True)
class Layout:
    leaves: dict[str, list[Leaf]]  # By key. A vector's leaves are flattened and concatenated in this order.
    features: dict[str, Feature]
    time_limit: int
    fps: int
    states_fps: bool

    def convert(self, observation: Any) -> Arrays:
        """Return the environment's observation as arrays under LeRobot's keys."""
        arrays = {}
        for key, leaves in self.leaves.items():
            if self.features[key].type == "VISUAL":
                arrays[key] = _as_rgb(leaves[0].value_in(observation))
            else:
                vectors: Any = [spaces.flatten(leaf.space, leaf.value_in(observation)) for leaf in leaves]
                arrays[key] = np.concatenate(vectors).astype(np.float32)
        return arrays


def read_layout(env: gymnasium.Env, task: str) -> Layout:
    """Return the layout of `env`, or raise InputError if no policy could act in it."""
    action_space = env.action_space
    if not isinstance(action_space, spaces.Box) or action_space.dtype is None or action_space.dtype.kind != "f":
        raise InputError(f"the action space of {task} is {action_space}. Choose a task with continuous actions.")
    time_limit = env.spec.max_episode_steps if env.spec else None
    if not time_limit:
        raise InputError(f"{task} has no time limit of its own. Set --env.episode_length.")

    leaves_by_key: dict[str, list[Leaf]] = {}
    for leaf in _leaves(env.observation_space):
        if not leaf.space.is_np_flattenable or isinstance(leaf.space, spaces.Text):
            raise InputError(
                f"the observations of {task} include {leaf.space}, which no policy reads. Change the task."
            )
        leaves_by_key.setdefault(_key(leaf), []).append(leaf)
    features = {key: _feature(key, leaves) for key, leaves in leaves_by_key.items()}
    features[ACTION] = Feature("ACTION", (spaces.flatdim(action_space),))
    fps = max(1, round(env.metadata.get("render_fps") or _DEFAULT_FPS))
    return Layout(leaves_by_key, features, time_limit, fps, bool(env.metadata.get("render_fps")))


def _leaves(space: spaces.Space, path: tuple[Any, ...] = ()) -> Iterator[Leaf]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        for key, child in children:
            yield from _leaves(child, (*path, key))
    else:
        yield Leaf(path, space)


def _key(leaf: Leaf) -> str:
    if not _is_image(leaf.space):
        return ENV_STATE if leaf.path[:1] == ("environment_state",) else STATE
    camera_path = leaf.path[1:] if leaf.path[:1] == ("pixels",) else leaf.path
    camera = ".".join(map(str, camera_path))
    return f"observation.images.{camera}" if camera else IMAGE


def _feature(key: str, leaves: list[Leaf]) -> Feature:
    if key in (STATE, ENV_STATE):
        size = sum(spaces.flatdim(leaf.space) for leaf in leaves)
        return Feature("STATE" if key == STATE else "ENV", (size,))
    height, width, _ = _as_rgb(np.zeros(leaves[0].space.shape or ())).shape
    return Feature("VISUAL", (3, height, width))


def _is_image(space: spaces.Space) -> bool:
    if not isinstance(space, spaces.Box) or space.dtype != np.uint8:
        return False
    shape = space.shape
    return len(shape) == 2 or (len(shape) == 3 and (shape[0] in (1, 3) or shape[2] in (1, 3)))


def _as_rgb(image: np.ndarray) -> np.ndarray:
    """Return a uint8 copy (H, W, 3) of an RGB or grayscale image, whose channel axis is first, last or absent."""
    image = np.atleast_3d(image)
    if image.shape[2] not in (1, 3):
        image = np.moveaxis(image, 0, 2)
    return np.array(np.broadcast_to(image, (*image.shape[:2], 3)), np.uint8, order="C")
