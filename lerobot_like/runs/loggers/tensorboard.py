"""TensorBoard's event files, under the same tags as wandb's."""

import json
import textwrap
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar

from lerobot_like.errors import first_line
from lerobot_like.runs.loggers.base import EvalRecord, Logger, LoggerConfig, RunInfo
from lerobot_like.utils.console import log
from lerobot_like.utils.settings import setting


@dataclass(frozen=True)
class TensorBoardConfig(LoggerConfig):
    """TensorBoard."""

    EXTRA: ClassVar[str] = "tensorboard"

    enable: bool = setting(False, "Write the config and the curves to tensorboard/ in the run's folder.")

    def make(self, run: RunInfo) -> Logger:
        return TensorBoardLogger(run)


class TensorBoardLogger(Logger):
    def __init__(self, run: RunInfo) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # TensorBoard drops what earlier attempts logged from `purge_step` on, as metrics.jsonl does on a resume.
        self._writer = SummaryWriter(str(run.folder / "tensorboard"), purge_step=run.started_after_step + 1)
        self._has_failed = False
        as_code_block = textwrap.indent(json.dumps(run.settings, indent=2), "    ")  # Text is shown as Markdown.
        self._writer.add_text("config", as_code_block, run.started_after_step)

    def log_metrics(self, step: int, metrics: Mapping[str, float | None]) -> None:
        self._add_scalars(step, "train", metrics)

    def log_evaluation(self, step: int, evaluation: EvalRecord) -> None:
        self._add_scalars(step, "eval", evaluation.scalars)

    def close(self, error: BaseException | None) -> None:
        with suppress(OSError):  # Every scalar has been flushed, or else the user has been warned.
            self._writer.close()

    def _add_scalars(self, step: int, section: str, scalars: Mapping[str, float | None]) -> None:
        if self._has_failed:
            return
        try:
            for name, value in scalars.items():
                if value is not None:
                    self._writer.add_scalar(f"{section}/{name}", value, step)
            self._writer.flush()  # Or a kill would lose steps that a resumed run does not repeat.
        except OSError as error:
            self._has_failed = True
            log.warning(f"TensorBoard's events cannot be written ({first_line(error)}). metrics.jsonl still is.")
