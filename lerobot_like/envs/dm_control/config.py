import math
import pkgutil
import re
from dataclasses import dataclass
from typing import Any

from lerobot_like.envs import opengl
from lerobot_like.envs.config import EnvConfig
from lerobot_like.errors import require_extra
from lerobot_like.features import ACTION, STATE, Feature
from lerobot_like.utils.settings import setting

_SUITE_EPISODE_STEPS = 1000
# The domains whose names are not one word in lower case, and what TD-MPC calls two of them.
_DOMAINS = {
    "ball_in_cup": "ball_in_cup",
    "cup": "ball_in_cup",
    "humanoid_cmu": "humanoid_CMU",
    "point_mass": "point_mass",
    "pointmass": "point_mass",
}


@EnvConfig.register_subclass("dm_control")
@dataclass
class DMControlConfig(EnvConfig):
    task: str = setting("cartpole-swingup", "DOMAIN-TASK, such as walker-walk or ball_in_cup-catch.")
    episode_length: int | None = setting(
        None, "The time limit, in actions. By default the suite's 1,000 steps, over the action repeat.", at_least=1
    )
    action_repeat: int = setting(
        1, "Hold each action for this many steps, and add up their rewards.", at_least=1, at_most=_SUITE_EPISODE_STEPS
    )

    def __post_init__(self) -> None:
        self.task = _suite_name(self.task)  # So that a resume and a comparison see one task, however it was spelled.

    @property
    def fps(self) -> int:
        return max(1, round(self._actions_per_s()))

    @property
    def states_fps(self) -> bool:
        return math.isclose(self.fps, self._actions_per_s())

    @property
    def time_limit(self) -> int:
        return math.ceil(self.simulator_steps / self.action_repeat)

    @property
    def simulator_steps(self) -> int:
        """An episode's length before action repeat."""
        return self.episode_length * self.action_repeat if self.episode_length else _SUITE_EPISODE_STEPS

    def features(self) -> dict[str, Feature]:
        layout = self._layout()
        return {STATE: Feature("STATE", (layout.state_dim,)), ACTION: Feature("ACTION", (layout.action_dim,))}

    def angle_dims(self) -> list[int]:
        return self._layout().angle_dims

    def check_machine(self, gpu: int | None = None) -> None:
        self._layout(gpu)

    def video_problem(self) -> str | None:
        return opengl.find().problem

    def make(self) -> Any:
        return pkgutil.resolve_name("lerobot_like.envs.dm_control.env:DMControlEnv")(self)

    def _actions_per_s(self) -> float:
        return 1 / (self._layout().control_timestep * self.action_repeat)

    def _layout(self, gpu: int | None = None) -> Any:
        """Only the suite knows a task's sizes and rate, so the first call loads it, or raises InputError."""
        require_extra("dm_control", "dm_control", "--env.type=dm_control")
        opengl.find(gpu)
        return pkgutil.resolve_name("lerobot_like.envs.dm_control.upstream:layout")(self.task)


def _suite_name(task: str) -> str:
    """Return DOMAIN-TASK as the suite spells both, from any letter case and any separators."""
    words = re.sub(r"[-_/. ]+", "_", task.strip().lower())
    domain = next((name for name in _DOMAINS if words.startswith(f"{name}_")), words.partition("_")[0])
    rest = words[len(domain) + 1 :]
    return f"{_DOMAINS.get(domain, domain)}-{rest}" if domain and rest else task
