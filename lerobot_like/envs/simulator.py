"""A Gymnasium environment in which stepping and looking are separate, because looking is the slow part."""

import abc
from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces

from lerobot_like.envs.config import EnvConfig
from lerobot_like.features import ACTION, Arrays, Feature
from lerobot_like.settings import MAX_SEED


class Outcome(NamedTuple):
    reward: float
    success: bool | None  # Whether the goal is met at this step, if the task has one.
    terminated: bool
    truncated: bool = False  # The environment gave up, as at a time limit. The state is not terminal.


class UnstableSimulation(Exception):
    """The physics diverged, so the episode cannot go on."""


class Simulator(gymnasium.Env, abc.ABC):
    """Observations are dicts under LeRobot's keys, with images as (height, width, 3) uint8.

    `reset` and `step` are Gymnasium's, and always observe. `start`, `advance` and `observe` are the same
    in parts, for callers that skip frames.
    """

    instruction = ""  # Where there is an expert: the task in words, for a dataset's metadata.
    # False where an episode ends at a goal that would go on paying. Valued at zero, it would be shunned.
    ending_is_terminal = True
    can_hold_goal = False  # Whether stepping on after success tells if the goal stays met.

    def __init__(self, config: EnvConfig) -> None:
        self.config = config
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": config.fps}
        self.render_mode = "rgb_array"
        boxes = {key: _space(feature) for key, feature in config.features().items()}
        self.action_space = boxes.pop(ACTION)
        self.observation_space = spaces.Dict(boxes)
        self.column_names: dict[str, list[str]] = {}
        self._steps = 0

    @abc.abstractmethod
    def start(self, seed: int) -> None: ...

    @abc.abstractmethod
    def advance(self, action: np.ndarray) -> Outcome: ...

    @abc.abstractmethod
    def observe(self) -> Arrays: ...

    @abc.abstractmethod
    def video_frame(self) -> np.ndarray:
        """A picture for people, of even height and width, that is quick to render."""

    def places(self) -> dict[str, tuple[float, float]]:
        """Where the things that a seed places are now, seen from above. The report maps failures by them."""
        return {}

    def expert(self) -> Iterator[np.ndarray]:
        """If the config `has_expert`, its actions for the episode just started. It may look at the true state."""
        raise NotImplementedError

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Arrays, dict[str, Any]]:
        super().reset(seed=seed)
        self.start(int(self.np_random.integers(MAX_SEED)) if seed is None else seed)
        self._steps = 0
        return self.observe(), {"is_success": False}

    def step(self, action: np.ndarray) -> tuple[Arrays, float, bool, bool, dict[str, Any]]:
        outcome = self.advance(action)
        self._steps += 1
        truncated = outcome.truncated or self._steps >= self.config.time_limit
        return self.observe(), outcome.reward, outcome.terminated, truncated, {"is_success": bool(outcome.success)}


def _space(feature: Feature) -> spaces.Space:
    if feature.type == "VISUAL":
        channels, height, width = feature.shape
        return spaces.Box(0, 255, (height, width, channels), np.uint8)
    return spaces.Box(-np.inf, np.inf, feature.shape, np.float32)
