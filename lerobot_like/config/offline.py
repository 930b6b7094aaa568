"""The flags of `eval` that apply on a dataset, and those that apply only there. Imports no torch."""

import dataclasses
from pathlib import Path

from lerobot_like.config.commands import EvalCommandConfig
from lerobot_like.config.merge import Values, group_in
from lerobot_like.errors import InputError
from lerobot_like.features import camera_keys
from lerobot_like.utils.flag_text import is_null
from lerobot_like.utils.settings import flatten, to_dict

_STATE_BATCH_SIZE = 64  # Without images, a forward pass costs little more for many episodes than for one.

# Any other flag is refused, so one that is added for the simulator needs no entry here.
_GENERAL = ("seed", "output_dir", "num_processes", "rename_map", "policy", "backend")
_EVAL = ("batch_size", "seed", "seen_seeds", "instruction")
_DATASET = (
    *("root", "repo_id", "revision", "fps", "resize", "streaming", "cache", "single_task"),
    *("episodes", "exclude_episodes", "eval_episodes", "eval_split"),
)
_ALLOWED = (*_GENERAL, *(f"eval.{name}" for name in _EVAL), *(f"dataset.{name}" for name in _DATASET))
_FIXES = {
    "eval.n_episodes": "Choose the episodes with --dataset.episodes=[0-9]",
    "dataset.columns": "The policy remembers how its columns are built, so drop it",
    "dataset.cameras": "The policy reads the cameras that it was trained on, so drop it",
}


def is_asked_for(asked: Values) -> bool:
    is_offline = any(not is_null(group_in(asked, "dataset").get(name)) for name in ("root", "repo_id"))
    if is_offline and not is_null(asked.get("env")):
        raise InputError(
            "--env.* evaluates in a simulator, and --dataset.* against recorded actions. Drop one of the two."
        )
    return is_offline


def checked(config: EvalCommandConfig, asked: Values, flags: Values) -> EvalCommandConfig:
    """Refuse what would be ignored, and fill in the batch size. `flags` is the command line's part of `asked`."""
    defaults = dict(flatten(to_dict(EvalCommandConfig())))
    # A file may list every setting, as --print_config does, so only those that it changes count.
    changed = [flag for flag, value in flatten(to_dict(config)) if value != defaults.get(flag)]
    stated = [*(flag for flag, value in flatten(flags) if not is_null(value)), *changed]
    if not config.dataset.is_given:
        for flag in stated:
            if flag.startswith("dataset."):
                raise InputError(f"--{flag} is for an offline evaluation. Set --dataset.root, or drop it.")
        return config

    for flag in stated:
        if not _starts_with(flag, _ALLOWED) and flag not in ("eval", "dataset"):
            flag = next((name for name in _FIXES if _starts_with(flag, (name,))), flag)
            other = "Drop it" if flag.startswith("dataset.") else "Drop it, or drop the dataset to use a simulator"
            raise InputError(f"--{flag} has no meaning in an evaluation on a dataset. {_FIXES.get(flag, other)}.")
    config.dataset.check_outside(config.output_dir or Path("outputs"))
    if "batch_size" in group_in(asked, "eval") or camera_keys(config.policy.input_features):
        return config
    return dataclasses.replace(config, eval=dataclasses.replace(config.eval, batch_size=_STATE_BATCH_SIZE))


def _starts_with(flag: str, groups: tuple[str, ...]) -> bool:
    return any(f"{flag}.".startswith(f"{group}.") for group in groups)
