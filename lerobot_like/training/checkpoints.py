"""A checkpoint: the unwrapped policy, and all else that the next step depends on."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from lerobot_like import files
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


def save_checkpoint(
    run: RunFolder, config: TrainConfig, progress: Progress, weights: Batch, state: Batch, replay: Batch
) -> None:
    with files.whole_folder(run.checkpoint(progress.step)) as folder:
        save_policy(folder / POLICY_FOLDER, config.policy, weights)
        settings = to_dict(dataclasses.replace(config, resume=False))
        files.write_json(folder / POLICY_FOLDER / TRAIN_CONFIG_FILE, {"format_version": FORMAT_VERSION, **settings})
        (folder / STATE_FOLDER).mkdir()
        files.write_json(
            folder / STATE_FOLDER / _PROGRESS_FILE, {"format_version": FORMAT_VERSION, **to_dict(progress)}
        )
        write_tensors(folder / STATE_FOLDER / _UPDATER_FILE, state)
        if replay:
            write_tensors(folder / STATE_FOLDER / _REPLAY_FILE, replay)
    run.link_last()


def read_progress(checkpoint: Path) -> Progress:
    path = checkpoint / STATE_FOLDER / _PROGRESS_FILE
    return build(Progress, files.read_versioned(path, FORMAT_VERSION), f"{path}:")


def read_updater_state(checkpoint: Path) -> Batch:
    return read_tensors(checkpoint / STATE_FOLDER / _UPDATER_FILE)


def read_replay(checkpoint: Path) -> Batch:
    return read_tensors(checkpoint / STATE_FOLDER / _REPLAY_FILE)
