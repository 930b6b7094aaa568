"""The top camera. The environments of a process share it, because a GL context costs more than the physics."""

import atexit
import functools
from typing import Literal

import numpy as np

from lerobot_like.envs import opengl
from lerobot_like.envs.aloha import upstream
from lerobot_like.envs.aloha.upstream import mujoco
from lerobot_like.errors import InputError
from lerobot_like.utils import process_state

# "stock" is gym-aloha's own rendering. "plain" drops shadows and multisampling. "fast" also draws each link as
# its convex hull, which has far fewer triangles, and antialiases by 2x supersampling.
RenderQuality = Literal["stock", "plain", "fast"]


class TopCamera:
    """Renders any joint positions, on its own copy of the scene."""

    def __init__(self, task: str, quality: RenderQuality, height: int, width: int) -> None:
        if problem := opengl.find().problem:
            raise InputError(problem)
        self._supersample = quality == "fast"
        if self._supersample:
            height, width = 2 * height, 2 * width
        self._physics = upstream.load_physics(task)
        visual = self._physics.model.vis
        if quality == "stock":  # Keep gym-aloha's offscreen buffer size unless the image needs a larger one.
            visual.global_.offheight = max(visual.global_.offheight, height)
            visual.global_.offwidth = max(visual.global_.offwidth, width)
        else:
            visual.global_.offheight = height
            visual.global_.offwidth = width
            visual.quality.shadowsize = 0
            visual.quality.offsamples = 0
        with process_state.settings_restored():  # dm_control gives the root logger a handler.
            self._camera = upstream.Camera(self._physics, height, width, camera_id="top")
        self._camera.option.flags[mujoco.mjtVisFlag.mjVIS_CONVEXHULL] = quality == "fast"
        atexit.register(self._physics.free)  # The garbage collector would free it after its EGL display is gone.

    def render(self, qpos: np.ndarray) -> np.ndarray:
        """Return a uint8 image (H, W, 3) of the scene at these joint positions."""
        model, data = self._physics.model.ptr, self._physics.data.ptr
        data.qpos[:] = qpos
        mujoco.mj_kinematics(model, data)
        mujoco.mj_comPos(model, data)
        mujoco.mj_camlight(model, data)
        image = self._camera.render()
        return _average_2x2(image) if self._supersample else image.copy()


top_camera = functools.cache(TopCamera)


def _average_2x2(image: np.ndarray) -> np.ndarray:
    """Halve the height and width of a uint8 image, rounding to the nearest value."""
    row_sums = np.add(image[::2], image[1::2], dtype=np.uint16)
    return ((row_sums[:, ::2] + row_sums[:, 1::2] + 2) // 4).astype(np.uint8)
