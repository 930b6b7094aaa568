"""What every environment's config offers, without importing the simulator."""

import abc
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import draccus

from lerobot_like import plugins
from lerobot_like.features import Feature

if TYPE_CHECKING:
    from lerobot_like.envs.simulator import Simulator


@dataclass
class EnvConfig(draccus.ChoiceRegistry, abc.ABC):
    """The simulator to evaluate, record or play in."""

    PLUGIN_GROUP: ClassVar[str] = plugins.ENVS

    task: str
    episode_length: int | None

    has_expert: ClassVar[bool] = False
    # Fields that change the pictures but not their shape. Evaluation takes them from the recording.
    look_fields: ClassVar[tuple[str, ...]] = ()

    @property
    @abc.abstractmethod
    def fps(self) -> int: ...

    @property
    def time_limit(self) -> int:
        assert self.episode_length is not None
        return self.episode_length

    @abc.abstractmethod
    def features(self) -> dict[str, Feature]:
        """The observations and the action."""

    def check_machine(self, gpu: int | None = None) -> None:
        """Raise InputError if the simulator cannot run here. It will render on CUDA device `gpu`."""

    def video_problem(self) -> str | None:
        """Why videos cannot be rendered here, if they cannot."""
        return None

    @abc.abstractmethod
    def make(self) -> "Simulator": ...
