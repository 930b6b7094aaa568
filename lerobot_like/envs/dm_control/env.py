"""The suite's physics, rewards and seeding, with an observation only when one is asked for."""

import atexit
import functools

import numpy as np
from gymnasium import spaces

from lerobot_like.envs import opengl
from lerobot_like.envs.dm_control import upstream
from lerobot_like.envs.dm_control.config import DMControlConfig
from lerobot_like.envs.dm_control.headless import Camera, PhysicsError, mujoco
from lerobot_like.envs.simulator import Outcome, Simulator, UnstableSimulation
from lerobot_like.errors import InputError
from lerobot_like.features import STATE, Arrays
from lerobot_like.utils import process_state

_FRAME_SIZE = 240, 320


class DMControlEnv(Simulator):
    """No state is terminal, and no task defines success. Actions are clipped to the task's bounds."""

    config: DMControlConfig

    def __init__(self, config: DMControlConfig) -> None:
        super().__init__(config)
        self._env = upstream.load(config.task)
        self.physics, self._task = self._env.physics, self._env.task
        self._substeps = round(self._env.control_timestep() / self.physics.timestep())
        self._steps_left = 0
        bounds = self._env.action_spec()
        self._bounds = bounds.minimum, bounds.maximum
        self.action_space = spaces.Box(bounds.minimum.astype(np.float32), bounds.maximum.astype(np.float32))
        # Shadows and multisampling are most of a frame's cost without a GPU. A GL context reads these when it is made.
        self.physics.model.vis.quality.shadowsize = 0
        self.physics.model.vis.quality.offsamples = 0
        atexit.register(self.close)  # The garbage collector would free a GL context after its EGL display is gone.

    def start(self, seed: int) -> None:
        self._task.random.seed(seed)
        self._env.reset()
        self._steps_left = self.config.simulator_steps

    def advance(self, action: np.ndarray) -> Outcome:
        action = np.clip(action, *self._bounds)
        # A repeat that does not divide the episode is cut short at its end, so returns stay comparable.
        n_steps = min(self.config.action_repeat, self._steps_left)
        reward = 0.0
        for _ in range(n_steps):
            self._task.before_step(action, self.physics)
            try:
                self.physics.step(self._substeps)
            except PhysicsError as error:
                raise UnstableSimulation(str(error)) from error
            self._task.after_step(self.physics)
            reward += float(self._task.get_reward(self.physics))
        self._steps_left -= n_steps
        return Outcome(reward, None, terminated=False, truncated=not self._steps_left)

    def observe(self) -> Arrays:
        return {STATE: upstream.state(self._task, self.physics)}

    def video_frame(self) -> np.ndarray:
        return self._camera.render().copy()

    def render(self) -> np.ndarray:
        return self.video_frame()

    def close(self) -> None:
        atexit.unregister(self.close)
        self.physics.free()

    @functools.cached_property
    def _camera(self) -> Camera:
        if problem := opengl.find().problem:
            raise InputError(problem)
        camera_id = 2 if self.config.task.startswith("quadruped") else 0  # Its first camera is far from it.
        with process_state.settings_restored():  # dm_control gives the root logger a handler.
            camera = Camera(self.physics, *_FRAME_SIZE, camera_id=camera_id)
        camera.scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = False
        return camera
