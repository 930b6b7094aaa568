"""Everything that a run writes and shows. On all ranks but the main one, it does nothing."""

import dataclasses
import functools
import importlib.metadata
import json
import platform
import shlex
import sys
import time
from typing import IO, Any, Self

from lerobot_like import console, files, pulse
from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.backends.updater import Updater
from lerobot_like.errors import InputError
from lerobot_like.policies.locate import checkpoints_of
from lerobot_like.settings import to_dict
from lerobot_like.training import retention
from lerobot_like.training.background import Background
from lerobot_like.training.checkpoints import Progress, Snapshot, save_checkpoint
from lerobot_like.training.config import TrainConfig
from lerobot_like.training.evaluation import Score
from lerobot_like.training.meter import Totals
from lerobot_like.training.online import Experience
from lerobot_like.training.report.page import write_report
from lerobot_like.training.resolve.resuming import Start
from lerobot_like.training.run_folder import RunFolder
from lerobot_like.training.validation import Validation
from lerobot_like.training.wandb_log import WandbLog
from lerobot_like.training.watch import Diverged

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
        progress: Progress,
        experience: Experience | None,
        start: Start,
    ) -> None:
        self._config, self._run, self._devices, self._updater, self._progress = config, run, devices, updater, progress
        self._experience, self._saved_step, self._writer = experience, progress.step, Background()
        self._wandb: WandbLog | None = None
        self._lock: IO[str] | None = None
        self._wandb_run_id = progress.wandb_run_id
        self._device_names = [name for names in devices.gather(devices.describe()) for name in names]
        devices.on_main(lambda: self._open(start))

    def log(self, step: int, metrics: dict[str, Any], validation: Validation | None) -> None:
        if self._experience:
            metrics = metrics | self._experience.take_metrics()
        if not self._devices.is_main:
            return
        self._writer.check()
        if validation:
            metrics = metrics | validation.metrics
            self._run.write_predictions({"step": step, **validation.predictions})
        with self._run.writing(self._run.metrics), self._run.metrics.open("a") as file:
            file.write(json.dumps({"step": step, **metrics}) + "\n")
        shown = "  ".join(f"{name} {value:.4g}" for name, value in metrics.items() if value is not None)
        console.say(f"step {step}  {shown}")
        if self._wandb:
            self._wandb.log(step, "train", metrics, [])

    def save(self, step: int, unlogged_totals: Totals) -> None:
        """Returns once it has a copy, and writes that in the background. Saving a step again does nothing."""
        if step == self._saved_step:
            return
        self._saved_step, started, is_main = step, time.perf_counter(), self._devices.is_main
        with pulse.doing("saving", pulse.Life.SHARED_WORK):
            self._writer.wait()  # So that at most one copy is in memory.
            weights, state = self._updater.weights(is_main), self._updater.state(is_main)
        if is_main:
            now: Any = {"step": step, "steps": self._config.steps, "world_size": self._devices.world_size}
            totals = {name: list(total) for name, total in unlogged_totals.items()}
            progress = dataclasses.replace(
                self._progress, **now, wandb_run_id=self._wandb_run_id, unlogged_totals=totals
            )
            snapshot = Snapshot(progress, weights, state, self._experience.state() if self._experience else {})
            self._writer.add(functools.partial(self._write, snapshot, time.perf_counter() - started))

    def finish_saving(self, step: int) -> None:
        """If this step is being saved, wait until it is whole: what comes next may crash any rank."""
        if step == self._saved_step:
            with pulse.doing("saving", pulse.Life.WORK):
                self._writer.wait()
            self._devices.barrier()

    def log_score(self, step: int, score: Score) -> None:
        if not self._devices.is_main:
            return
        folder = self._run.evaluation(step)
        with self._run.writing(folder), files.whole_folder(folder) as partial:
            videos = score.write(partial)
        console.say(f"step {step}  {score.summary()}; see {folder}")
        self._writer.add(lambda: retention.prune(self._run, self._config))
        self._writer.add(self._write_report)
        if self._wandb:
            overall = score.overall()
            for name in [name.removesuffix("_ci95") for name in overall if name.endswith("_ci95")]:
                overall[f"{name}_low"], overall[f"{name}_high"] = overall.pop(f"{name}_ci95")
            self._wandb.log(step, "eval", overall, [folder / video for video in videos])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        try:
            if self._devices.is_main and kind in (None, Diverged):
                self._writer.add(self._write_report)
            with pulse.doing("saving", pulse.Life.WORK):
                self._writer.wait()
        finally:
            if self._wandb:
                self._wandb.finish(failed=kind is not None)
            if self._lock:
                self._lock.close()
        if kind in (None, Diverged):
            self._devices.barrier()  # No rank may end, and so end the job, before the last checkpoint is whole.

    def _write(self, snapshot: Snapshot, paused_s: float) -> None:
        step = snapshot.progress.step
        with pulse.patiently():
            save_checkpoint(self._run, self._config, snapshot)
        console.say(f"step {step}  saved {self._run.checkpoint(step)}; training waited {paused_s:.2f} s for it")
        retention.prune(self._run, self._config)

    def _write_report(self) -> None:
        try:
            write_report([self._run.root], self._run.report)
        except (InputError, OSError) as error:  # It only shows what the other files hold, and is not worth a run.
            console.warn(f"{self._run.report} was not written: {error}")

    def _open(self, start: Start) -> None:
        self._lock = self._run.lock()
        self._run.check_usable(start.in_place)  # Once more: another run may have come and gone during the set-up.
        if set(checkpoints_of(self._run.root)) - set(start.seen):
            raise InputError(f"another run has saved in {self._run.root} since this one began. Start this one again.")
        # run.json knows the id even if the run was killed before its first checkpoint.
        self._wandb_run_id = self._run.read_info().get("wandb_run_id") or self._wandb_run_id
        if self._config.wandb.enable:
            self._wandb = WandbLog(self._config, self._run.root, self._wandb_run_id)
            self._wandb_run_id = self._wandb.run_id
        self._run.rewind_to(self._progress.step)
        retention.prune(self._run, self._config)
        self._run.write_info(
            {
                "backend": self._devices.backend,
                "backend_options": self._devices.config.own_options(),
                "world_size": self._devices.world_size,
                "state_bytes_per_rank": self._updater.state_bytes(),
                "devices": self._device_names,
                "precision": self._config.precision,
                "started_after_step": self._progress.step,
                "wandb_run_id": self._wandb_run_id,
                "versions": _versions(),
                "command": shlex.join(sys.orig_argv),
                "config": to_dict(self._config),
            }
        )


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        for installed in importlib.metadata.distributions(name=package):
            versions.setdefault(package, installed.version)
    return versions
