import functools
import operator
from typing import Any

import numpy as np
from gymnasium import spaces

from lerobot_like.envs.gym import stock
from lerobot_like.envs.gym.config import GymConfig
from lerobot_like.envs.simulator import Outcome, Simulator
from lerobot_like.features import Arrays


class GymEnv(Simulator):
    """Actions are flat, and are clipped to the environment's bounds."""

    config: GymConfig

    def __init__(self, config: GymConfig) -> None:
        super().__init__(config)
        self.stock: Any = stock.make(config, config.time_limit)
        self.action_space = spaces.flatten_space(self.stock.action_space)

    def start(self, seed: int) -> None:
        self._seen, _ = self.stock.reset(seed=seed)

    def advance(self, action: np.ndarray) -> Outcome:
        box = self.stock.action_space
        action = np.reshape(action, box.shape).clip(box.low, box.high).astype(box.dtype)
        self._seen, reward, terminated, truncated, info = self.stock.step(action)
        success = info.get("is_success", info.get("success"))
        return Outcome(float(reward), None if success is None else bool(success), bool(terminated), bool(truncated))

    def observe(self) -> Arrays:
        observation = {}
        for key, parts in self.config.layout.parts.items():
            found = [(functools.reduce(operator.getitem, way, self._seen), space) for way, space in parts]
            if stock.is_picture(parts[0][1]):
                observation[key] = stock.as_rgb(found[0][0])
            else:
                flat: Any = [spaces.flatten(space, value) for value, space in found]
                observation[key] = np.concatenate(flat).astype(np.float32)
        return observation

    def render(self) -> np.ndarray:
        return self.stock.render()

    def video_frame(self) -> np.ndarray:
        frame = self.render()
        return frame[: frame.shape[0] // 2 * 2, : frame.shape[1] // 2 * 2, :3]

    def close(self) -> None:
        self.stock.close()
