"""One line on the console for each log step and each evaluation."""

from collections.abc import Mapping

from lerobot_like.runs.loggers.base import EvalRecord, Logger
from lerobot_like.utils.console import log


class ConsoleLogger(Logger):
    def log_metrics(self, step: int, metrics: Mapping[str, float | None]) -> None:
        values = "  ".join(f"{name} {value:.4g}" for name, value in metrics.items() if value is not None)
        log.info(f"step {step}  {values}")

    def log_evaluation(self, step: int, evaluation: EvalRecord) -> None:
        log.info(f"step {step}  {evaluation.summary}; see {evaluation.folder}")
        for line in evaluation.task_summaries:
            log.info(line)
