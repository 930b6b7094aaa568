"""A wrapper of gym-pusht's environment that renders only the observations that are requested."""

import os
import warnings
from typing import Any

import numpy as np

from lerobot_like.envs.pusht.config import PushTConfig
from lerobot_like.envs.simulator import Outcome, Simulator
from lerobot_like.errors import InputError, first_line
from lerobot_like.features import ENV_STATE, IMAGE, STATE, Arrays

_VIDEO_SIZE = 384
_CHEAPEST_OBS_TYPE = "state"  # gym-pusht computes an observation at every reset, even if `observe` is not called.


class PushTEnv(Simulator):
    config: PushTConfig
    ending_is_terminal = False

    def __init__(self, config: PushTConfig) -> None:
        super().__init__(config)
        self.upstream = _import_upstream_class()(
            obs_type=_CHEAPEST_OBS_TYPE,
            observation_height=config.observation_height,
            observation_width=config.observation_width,
            visualization_height=_VIDEO_SIZE,
            visualization_width=_VIDEO_SIZE,
        )
        self.action_space = self.upstream.action_space

    def start(self, seed: int) -> None:
        self.upstream.reset(seed=seed)
        # Otherwise the first frame of a video would mark the previous episode's last action.
        self.upstream._last_action = None

    def advance(self, action: np.ndarray) -> Outcome:
        self.upstream.move_towards(np.asarray(action))
        coverage, threshold = self.upstream.coverage(), self.upstream.success_threshold
        return Outcome(min(coverage / threshold, 1.0), coverage > threshold, coverage > threshold)

    def observe(self) -> Arrays:
        upstream = self.upstream
        if self.config.obs_type == "pixels_agent_pos":
            scene = {IMAGE: upstream.image()}
        else:
            scene = {ENV_STATE: upstream.get_keypoints(upstream._block_shapes).astype(np.float32).flatten()}
        return {**scene, STATE: np.array(upstream.agent.position, np.float32)}

    def idle_action(self) -> np.ndarray:
        return np.array(self.upstream.agent.position, np.float32)

    def places(self) -> dict[str, tuple[float, float]]:
        position = self.upstream.block.position
        return {"block": (position.x, position.y)}

    def render(self) -> np.ndarray:
        return self.upstream.render()

    def video_frame(self) -> np.ndarray:
        return self.upstream.render()


def _import_upstream_class() -> Any:
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "pkg_resources is deprecated")
            from lerobot_like.envs.pusht.upstream import QuickPushT
    except ImportError as error:
        raise InputError(
            f"gym-pusht cannot be imported: {first_line(error)}. It uses OpenCV, which needs two system libraries. "
            "On Debian or Ubuntu run: sudo apt-get install libgl1 libglib2.0-0"
        ) from error
    return QuickPushT
