"""Everything that a run writes and shows. On all ranks but the main one, it does nothing."""

import importlib.metadata
import json
import platform
import shlex
import sys
from typing import IO, Any, Self

from lerobot_like import console, files
from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.backends.updater import Updater
from lerobot_like.training.checkpoints import Progress, save_checkpoint
from lerobot_like.training.config import TrainConfig
from lerobot_like.training.evaluation import Score
from lerobot_like.training.meter import Totals
from lerobot_like.training.online import Experience
from lerobot_like.training.run_folder import RunFolder
from lerobot_like.training.wandb_log import WandbLog

_PACKAGES = (
    *("lerobot_like", "torch", "numpy", "timm", "diffusers", "av", "accelerate", "deepspeed", "torch_xla"),
    *("gymnasium", "gym-aloha", "mujoco", "gym-pusht", "pymunk", "wandb"),
)


class Tracker:
    """Call every method on every rank."""

    def __init__(
        self,
        config: TrainConfig,
        run: RunFolder,
        devices: DeviceEnv,
        updater: Updater,
        start: Progress,
        experience: Experience | None,
    ) -> None:
        self._config, self._run, self._devices, self._updater, self._start = (config, run, devices, updater, start)
        self._experience = experience
        self._wandb: WandbLog | None = None
        self._lock: IO[str] | None = None
        self._wandb_run_id = start.wandb_run_id
        self._device_names = [name for names in devices.gather(devices.describe()) for name in names]
        devices.on_main(self._open)

    def log(self, step: int, metrics: dict[str, Any]) -> None:
        if self._experience:
            metrics = metrics | self._experience.take_metrics()
        if not self._devices.is_main:
            return
        with self._run.metrics.open("a") as file:
            file.write(json.dumps({"step": step, **metrics}) + "\n")
        shown = "  ".join(f"{name} {value:.4g}" for name, value in metrics.items() if value is not None)
        console.say(f"step {step}  {shown}")
        if self._wandb:
            self._wandb.log(step, "train", metrics, [])

    def save(self, step: int, unlogged_totals: Totals) -> None:
        weights, state = self._updater.weights(self._devices.is_main), self._updater.state(self._devices.is_main)
        if self._devices.is_main:
            progress = Progress(
                step,
                self._config.steps,
                self._devices.world_size,
                self._start.dataset_fingerprint,
                self._wandb_run_id,
                unlogged_totals,
                self._start.stream_layout,
            )
            replay = self._experience.state() if self._experience else {}
            save_checkpoint(self._run, self._config, progress, weights, state, replay)
            self._write_info()
            console.say(f"step {step}  saved {self._run.checkpoint(step)}")
        self._devices.barrier()  # No rank may end, and so end the job, before the checkpoint is whole.

    def log_score(self, step: int, score: Score) -> None:
        if not self._devices.is_main:
            return
        folder = self._run.evaluation(step)
        with files.whole_folder(folder) as partial:
            videos = score.write(partial)
        console.say(f"step {step}  {score.summary()}; see {folder}")
        if self._wandb:
            overall = score.overall()
            for name in [name.removesuffix("_ci95") for name in overall if name.endswith("_ci95")]:
                overall[f"{name}_low"], overall[f"{name}_high"] = overall.pop(f"{name}_ci95")
            self._wandb.log(step, "eval", overall, [folder / video for video in videos])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if self._wandb:
            self._wandb.finish(failed=kind is not None)
        if self._lock:
            self._lock.close()

    def _open(self) -> None:
        self._lock = self._run.lock()
        # run.json knows the id even if the run was killed before its first checkpoint.
        self._wandb_run_id = self._run.read_info().get("wandb_run_id") or self._wandb_run_id
        if self._config.wandb.enable:
            self._wandb = WandbLog(self._config, self._run.root, self._wandb_run_id)
            self._wandb_run_id = self._wandb.run_id
        self._run.rewind_to(self._start.step)
        self._write_info()

    def _write_info(self) -> None:
        self._run.write_info(
            {
                "backend": self._devices.backend,
                "backend_options": self._devices.config.own_options(),
                "world_size": self._devices.world_size,
                "state_bytes_per_rank": self._updater.state_bytes(),
                "devices": self._device_names,
                "precision": self._config.precision,
                "started_after_step": self._start.step,
                "wandb_run_id": self._wandb_run_id,
                "versions": _versions(),
                "command": shlex.join(sys.orig_argv),
            }
        )


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        for installed in importlib.metadata.distributions(name=package):
            versions.setdefault(package, installed.version)
    return versions
