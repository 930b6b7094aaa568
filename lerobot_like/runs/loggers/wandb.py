"""Weights & Biases. Once the user is logged in, nothing that goes wrong with it stops or delays a run."""

import logging
import secrets
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from lerobot_like.errors import InputError, first_line
from lerobot_like.runs.loggers.base import EvalRecord, Logger, LoggerConfig, RunInfo
from lerobot_like.utils import heartbeat
from lerobot_like.utils.console import log
from lerobot_like.utils.heartbeat import Liveness
from lerobot_like.utils.settings import setting

_TIMEOUT_S = 15  # For its server, at the start and at the end.
_STEP_KEY = "global_step"


@dataclass(frozen=True)
class WandbConfig(LoggerConfig):
    """Weights & Biases."""

    EXTRA: ClassVar[str] = "wandb"

    enable: bool = setting(False, "Send the config, curves and videos to Weights & Biases.")
    project: str = setting("lerobot_like", "The wandb project.")
    entity: str | None = setting(None, "The wandb user or team.")
    mode: Literal["online", "offline", "disabled"] | None = setting(None, "By default wandb's own setting.")
    notes: str | None = setting(None, "A description of the run.")

    def make(self, run: RunInfo) -> Logger:
        return WandbLogger(self, run)


class WandbLogger(Logger):
    """wandb drops a row whose own step is not past its last, as are those that a killed run logs again.

    So the charts use `global_step`, and wandb's step equals it only where that is still free.
    """

    def __init__(self, config: WandbConfig, run: RunInfo) -> None:
        self.run_id = run.run_id or secrets.token_hex(6)
        self._run: Any = None
        self._last_step: int | None = None  # The training step that this part logged last.
        self._last_row = -1  # wandb's step for it.
        self._last_row_file = run.folder / "wandb" / "last_step"  # Offline, wandb does not know of the earlier parts.
        with suppress(OSError, ValueError):
            self._last_row = int(self._last_row_file.read_text())
        with heartbeat.activity("starting wandb", Liveness.ALWAYS):
            for mode in config.mode, "offline":
                if self._run is None:
                    self._start(config, run, mode)

    def log_metrics(self, step: int, metrics: Mapping[str, float | None]) -> None:
        self._log(step, "train", metrics, videos=[])

    def log_evaluation(self, step: int, evaluation: EvalRecord) -> None:
        self._log(step, "eval", evaluation.scalars, evaluation.videos)

    def close(self, error: BaseException | None) -> None:
        try:
            with heartbeat.activity("finishing wandb", Liveness.ALWAYS):
                if self._run is not None:
                    self._run.finish(exit_code=int(error is not None))
        except Exception as failure:
            log.warning(f"wandb did not get everything ({first_line(failure)}). Send the rest with `wandb sync`.")
            self._tear_down()

    def _log(self, step: int, section: str, scalars: Mapping[str, float | None], videos: Sequence[Path]) -> None:
        import wandb

        if self._run is None:
            return
        try:
            row: dict[str, Any] = {f"{section}/{name}": value for name, value in scalars.items()}
            for index, video in enumerate(videos):
                row[f"{section}/video_{index}" if index else f"{section}/video"] = wandb.Video(str(video), format="mp4")
            self._send(row | {_STEP_KEY: step}, step)
        except Exception as error:  # Its own process may have died, or its disk may be full.
            log.warning(f"wandb has failed ({first_line(error)}), and gets no more metrics. metrics.jsonl still does.")
            self._tear_down()

    def _send(self, row: dict[str, Any], step: int) -> None:
        if step != self._last_step:
            self._last_row = max(step, self._last_row + 1)
        self._run.log(row, step=self._last_row)
        # Only after a first row does wandb tell how far its server has got. If that is further, it has dropped the row.
        if self._last_step is None and (next_row := self._run.step) > self._last_row:
            self._last_row = next_row
            self._run.log(row, step=next_row)
        self._last_step = step
        with suppress(OSError):  # A disabled run has no folder.
            self._last_row_file.write_text(str(self._last_row))

    def _tear_down(self) -> None:
        """Without this, wandb would try its process again at exit, with a traceback."""
        import wandb

        def tear_down() -> None:
            with suppress(Exception):
                wandb.teardown()

        self._run = None
        thread = threading.Thread(target=tear_down, daemon=True)
        with heartbeat.activity("stopping wandb", Liveness.ALWAYS):
            thread.start()
            thread.join(_TIMEOUT_S)  # It may be waiting for its server. Its process ends with ours.

    def _start(self, config: WandbConfig, run: RunInfo, mode: Any) -> None:
        import wandb

        logging.getLogger("wandb").propagate = False
        timeouts: Any = {"init_timeout": _TIMEOUT_S, "finish_timeout": _TIMEOUT_S, "finish_timeout_raises": True}
        try:
            self._run = wandb.init(
                id=self.run_id,
                resume="allow" if run.run_id else None,
                project=config.project,
                entity=config.entity,
                mode=mode,
                notes=config.notes,
                name=run.name,
                job_type="train",
                dir=run.folder,
                config=run.settings,
                allow_val_change=True,  # A resumed run may have more steps or processes.
                settings=wandb.Settings(silent=True, console="off", **timeouts),
            )
            for section in "train", "eval":
                self._run.define_metric(f"{section}/*", step_metric=_STEP_KEY)
        except wandb.errors.UsageError as error:
            raise InputError(
                f"wandb cannot start: {first_line(error)}. Run `wandb login`, or use --wandb.mode=offline."
            ) from error
        except Exception as error:
            instead = "The run continues without it" if mode == "offline" else "It logs offline, for `wandb sync`"
            log.warning(f"wandb cannot start ({first_line(error)}). {instead}.")
            self._tear_down()
        else:
            log.info(f"wandb run {self.run_id}: {self._run.dir if self._run.offline else self._run.url}")
