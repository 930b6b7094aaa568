"""Finding the checkpoint to go on from, and what a resumed run may change. Imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lerobot_like import checksums
from lerobot_like.backends.config import BackendConfig
from lerobot_like.errors import InputError
from lerobot_like.policies.config import PASSING_FIELDS
from lerobot_like.policies.locate import CONFIG_FILE, POLICY_FOLDER, checkpoints_of, newest_whole
from lerobot_like.settings import to_dict
from lerobot_like.training.config import TrainConfig
from lerobot_like.training.resolve.layers import Values, flatten, group_in
from lerobot_like.training.run_folder import STATE_FOLDER, TRAIN_CONFIG_FILE

# What decides the weights, and so cannot change in mid-run, and the exceptions among those.
_RECIPE = (
    "seed",
    "batch_size",
    "policy.",
    "optimizer.",
    "scheduler.",
    "ema.",
    "online.",
    "record.",
    "rename_map.",
    "dataset.resize",
    "dataset.cameras",
    "dataset.eval_split",
    "dataset.streaming",
    "dataset.image_transforms.",
    "dataset.episodes",
    "dataset.use_imagenet_stats",
)
_FREE = (
    *(f"policy.{name}" for name in PASSING_FIELDS),
    "policy.n_action_steps",
    "policy.temporal_ensemble_coeff",
    "policy.num_inference_steps",
    "policy.gradient_checkpointing",
    "policy.compile_model",
    "policy.compile_mode",
)
_DAMAGED = f"If you changed a checkpoint yourself, remove its {checksums.FILE}."


@dataclass(frozen=True)
class Start:
    """Where training starts from."""

    checkpoint: Path | None = None
    in_place: bool = False  # Whether the output folder may already hold this run.
    seen: Sequence[Path] = ()  # The checkpoints that it held when this one was chosen.


def find_start(basics: TrainConfig, config_path: Path | None, names_output_dir: bool) -> tuple[Start, Path | None]:
    """The checkpoint to go on from, and the folder to go on in."""
    output_dir = basics.output_dir
    if not basics.resume:
        return Start(), output_dir
    named = named_checkpoint(config_path)
    if named and not names_output_dir:  # Not the folder in the file, since the run may have moved.
        output_dir = named.parents[1] if named.parent.name == "checkpoints" else None
    seen, is_auto = checkpoints_of(output_dir) if output_dir else [], basics.resume == "auto"
    # The link `last` stands for the newest whole one.
    is_last = named and config_path and config_path.parts[-3:-2] == ("last",) and named.parent.name == "checkpoints"
    if named and not (is_last or (is_auto and seen) or (named / STATE_FOLDER).is_dir()):
        raise InputError(
            f"{named} has no {STATE_FOLDER} to resume from. Use --policy.path to train on from its weights."
        )
    if output_dir is None:
        raise InputError("--resume needs a folder to go on in. Set --output_dir.")
    if not named or (is_auto and seen):
        return Start(_newest(output_dir, may_start_anew=is_auto), True, seen), output_dir
    in_place = is_auto or named.parents[1] == output_dir.resolve()
    if is_last:
        return Start(_newest(named.parents[1], may_start_anew=False), in_place, seen), output_dir
    if damage := checksums.damage(named):
        raise InputError(f"{damage}. {_DAMAGED} Or use --resume=true --output_dir=RUN, to go on from an older one.")
    return Start(named, in_place, seen), output_dir


def named_checkpoint(config_path: Path | None) -> Path | None:
    if config_path and config_path.name == TRAIN_CONFIG_FILE and config_path.resolve().parent.name == POLICY_FOLDER:
        return config_path.resolve().parents[1]
    return None


def is_damaged(train_config: Path) -> bool:
    """Or gone, as --keep_last may have removed it."""
    name = f"{POLICY_FOLDER}/{train_config.name}"
    return not train_config.exists() or checksums.damage(train_config.resolve().parents[1], name) is not None


def _newest(run: Path, may_start_anew: bool) -> Path | None:
    if (newest := newest_whole(run, required=(f"{POLICY_FOLDER}/{CONFIG_FILE}", STATE_FOLDER))) or may_start_anew:
        return newest
    if checkpoints_of(run):
        raise InputError(f"every checkpoint in {run} is damaged. {_DAMAGED} Or start anew with --resume=auto.")
    raise InputError(f"{run} has no checkpoint to resume from. Check --output_dir, or use --resume=auto.")


def carried_over(saved: Values, asked: Values) -> Values:
    """A checkpoint's settings, less those that only made sense for a backend that it now leaves."""
    before, now = group_in(saved, "backend").get("type"), group_in(asked, "backend").get("type")
    if now is None and before == "single":
        now = "auto"  # The same on one process, and allows more.
    if now in (None, before):
        return saved
    backend = {"type": now, "timeout_s": group_in(saved, "backend").get("timeout_s", BackendConfig.timeout_s)}
    return saved | {"backend": backend}


def refuse_another_recipe(saved: TrainConfig, config: TrainConfig) -> None:
    before, now = dict(flatten(to_dict(saved))), dict(flatten(to_dict(config)))
    # Online, the environment and the way of acting make the data.
    recipe, free = (
        ((*_RECIPE, "env."), set(_FREE) - {"policy.n_action_steps"}) if saved.is_online else (_RECIPE, set(_FREE))
    )
    changes = [
        f"--{flag} was {before.get(flag)} and is now {now.get(flag)}"
        for flag in before | now
        if flag.startswith(recipe) and flag not in free and before.get(flag) != now.get(flag)
    ]
    if changes:
        raise InputError(
            f"a resumed run keeps its recipe, but {'; '.join(changes)}. Drop the change, or start a new run from "
            "these weights with --policy.path."
        )
