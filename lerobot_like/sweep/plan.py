"""Checking every combination before any is trained. Imports no torch."""

import dataclasses
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lerobot_like.comparison.groups import is_incidental
from lerobot_like.config.load import resolve_train
from lerobot_like.config.perturbations import check_perturbations
from lerobot_like.config.train import TrainConfig
from lerobot_like.config.validate import check_train
from lerobot_like.errors import InputError
from lerobot_like.policies.locate import checkpoints_of
from lerobot_like.runs.folder import RunFolder
from lerobot_like.sweep.grid import Combination
from lerobot_like.utils import console, files
from lerobot_like.utils.flag_text import as_typed
from lerobot_like.utils.settings import flatten, to_dict

FORMAT_VERSION = 1
_SWEEP_FILE = "sweep.json"

Parser = Callable[[list[str]], dict[str, Any]]


@dataclass(frozen=True)
class PlannedRun:
    folder: Path
    arguments: list[str]  # For `train`.
    config: TrainConfig
    is_done: bool


def plan_runs(combinations: list[Combination], shared: list[str], root: Path, parse: Parser) -> list[PlannedRun]:
    """`shared` holds the `train` arguments of every run. A combination's come after them, and so override them."""
    runs, names = [], dict[str, Combination]()
    for combination in combinations:
        folder = root / combination.name
        resume = "auto" if RunFolder(folder).holds_run() else "false"  # Or --config_path=RUN would resume that run.
        own = [*combination.arguments(), f"--output_dir:={folder}", f"--resume={resume}"]
        arguments = [f"--job_name:={combination.name}", *shared, *own]
        try:
            with console.muted():  # The run's log will have its warnings.
                runs.append(_check(folder, arguments, parse(arguments)))
        except InputError as error:
            raise InputError(f"with {' '.join(combination.arguments())}: {error}") from None
        settings = json.dumps(to_dict(dataclasses.replace(runs[-1].config, output_dir=None, job_name=None)))
        if (twin := names.setdefault(settings, combination)) is not combination:
            first, second = (" ".join(each.arguments()) for each in (twin, combination))
            raise InputError(f"the grid has the same run twice, as {first} and as {second}. Drop one value.")
    return runs


def result_flags(shared: dict[str, Any], combination: Combination) -> dict[str, str]:
    """Return the flags, as typed, that all runs share and that decide their scores."""
    return {
        flag: as_typed(value)
        for flag, value in flatten(shared)
        if not (is_incidental(flag) or flag == "steps" or flag in combination.flags)
    }


def check_same_flags(root: Path, flags: dict[str, str], runs: list[PlannedRun]) -> None:
    """A finished run is not started again, so it would keep the scores of the earlier flags."""
    if not (root / _SWEEP_FILE).is_file() or not any(checkpoints_of(run.folder) for run in runs):
        return
    before = files.read_versioned(root / _SWEEP_FILE, FORMAT_VERSION).get("flags", {})
    for flag in before | flags:
        if before.get(flag) != flags.get(flag):
            raise InputError(
                f"the runs in {root} had --{flag}={before.get(flag, '(not set)')}, and it is now "
                f"{flags.get(flag, 'not set')}. Drop the change, or choose another --output_dir."
            )


def write_flags(root: Path, flags: dict[str, str]) -> None:
    files.write_json(root / _SWEEP_FILE, {"format_version": FORMAT_VERSION, "flags": flags})


def _check(folder: Path, arguments: list[str], flags: dict[str, Any]) -> PlannedRun:
    config, start = resolve_train(flags)
    check_train(config, config.num_processes)
    run = RunFolder(folder)
    run.check_usable(may_hold_run=True)
    if (config.policy.device or "").startswith("cuda:"):
        raise InputError("a sweep chooses each run's GPU. Drop --policy.device, and set CUDA_VISIBLE_DEVICES.")
    if config.policy.push_to_hub:
        raise InputError("a sweep uploads nothing, as its runs would overwrite each other. Drop --policy.push_to_hub.")
    if config.env and config.evaluates and config.eval.perturbed_fields and not config.dataset.is_given:
        policy = config.policy.fitted_to(config.policy.as_seen(config.env.features()), "the environment")
        check_perturbations(config.eval, policy, config.env)
    if start.checkpoint and not checkpoints_of(folder):
        raise InputError(f"{folder} has no checkpoint, so it would resume from {start.checkpoint}. Remove the first.")
    step = int(start.checkpoint.name) if start.checkpoint else 0
    if step > config.steps:
        raise InputError(f"{folder} is already at step {step}, past --steps={config.steps}. Raise it.")
    is_done = step == config.steps and (not config.evaluates or run.evaluation(step).exists())
    return PlannedRun(folder, arguments, config, is_done)
