"""Creating a third-party Gymnasium environment that runs headless."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from lerobot_like.envs import opengl
from lerobot_like.errors import InputError, first_line

_HEADLESS_PYGAME = {
    "SDL_VIDEODRIVER": "dummy",
    "SDL_AUDIODRIVER": "dummy",
    "SDL_NO_SIGNAL_HANDLERS": "1",  # Otherwise SDL replaces our SIGTERM handler.
    "PYGAME_HIDE_SUPPORT_PROMPT": "1",
}


def make(task: str, kwargs: Mapping[str, Any], time_limit: int | None) -> gymnasium.Env:
    """Call `gymnasium.make`, in `rgb_array` mode if the environment supports it."""
    for variable, value in _HEADLESS_PYGAME.items():
        os.environ.setdefault(variable, value)
    arguments = {"disable_env_checker": True, "max_episode_steps": time_limit, **kwargs}
    try:
        spec = gymnasium.registry.get(task)
        if spec is None or "mujoco" in str(spec.entry_point):  # MuJoCo picks its OpenGL backend on import.
            os.environ.update(opengl.find().variables)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*not in the possible render_modes")
                return gymnasium.make(task, **{"render_mode": "rgb_array", **arguments})
        except (TypeError, gymnasium.error.Error):  # An environment that cannot render is still usable for training.
            return gymnasium.make(task, **arguments)
    except Exception as error:  # Third-party code may raise anything.
        raise InputError(
            f"Gymnasium cannot make {task}: {first_line(error)}. Check --env.task and --env.kwargs. "
            "For another package's environment, write --env.task=MODULE:ID."
        ) from error


def rendering_variables() -> dict[str, str]:
    """Return what `make` has set for the first frame, which may be rendered after `make_env` has unset it."""
    names = (*_HEADLESS_PYGAME, "MUJOCO_GL", "MUJOCO_EGL_DEVICE_ID")
    return {name: os.environ[name] for name in names if name in os.environ}


def check_rendering(env: gymnasium.Env) -> None:
    """Render one frame, and raise an exception if that does not work."""
    if "mujoco" in type(env.unwrapped).__module__ and (problem := opengl.find().problem):
        raise RuntimeError(problem)  # Rendering without a working OpenGL could crash the process.
    env.reset(seed=0)
    if env.render_mode != "rgb_array" or np.ndim(env.render()) != 3:  # type: ignore[arg-type]
        raise RuntimeError("it has no rgb_array mode")
