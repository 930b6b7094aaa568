from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from lerobot_like.envs.config import EnvConfig
from lerobot_like.errors import require_extra
from lerobot_like.features import ACTION, ENV_STATE, IMAGE, STATE, Feature
from lerobot_like.settings import setting

if TYPE_CHECKING:
    from lerobot_like.envs.simulator import Simulator


@EnvConfig.register_subclass("pusht")
@dataclass
class PushTConfig(EnvConfig):
    task: Literal["PushT-v0"] = setting("PushT-v0", "The one task.")
    episode_length: int = setting(300, "The time limit, in steps of 100 ms.", at_least=1)
    obs_type: Literal["pixels_agent_pos", "environment_state_agent_pos"] = setting(
        "pixels_agent_pos", "The pusher's place with a picture, or with the block's 8 corners."
    )
    observation_height: int = setting(96, "The picture's height in pixels.", at_least=1, at_most=4096)
    observation_width: int = setting(96, "The picture's width in pixels.", at_least=1, at_most=4096)

    @property
    def fps(self) -> int:
        return 10

    def features(self) -> dict[str, Feature]:
        if self.obs_type == "pixels_agent_pos":
            world = {IMAGE: Feature("VISUAL", (3, self.observation_height, self.observation_width))}
        else:
            world = {ENV_STATE: Feature("ENV", (16,))}
        return {**world, STATE: Feature("STATE", (2,)), ACTION: Feature("ACTION", (2,))}

    def check_machine(self, gpu: int | None = None) -> None:
        require_extra("pusht", "gym_pusht", "--env.type=pusht")

    def make(self) -> "Simulator":
        from lerobot_like.envs.pusht.env import PushTEnv

        return PushTEnv(self)
