"""What an evaluation has scored: the "policy" of eval_info.json. Imports no torch."""

from pathlib import Path
from typing import Any

from lerobot_like.policies.config import TRANSIENT_FIELDS, PolicyConfig
from lerobot_like.runs.folder import PROGRESS_FILE, STATE_FOLDER
from lerobot_like.utils import files
from lerobot_like.utils.settings import to_dict

_STEP_FILES = (PROGRESS_FILE, "training_step.json")  # Ours, and LeRobot's.


def describe_policy(config: PolicyConfig, folder: Path | None, step: int | None = None) -> dict[str, Any]:
    """`folder` is None for weights that were not saved. The step is by default that of its checkpoint, if known."""
    if folder and step is None:
        step = _step_of(folder.resolve().parent)
    left_out = (*TRANSIENT_FIELDS, "step")
    settings = {name: value for name, value in to_dict(config).items() if name not in left_out}
    return {"path": str(folder.resolve()) if folder else None, "step": step, **settings}


def _step_of(checkpoint: Path) -> int | None:
    if checkpoint.name.isdecimal() and checkpoint.parent.name == "checkpoints":
        return int(checkpoint.name)
    for path in (checkpoint / STATE_FOLDER / name for name in _STEP_FILES):  # A copy may have any name.
        if path.is_file() and isinstance(step := files.read_json(path).get("step"), int):
            return step
    return None
