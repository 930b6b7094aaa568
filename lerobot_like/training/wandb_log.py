"""Weights & Biases."""

import secrets
from pathlib import Path
from typing import Any

from lerobot_like import console
from lerobot_like.errors import InputError, first_line
from lerobot_like.settings import to_dict
from lerobot_like.training.config import TrainConfig


class WandbLog:
    def __init__(self, config: TrainConfig, folder: Path, run_id: str | None) -> None:
        """With the `run_id` of an earlier run, that run goes on."""
        import wandb

        self.run_id = run_id or secrets.token_hex(6)
        try:
            self._run = wandb.init(
                id=self.run_id,
                resume="allow" if run_id else None,
                project=config.wandb.project,
                entity=config.wandb.entity,
                mode=config.wandb.mode,
                notes=config.wandb.notes,
                name=config.job_name,
                job_type="train",
                dir=folder,
                config=to_dict(config),
                allow_val_change=True,  # A resumed run may have more steps or processes.
                settings=wandb.Settings(silent=True, console="off"),
            )
        except wandb.Error as error:
            raise InputError(
                f"wandb cannot start: {first_line(error)}. Run `wandb login`, or use --wandb.mode=offline."
            ) from error
        console.say(f"wandb run {self.run_id}: {self._run.dir if self._run.offline else self._run.url}")

    def log(self, step: int, section: str, values: dict[str, Any], videos: list[Path]) -> None:
        import wandb

        row = {f"{section}/{name}": value for name, value in values.items()}
        for index, video in enumerate(videos):
            row[f"{section}/video" + (f"_{index}" if index else "")] = wandb.Video(str(video), format="mp4")
        self._run.log(row, step=step)

    def finish(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))
