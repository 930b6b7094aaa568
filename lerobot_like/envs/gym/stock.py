"""Making somebody's Gymnasium environment, and finding LeRobot's keys for its observations."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from lerobot_like.envs import opengl
from lerobot_like.envs.gym.config import GymConfig
from lerobot_like.errors import InputError, first_line
from lerobot_like.features import ACTION, ENV_STATE, IMAGE, STATE, Feature

Part = tuple[tuple[Any, ...], spaces.Space]  # The way into a nested observation, and what lies there.

_DEFAULT_FPS = 30


@dataclass(frozen=True)
class Layout:
    parts: dict[str, list[Part]]  # A vector's parts are flattened and joined, in this order.
    features: dict[str, Feature]
    time_limit: int
    fps: int


def make(config: GymConfig, time_limit: int | None) -> gymnasium.Env:
    # No window and no sound, and SDL must leave SIGTERM to us.
    quiet = {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy"}
    for variable, value in (quiet | {"SDL_NO_SIGNAL_HANDLERS": "1", "PYGAME_HIDE_SUPPORT_PROMPT": "1"}).items():
        os.environ.setdefault(variable, value)
    settings = {"disable_env_checker": True, "max_episode_steps": time_limit, **config.kwargs}
    try:
        spec = gymnasium.registry.get(config.task)
        if spec is None or "mujoco" in str(spec.entry_point):  # It picks its OpenGL when it is imported.
            os.environ.update(opengl.find().variables)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*not in the possible render_modes")
                return gymnasium.make(config.task, **{"render_mode": "rgb_array", **settings})
        except (TypeError, gymnasium.error.Error):  # One that cannot render can still be trained in.
            return gymnasium.make(config.task, **settings)
    except Exception as error:  # Anybody's code, which may raise anything.
        raise InputError(
            f"Gymnasium cannot make {config.task}: {first_line(error)}. Check --env.task and --env.kwargs. "
            "For another package's environment, write --env.task=MODULE:ID."
        ) from error


def inspect(config: GymConfig) -> Layout:
    with contextlib.closing(make(config, config.episode_length)) as env:
        actions, time_limit = env.action_space, env.spec.max_episode_steps if env.spec else None
        if not isinstance(actions, spaces.Box) or actions.dtype is None or actions.dtype.kind != "f":
            raise InputError(f"the actions of {config.task} are {actions}. Choose a task with continuous ones.")
        if not time_limit:
            raise InputError(f"{config.task} has no time limit of its own. Set --env.episode_length.")
        parts: dict[str, list[Part]] = {}
        for way, space in _leaves(env.observation_space):
            if not space.is_np_flattenable or isinstance(space, spaces.Text):
                raise InputError(f"{config.task} observes {space}, which no policy reads. Choose another task.")
            parts.setdefault(_key(way, space), []).append((way, space))
        features = {key: _feature(key, each) for key, each in parts.items()}
        features[ACTION] = Feature("ACTION", (spaces.flatdim(actions),))
        fps = max(1, round(env.metadata.get("render_fps") or _DEFAULT_FPS))
        return Layout(parts, features, time_limit, fps)


def try_rendering(config: GymConfig) -> None:
    with make(config, config.time_limit) as env:
        if "mujoco" in type(env.unwrapped).__module__ and (problem := opengl.find().problem):
            raise RuntimeError(problem)  # Trying could crash the process.
        env.reset(seed=0)
        if env.render_mode != "rgb_array" or np.ndim(env.render()) != 3:  # type: ignore[arg-type]
            raise RuntimeError("it has no rgb_array mode")


def is_picture(space: spaces.Space) -> bool:
    if not isinstance(space, spaces.Box) or space.dtype != np.uint8:
        return False
    return len(space.shape) == 2 or (len(space.shape) == 3 and bool({1, 3} & {space.shape[0], space.shape[2]}))


def as_rgb(picture: np.ndarray) -> np.ndarray:
    """A copy as (height, width, 3), from colour or grey with the channels first, last or absent."""
    picture = np.atleast_3d(picture)
    picture = picture if picture.shape[2] in (1, 3) else np.moveaxis(picture, 0, 2)
    return np.array(np.broadcast_to(picture, (*picture.shape[:2], 3)), np.uint8, order="C")


def _leaves(space: spaces.Space, way: tuple[Any, ...] = ()) -> Iterator[Part]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for name, inner in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _leaves(inner, (*way, name))
    else:
        yield way, space


def _key(way: tuple[Any, ...], space: spaces.Space) -> str:
    if not is_picture(space):
        return ENV_STATE if way[:1] == ("environment_state",) else STATE
    name = ".".join(map(str, way[1:] if way[:1] == ("pixels",) else way))
    return f"observation.images.{name}" if name else IMAGE


def _feature(key: str, parts: list[Part]) -> Feature:
    if key in (STATE, ENV_STATE):
        return Feature("STATE" if key == STATE else "ENV", (sum(spaces.flatdim(space) for _, space in parts),))
    return Feature("VISUAL", (3, *as_rgb(np.zeros(parts[0][1].shape or ())).shape[:2]))
