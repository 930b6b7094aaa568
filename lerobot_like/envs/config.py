"""The base class of environment configs. It does not import any simulator."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import draccus

from lerobot_like.features import Feature
from lerobot_like.utils import plugins
from lerobot_like.utils.settings import sparse_setting


@dataclass
class EnvConfig(draccus.ChoiceRegistry, abc.ABC):
    """The simulator for evaluation, recording and online training."""

    PLUGIN_GROUP: ClassVar[str] = plugins.ENVS
    BUILDER: ClassVar[str] = "lerobot_like.envs.tasks:build_tasks"  # It reads --env.task=A,B and --env.pad_state_to.

    task: str
    episode_length: int | None
    _: KW_ONLY
    pad_state_to: int | None = sparse_setting(
        None,
        "Zero-pad the environment state to this size. By default to the widest task's.",
        at_least=1,
        at_most=10**6,
    )

    has_expert: ClassVar[bool] = False
    # Fields that change the images but not their shape. They are saved with a recording and reused in evaluation.
    render_fields: ClassVar[tuple[str, ...]] = ()
    task_groups: ClassVar[Mapping[str, Sequence[str]]] = {}  # Names that stand for several tasks in --env.task.

    @property
    @abc.abstractmethod
    def fps(self) -> int: ...

    @property
    def states_fps(self) -> bool:
        """Whether `fps` is the simulator's own rate, and not just a default for its videos."""
        return True

    @property
    def time_limit(self) -> int:
        """The maximum number of steps in an episode."""
        assert self.episode_length is not None
        return self.episode_length

    @abc.abstractmethod
    def features(self) -> dict[str, Feature]:
        """Return the features of the observations and of the action."""

    def reward_stages(self) -> dict[str, float]:
        """Return the stages on the way to the goal, in order, each with the lowest reward that shows it."""
        return {}

    def angle_dims(self) -> list[int]:
        """Return the dimensions of `observation.state` that are angles in radians, and can turn without limit."""
        return []

    def check_machine(self, gpu: int | None = None) -> None:
        """Raise InputError if the simulator cannot run here. It will render on CUDA device `gpu`."""

    def video_problem(self) -> str | None:
        """Return the reason that videos cannot be rendered here, or None if they can."""
        return None

    @abc.abstractmethod
    def make(self) -> Any:
        """Return a new `Simulator` for this config."""

    # A `TaskSet` overrides the rest. An environment does not.

    def each_task(self) -> list["EnvConfig"]:
        """Return a config for each task, whose simulators all give this one's features."""
        return [self]

    def task_names(self) -> list[str]:
        return [self.task]

    def first_task(self) -> "EnvConfig":
        """Return a config of the environment's own class, to read the settings that all tasks share."""
        return self

    def with_settings(self, **changes: Any) -> "EnvConfig":
        return dataclasses.replace(self, **changes)

    def settled(self) -> "EnvConfig":
        """Check that the tasks go together, and state their padding, so that it lasts if one is later chosen alone."""
        return self
