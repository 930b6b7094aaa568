from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

from lerobot_like.envs import opengl
from lerobot_like.envs.config import EnvConfig
from lerobot_like.errors import InputError, require_extra
from lerobot_like.features import ACTION, ENV_STATE, STATE, Feature
from lerobot_like.settings import setting

if TYPE_CHECKING:
    from lerobot_like.envs.simulator import Simulator

TRANSFER_CUBE = "AlohaTransferCube-v0"
INSERTION = "AlohaInsertion-v0"
TOP_CAMERA = "observation.images.top"


@EnvConfig.register_subclass("aloha")
@dataclass
class AlohaConfig(EnvConfig):
    task: Literal["AlohaInsertion-v0", "AlohaTransferCube-v0"] = setting(INSERTION, "What to do.")
    episode_length: int = setting(400, "The time limit, in steps of 20 ms.", at_least=1)
    obs_type: Literal["pixels_agent_pos", "environment_state_agent_pos"] = setting(
        "pixels_agent_pos", "The joints with the top camera, or with the objects' poses."
    )
    observation_height: int = setting(480, "The camera's height in pixels.", at_least=1, at_most=4096)
    observation_width: int = setting(640, "The camera's width in pixels.", at_least=1, at_most=4096)
    render_quality: Literal["stock", "fast"] = setting(
        "stock", "gym-aloha's picture, or a plainer one that is quick without a GPU."
    )

    has_expert: ClassVar[bool] = True
    look_fields: ClassVar[tuple[str, ...]] = ("render_quality",)

    @property
    def fps(self) -> int:
        return 50

    @property
    def has_camera(self) -> bool:
        return self.obs_type == "pixels_agent_pos"

    def features(self) -> dict[str, Feature]:
        if self.has_camera:
            world = {TOP_CAMERA: Feature("VISUAL", (3, self.observation_height, self.observation_width))}
        else:
            world = {ENV_STATE: Feature("ENV", (7 if self.task == TRANSFER_CUBE else 14,))}
        return {**world, STATE: Feature("STATE", (14,)), ACTION: Feature("ACTION", (14,))}

    def check_machine(self, gpu: int | None = None) -> None:
        require_extra("aloha", "gym_aloha", "--env.type=aloha")
        problem = opengl.find(gpu).problem
        if problem and self.has_camera:
            raise InputError(f"{problem} (--env.obs_type=environment_state_agent_pos needs no OpenGL.)")

    def video_problem(self) -> str | None:
        return opengl.find().problem

    def make(self) -> "Simulator":
        from lerobot_like.envs.aloha.env import AlohaEnv

        return AlohaEnv(self)
