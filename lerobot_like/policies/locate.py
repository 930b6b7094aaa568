"""Finding a saved policy and reading its config, without importing torch."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lerobot_like.errors import InputError
from lerobot_like.policies.config import CONFIG_FILE, WEIGHTS_FILE
from lerobot_like.policies.lerobot import config as lerobot_config
from lerobot_like.utils import checksums, hub
from lerobot_like.utils.console import log
from lerobot_like.utils.files import read_json, read_versioned
from lerobot_like.utils.settings import user_path

FORMAT_VERSION = 1
POLICY_FOLDER = "pretrained_model"

_LEROBOT_EMA_FOLDER = "pretrained_model_ema"  # LeRobot saves its EMA weights here, beside the raw ones.


def checkpoints_of(run: Path) -> list[Path]:
    """Return a run's checkpoints, oldest first. One that is still being written does not have a numeric name yet."""
    numbered = [path for path in run.glob("checkpoints/*") if path.name.isdecimal() and path.is_dir()]
    return sorted(numbered, key=lambda path: int(path.name))


def newest_valid(run: Path, only: str | None = None, required: Sequence[str] = ()) -> Path | None:
    """Return the newest checkpoint that has the `required` files and matches its checksums, or that of `only`."""
    for checkpoint in reversed(checkpoints_of(run)):
        missing = [checkpoint / name for name in required if not (checkpoint / name).exists()]
        damage = f"{missing[0]} is missing" if missing else checksums.damage(checkpoint, only)
        if not damage:
            return checkpoint
        log.warning(f"the checkpoint {checkpoint.name} is damaged, and is skipped: {damage}.")
    return None


def check_weights(folder: Path) -> None:
    if damage := checksums.damage(folder.parent, only=f"{folder.name}/{WEIGHTS_FILE}"):
        raise InputError(f"{damage}. Use another checkpoint, or if you changed it, remove its {checksums.FILE}.")


def find_policy(path: str | os.PathLike) -> Path:
    """Return the `pretrained_model` folder for `path`: such a folder, a checkpoint, a run or a hub id."""
    path = user_path(path)
    if not path.exists() and hub.is_repo_id(str(path)):
        path = hub.download(str(path), "model", wanted=["*.json", "*.safetensors"], unwanted=["*/*"])
    parents = [path]
    if checkpoint := newest_valid(path, only=f"{POLICY_FOLDER}/{WEIGHTS_FILE}"):
        parents.append(checkpoint)
    for parent in parents:
        for folder in parent, parent / _LEROBOT_EMA_FOLDER, parent / POLICY_FOLDER:
            if (folder / CONFIG_FILE).is_file():
                return folder.resolve()
    if path.name == "policy.onnx" or (path / "policy.onnx").exists():
        raise InputError(
            f"{path} is an ONNX export, which holds no torch policy. Give the run that it came from. To score the "
            "export, `serve` it and use `eval --policy.url`."
        )
    found = "holds no saved policy" if path.exists() else "does not exist"
    raise InputError(f"{path} {found}. Give a run's folder, a checkpoint, a {POLICY_FOLDER} folder or a hub id.")


def is_lerobot_checkpoint(folder: Path) -> bool:
    return "format_version" not in read_json(folder / CONFIG_FILE)


def read_policy_settings(folder: Path) -> dict[str, Any]:
    if is_lerobot_checkpoint(folder):
        return lerobot_config.read_settings(folder)
    return read_versioned(folder / CONFIG_FILE, FORMAT_VERSION)
