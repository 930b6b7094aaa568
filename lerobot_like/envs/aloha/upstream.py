"""gym-aloha's models and tasks. They are imported after dm_control, which has selected OpenGL by then."""

import functools
from typing import Any

import numpy as np

from lerobot_like.envs.aloha.config import TRANSFER_CUBE
from lerobot_like.envs.dm_control.headless import Camera, Physics, PhysicsError, mujoco

# isort: split
from gym_aloha import constants, utils
from gym_aloha.tasks import sim

__all__ = ["Camera", "Physics", "PhysicsError", "constants", "load_physics", "mujoco"]

# The (x, y) centres of the regions in which gym-aloha places the objects.
_CUBE_CENTRE = [(0.1, 0.5)]
_PEG_AND_SOCKET_CENTRES = [(0.15, 0.5), (-0.15, 0.5)]


def load_physics(task: str) -> Physics:
    name = "transfer_cube" if task == TRANSFER_CUBE else "insertion"
    return Physics.from_xml_path(str(constants.ASSETS_DIR / f"bimanual_viperx_{name}.xml"))


_shared_physics = functools.cache(load_physics)


def new_physics(task: str) -> Physics:
    """Return a new simulation state. All states of a task share one model, which is slow to compile."""
    return _shared_physics(task).copy(share_model=True)


def new_task(task: str) -> Any:
    """Return gym-aloha's task object, which resets the scene, applies actions and computes rewards."""
    return sim.TransferCubeTask() if task == TRANSFER_CUBE else sim.InsertionTask()


def start_episode(task: Any, physics: Physics, seed: int, object_range: float = 1.0) -> None:
    """Reset the scene for a task object from `new_task`, with the object poses that gym-aloha draws for `seed`."""
    is_cube = isinstance(task, sim.TransferCubeTask)
    poses = np.array([utils.sample_box_pose(seed)] if is_cube else utils.sample_insertion_pose(seed))
    if object_range != 1:  # The arithmetic would change the last bit.
        centres = np.array(_CUBE_CENTRE if is_cube else _PEG_AND_SOCKET_CENTRES)
        poses[:, :2] = centres + object_range * (poses[:, :2] - centres)
    sim.BOX_POSE[0] = poses.ravel()  # gym-aloha's tasks read the objects' poses from this global.
    with physics.reset_context():
        task.initialize_episode(physics)
