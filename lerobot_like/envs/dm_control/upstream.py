"""The suite's tasks, named DOMAIN-TASK."""

import functools
from typing import Any, NamedTuple

import numpy as np

from lerobot_like.envs import opengl
from lerobot_like.envs.dm_control.headless import Physics, mujoco
from lerobot_like.errors import InputError, nearest
from lerobot_like.utils import process_state

# isort: split
from dm_control import suite

# lqr is left out: it draws a new model for each instance, and has neither action bounds nor a time limit.
TASKS = [f"{domain}-{task}" for domain, task in suite.ALL_TASKS if domain != "lqr"]
_TELLTALE_ANGLE = 1234.5


class Layout(NamedTuple):
    state_dim: int
    action_dim: int
    control_timestep: float  # In seconds, before action repeat.
    angle_dims: list[int]


def load(name: str) -> Any:
    """Return a new `dm_control.rl.control.Environment`."""
    if name not in TASKS:
        guess = nearest(name.strip().lower(), TASKS)
        hint = f" Did you mean {guess}?" if guess else ""
        raise InputError(f"--env.task cannot be {name!r}.{hint} DeepMind Control has: {', '.join(TASKS)}.")
    if name == "quadruped-escape" and (problem := opengl.find().problem):
        raise InputError(f"dm_control sends {name}'s terrain to OpenGL in every episode, but {problem}")
    with process_state.settings_restored():  # dm_control gives the root logger a handler.
        return suite.load(*name.split("-"), task_kwargs={"random": 0})


@functools.cache
def layout(name: str) -> Layout:
    env = load(name)
    state_dim = len(state(env.task, env.physics))
    return Layout(state_dim, env.action_spec().shape[0], env.control_timestep(), _angle_dims(env.task, env.physics))


def state(task: Any, physics: Physics) -> np.ndarray:
    """Return the task's observations as one vector, in the task's own order."""
    return np.concatenate([np.ravel(values) for values in task.get_observation(physics).values()], dtype=np.float32)


def _angle_dims(task: Any, physics: Physics) -> list[int]:
    """No task says where its joints are in its observations, so give each unlimited hinge a telltale angle."""
    model = physics.model
    is_free = (model.jnt_type == mujoco.mjtJoint.mjJNT_HINGE.value) & (model.jnt_limited == 0)
    physics.data.qpos[model.jnt_qposadr[is_free]] = _TELLTALE_ANGLE
    return np.flatnonzero(state(task, physics) == _TELLTALE_ANGLE).tolist()
