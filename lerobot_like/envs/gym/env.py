from typing import Any

import numpy as np
from gymnasium import spaces

from lerobot_like.envs.gym import upstream
from lerobot_like.envs.gym.config import GymConfig
from lerobot_like.envs.simulator import Outcome, Simulator
from lerobot_like.features import Arrays
from lerobot_like.utils import process_state


class GymEnv(Simulator):
    """Wraps a Gymnasium environment. Actions are flat vectors, and are clipped to the bounds of its action space."""

    config: GymConfig

    def __init__(self, config: GymConfig) -> None:
        super().__init__(config)
        self.upstream: Any = upstream.make(config.task, config.kwargs, config.time_limit)
        self._variables = upstream.rendering_variables()
        self.action_space = spaces.flatten_space(self.upstream.action_space)

    @property
    def instruction(self) -> str:  # type: ignore[override]
        """LeRobot reads the same attribute."""
        return str(getattr(self.upstream.unwrapped, "task_description", None) or "")

    def start(self, seed: int) -> None:
        with process_state.default_variables(self._variables):
            self._observation, _ = self.upstream.reset(seed=seed)

    def advance(self, action: np.ndarray) -> Outcome:
        space = self.upstream.action_space
        action = np.reshape(action, space.shape).clip(space.low, space.high).astype(space.dtype)
        self._observation, reward, terminated, truncated, info = self.upstream.step(action)
        success = info.get("is_success", info.get("success"))
        return Outcome(float(reward), None if success is None else bool(success), bool(terminated), bool(truncated))

    def observe(self) -> Arrays:
        return self.config.layout.convert(self._observation)

    def render(self) -> np.ndarray:
        with process_state.default_variables(self._variables):
            return self.upstream.render()

    def video_frame(self) -> np.ndarray:
        frame = self.render()
        height, width = frame.shape[:2]
        return frame[: height - height % 2, : width - width % 2, :3]

    def close(self) -> None:
        self.upstream.close()
