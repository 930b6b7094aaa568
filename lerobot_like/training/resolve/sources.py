"""From presets, files, checkpoints and flags to one checked config. Imports no torch."""

import shlex
from pathlib import Path
from typing import TypeVar

from lerobot_like import console
from lerobot_like.backends.launcher_settings import launcher_flags
from lerobot_like.envs import EnvConfig
from lerobot_like.errors import InputError
from lerobot_like.policies.locate import POLICY_FOLDER, WEIGHTS_FILE, find_policy, is_lerobots, read_policy_settings
from lerobot_like.settings import build, user_path
from lerobot_like.training.config import ExportConfig, InspectConfig, RecordConfig, ScoreConfig, TrainConfig
from lerobot_like.training.resolve import lerobot
from lerobot_like.training.resolve.layers import (
    Values,
    flatten,
    group_in,
    merge,
    nested,
    read_config,
    read_preset,
    take,
    take_config_path,
)
from lerobot_like.training.resolve.resuming import (
    Start,
    carried_over,
    find_start,
    is_damaged,
    named_checkpoint,
    refuse_another_recipe,
)
from lerobot_like.training.run_folder import TRAIN_CONFIG_FILE

Job = TypeVar("Job", bound=InspectConfig)


def resolve_train(flags: Values) -> tuple[TrainConfig, Start]:
    flags = lerobot.translate(flags)
    preset = read_preset(flags.pop("preset", None))
    config_path = take_config_path(flags)
    # A checkpoint's own settings are read once it is known to be whole. The folder that they name is never written to.
    is_saved = bool(named_checkpoint(config_path) or (config_path and (config_path.parent / WEIGHTS_FILE).exists()))
    file = {} if is_saved else _read_recipe(config_path, flags)
    asked = merge(preset, file, flags)
    basics = build(TrainConfig, {key: asked[key] for key in ("resume", "output_dir") if key in asked})
    start, output_dir = find_start(basics, config_path, names_output_dir="output_dir" in flags)
    if config_path and is_saved and not (start.checkpoint and is_damaged(config_path)):
        file = read_config(config_path) if start.checkpoint else _read_recipe(config_path, flags, is_saved)
    flags = _with_launchers(flags, asked=flags if start.checkpoint else merge(preset, file, flags))
    asked = merge(preset, file, flags)

    if start.checkpoint:
        if is_lerobots(start.checkpoint / POLICY_FOLDER):
            raise InputError(f"{start.checkpoint} is LeRobot's, so it cannot be resumed. Train on with --policy.path.")
        saved = read_config(start.checkpoint / POLICY_FOLDER / TRAIN_CONFIG_FILE)
        if file == saved:
            file = {}
        if group_in(saved, "policy").get("path"):  # That policy's settings overrode the preset's.
            preset.pop("policy", None)
        if "repo_id" in group_in(flags, "dataset"):
            flags = merge({"dataset": {"root": group_in(asked, "dataset").get("root")}}, flags)
        config = build(TrainConfig, merge(carried_over(saved, merge(preset, file, flags)), preset, file, flags))
        refuse_another_recipe(build(TrainConfig, saved), config)
    elif parent := _policy_folder(asked):
        config = build(TrainConfig, merge(preset, _from_policy(parent, with_env=False), file, flags))
        config.policy.path = parent
    else:
        config = build(TrainConfig, asked)

    _refuse_unasked_import(config.env, flags)
    if "push_to_hub" not in group_in(merge({} if is_saved else file, flags), "policy"):
        config.policy.push_to_hub = False  # A saved file may be a stranger's.
    config.output_dir = output_dir
    if not start.checkpoint:  # A train_config.json that only serves as a recipe may speak of other data.
        config.recorded_env = None
    if config.backend.type in ("single", "xla") and "num_processes" not in merge(file, flags):
        config.num_processes = 1  # Not a preset's or a checkpoint's.
    return config, start


def resolve_score(flags: Values) -> ScoreConfig:
    flags = lerobot.translate(flags, is_training=False)
    path = take_config_path(flags)
    asked = merge(lerobot.translate(read_config(path), path, is_training=False), flags)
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
    config = build(kind, merge(read_config(take_config_path(flags)), flags))
    if not config.dataset.is_given:
        raise InputError("there is no dataset. Set --dataset.root or --dataset.repo_id.")
    return config


def resolve_record(flags: Values) -> RecordConfig:
    flags = dict(flags)
    preset = read_preset(flags.pop("preset", None))
    preset = {"env": preset.get("env"), **preset.get("record", {})}
    return build(RecordConfig, merge(preset, read_config(take_config_path(flags)), flags))


def _policy_folder(asked: Values) -> Path | None:
    path = group_in(asked, "policy").get("path")
    return None if path in (None, "null", "None") else find_policy(str(path))


def _from_policy(folder: Path, with_env: bool) -> Values:
    """What a saved policy remembers."""
    values: Values = {"policy": read_policy_settings(folder)}
    if (folder / TRAIN_CONFIG_FILE).is_file():
        trained = read_config(folder / TRAIN_CONFIG_FILE)
        values["eval"] = {"seen_seeds": group_in(trained, "eval").get("seen_seeds", [])}
        if with_env and is_lerobots(folder):
            values["env"] = lerobot.env_of(group_in(trained, "env"), values["policy"])
        elif with_env:
            values["env"] = trained.get("env") or trained.get("recorded_env")
    return values


def _read_recipe(path: Path | None, flags: Values, is_saved: bool = False) -> Values:
    """A file that lies with saved weights may be a stranger's, so where that run read and logged need not count."""
    values = read_config(path)
    if lerobot.is_train_config(values):
        values = lerobot.as_recipe(values)
        console.say(f"{path} is LeRobot's. Here its batch size is the global one, and it uploads nothing.")
    if is_saved:
        if take(values, "wandb.enable") and "enable" not in group_in(flags, "wandb"):
            console.warn(f"{path} enables wandb, which for a new run takes --wandb.enable=true.")
        root, repo_id = (group_in(values, "dataset").get(name) for name in ("root", "repo_id"))
        is_elsewhere = isinstance(root, str) and "://" not in root and not user_path(root).exists()
        if "repo_id" in group_in(flags, "dataset") or (repo_id and is_elsewhere):
            take(values, "dataset.root")
    return lerobot.translate(values, path)


def _refuse_unasked_import(env: EnvConfig | None, flags: Values) -> None:
    """A file may come from a stranger, and importing a module runs its code."""
    if env and ":" in env.task and group_in(flags, "env").get("task") != env.task:
        raise InputError(
            f"the environment {env.task} imports a module, which only the command line may ask for. "
            f"If you trust it, add --env.task={shlex.quote(env.task)}."
        )


def _with_launchers(flags: Values, asked: Values) -> Values:
    """The launcher's settings count as flags, and must not contradict what the user `asked` for."""
    stated = dict(flatten(asked))
    for flag, value in launcher_flags().items():
        layer = nested(flag, value)
        if stated.get(flag, "auto") != "auto" and build(TrainConfig, nested(flag, stated[flag])) != build(
            TrainConfig, layer
        ):
            raise InputError(f"the launcher asks for {value}, but --{flag}={stated[flag]}. Drop one of the two.")
        flags = merge(flags, layer)
    return flags
