"""gym-pusht's own environment, drawn only when somebody looks."""

import os
import warnings
from typing import Any

import numpy as np

from lerobot_like.envs.pusht.config import PushTConfig
from lerobot_like.envs.simulator import Outcome, Simulator
from lerobot_like.errors import InputError, first_line
from lerobot_like.features import ENV_STATE, IMAGE, STATE, Arrays

_VIDEO_SIDE = 384


class PushTEnv(Simulator):
    config: PushTConfig
    ending_is_terminal = False

    def __init__(self, config: PushTConfig) -> None:
        super().__init__(config)
        self.stock = _stock_class()(
            obs_type="state",  # The cheapest, for the steps that nobody looks at.
            observation_height=config.observation_height,
            observation_width=config.observation_width,
            visualization_height=_VIDEO_SIDE,
            visualization_width=_VIDEO_SIDE,
        )
        self.action_space = self.stock.action_space

    def start(self, seed: int) -> None:
        self.stock.reset(seed=seed)
        self.stock._last_action = None  # Or a video's first frame would mark the previous episode's last action.

    def advance(self, action: np.ndarray) -> Outcome:
        _, reward, terminated, _, info = self.stock.step(np.asarray(action))
        return Outcome(float(reward), bool(info["is_success"]), bool(terminated))

    def observe(self) -> Arrays:
        self.stock.obs_type = self.config.obs_type
        seen = self.stock.get_obs()
        self.stock.obs_type = "state"
        world = {IMAGE: seen["pixels"]} if "pixels" in seen else {ENV_STATE: np.float32(seen["environment_state"])}
        return {**world, STATE: seen["agent_pos"].astype(np.float32)}

    def places(self) -> dict[str, tuple[float, float]]:
        return {"block": (self.stock.block.position.x, self.stock.block.position.y)}

    def render(self) -> np.ndarray:
        return self.stock.render()

    def video_frame(self) -> np.ndarray:
        return self.stock.render()


def _stock_class() -> Any:
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "pkg_resources is deprecated")
            from gym_pusht.envs import PushTEnv
    except ImportError as error:
        raise InputError(
            f"gym-pusht cannot be imported: {first_line(error)}. Its OpenCV needs two system libraries. "
            "On Debian or Ubuntu run: sudo apt-get install libgl1 libglib2.0-0"
        ) from error
    return PushTEnv
