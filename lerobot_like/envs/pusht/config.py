import pkgutil
from dataclasses import dataclass
from typing import Any, Literal

from lerobot_like.envs.config import EnvConfig
from lerobot_like.errors import require_extra
from lerobot_like.features import ACTION, ENV_STATE, IMAGE, STATE, Feature
from lerobot_like.utils.settings import setting


@EnvConfig.register_subclass("pusht")
@dataclass
class PushTConfig(EnvConfig):
    task: Literal["PushT-v0"] = setting("PushT-v0", "The task.")
    episode_length: int = setting(300, "The time limit, in steps of 100 ms.", at_least=1)
    obs_type: Literal["pixels_agent_pos", "environment_state_agent_pos"] = setting(
        "pixels_agent_pos", "Observe the agent's position with an image, or with the block's 8 keypoints."
    )
    observation_height: int = setting(96, "The image height in pixels.", at_least=1, at_most=4096)
    observation_width: int = setting(96, "The image width in pixels.", at_least=1, at_most=4096)

    @property
    def fps(self) -> int:
        return 10

    def features(self) -> dict[str, Feature]:
        if self.obs_type == "pixels_agent_pos":
            scene = {IMAGE: Feature("VISUAL", (3, self.observation_height, self.observation_width))}
        else:
            scene = {ENV_STATE: Feature("ENV", (16,))}
        return {**scene, STATE: Feature("STATE", (2,)), ACTION: Feature("ACTION", (2,))}

    def reward_stages(self) -> dict[str, float]:
        """The reward is the share of the goal that the block covers, divided by the 0.95 that counts as success."""
        return {"under 25% covered": 0} | {f"{percent}% covered": percent / 95 for percent in (25, 50, 75, 90)}

    def check_machine(self, gpu: int | None = None) -> None:
        require_extra("pusht", "gym_pusht", "--env.type=pusht")

    def make(self) -> Any:
        return pkgutil.resolve_name("lerobot_like.envs.pusht.env:PushTEnv")(self)
