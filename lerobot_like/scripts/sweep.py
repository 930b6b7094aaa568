"""`lerobot-like sweep`: train a grid of settings, and compare the runs."""

import dataclasses
import sys
from typing import Any

from lerobot_like.comparison.command import check_output_dir
from lerobot_like.errors import InputError, nearest
from lerobot_like.runs.folder import default_output_dir
from lerobot_like.runtime import srun
from lerobot_like.scripts.common.command import SOURCES_WITH_PRESET, Job, run_command, world_size
from lerobot_like.scripts.common.flags import parse_flags
from lerobot_like.scripts.common.help import Usage
from lerobot_like.sweep import grid, plan
from lerobot_like.sweep.command import sweep
from lerobot_like.sweep.config import SweepConfig
from lerobot_like.utils.settings import build

USAGE = Usage(
    flags=[
        "grid='{FLAG: [VALUE,...]}'",
        "output_dir=FOLDER",
        "metric",
        "max_parallel=N",
        "runs_per_gpu",
        "index=N",
        "dry_run",
    ],
    examples={
        "Two learning rates, with three seeds each.": (
            "--preset=quickstart --grid='{seed: [1,2,3], optimizer.lr: [1e-3,3e-3]}' --output_dir=outputs/rates"
        ),
        "Flags that are joined by + change together.": (
            "--preset=quickstart --grid='{policy.chunk_size+policy.n_action_steps: [25,100]}'"
        ),
    },
)
_OWN_FLAGS = [field.name for field in dataclasses.fields(SweepConfig)]


def prepare(flags: dict[str, Any], arguments: list[str]) -> Job:
    own = {name: flags.pop(name) for name in _OWN_FLAGS if name in flags}
    config = build(SweepConfig, own | {"grid": grid.by_dotted_flag(own.get("grid"))})
    if "grid" not in own and (typo := nearest("grid", flags)):
        raise InputError(f"unknown flag --{typo}. Did you mean --grid?")
    if "print_config" in flags:
        raise InputError("a sweep has a config for each run. --dry_run lists the runs, and `train` prints a config.")
    if world_size(1) > 1 or srun.is_one_of_several_tasks():
        raise InputError("a sweep starts its own processes. Run it once, without a launcher; see --index for SLURM.")
    combinations = grid.combinations(config.grid)
    if config.index is not None and (config.index >= len(combinations) or not config.output_dir):
        raise InputError(f"--index takes 0 to {len(combinations) - 1} for this grid, and needs --output_dir.")
    root = config.output_dir or default_output_dir("sweep", "grid")
    check_output_dir(root)
    runs = plan.plan_runs(combinations, _train_arguments(arguments), root, parse_flags)
    shared = plan.result_flags({name: value for name, value in flags.items() if name != "resume"}, combinations[0])
    plan.check_same_flags(root, shared, runs)
    return Job(lambda: sweep(config, root, runs, shared))


def _train_arguments(arguments: list[str]) -> list[str]:
    """Return the arguments without the sweep's own flags and their values."""
    kept, is_own = [], False
    for argument in arguments:
        if argument.startswith("--"):
            is_own = next(iter(parse_flags([argument]))) in _OWN_FLAGS
        if not is_own:
            kept.append(argument)
    return kept


def main(arguments: list[str] | None = None) -> int:
    typed = sys.argv[1:] if arguments is None else arguments
    return run_command("sweep", typed, SweepConfig, SOURCES_WITH_PRESET, lambda flags: prepare(flags, typed), USAGE)


if __name__ == "__main__":
    sys.exit(main())
