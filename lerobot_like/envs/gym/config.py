import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lerobot_like.envs.config import EnvConfig
from lerobot_like.errors import InputError, first_line
from lerobot_like.features import Feature
from lerobot_like.settings import setting

if TYPE_CHECKING:
    from lerobot_like.envs.gym.stock import Layout
    from lerobot_like.envs.simulator import Simulator


@EnvConfig.register_subclass("gym")
@dataclass
class GymConfig(EnvConfig):
    task: str = setting(None, "Its Gymnasium id. MODULE:ID imports the module that registers it.")
    episode_length: int | None = setting(None, "The time limit in steps. By default its own.", at_least=1)
    kwargs: dict[str, Any] = setting({}, "Passed to gymnasium.make.")

    def __post_init__(self) -> None:
        if not self.task:
            raise InputError("--env.type=gym needs a task, as in --env.task=Pendulum-v1.")

    @functools.cached_property
    def layout(self) -> "Layout":
        """Only a real instance can tell, so one is made on first use."""
        from lerobot_like.envs.gym.stock import inspect

        return inspect(self)

    @property
    def fps(self) -> int:
        return self.layout.fps

    @property
    def time_limit(self) -> int:
        return self.layout.time_limit

    def features(self) -> dict[str, Feature]:
        return self.layout.features

    def check_machine(self, gpu: int | None = None) -> None:
        self.features()

    def video_problem(self) -> str | None:
        from lerobot_like.envs.gym.stock import try_rendering

        try:
            try_rendering(self)
        except Exception as error:  # Anybody's code, which may raise anything.
            return f"{self.task} cannot render here ({first_line(error)})."
        return None

    def make(self) -> "Simulator":
        from lerobot_like.envs.gym.env import GymEnv

        return GymEnv(self)
