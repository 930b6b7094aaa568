"""Finding the checkpoint to resume from, and what a resumed run may change. Imports no torch."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lerobot_like.config.merge import Values, group_in
from lerobot_like.config.train import TrainConfig
from lerobot_like.config.validate import check_fits_env
from lerobot_like.datasets import selection
from lerobot_like.errors import InputError
from lerobot_like.policies.config import TRANSIENT_FIELDS
from lerobot_like.policies.locate import CONFIG_FILE, POLICY_FOLDER, checkpoints_of, newest_valid
from lerobot_like.runs.folder import STATE_FOLDER, TRAIN_CONFIG_FILE
from lerobot_like.utils import checksums, console
from lerobot_like.utils.console import log
from lerobot_like.utils.settings import flatten, to_dict

# The flags that decide the weights, and so cannot change in mid-run.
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
    "dataset.columns",
    "dataset.eval_split",
    "dataset.weights",
    "dataset.streaming",
    "dataset.image_transforms.",
    "dataset.mirror",
    "dataset.state_noise",
    "dataset.environment_state_noise",
    *(f"dataset.{name}" for name in selection.LIST_FIELDS),
    "dataset.use_imagenet_stats",
)
_TRANSIENT = tuple(f"policy.{name}" for name in TRANSIENT_FIELDS)
# The exceptions among those.
_FREE = (
    *_TRANSIENT,
    "policy.n_action_steps",
    "policy.temporal_ensemble_coeff",
    "policy.num_inference_steps",
    "policy.noise_scale",
    "policy.action_stride",
    "policy.gradient_checkpointing",
    "policy.compile_model",
    "policy.compile_mode",
)
# A flag may change more of these than a preset may, since the user has then asked for it.
_RESULTS = (*_RECIPE, "env", "dataset.", "backend.", "precision", "micro_batch_size")
_PRESET_KEYS_ON_RESUME = ("steps", "log_freq", "save_freq", "eval_freq", "eval")
_MAX_NAMED_FLAGS = 6
_DAMAGED = f"If you changed a checkpoint yourself, remove its {checksums.FILE}."


@dataclass(frozen=True)
class Start:
    """Where training starts from."""

    checkpoint: Path | None = None
    in_place: bool = False  # Whether the output folder may already hold this run.
    existing_checkpoints: Sequence[Path] = ()  # Those that it held when this one was chosen.


def find_start(basics: TrainConfig, config_path: Path | None, names_output_dir: bool) -> tuple[Start, Path | None]:
    """Return the checkpoint to resume from, and the output folder."""
    output_dir = basics.output_dir
    if not basics.resume:
        return Start(), output_dir
    named = named_checkpoint(config_path)
    if named and not names_output_dir:  # Not the folder in the file, since the run may have moved.
        output_dir = named.parents[1] if named.parent.name == "checkpoints" else None
    existing = checkpoints_of(output_dir) if output_dir else []
    is_auto = basics.resume == "auto"
    # The link `last` stands for the newest valid checkpoint.
    is_last = named and config_path and config_path.parts[-3:-2] == ("last",) and named.parent.name == "checkpoints"
    if named and not (is_last or (is_auto and existing) or (named / STATE_FOLDER).is_dir()):
        raise InputError(f"{named} has no {STATE_FOLDER} to resume from. Use --policy.path to fine-tune its weights.")
    if output_dir is None:
        raise InputError("--resume needs the run's folder. Set --output_dir.")
    if not named or (is_auto and existing):
        return Start(_newest(output_dir, may_start_over=is_auto), True, existing), output_dir
    in_place = is_auto or named.parents[1] == output_dir.resolve()
    if is_last:
        return Start(_newest(named.parents[1], may_start_over=False), in_place, existing), output_dir
    if damage := checksums.damage(named):
        raise InputError(f"{damage}. {_DAMAGED} Or use --resume=true --output_dir=RUN, to resume from an older one.")
    return Start(named, in_place, existing), output_dir


def named_checkpoint(config_path: Path | None) -> Path | None:
    if config_path and config_path.name == TRAIN_CONFIG_FILE and config_path.resolve().parent.name == POLICY_FOLDER:
        return config_path.resolve().parents[1]
    return None


def is_damaged(train_config: Path) -> bool:
    """A missing file counts as damaged, since --keep_last may have removed it."""
    name = f"{POLICY_FOLDER}/{train_config.name}"
    return not train_config.exists() or checksums.damage(train_config.resolve().parents[1], name) is not None


def _newest(run: Path, may_start_over: bool) -> Path | None:
    if (newest := newest_valid(run, required=(f"{POLICY_FOLDER}/{CONFIG_FILE}", STATE_FOLDER))) or may_start_over:
        return newest
    if checkpoints_of(run):
        raise InputError(f"every checkpoint in {run} is damaged. {_DAMAGED} Or start from scratch with --resume=auto.")
    raise InputError(f"{run} has no checkpoint to resume from. Check --output_dir, or use --resume=auto.")


def carried_over(saved: Values, asked: Values) -> Values:
    """Return a checkpoint's settings, without the options of a backend that the run is now leaving."""
    before, now = group_in(saved, "backend").get("type"), group_in(asked, "backend").get("type")
    if now is None and before == "single":
        now = "auto"  # The same on one process, and allows more.
    if now in (None, before):
        return saved
    timeouts = {name: value for name, value in group_in(saved, "backend").items() if name.endswith("timeout_s")}
    return saved | {"backend": {"type": now, **timeouts}}


def check_same_recipe(saved: TrainConfig, config: TrainConfig) -> None:
    changes = {flag: values for flag, values in _changes(saved, config).items() if _is_recipe(flag, saved.is_online)}
    if changes:
        listed = "; ".join(f"--{flag} was {before} and is now {now}" for flag, (before, now) in changes.items())
        raise InputError(
            f"a resumed run keeps its recipe, but {listed}. Drop the change, or start a new run from these weights "
            "with --policy.path."
        )


def apply_preset(name: str, preset: Values, build_with: Callable[[Values], TrainConfig]) -> TrainConfig:
    """Return a resumed run's config. `build_with(layer)` puts `layer` over the checkpoint's settings, under the flags.

    A preset may have changed since the run began. Then the checkpoint's recipe wins, and the preset only says how
    far to train and how often to report. It never shortens a run.
    """
    try:
        with console.muted():
            without = build_with({})
    except InputError:  # The flags are valid only together with the preset, or not at all.
        return build_with(preset)
    shortens = "steps" in preset and build_with({"steps": preset["steps"]}).steps < without.steps
    conflicts = _conflicts(without, lambda: build_with(preset))
    if conflicts:
        preset = {key: value for key, value in preset.items() if key in _PRESET_KEYS_ON_RESUME}
    if shortens:
        preset = {key: value for key, value in preset.items() if key != "steps"}
        conflicts.append("--steps")
    if conflicts:
        log.warning(f"the preset {name} differs from this run in {', '.join(conflicts)}; the checkpoint's recipe wins.")
    return build_with(preset)


def _conflicts(without: TrainConfig, build_with_preset: Callable[[], TrainConfig]) -> list[str]:
    """Return the flags through which a preset would change a run's results."""
    try:
        with console.muted():
            config = build_with_preset()
        if config.env and not without.env:  # Adding evaluations changes no weight, if the policy fits.
            check_fits_env(config.policy, config.env)
            config = dataclasses.replace(config, env=None)
    except InputError:
        return ["its policy or environment"]
    flags = [flag for flag in _changes(without, config) if flag.startswith(_RESULTS) and flag not in _TRANSIENT]
    named = [f"--{flag}" for flag in flags[:_MAX_NAMED_FLAGS]]
    return [*named, "and more"] if len(flags) > len(named) else named


def _changes(before: TrainConfig, now: TrainConfig) -> dict[str, tuple[Any, Any]]:
    old, new = _comparable(before), _comparable(now)
    return {flag: (old.get(flag), new.get(flag)) for flag in old | new if old.get(flag) != new.get(flag)}


def _comparable(config: TrainConfig) -> dict[str, Any]:
    """Return the flags' values, with one spelling for each list of episodes."""
    values = dict(flatten(to_dict(config)))
    for name in selection.LIST_FIELDS:
        spans = selection.parse(getattr(config.dataset, name), name)
        values[f"dataset.{name}"] = selection.format_spans(spans) if spans else None
    return values


def _is_recipe(flag: str, is_online: bool) -> bool:
    if is_online and (flag.startswith("env.") or flag == "policy.n_action_steps"):  # Online, these make the data.
        return True
    return flag.startswith(_RECIPE) and flag not in _FREE
