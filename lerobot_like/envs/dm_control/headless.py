"""dm_control, imported after OpenGL is selected: it picks its renderer on import. With no OpenGL it still simulates."""

import logging
import os

from lerobot_like.envs import opengl

# Render on the calling thread: dm_control's own thread has ended before the exit handlers free its context.
os.environ.setdefault("DISABLE_RENDER_THREAD_OFFLOADING", "1")

with opengl.selected_for_imports():
    import mujoco
    from dm_control.mujoco import Camera, Physics
    from dm_control.rl.control import PhysicsError

# A diverged simulation raises PhysicsError, which we report; dm_control would log it as well.
logging.getLogger("absl").setLevel(logging.ERROR)

__all__ = ["Camera", "Physics", "PhysicsError", "mujoco"]
