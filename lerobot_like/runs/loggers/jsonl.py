"""metrics.jsonl, which the report and --keep_best read."""

import json
from collections.abc import Mapping

from lerobot_like.runs.folder import RunFolder
from lerobot_like.runs.loggers.base import Logger


class JsonlLogger(Logger):
    def __init__(self, run: RunFolder) -> None:
        self._run = run

    def log_metrics(self, step: int, metrics: Mapping[str, float | None]) -> None:
        with self._run.writing(self._run.metrics), self._run.metrics.open("a") as file:
            file.write(json.dumps({"step": step, **metrics}) + "\n")
