"""What a logger is given, and what it implements."""

import abc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self


@dataclass(frozen=True)
class RunInfo:
    folder: Path
    name: str | None
    settings: dict[str, Any]  # Nested, as in train_config.json.
    started_after_step: int  # Whatever an earlier attempt logged after this step is superseded.
    run_id: str | None  # The id that a logger gave this run before it was resumed.


@dataclass(frozen=True)
class EvalRecord:
    scalars: dict[str, float]
    summary: str
    folder: Path
    videos: list[Path]
    task_summaries: Sequence[str] = ()  # A line for each task, if there are several.


class Logger:
    """Loggers exist on the main process only. Use one as a context manager."""

    run_id: str | None = None  # The run's id in a tracking service. Checkpoints remember it.

    def log_metrics(self, step: int, metrics: Mapping[str, float | None]) -> None:
        pass

    def log_evaluation(self, step: int, evaluation: EvalRecord) -> None:
        pass

    def close(self, error: BaseException | None) -> None:
        """`error` is what ended the run, if it failed."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(error)


class LoggerConfig(abc.ABC):
    """The flags of an optional logger. As a field of the training config, it is found without further wiring."""

    EXTRA: ClassVar[str]  # The name of its flag group, of its extra and of the module that the extra installs.
    enable: bool

    @abc.abstractmethod
    def make(self, run: RunInfo) -> Logger: ...
