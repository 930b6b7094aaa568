"""Finding a saved policy and reading its config, without importing torch."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lerobot_like import checksums, console, hub
from lerobot_like.errors import InputError
from lerobot_like.files import read_json, read_versioned
from lerobot_like.policies.lerobot import config as lerobot_config
from lerobot_like.settings import user_path

FORMAT_VERSION = 1
POLICY_FOLDER = "pretrained_model"
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"

_LEROBOT_EMA_FOLDER = "pretrained_model_ema"  # Beside the raw weights, in runs that keep an average.


def checkpoints_of(run: Path) -> list[Path]:
    """Oldest first. A checkpoint gets its number for a name only once it is whole."""
    numbered = [path for path in run.glob("checkpoints/*") if path.name.isdecimal() and path.is_dir()]
    return sorted(numbered, key=lambda path: int(path.name))


def newest_whole(run: Path, only: str | None = None, required: Sequence[str] = ()) -> Path | None:
    """The newest checkpoint whose files, or the `only` one, match their checksums."""
    for checkpoint in reversed(checkpoints_of(run)):
        absent = (f"{checkpoint / name} is missing" for name in required if not (checkpoint / name).exists())
        if not (damage := next(absent, None) or checksums.damage(checkpoint, only)):
            return checkpoint
        console.warn(f"the checkpoint {checkpoint.name} is damaged, and is passed over: {damage}.")
    return None


def check_weights(folder: Path) -> None:
    if damage := checksums.damage(folder.parent, only=f"{folder.name}/{WEIGHTS_FILE}"):
        raise InputError(f"{damage}. Use another checkpoint, or if you changed it, remove its {checksums.FILE}.")


def find_policy(path: str | os.PathLike) -> Path:
    """The `pretrained_model` folder that `path` means: itself, a checkpoint's, a run's newest or the hub's."""
    path = user_path(path)
    if not path.exists() and hub.is_repo_id(str(path)):
        path = hub.download(str(path), "model", wanted=["*.json", "*.safetensors"], unwanted=["*/*"])
    for holder in path, *filter(None, [newest_whole(path, only=f"{POLICY_FOLDER}/{WEIGHTS_FILE}")]):
        for folder in holder, holder / _LEROBOT_EMA_FOLDER, holder / POLICY_FOLDER:
            if (folder / CONFIG_FILE).is_file():
                return folder.resolve()
    found = "holds no saved policy" if path.exists() else "does not exist"
    raise InputError(f"{path} {found}. Give a run's folder, a checkpoint, a {POLICY_FOLDER} folder or a hub id.")


def is_lerobots(folder: Path) -> bool:
    return "format_version" not in read_json(folder / CONFIG_FILE)


def read_policy_settings(folder: Path) -> dict[str, Any]:
    if is_lerobots(folder):
        return lerobot_config.read_settings(folder, CONFIG_FILE)
    return read_versioned(folder / CONFIG_FILE, FORMAT_VERSION)
