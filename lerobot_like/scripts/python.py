"""The commands as Python functions. Keyword arguments are the flags, with a group as a dict."""

import importlib
import json
import os
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lerobot_like import files, pulse
from lerobot_like.backends import launch
from lerobot_like.errors import InputError, RunError, Stopped
from lerobot_like.scripts.flags import parse_flags
from lerobot_like.settings import user_path
from lerobot_like.training.run_folder import EVAL_FILE

Place = str | os.PathLike


def train(output_dir: Place, **flags: Any) -> Path:
    """Returns the run's folder, which `load_policy`, `evaluate` and `export` take."""
    return _call("train", output_dir, flags)


def evaluate(policy_path: Place, output_dir: Place, **flags: Any) -> dict[str, Any]:
    """Returns what eval_info.json holds."""
    flags["policy"] = {**flags.get("policy", {}), "path": policy_path}
    return files.read_json(_call("eval", output_dir, flags) / EVAL_FILE)


def export(policy_path: Place, output_dir: Place, **flags: Any) -> Path:
    """Returns the folder, which LeRobot loads."""
    flags["policy"] = {**flags.get("policy", {}), "path": policy_path}
    return _call("export", output_dir, flags)


def _call(verb: str, output_dir: Place, flags: dict[str, Any]) -> Path:
    if verb != "export" and threading.current_thread() is not threading.main_thread():
        raise InputError(f"`{verb}` handles signals, so it has to be called in the main thread.")
    arguments = list(_arguments({**flags, "output_dir": output_dir}, ""))
    module = importlib.import_module(f"lerobot_like.scripts.{verb}")
    job = module.prepare(parse_flags(arguments))
    pulse.reset()
    try:
        if job.n_processes == 1 or launch.launched_world():
            job.work()
        elif status := launch.run_ranks(["-m", module.__name__, *arguments], job.n_processes):
            if status > 128:
                raise SystemExit(status)
            raise (InputError if status == 2 else RunError)(f"`{verb}` ended with status {status}, as it has said.")
    except Stopped as stop:
        raise SystemExit(stop.exit_status) from None
    return user_path(output_dir)


def _arguments(flags: Mapping[str, Any], prefix: str) -> Iterator[str]:
    for name, value in flags.items():
        if isinstance(value, Mapping) and value and not any("." in key for key in value):
            yield from _arguments(value, f"{prefix}{name}.")
        else:
            text = os.fspath(value) if isinstance(value, str | os.PathLike) else json.dumps(value, default=_plain)
            yield f"--{prefix}{name}={text}"


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # NumPy's and torch's.
        return value.tolist()
    if isinstance(value, range | set):
        return sorted(value)
    raise InputError(f"{value!r} cannot be a flag's value. Give numbers, text, paths, lists and dicts.")
