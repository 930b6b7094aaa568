"""gym-aloha's own models and tasks, imported once OpenGL is settled: dm_control picks its renderer on import."""

import contextlib
import functools
import importlib
import logging
import os
from typing import Any

import numpy as np

from lerobot_like.envs import opengl
from lerobot_like.envs.aloha.config import TRANSFER_CUBE

# Mesa and triton each bring an LLVM, and triton crashes if it loads second. torch's optimizers import it.
if opengl.find().variables:
    with contextlib.suppress(ImportError):
        importlib.import_module("triton")

_users_choice = os.environ.get("MUJOCO_GL")
os.environ.update(opengl.find().variables or {"MUJOCO_GL": "off"})
# dm_control's rendering thread has ended by the time that exit handlers would free its context.
os.environ.setdefault("DISABLE_RENDER_THREAD_OFFLOADING", "1")

import mujoco  # noqa: E402
from dm_control.mujoco import Camera, Physics  # noqa: E402
from dm_control.rl.control import PhysicsError  # noqa: E402
from gym_aloha import constants, utils  # noqa: E402
from gym_aloha.tasks import sim  # noqa: E402

if opengl.find().problem:  # Child processes must not take our "off" for the user's.
    del os.environ["MUJOCO_GL"]
    if _users_choice is not None:
        os.environ["MUJOCO_GL"] = _users_choice
# A diverged simulation raises PhysicsError, which we report; dm_control would log it as well.
logging.getLogger("absl").setLevel(logging.ERROR)

__all__ = ["Camera", "Physics", "PhysicsError", "constants", "load_physics", "mujoco"]


def load_physics(task: str) -> Physics:
    name = "transfer_cube" if task == TRANSFER_CUBE else "insertion"
    return Physics.from_xml_path(str(constants.ASSETS_DIR / f"bimanual_viperx_{name}.xml"))


_shared_physics = functools.cache(load_physics)


def new_physics(task: str) -> Physics:
    """Its own state on a shared model, which is slow to compile."""
    return _shared_physics(task).copy(share_model=True)


def new_rules(task: str) -> Any:
    """gym-aloha's task object: it resets the scene, applies actions and gives rewards."""
    return sim.TransferCubeTask() if task == TRANSFER_CUBE else sim.InsertionTask()


def start_episode(task: str, rules: Any, physics: Physics, seed: int) -> None:
    sample = utils.sample_box_pose if task == TRANSFER_CUBE else utils.sample_insertion_pose
    sim.BOX_POSE[0] = np.ravel(sample(seed))  # gym-aloha's tasks read the objects' poses from this global.
    with physics.reset_context():
        rules.initialize_episode(physics)
