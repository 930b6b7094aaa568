import pkgutil
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from lerobot_like.envs import opengl
from lerobot_like.envs.config import EnvConfig
from lerobot_like.errors import require_extra
from lerobot_like.features import ACTION, ENV_STATE, STATE, Feature
from lerobot_like.utils.settings import setting, sparse_setting

TRANSFER_CUBE = "AlohaTransferCube-v0"
INSERTION = "AlohaInsertion-v0"
TOP_CAMERA = "observation.images.top"


@EnvConfig.register_subclass("aloha")
@dataclass
class AlohaConfig(EnvConfig):
    task: Literal["AlohaInsertion-v0", "AlohaTransferCube-v0"] = setting(INSERTION, "The task, or both as A,B.")
    episode_length: int = setting(400, "The time limit, in steps of 20 ms.", at_least=1)
    obs_type: Literal["pixels_agent_pos", "environment_state_agent_pos"] = setting(
        "pixels_agent_pos", "Observe the joint positions with the top camera, or with the object poses."
    )
    observation_height: int = setting(480, "The image height in pixels.", at_least=1, at_most=4096)
    observation_width: int = setting(640, "The image width in pixels.", at_least=1, at_most=4096)
    render_quality: Literal["stock", "fast"] = setting(
        "stock", "gym-aloha's own rendering, or a simpler one that is fast without a GPU."
    )
    object_range: float = sparse_setting(
        1.0, "Scales the region where objects start, about its centre. 1 is gym-aloha's.", at_least=0, at_most=3
    )
    insertion_margin: float = sparse_setting(
        0.0, "In recording, the expert pushes the peg this many metres further than usual.", at_least=0, at_most=0.03
    )

    has_expert: ClassVar[bool] = True
    render_fields: ClassVar[tuple[str, ...]] = ("render_quality",)

    @property
    def fps(self) -> int:
        return 50

    @property
    def has_camera(self) -> bool:
        return self.obs_type == "pixels_agent_pos"

    def features(self) -> dict[str, Feature]:
        if self.has_camera:
            scene = {TOP_CAMERA: Feature("VISUAL", (3, self.observation_height, self.observation_width))}
        else:
            scene = {ENV_STATE: Feature("ENV", (7 if self.task == TRANSFER_CUBE else 14,))}
        return {**scene, STATE: Feature("STATE", (14,)), ACTION: Feature("ACTION", (14,))}

    def reward_stages(self) -> dict[str, float]:
        if self.task == TRANSFER_CUBE:
            return {"not touched": 0, "touched": 1, "lifted": 2, "touched by the left gripper": 3, "handed over": 4}
        return {"not both touched": 0, "touched both": 1, "lifted both": 2, "peg met the socket": 3, "inserted": 4}

    def check_machine(self, gpu: int | None = None) -> None:
        require_extra("aloha", "gym_aloha", "--env.type=aloha")
        opengl.check(gpu, self.has_camera)

    def video_problem(self) -> str | None:
        return opengl.find().problem

    def make(self) -> Any:
        return pkgutil.resolve_name("lerobot_like.envs.aloha.env:AlohaEnv")(self)
