"""The camera. A task's environments share it, because a GL context costs more than they do."""

import atexit
import copy
import sys
from typing import Any

import numpy as np

from lerobot_like.envs import opengl
from lerobot_like.envs.metaworld.upstream import CAMERA, mujoco
from lerobot_like.errors import InputError

_MAX_CAMERAS = 4  # For the observations and the videos of this task and the next.
_MAX_GEOMS = 1000


class _Camera:
    def __init__(self, model: Any, is_stock: bool, height: int, width: int) -> None:
        if problem := opengl.find().problem:
            raise InputError(problem)
        model = copy.copy(model)
        model.vis.global_.offheight, model.vis.global_.offwidth = height, width
        if not is_stock:
            model.vis.quality.shadowsize = model.vis.quality.offsamples = 0
        self._gl = mujoco.GLContext(width, height)
        self._make_current()
        self._context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        self._scene, self._viewport = mujoco.MjvScene(model, _MAX_GEOMS), mujoco.MjrRect(0, 0, width, height)
        self._scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = is_stock
        self._view = mujoco.MjvCamera()
        self._view.type, self._view.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, model.camera(CAMERA).id
        # MuJoCo and dm_control each end their shared EGL display at exit, before the other's contexts are freed.
        if egl := sys.modules.get("OpenGL.EGL"):
            atexit.unregister(egl.eglTerminate)
        atexit.register(self._close_at_exit)

    def render(self, model: Any, data: Any) -> np.ndarray:
        self._make_current()
        mujoco.mjv_updateScene(
            model, data, mujoco.MjvOption(), None, self._view, mujoco.mjtCatBit.mjCAT_ALL, self._scene
        )
        mujoco.mjr_render(self._viewport, self._scene, self._context)
        image = np.empty((self._viewport.height, self._viewport.width, 3), np.uint8)
        mujoco.mjr_readPixels(image, None, self._viewport, self._context)
        # The camera hangs upside down, and OpenGL's rows run upwards, which leaves only the columns reversed.
        return np.ascontiguousarray(image[:, ::-1])

    def close(self) -> None:
        atexit.unregister(self._close_at_exit)
        self._make_current()  # Or another context's textures would be freed.
        self._context.free()
        self._gl.free()

    def _close_at_exit(self) -> None:
        try:
            self.close()
        except Exception:  # dm_control was imported later, and has ended the display with all its contexts.
            self._gl._context = None

    def _make_current(self) -> None:
        self._gl.make_current()
        if contexts := sys.modules.get("dm_control._render.base"):  # It would take its own to be current still.
            contexts._CURRENT_CONTEXT_FOR_THREAD.clear()
            contexts._CURRENT_THREAD_FOR_CONTEXT.clear()


_cameras: dict[tuple[str, bool, int, int], _Camera] = {}  # The least recently used comes first.


def render(env: Any, is_stock: bool, height: int, width: int) -> np.ndarray:
    """Return a uint8 image (H, W, 3) of one of Meta-World's environments."""
    key = env.fullpath, is_stock, height, width
    _cameras[key] = _cameras.pop(key) if key in _cameras else _Camera(env.model, is_stock, height, width)
    if len(_cameras) > _MAX_CAMERAS:
        _cameras.pop(next(iter(_cameras))).close()
    return _cameras[key].render(env.model, env.data)
