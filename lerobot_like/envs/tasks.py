"""Several tasks of one simulator, as in `--env.task=A,B`. An environment's own classes only ever see one."""

import dataclasses
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, get_args, get_origin

from lerobot_like.envs.config import EnvConfig
from lerobot_like.errors import InputError
from lerobot_like.features import ENV_STATE, Feature
from lerobot_like.utils.flag_text import is_null, unpacked
from lerobot_like.utils.settings import Composite, build, fields_of, text_of, to_dict

T = TypeVar("T")

_MAX_TASKS = 1000


@dataclass
class TaskSet(EnvConfig, Composite):
    """Tasks that one policy can do. Their environment states are zero-padded to the widest, or to `pad_state_to`."""

    tasks: tuple[EnvConfig, ...]

    @classmethod
    def of(cls, tasks: list[EnvConfig], pad_state_to: int | None) -> "TaskSet":
        names = tuple(each.task for each in tasks)
        group = next((name for name, own in tasks[0].task_groups.items() if tuple(own) == names), None)
        return cls(group or ",".join(names), tasks[0].episode_length, tuple(tasks), pad_state_to=pad_state_to)

    @property
    def has_expert(self) -> bool:  # type: ignore[override]
        return all(each.has_expert for each in self.tasks)

    @property
    def render_fields(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.tasks[0].render_fields

    @property
    def fps(self) -> int:
        return self._shared("rate, in Hz", lambda task: task.fps)

    @property
    def states_fps(self) -> bool:
        return all(each.states_fps for each in self.tasks)

    @property
    def time_limit(self) -> int:
        return max(each.time_limit for each in self.tasks)

    def features(self) -> dict[str, Feature]:
        self._shared("keys", lambda task: sorted(task.features()))
        features = dict(self.tasks[0].features())
        for key in sorted(features.keys() - {ENV_STATE}):
            self._shared(key, lambda task, key=key: task.features()[key].size_text)  # type: ignore[misc]
        if widths := self._state_widths():
            return features | {ENV_STATE: Feature("ENV", (max(self.pad_state_to or 0, *widths),))}
        if ENV_STATE in features:  # Only a vector is padded.
            self._shared(ENV_STATE, lambda task: task.features()[ENV_STATE].size_text)
        return features

    def reward_stages(self) -> dict[str, float]:
        if len(self.tasks) == 1:
            return self.tasks[0].reward_stages()
        return {f"{each.task}: {name}": reward for each in self.tasks for name, reward in each.reward_stages().items()}

    def check_machine(self, gpu: int | None = None) -> None:
        for each in self.tasks:
            each.check_machine(gpu)

    def video_problem(self) -> str | None:
        return next(filter(None, (each.video_problem() for each in self.tasks)), None)

    def make(self) -> Any:
        if len(self.tasks) > 1:
            raise InputError(f"a simulator runs one task. Make one for each of {', '.join(self.task_names())}.")
        return pkgutil.resolve_name("lerobot_like.envs.padding:PaddedSimulator")(self, self.tasks[0].make())

    def each_task(self) -> list[EnvConfig]:
        if not (widths := self._state_widths()):
            return list(self.tasks)
        widest = max(self.pad_state_to or 0, *widths)
        return [
            each if width == widest else TaskSet.of([each], widest)
            for each, width in zip(self.tasks, widths, strict=True)
        ]

    def task_names(self) -> list[str]:
        return [each.task for each in self.tasks]

    def first_task(self) -> EnvConfig:
        return self.tasks[0]

    def with_settings(self, **changes: Any) -> EnvConfig:
        pad_state_to = changes.pop("pad_state_to", self.pad_state_to)
        return TaskSet.of([each.with_settings(**changes) for each in self.tasks], pad_state_to)

    def settled(self) -> EnvConfig:
        _ = self.fps, self.features()  # They refuse tasks that one policy cannot do.
        widths = self._state_widths() or [0]
        widest = max(self.pad_state_to or 0, *widths)
        if 0 < min(widths) < widest:
            return dataclasses.replace(self, pad_state_to=widest)
        return dataclasses.replace(self, pad_state_to=None) if len(self.tasks) > 1 else self.tasks[0]

    def to_values(self) -> dict[str, Any]:
        padding = {"pad_state_to": self.pad_state_to} if self.pad_state_to else {}
        return to_dict(self.tasks[0]) | {"task": self.task} | padding

    def _state_widths(self) -> list[int]:
        """Return the size of each task's environment state, if all have one that is a vector."""
        states = [each.features().get(ENV_STATE) for each in self.tasks]
        widths = [state.shape[0] for state in states if state and len(state.shape) == 1]
        return widths if len(widths) == len(states) else []

    def _shared(self, what: str, read: Callable[[EnvConfig], T]) -> T:
        first, *others = self.tasks
        for other in others:
            if read(other) != read(first):
                raise InputError(
                    f"one policy cannot do both {first.task} and {other.task}, which differ in their {what}: "
                    f"{read(first)} against {read(other)}. Choose tasks of one robot in --env.task."
                )
        return read(first)


def task_names(kind: type[EnvConfig], raw: Any, flag: str = "env.task") -> list[str]:
    """Return the tasks that a value of --env.task names, with any group spelled out."""
    field, hint = _task_field(kind)
    if isinstance(raw, str) and raw in (field.default, *get_args(hint)) and raw not in kind.task_groups:
        return [raw]  # A plug-in may have a comma in a name.
    items = unpacked(raw, flag) if isinstance(raw, str) and raw.startswith("[") and raw.endswith("]") else raw
    if isinstance(items, list | tuple):
        names = [text_of(item, flag).strip() for item in items]
    else:
        names = [name.strip() for name in text_of(raw, flag).split(",")]
    if not (names and all(names)):
        raise InputError(f"--{flag}={str(raw)[:200]} has an empty name. Write --{flag}=FIRST,SECOND.")
    if len(names) > _MAX_TASKS:
        raise InputError(f"--{flag} names {len(names)} tasks, and at most {_MAX_TASKS} are run together. Name fewer.")
    groups = {name.lower(): own for name, own in kind.task_groups.items()}
    return [task for name in names for task in groups.get(name.lower(), [name])]


def build_tasks(kind: type[EnvConfig], values: Mapping[str, Any], prefix: str) -> EnvConfig:
    """Return the config that the `--env.*` flags describe: a `kind`, unless it has several tasks or is padded."""
    _, hint = _task_field(kind)
    if is_null(values.get("task")) or not (hint in (str, str | None) or get_origin(hint) is Literal):
        tasks = [build(kind, values, prefix)]
    else:
        names = task_names(kind, values["task"], f"{prefix}task")
        tasks = [build(kind, {**values, "task": name}, prefix) for name in names]
    names, pad_state_to = [each.task for each in tasks], tasks[0].pad_state_to
    if len(tasks) == 1 and pad_state_to is None:
        return tasks[0]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"--{prefix}task names {repeated[0]} twice. Name each task once.")
    return TaskSet.of([each.with_settings(pad_state_to=None) for each in tasks], pad_state_to)


def padded_like(env: EnvConfig, recorded: list[EnvConfig]) -> EnvConfig:
    """Return `env` with the padding of those recordings that show its tasks."""
    names = set(env.task_names())
    if not (widths := [each.pad_state_to for each in recorded if each.pad_state_to and names & {*each.task_names()}]):
        return env
    return TaskSet.of([each.first_task() for each in env.each_task()], max(widths)).settled()


def _task_field(kind: type[EnvConfig]) -> tuple[dataclasses.Field, Any]:
    return next((field, hint) for field, hint in fields_of(kind) if field.name == "task")
