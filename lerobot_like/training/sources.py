"""From presets, files, checkpoints and flags to one checked config. Imports no torch."""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import yaml

from lerobot_like import files
from lerobot_like.backends.config import BackendConfig
from lerobot_like.backends.launcher_settings import launcher_flags
from lerobot_like.envs import EnvConfig
from lerobot_like.errors import InputError, first_line
from lerobot_like.policies.locate import POLICY_FOLDER, checkpoints_of, find_policy, is_lerobots, read_policy_settings
from lerobot_like.settings import YAML_ERRORS, build, to_dict, user_path
from lerobot_like.training.config import ExportConfig, InspectConfig, RecordConfig, ScoreConfig, TrainConfig
from lerobot_like.training.run_folder import FORMAT_VERSION, STATE_FOLDER, TRAIN_CONFIG_FILE

Values = dict[str, Any]
Job = TypeVar("Job", bound=InspectConfig)

_PRESETS = Path(__file__).parents[1] / "presets"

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
    "policy.path",
    "policy.device",
    "policy.n_action_steps",
    "policy.temporal_ensemble_coeff",
    "policy.num_inference_steps",
    "policy.gradient_checkpointing",
    "policy.compile_model",
    "policy.compile_mode",
)


@dataclass(frozen=True)
class Start:
    """Where training starts from."""

    checkpoint: Path | None = None
    in_place: bool = False  # Whether the output folder may already hold this run.


def preset_names() -> list[str]:
    return sorted(path.stem for path in _PRESETS.glob("*.yaml"))


def resolve_train(flags: Values) -> tuple[TrainConfig, Start]:
    flags = dict(flags)
    preset = _read_preset(flags.pop("preset", None))
    config_path = _config_path(flags)
    file = _read_config(config_path)
    asked = merge(preset, file, flags)
    basics = build(TrainConfig, {key: asked[key] for key in ("resume", "output_dir") if key in asked})
    start, output_dir = _find_start(basics, config_path, names_output_dir="output_dir" in flags)
    flags = _with_launchers(flags, asked=flags if start.checkpoint else asked)
    asked = merge(preset, file, flags)

    if start.checkpoint:
        if is_lerobots(start.checkpoint / POLICY_FOLDER):
            raise InputError(f"{start.checkpoint} is LeRobot's, so it cannot be resumed. Train on with --policy.path.")
        saved = _read_config(start.checkpoint / POLICY_FOLDER / TRAIN_CONFIG_FILE)
        if file == saved:
            file = {}
        if _group(saved, "policy").get("path"):  # That policy's settings overrode the preset's.
            preset.pop("policy", None)
        if "repo_id" in _group(flags, "dataset"):
            flags = merge({"dataset": {"root": _group(asked, "dataset").get("root")}}, flags)
        config = build(TrainConfig, merge(_carried_over(saved, merge(preset, file, flags)), preset, file, flags))
        _refuse_another_recipe(build(TrainConfig, saved), config)
    elif parent := _policy_folder(asked):
        config = build(TrainConfig, merge(preset, _from_policy(parent, with_env=False), file, flags))
        config.policy.path = parent
    else:
        config = build(TrainConfig, asked)

    _refuse_unasked_import(config.env, flags)
    config.output_dir = output_dir
    if not start.checkpoint:  # A train_config.json that only serves as a recipe may speak of other data.
        config.recorded_env = None
    if config.backend.type in ("single", "xla") and "num_processes" not in merge(file, flags):
        config.num_processes = 1  # Not a preset's or a checkpoint's.
    return config, start


def resolve_score(flags: Values) -> ScoreConfig:
    flags = dict(flags)
    asked = merge(_read_config(_config_path(flags)), flags)
    folder = _policy_folder(asked)
    if folder is None:
        build(ScoreConfig, asked)  # A mistyped flag is the likelier cause.
        raise InputError("there is no policy to evaluate. Set --policy.path to a run or a checkpoint.")
    config = build(ScoreConfig, merge(_from_policy(folder, with_env=True), asked))
    _refuse_unasked_import(config.env, flags)
    config.policy.path = folder
    return config


def resolve_export(flags: Values) -> ExportConfig:
    folder = _policy_folder(flags)
    if folder is None:
        build(ExportConfig, flags)
        raise InputError("there is no policy to export. Set --policy.path to a run or a checkpoint.")
    config = build(ExportConfig, merge({"policy": read_policy_settings(folder)}, flags))
    config.policy.path = folder
    return config


def resolve_dataset_job(kind: type[Job], flags: Values) -> Job:
    flags = dict(flags)
    config = build(kind, merge(_read_config(_config_path(flags)), flags))
    if not config.dataset.is_given:
        raise InputError("there is no dataset. Set --dataset.root or --dataset.repo_id.")
    return config


def resolve_record(flags: Values) -> RecordConfig:
    flags = dict(flags)
    preset = _read_preset(flags.pop("preset", None))
    preset = {"env": preset.get("env"), **preset.get("record", {})}
    return build(RecordConfig, merge(preset, _read_config(_config_path(flags)), flags))


def merge(*layers: Mapping[str, Any]) -> Values:
    """Later layers win, key by key. A group whose `type` changes starts afresh, as does a rename_map."""
    merged: Values = {}
    for layer in layers:
        for key, value in layer.items():
            below = merged.get(key)
            if isinstance(value, Mapping) and isinstance(below, Mapping):
                retyped = key in ("policy", "env") and value.get("type", below.get("type")) != below.get(
                    "type", value.get("type")
                )
                value = value if retyped or key == "rename_map" else merge(below, value)
            merged[key] = value
    return merged


def _read_preset(name: object) -> Values:
    if name is None:
        return {}
    if name not in preset_names():
        raise InputError(f"there is no preset {name!r}. Use one of: {', '.join(preset_names())}.")
    return _read_config(_PRESETS / f"{name}.yaml")


def _config_path(flags: Values) -> Path | None:
    """Takes --config_path out of `flags`. A checkpoint's folder stands for its train_config.json."""
    if "config_path" not in flags:
        return None
    path = user_path(str(flags.pop("config_path")))
    return find_policy(path) / TRAIN_CONFIG_FILE if path.is_dir() else path


def _read_config(path: Path | None) -> Values:
    if path is None:
        return {}
    if path.suffix.lower() == ".json":
        values = files.read_json(path)
        return files.read_versioned(path, FORMAT_VERSION) if "format_version" in values else values
    try:
        values = yaml.safe_load(files.read_text(path))
    except YAML_ERRORS as error:
        mark = getattr(error, "problem_mark", None)
        reason = f"line {mark.line + 1}: {getattr(error, 'problem', '')}" if mark else first_line(error)
        raise InputError(f"{path} is not valid YAML ({reason}). Mend it.") from error
    if not isinstance(values, dict | None):
        raise InputError(f"{path} must hold 'name: value' pairs, not a {type(values).__name__}.")
    return values or {}


def _group(values: Values, name: str) -> Values:
    return values[name] if isinstance(values.get(name), dict) else {}


def _policy_folder(asked: Values) -> Path | None:
    path = _group(asked, "policy").get("path")
    return None if path in (None, "null", "None") else find_policy(str(path))


def _from_policy(folder: Path, with_env: bool) -> Values:
    """What a saved policy remembers."""
    values: Values = {"policy": read_policy_settings(folder)}
    if (folder / TRAIN_CONFIG_FILE).exists():
        trained = _read_config(folder / TRAIN_CONFIG_FILE)
        values["eval"] = {"seen_seeds": _group(trained, "eval").get("seen_seeds", [])}
        if with_env and is_lerobots(folder):
            values["env"] = _lerobots_env(_group(trained, "env"), values["policy"])
        elif with_env:
            values["env"] = trained.get("env") or trained.get("recorded_env")
    return values


def _lerobots_env(theirs: Values, policy: Values) -> Values | None:
    """Its other fields follow from these, or concern only its videos."""
    if theirs.get("type") not in ("aloha", "pusht"):
        return None
    names = ("type", "task", "episode_length", "obs_type")
    env = {name: theirs[name] for name in names if theirs.get(name) is not None}
    for feature in policy["input_features"].values():  # The size that its config states need not be the one used.
        if feature["type"] == "VISUAL":
            env |= dict(zip(("observation_height", "observation_width"), feature["shape"][1:], strict=False))
    return env | {"obs_type": "pixels_agent_pos"} if env.get("obs_type") == "pixels" else env


def _refuse_unasked_import(env: EnvConfig | None, flags: Values) -> None:
    """A file may come from a stranger, and importing a module runs its code."""
    if env and ":" in env.task and _group(flags, "env").get("task") != env.task:
        raise InputError(
            f"the environment {env.task} imports a module, which only the command line may ask for. "
            f"If you trust it, add --env.task={shlex.quote(env.task)}."
        )


def _find_start(basics: TrainConfig, config_path: Path | None, names_output_dir: bool) -> tuple[Start, Path | None]:
    """The checkpoint to go on from, and the folder to go on in."""
    output_dir = basics.output_dir
    if not basics.resume:
        return Start(), output_dir
    named = None
    if config_path and config_path.name == TRAIN_CONFIG_FILE and config_path.resolve().parent.name == POLICY_FOLDER:
        named = config_path.resolve().parents[1]
        if not (named / STATE_FOLDER).is_dir():
            raise InputError(
                f"{named} has no {STATE_FOLDER} to resume from. Use --policy.path to train on from its weights."
            )
        if not names_output_dir:  # Not the folder in the file, since the run may have moved.
            output_dir = named.parents[1] if named.parent.name == "checkpoints" else None
    if output_dir is None:
        raise InputError("--resume needs a folder to go on in. Set --output_dir.")
    own = checkpoints_of(output_dir)
    if named and not (basics.resume == "auto" and own):
        return Start(named, in_place=basics.resume == "auto" or named.parents[1] == output_dir.resolve()), output_dir
    if not own and basics.resume != "auto":
        raise InputError(f"{output_dir} has no checkpoint to resume from. Check --output_dir, or use --resume=auto.")
    return Start(own[-1] if own else None, in_place=True), output_dir


def _refuse_another_recipe(saved: TrainConfig, config: TrainConfig) -> None:
    before, now = dict(_flatten(to_dict(saved))), dict(_flatten(to_dict(config)))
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


def _flatten(values: Values, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        yield from _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def _with_launchers(flags: Values, asked: Values) -> Values:
    """The launcher's settings count as flags, and must not contradict what the user `asked` for."""
    stated = dict(_flatten(asked))
    for flag, value in launcher_flags().items():
        group, _, name = flag.rpartition(".")
        layer = {group: {name: value}} if group else {name: value}
        if stated.get(flag, "auto") != "auto":
            mine = {group: {name: stated[flag]}} if group else {name: stated[flag]}
            if build(TrainConfig, mine) != build(TrainConfig, layer):
                raise InputError(f"the launcher asks for {value}, but --{flag}={stated[flag]}. Drop one of the two.")
        flags = merge(flags, layer)
    return flags


def _carried_over(saved: Values, asked: Values) -> Values:
    """A checkpoint's settings, less those that only made sense for a backend that it now leaves."""
    before, now = _group(saved, "backend").get("type"), _group(asked, "backend").get("type")
    if now is None and before == "single":
        now = "auto"  # The same on one process, and allows more.
    if now in (None, before):
        return saved
    backend = {"type": now, "timeout_s": _group(saved, "backend").get("timeout_s", BackendConfig.timeout_s)}
    return saved | {"backend": backend}
