"""Meta-World's physics, rewards, success rule and experts, with an image only when one is asked for."""

import warnings
from collections.abc import Iterator

import numpy as np
from gymnasium import spaces

from lerobot_like.envs.metaworld import camera, upstream
from lerobot_like.envs.metaworld.config import STATE_DIM, MetaworldConfig
from lerobot_like.envs.metaworld.tasks import SENTENCES
from lerobot_like.envs.simulator import Outcome, Simulator, UnstableSimulation
from lerobot_like.features import ACTION, ENV_STATE, IMAGE, STATE, Arrays

_VIDEO_SIZE = 320, 320
_STEPS_AFTER_SUCCESS = 8  # So that a demonstration does not stop at the very edge of the goal.

_POSE = ["x", "y", "z", "quat_0", "quat_1", "quat_2", "quat_3"]  # Its tasks differ in the quaternion's order.
_FRAME = [
    *("hand_x", "hand_y", "hand_z", "gripper"),
    *(f"{body}_{name}" for body in ("object", "second_object") for name in _POSE),
]
_NAMES = {
    STATE: _FRAME[:STATE_DIM],
    ENV_STATE: [*_FRAME, *(f"previous_{name}" for name in _FRAME), "goal_x", "goal_y", "goal_z"],
    ACTION: ["move_x", "move_y", "move_z", "grip"],
}


class MetaworldEnv(Simulator):
    """An episode ends at its first success, as in Meta-World's own evaluation."""

    config: MetaworldConfig
    ending_is_terminal = False

    def __init__(self, config: MetaworldConfig) -> None:
        super().__init__(config)
        self._task = upstream.Task(config.task, config.episode_length)
        self.instruction = SENTENCES[config.task]
        self.action_space = spaces.Box(-1, 1, (4,), np.float32)
        self.observing_is_free = not config.has_camera
        self.column_names = {key: names for key, names in _NAMES.items() if key in config.features()}

    def start(self, seed: int) -> None:
        self._state, self._has_succeeded = self._task.start(seed), False

    def advance(self, action: np.ndarray) -> Outcome:
        if not np.isfinite(action).all():
            raise UnstableSimulation("the action is not finite")
        self._state, reward, _, truncated, info = self._task.env.step(np.clip(action, -1, 1))
        if self._task.has_diverged:
            raise UnstableSimulation("the accelerations are not finite")
        success = bool(info["success"])
        self._has_succeeded |= success
        return Outcome(float(reward), success, terminated=success, truncated=truncated)

    def observe(self) -> Arrays:
        config, state = self.config, self._state.astype(np.float32)
        if not config.has_camera:
            return {STATE: state[:STATE_DIM].copy(), ENV_STATE: state}
        size = config.observation_height, config.observation_width
        return {STATE: state[:STATE_DIM], IMAGE: camera.render(self._task.env, config.render_quality == "stock", *size)}

    def render(self) -> np.ndarray:
        return camera.render(self._task.env, True, 480, 480)

    def video_frame(self) -> np.ndarray:
        return camera.render(self._task.env, False, *_VIDEO_SIZE)

    def places(self) -> dict[str, tuple[float, float]]:
        return {"object": tuple(self._state[4:6]), "goal": tuple(self._state[-3:-1])}

    def expert(self) -> Iterator[np.ndarray]:
        """Its actions are clipped as the simulator clips them. Otherwise their range would be mostly of no effect."""
        policy, steps_left = upstream.EXPERTS[self.config.task](), _STEPS_AFTER_SUCCESS
        while steps_left:
            steps_left -= self._has_succeeded
            with warnings.catch_warnings(action="ignore"):  # It warns of every action that will be clipped.
                action = policy.get_action(self._state.copy())  # Some write to the observation.
            yield action.clip(-1, 1)
