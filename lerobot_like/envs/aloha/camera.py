"""The top camera. Environments in a process share it, since a GL context costs more than the physics."""

import atexit
import functools
from typing import Literal

import numpy as np

from lerobot_like.envs import opengl
from lerobot_like.envs.aloha import stock
from lerobot_like.envs.aloha.stock import mujoco
from lerobot_like.errors import InputError

# "plain" drops shadows and multisampling. "fast" also draws each link as its convex hull, with far
# fewer triangles, and smooths edges by drawing at twice the size.
Look = Literal["stock", "plain", "fast"]


class TopCamera:
    def __init__(self, task: str, look: Look, height: int, width: int) -> None:
        if problem := opengl.find().problem:
            raise InputError(problem)
        self._halve = look == "fast"
        if self._halve:
            height, width = 2 * height, 2 * width
        self._physics = stock.load_physics(task)
        visual = self._physics.model.vis
        if look == "stock":  # The same buffer as gym-aloha's, wherever the picture fits in it.
            visual.global_.offheight = max(visual.global_.offheight, height)
            visual.global_.offwidth = max(visual.global_.offwidth, width)
        else:
            visual.global_.offheight, visual.global_.offwidth = height, width
            visual.quality.shadowsize = visual.quality.offsamples = 0
        self._camera = stock.Camera(self._physics, height, width, camera_id="top")
        self._camera.option.flags[mujoco.mjtVisFlag.mjVIS_CONVEXHULL] = look == "fast"
        atexit.register(self._physics.free)  # Left to the interpreter, it would outlive its EGL display.

    def render(self, qpos: np.ndarray) -> np.ndarray:
        """(height, width, 3) uint8, of the scene with these joint positions."""
        model, data = self._physics.model.ptr, self._physics.data.ptr
        data.qpos[:] = qpos
        mujoco.mj_kinematics(model, data)
        mujoco.mj_comPos(model, data)
        mujoco.mj_camlight(model, data)
        picture = self._camera.render()
        if self._halve:
            rows = np.add(picture[::2], picture[1::2], dtype=np.uint16)
            return ((rows[:, ::2] + rows[:, 1::2] + 2) // 4).astype(np.uint8)
        return picture.copy()


top_camera = functools.cache(TopCamera)
