"""The base class of simulators: a Gymnasium environment that can step without rendering, which is the slow part."""

import abc
from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces

from lerobot_like.envs.config import EnvConfig
from lerobot_like.features import ACTION, Arrays, Feature
from lerobot_like.utils.settings import MAX_SEED


class Outcome(NamedTuple):
    """The result of one step."""

    reward: float
    success: bool | None  # Whether the goal is met at this step. None if the task does not define success.
    terminated: bool
    truncated: bool = False  # The episode was cut off, as by a time limit, in a state that is not terminal.


class UnstableSimulation(Exception):
    """The physics diverged, so the episode cannot continue."""


class Simulator(gymnasium.Env, abc.ABC):
    """Observations are dicts under LeRobot's keys, with images as (height, width, 3) uint8.

    Gymnasium's `reset` and `step` always return an observation. A caller that does not need every frame uses
    `start` and `advance` instead, and calls `observe` when it needs one.
    """

    # The task's sentence, which may change in an episode. It is saved with demonstrations, and said to the policy.
    instruction = ""
    # False if the episode ends at a goal that would keep giving reward. Its value must then be bootstrapped:
    # with a terminal value of zero, a policy would learn to avoid the goal.
    ending_is_terminal = True
    can_hold_goal = False  # Whether it can keep stepping after a success, to check that the goal stays met.
    observing_is_free = False  # True if `observe` is quick and changes nothing. A recording then needs only one pass.

    def __init__(self, config: EnvConfig) -> None:
        self.config = config
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": config.fps}
        self.render_mode = "rgb_array"
        feature_spaces = {key: _space(feature) for key, feature in config.features().items()}
        self.action_space = feature_spaces.pop(ACTION)
        self.observation_space = spaces.Dict(feature_spaces)
        self.column_names: dict[str, list[str]] = {}  # The name of each dimension, by key, for a recording.
        self._elapsed_steps = 0

    @abc.abstractmethod
    def start(self, seed: int) -> None:
        """Start the episode of this seed, without computing an observation."""

    @abc.abstractmethod
    def advance(self, action: np.ndarray) -> Outcome:
        """Take one step, without computing an observation."""

    @abc.abstractmethod
    def observe(self) -> Arrays:
        """Return the current observation."""

    @abc.abstractmethod
    def video_frame(self) -> np.ndarray:
        """Return a frame for rollout videos. It should be quick to render, and its height and width must be even."""

    def places(self) -> dict[str, tuple[float, float]]:
        """Return the current (x, y) of each object whose position the seed sets. The report plots failures by these."""
        return {}

    def idle_action(self) -> np.ndarray:
        """Return the action that keeps the robot as it is after `start`. It runs until a delayed action arrives."""
        space: Any = self.action_space
        return np.zeros(space.shape).clip(space.low, space.high).astype(np.float32)

    def expert(self) -> Iterator[np.ndarray]:
        """Yield the expert's actions after `start`, if the config `has_expert`. It may use privileged state."""
        raise NotImplementedError

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Arrays, dict[str, Any]]:
        super().reset(seed=seed)
        self.start(int(self.np_random.integers(MAX_SEED)) if seed is None else seed)
        self._elapsed_steps = 0
        return self.observe(), {"is_success": False}

    def step(self, action: np.ndarray) -> tuple[Arrays, float, bool, bool, dict[str, Any]]:
        outcome = self.advance(action)
        self._elapsed_steps += 1
        truncated = outcome.truncated or self._elapsed_steps >= self.config.time_limit
        return self.observe(), outcome.reward, outcome.terminated, truncated, {"is_success": bool(outcome.success)}


def _space(feature: Feature) -> spaces.Space:
    if feature.type == "VISUAL":
        channels, height, width = feature.shape
        return spaces.Box(0, 255, (height, width, channels), np.uint8)
    return spaces.Box(-np.inf, np.inf, feature.shape, np.float32)
