"""report.html, written in the background after each evaluation, and again at the end."""

from concurrent.futures import Future, ThreadPoolExecutor

from lerobot_like.errors import InputError
from lerobot_like.runs.folder import RunFolder
from lerobot_like.runs.loggers.base import EvalRecord, Logger
from lerobot_like.runs.report.page import write_report
from lerobot_like.runtime.stop import Diverged
from lerobot_like.utils import heartbeat
from lerobot_like.utils.console import log


class ReportLogger(Logger):
    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="report")
        self._queued: Future[None] | None = None

    def log_evaluation(self, step: int, evaluation: EvalRecord) -> None:
        if self._queued:
            self._queued.cancel()  # If it has not started, the next one shows all that it would.
        self._queued = self._executor.submit(self._write)

    def close(self, error: BaseException | None) -> None:
        with heartbeat.activity("writing the report", heartbeat.Liveness.WORK):
            self._executor.shutdown(cancel_futures=error is None)
            if error is None or isinstance(error, Diverged):  # The curves show what led up to a divergence.
                self._write()

    def _write(self) -> None:
        try:
            write_report([self._run], self._run.report)
        except (InputError, OSError) as error:  # It only shows what other files hold, so it is not worth a run.
            log.warning(f"{self._run.report} was not written: {error}")
