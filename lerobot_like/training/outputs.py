"""Opening a run's folder and loggers, and uploading its policy. This turns the config into plain values for runs/."""

import shlex
import sys
from contextlib import ExitStack
from typing import IO, Any

from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.backends.updater import Updater
from lerobot_like.config.resume import Start
from lerobot_like.config.train import TrainConfig
from lerobot_like.errors import InputError
from lerobot_like.policies.locate import checkpoints_of
from lerobot_like.runs import publish
from lerobot_like.runs.folder import RunFolder, package_versions
from lerobot_like.runs.loggers.base import Logger, RunInfo
from lerobot_like.runs.loggers.console import ConsoleLogger
from lerobot_like.runs.loggers.jsonl import JsonlLogger
from lerobot_like.runs.loggers.report import ReportLogger
from lerobot_like.runtime.elastic import elastic_job
from lerobot_like.training.checkpointer import Checkpointer
from lerobot_like.utils.settings import to_dict


def describe_hardware(devices: DeviceEnv, updater: Updater) -> dict[str, Any]:
    """Return what run.json says of the backend and the devices. Call it on every rank."""
    return {
        "backend": devices.backend,
        "backend_options": devices.config.own_options(),
        "world_size": devices.world_size,
        "state_bytes_per_rank": updater.state_bytes(),
        "devices": [name for names in devices.gather(devices.describe()) for name in names],
    }


def claim_folder(run: RunFolder, start: Start) -> IO[str]:
    """Lock the folder until the returned file is closed. Another run may have used it during the set-up."""
    with ExitStack() as on_failure:
        lock = on_failure.enter_context(run.lock(str(elastic_job() or "")))
        run.check_usable(may_hold_run=start.in_place)
        if set(checkpoints_of(run.root)) - set(start.existing_checkpoints):
            raise InputError(f"another run has saved in {run.root} since this one began. Start this one again.")
        on_failure.pop_all()
    return lock


def open_loggers(
    stack: ExitStack, run: RunFolder, config: TrainConfig, checkpointer: Checkpointer, hardware: dict[str, Any]
) -> list[Logger]:
    """Open the loggers on `stack`, and only then rewind the folder: a logger may still refuse to start."""
    step = checkpointer.saved_step
    # run.json has the id even if the run was killed before its first checkpoint.
    run_id = run.read_info().get("wandb_run_id") or checkpointer.wandb_run_id
    info = RunInfo(run.root, config.job_name, to_dict(config), step, run_id)
    optional = [stack.enter_context(group.make(info)) for group in config.enabled_loggers()]
    loggers = [JsonlLogger(run), ConsoleLogger(), stack.enter_context(ReportLogger(run)), *optional]
    checkpointer.wandb_run_id = next((logger.run_id for logger in loggers if logger.run_id), run_id)

    run.rewind_to(step)
    checkpointer.prune()
    run.write_info(
        {
            **hardware,
            "precision": config.precision,
            "started_after_step": step,
            "wandb_run_id": checkpointer.wandb_run_id,
            "versions": package_versions(),
            "command": shlex.join(sys.orig_argv),
            "config": info.settings,
        }
    )
    return loggers


def upload_policy(run: RunFolder, config: TrainConfig) -> None:
    named = config.dataset.repo_id or []
    datasets = [named] if isinstance(named, str) else named
    evaluation = run.read_evaluation(config.steps)
    card = publish.model_card(config.policy, config.steps, config.batch_size, datasets, evaluation)
    publish.upload(config.policy, run.checkpoint(config.steps), card)
