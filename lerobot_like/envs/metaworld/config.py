import pkgutil
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from lerobot_like.envs import opengl
from lerobot_like.envs.config import EnvConfig
from lerobot_like.envs.metaworld.tasks import GROUPS, SENTENCES
from lerobot_like.errors import InputError, nearest, require_extra
from lerobot_like.features import ACTION, ENV_STATE, IMAGE, STATE, Feature
from lerobot_like.utils.settings import setting

STATE_DIM = 4  # The hand's position and the gripper's opening, with which Meta-World's observation begins.


@EnvConfig.register_subclass("metaworld")
@dataclass
class MetaworldConfig(EnvConfig):
    task: str = setting("push-v3", f"A task such as reach-v3, or a group: {', '.join(GROUPS)}.")
    episode_length: int = setting(500, "The time limit, in steps of 12.5 ms.", at_least=1)
    obs_type: Literal["pixels_agent_pos", "environment_state_agent_pos"] = setting(
        "pixels_agent_pos", "Observe the hand with a camera, or with Meta-World's 39 values."
    )
    observation_height: int = setting(480, "The image height in pixels.", at_least=1, at_most=4096)
    observation_width: int = setting(480, "The image width in pixels.", at_least=1, at_most=4096)
    render_quality: Literal["stock", "fast"] = setting(
        "stock", "Meta-World's own rendering, or a simpler one that is fast without a GPU."
    )

    has_expert: ClassVar[bool] = True
    render_fields: ClassVar[tuple[str, ...]] = ("render_quality",)
    task_groups: ClassVar[Mapping[str, Sequence[str]]] = GROUPS

    def __post_init__(self) -> None:
        name = re.sub(r"^metaworld-|-v[23]$", "", str(self.task).lower()) + "-v3"  # LeRobot writes metaworld-push-v2.
        if name not in SENTENCES:
            guess = nearest(name, SENTENCES)
            raise InputError(
                f"--env.task cannot be {self.task!r}.{f' Did you mean {guess}?' if guess else ''} Meta-World has the "
                f"groups {', '.join(GROUPS)}, and the tasks {', '.join(SENTENCES)}."
            )
        self.task = name

    @property
    def fps(self) -> int:
        return 80

    @property
    def has_camera(self) -> bool:
        return self.obs_type == "pixels_agent_pos"

    def features(self) -> dict[str, Feature]:
        if self.has_camera:
            scene = {IMAGE: Feature("VISUAL", (3, self.observation_height, self.observation_width))}
        else:
            scene = {ENV_STATE: Feature("ENV", (39,))}
        return {**scene, STATE: Feature("STATE", (STATE_DIM,)), ACTION: Feature("ACTION", (4,))}

    def check_machine(self, gpu: int | None = None) -> None:
        require_extra("metaworld", "metaworld", "--env.type=metaworld")
        opengl.check(gpu, self.has_camera)

    def video_problem(self) -> str | None:
        return opengl.find().problem

    def make(self) -> Any:
        return pkgutil.resolve_name("lerobot_like.envs.metaworld.env:MetaworldEnv")(self)
