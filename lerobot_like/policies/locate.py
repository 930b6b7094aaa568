"""Finding a saved policy and reading its config, without importing torch."""

import os
from pathlib import Path
from typing import Any

from lerobot_like.errors import InputError
from lerobot_like.files import read_json, read_versioned
from lerobot_like.settings import user_path

FORMAT_VERSION = 1
POLICY_FOLDER = "pretrained_model"
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"


def checkpoints_of(run: Path) -> list[Path]:
    """Oldest first. A checkpoint gets its number for a name only once it is whole."""
    numbered = [path for path in run.glob("checkpoints/*") if path.name.isdecimal() and path.is_dir()]
    return sorted(numbered, key=lambda path: int(path.name))


def find_policy(path: str | os.PathLike) -> Path:
    """The `pretrained_model` folder that `path` means: itself, a checkpoint's, or a run's newest."""
    path = user_path(path)
    newest = [checkpoint / POLICY_FOLDER for checkpoint in checkpoints_of(path)[-1:]]
    for folder in path, path / POLICY_FOLDER, *newest:
        if (folder / CONFIG_FILE).is_file():
            return folder.resolve()
    found = "holds no saved policy" if path.exists() else "does not exist"
    raise InputError(f"{path} {found}. Give a run's folder, a checkpoint or a {POLICY_FOLDER} folder on this machine.")


def read_policy_settings(folder: Path) -> dict[str, Any]:
    if "format_version" not in read_json(folder / CONFIG_FILE):
        raise InputError(f"{folder} was not saved by lerobot_like, and LeRobot's own checkpoints cannot be opened.")
    return read_versioned(folder / CONFIG_FILE, FORMAT_VERSION)
