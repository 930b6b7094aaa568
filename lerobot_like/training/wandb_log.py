"""Weights & Biases. Nothing that goes wrong with it, once the user is logged in, stops or holds up a run."""

import logging
import secrets
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from lerobot_like import console, pulse
from lerobot_like.errors import InputError, first_line
from lerobot_like.settings import to_dict
from lerobot_like.training.config import TrainConfig

_PATIENCE_S = 15  # For its server: at the start, and at the end.


class WandbLog:
    def __init__(self, config: TrainConfig, folder: Path, run_id: str | None) -> None:
        """With the `run_id` of an earlier run, that run goes on."""
        self.run_id = run_id or secrets.token_hex(6)
        self._run: Any = None
        with pulse.doing("starting wandb", pulse.Life.ALWAYS):
            for mode in config.wandb.mode, "offline":
                if self._run is None:
                    self._start(config, folder, mode, is_resumed=run_id is not None)

    def log(self, step: int, section: str, values: dict[str, Any], videos: list[Path]) -> None:
        import wandb

        if self._run is None:
            return
        try:
            row = {f"{section}/{name}": value for name, value in values.items()}
            for index, video in enumerate(videos):
                row[f"{section}/video" + (f"_{index}" if index else "")] = wandb.Video(str(video), format="mp4")
            self._run.log(row, step=step)
        except Exception as error:  # Its own process may have died, or its disk be full.
            console.warn(f"wandb has failed ({first_line(error)}), and gets no more. metrics.jsonl still does.")
            self._let_go()

    def finish(self, failed: bool) -> None:
        try:
            with pulse.doing("finishing wandb", pulse.Life.ALWAYS):
                if self._run is not None:
                    self._run.finish(exit_code=int(failed))
        except Exception as error:
            console.warn(f"wandb did not get everything ({first_line(error)}). Send the rest with `wandb sync`.")
            self._let_go()

    def _let_go(self) -> None:
        """Or it would try its process again at exit, with a traceback."""
        import wandb

        def tear_down() -> None:
            with suppress(Exception):
                wandb.teardown()

        self._run, thread = None, threading.Thread(target=tear_down, daemon=True)
        with pulse.doing("stopping wandb", pulse.Life.ALWAYS):
            thread.start()
            thread.join(_PATIENCE_S)  # It may be waiting for its server. Its process ends with ours.

    def _start(self, config: TrainConfig, folder: Path, mode: Any, is_resumed: bool) -> None:
        import wandb

        logging.getLogger("wandb").propagate = False
        limits: Any = dict.fromkeys(("init_timeout", "finish_timeout"), _PATIENCE_S) | {"finish_timeout_raises": True}
        try:
            self._run = run = wandb.init(
                id=self.run_id,
                resume="allow" if is_resumed else None,
                project=config.wandb.project,
                entity=config.wandb.entity,
                mode=mode,
                notes=config.wandb.notes,
                name=config.job_name,
                job_type="train",
                dir=folder,
                config=to_dict(config),
                allow_val_change=True,  # A resumed run may have more steps or processes.
                settings=wandb.Settings(silent=True, console="off", **limits),
            )
        except wandb.errors.UsageError as error:
            raise InputError(
                f"wandb cannot start: {first_line(error)}. Run `wandb login`, or use --wandb.mode=offline."
            ) from error
        except Exception as error:
            instead = "The run goes on without it" if mode == "offline" else "It logs offline, for `wandb sync`"
            console.warn(f"wandb cannot start ({first_line(error)}). {instead}.")
            self._let_go()
        else:
            console.say(f"wandb run {self.run_id}: {run.dir if run.offline else run.url}")
