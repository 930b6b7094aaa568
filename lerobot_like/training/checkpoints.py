"""A checkpoint: the unwrapped policy, and all else that the next step depends on."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from lerobot_like import checksums, files
from lerobot_like.datasets.signature import Signature
from lerobot_like.errors import RunError
from lerobot_like.features import Batch
from lerobot_like.policies.locate import POLICY_FOLDER
from lerobot_like.policies.storage import save_policy
from lerobot_like.settings import build, to_dict
from lerobot_like.tensors import read_tensors, write_tensors
from lerobot_like.training.config import TrainConfig
from lerobot_like.training.run_folder import FORMAT_VERSION, STATE_FOLDER, TRAIN_CONFIG_FILE, RunFolder

_PROGRESS_FILE = "progress.json"
_UPDATER_FILE = "updater.safetensors"
_REPLAY_FILE = "replay.safetensors"


@dataclass
class Progress:
    step: int
    steps: int  # Of the whole run, as then planned.
    world_size: int
    dataset_fingerprint: str | None
    wandb_run_id: str | None
    unlogged_totals: dict[str, list[float]]
    stream_layout: list[int] | None = None  # Ranks, workers and buffer size: with the step, they give its position.
    dataset_signature: Signature | None = None


@dataclass
class Snapshot:
    """A copy on the CPU, which later steps do not touch."""

    progress: Progress
    weights: Batch
    state: Batch
    replay: Batch


def save_checkpoint(run: RunFolder, config: TrainConfig, snapshot: Snapshot) -> None:
    """It empties `snapshot` as it goes, since training needs the memory."""
    step, versioned = snapshot.progress.step, {"format_version": FORMAT_VERSION}
    # A finite gradient can still overflow a weight or a moment, which the loss shows only a step later.
    for name in _not_finite(snapshot.weights | snapshot.state):
        raise RunError(f"{name} was not finite after step {step}, so that was not saved. Try a lower --optimizer.lr.")
    with run.writing(run.checkpoint(step)), files.whole_folder(run.checkpoint(step)) as folder:
        (folder / STATE_FOLDER).mkdir()
        write_tensors(folder / STATE_FOLDER / _UPDATER_FILE, snapshot.state)
        if snapshot.replay:
            write_tensors(folder / STATE_FOLDER / _REPLAY_FILE, snapshot.replay)
        snapshot.state.clear()
        save_policy(folder / POLICY_FOLDER, config.policy, snapshot.weights)
        snapshot.weights.clear()
        settings = to_dict(dataclasses.replace(config, resume=False, profile=False))
        settings["policy"]["push_to_hub"] = False  # Whoever uses this file has not asked for an upload.
        files.write_json(folder / POLICY_FOLDER / TRAIN_CONFIG_FILE, versioned | settings)
        files.write_json(folder / STATE_FOLDER / _PROGRESS_FILE, versioned | to_dict(snapshot.progress))
        checksums.write(folder)
        files.flush(run.metrics)  # A resumed run will not log these steps again.
    run.link_last()


def _not_finite(tensors: Batch) -> Iterator[str]:
    """With NumPy, since torch would start a second set of threads beside those that train."""
    for name, tensor in tensors.items():
        if tensor.dtype == torch.float32 and not np.isfinite(tensor.numpy()).all():
            yield name


def read_progress(checkpoint: Path) -> Progress:
    path = checkpoint / STATE_FOLDER / _PROGRESS_FILE
    return build(Progress, files.read_versioned(path, FORMAT_VERSION), f"{path}:")


def read_updater_state(checkpoint: Path) -> Batch:
    return read_tensors(checkpoint / STATE_FOLDER / _UPDATER_FILE)


def read_replay(checkpoint: Path) -> Batch:
    return read_tensors(checkpoint / STATE_FOLDER / _REPLAY_FILE)
