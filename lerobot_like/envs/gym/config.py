import contextlib
import functools
import pkgutil
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lerobot_like.envs import opengl
from lerobot_like.envs.config import EnvConfig
from lerobot_like.errors import InputError, first_line
from lerobot_like.features import Feature, camera_keys
from lerobot_like.utils.settings import setting

if TYPE_CHECKING:
    from lerobot_like.envs.gym.layout import Layout


@EnvConfig.register_subclass("gym")
@dataclass
class GymConfig(EnvConfig):
    task: str = setting(None, "The Gymnasium id. MODULE:ID first imports the module that registers it.")
    episode_length: int | None = setting(None, "The time limit in steps. By default, the task's own.", at_least=1)
    kwargs: dict[str, Any] = setting({}, "Keyword arguments for gymnasium.make.")

    def __post_init__(self) -> None:
        if not self.task:
            raise InputError("--env.type=gym needs a task, as in --env.task=Pendulum-v1.")

    @functools.cached_property
    def layout(self) -> "Layout":
        """The spaces, rate and time limit. Only an instance knows them, so the first access creates one."""
        from lerobot_like.envs.gym import upstream
        from lerobot_like.envs.gym.layout import read_layout

        with contextlib.closing(upstream.make(self.task, self.kwargs, self.episode_length)) as env:
            return read_layout(env, self.task)

    @property
    def fps(self) -> int:
        return self.layout.fps

    @property
    def states_fps(self) -> bool:
        return self.layout.states_fps

    @property
    def time_limit(self) -> int:
        return self.layout.time_limit

    def features(self) -> dict[str, Feature]:
        return self.layout.features

    def check_machine(self, gpu: int | None = None) -> None:
        features = self.features()  # Creates the environment, or raises InputError.
        if camera_keys(features) and "mujoco" in sys.modules:
            opengl.warn_of_unused_gpu(gpu)

    def video_problem(self) -> str | None:
        from lerobot_like.envs.gym import upstream

        try:
            with upstream.make(self.task, self.kwargs, self.time_limit) as env:
                upstream.check_rendering(env)
        except Exception as error:  # Third-party code may raise anything.
            return f"{self.task} cannot render here ({first_line(error)})."
        return None

    def make(self) -> Any:
        return pkgutil.resolve_name("lerobot_like.envs.gym.env:GymEnv")(self)
