"""The commands as Python functions. Keyword arguments are the flags, with a group as a dict."""

import importlib
import json
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from lerobot_like.datasets import selection
from lerobot_like.errors import InputError, RunError, Stopped
from lerobot_like.runs.folder import EVAL_FILE
from lerobot_like.runtime import launcher, srun
from lerobot_like.scripts.common.flags import parse_flags
from lerobot_like.utils import console, files, heartbeat, process_state
from lerobot_like.utils.flag_text import NULL_WORDS
from lerobot_like.utils.settings import user_path

PathLike = str | os.PathLike

_EPISODE_LISTS = [f"dataset.{name}" for name in selection.LIST_FIELDS]


def train(output_dir: PathLike, **flags: Any) -> Path:
    """Return the run's folder, which `load_policy`, `evaluate` and `export` take."""
    return _call("train", output_dir, flags)


def evaluate(policy_path: PathLike, output_dir: PathLike, **flags: Any) -> dict[str, Any]:
    """Return what eval_info.json holds. `policy_path` may also be a policy server's address."""
    name = "url" if str(policy_path).startswith(("ws://", "wss://")) else "path"
    flags["policy"] = {**flags.get("policy", {}), name: policy_path}
    return files.read_json(_call("eval", output_dir, flags) / EVAL_FILE)


def export(policy_path: PathLike, output_dir: PathLike, **flags: Any) -> Path:
    """Return the folder, which LeRobot loads, or with `format="onnx"` onnxruntime."""
    flags["policy"] = {**flags.get("policy", {}), "path": policy_path}
    return _call("export", output_dir, flags)


@process_state.settings_restored()
def _call(verb: str, output_dir: PathLike, flags: dict[str, Any]) -> Path:
    if verb != "export" and threading.current_thread() is not threading.main_thread():
        raise InputError(f"`{verb}` handles signals, so it has to be called in the main thread.")
    console.reopen_closed_streams()
    arguments = list(_arguments({**flags, "output_dir": output_dir}, ""))
    module = importlib.import_module(f"lerobot_like.scripts.{verb}")
    if verb != "export":
        srun.join_tasks([verb, *arguments])
    job = module.prepare(parse_flags(arguments))
    heartbeat.reset()
    try:
        if job.n_processes == 1 or launcher.launched_world():
            with process_state.all_restored():
                job.work()
        elif status := launcher.run_ranks(["-m", module.__name__, *arguments], job.n_processes):
            if status > 128:
                raise SystemExit(status)
            raise (InputError if status == 2 else RunError)(
                f"`{verb}` ended with status {status}, after printing the cause."
            )
    except Stopped as stop:
        raise SystemExit(stop.exit_status) from None
    return user_path(output_dir)


def _arguments(flags: Mapping[str, Any], prefix: str) -> Iterator[str]:
    for name, value in flags.items():
        if prefix + name in _EPISODE_LISTS and isinstance(value, Iterable) and not isinstance(value, str):
            value = selection.from_python(value)
        if isinstance(value, Mapping) and value and all(str(key).isidentifier() for key in value):
            yield from _arguments(value, f"{prefix}{name}.")
        elif isinstance(value, str) and value.startswith("[") and value.endswith("]") and prefix != "env.kwargs.":
            yield f"--{prefix}{name}={value}"  # A list, written as on the command line.
        elif isinstance(value, str) and value in NULL_WORDS and f"{prefix}{name}".startswith("policy."):
            yield f"--{prefix}{name}={value}"  # No value, as on the command line. Released programs rely on it.
        elif isinstance(value, str | os.PathLike):
            yield f"--{prefix}{name}:={os.fspath(value)}"
        else:
            yield f"--{prefix}{name}={json.dumps(value, default=_to_json)}"


def _to_json(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # NumPy's and torch's.
        return value.tolist()
    if isinstance(value, range | set):
        return sorted(value)
    raise InputError(f"{value!r} cannot be a flag's value. Give numbers, text, paths, lists and dicts.")
