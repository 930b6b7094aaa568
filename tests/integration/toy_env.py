"""A cheap environment with the toy dataset's camera, state and action. Its reward depends smoothly on every action."""

import gymnasium
import numpy as np
from gymnasium import spaces

_IMAGE_SHAPE = (16, 24, 3)


class ToyEnv(gymnasium.Env):
    observation_space = spaces.Dict(
        front=spaces.Box(0, 255, _IMAGE_SHAPE, np.uint8), state=spaces.Box(-np.inf, np.inf, (3,))
    )
    action_space = spaces.Box(-100, 100, (2,))  # Wide, since clipping would hide a difference between two policies.

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._state = self.np_random.normal(size=3).astype(np.float32)
        self._image = self.np_random.integers(256, size=_IMAGE_SHAPE, dtype=np.uint8)
        return self._observe(), {}

    def step(self, action):
        self._state[:2] += action / 10
        return self._observe(), float(action[0] + 2 * action[1]), False, False, {}

    def _observe(self):
        return {"front": self._image.copy(), "state": self._state.copy()}


gymnasium.register("Toy-v0", ToyEnv, max_episode_steps=6)
