"""From presets, files, checkpoints and flags to one checked config. Imports no torch."""

import dataclasses
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from lerobot_like.config import offline
from lerobot_like.config.commands import EvalCommandConfig, ExportConfig, InspectConfig, RecordConfig
from lerobot_like.config.compat import lerobot, lerobot_only
from lerobot_like.config.compat.accelerate import launcher_flags
from lerobot_like.config.merge import (
    Values,
    group_in,
    merge,
    nested,
    read_config,
    read_preset,
    take,
    take_config_path,
)
from lerobot_like.config.resume import (
    Start,
    apply_preset,
    carried_over,
    check_same_recipe,
    find_start,
    is_damaged,
    named_checkpoint,
)
from lerobot_like.config.train import TrainConfig
from lerobot_like.envs import EnvConfig
from lerobot_like.envs.tasks import task_names
from lerobot_like.errors import InputError
from lerobot_like.policies import PolicyConfig
from lerobot_like.policies.locate import (
    POLICY_FOLDER,
    WEIGHTS_FILE,
    find_policy,
    is_lerobot_checkpoint,
    read_policy_settings,
)
from lerobot_like.policies.timm_backbone.config import implied_weights
from lerobot_like.runs.folder import TRAIN_CONFIG_FILE
from lerobot_like.utils.console import log
from lerobot_like.utils.flag_text import is_null, parsed
from lerobot_like.utils.settings import build, choose, flatten, text_of, user_path

DatasetJob = TypeVar("DatasetJob", bound=InspectConfig)
PolicyJob = TypeVar("PolicyJob", TrainConfig, EvalCommandConfig, ExportConfig)


def resolve_train(flags: Values) -> tuple[TrainConfig, Start]:
    flags = lerobot.translate(flags)
    preset_name = flags.pop("preset", None)
    preset = read_preset(preset_name)
    config_path = take_config_path(flags)
    # A checkpoint's own settings are read once it is known to be valid. The folder that they name is never written to.
    is_saved = bool(named_checkpoint(config_path) or (config_path and (config_path.parent / WEIGHTS_FILE).exists()))
    file = {} if is_saved else _read_recipe(config_path, flags)
    asked = merge(preset, file, flags)
    basics = build(TrainConfig, {key: asked[key] for key in ("resume", "output_dir") if key in asked})
    start, output_dir = find_start(basics, config_path, names_output_dir="output_dir" in flags)
    if config_path and is_saved and not (start.checkpoint and is_damaged(config_path)):
        file = read_config(config_path) if start.checkpoint else _read_recipe(config_path, flags, is_saved)
    lerobot_only.refuse_missing_models(merge(preset, file, flags))
    flags = _with_launcher_flags(flags, asked=flags if start.checkpoint else merge(preset, file, flags))

    if start.checkpoint:
        saved = _read_saved(start.checkpoint)
        if "repo_id" in group_in(flags, "dataset"):  # It then replaces the checkpoint's root too.
            flags = merge({"dataset": {"root": group_in(merge(file, flags), "dataset").get("root")}}, flags)
        file = {} if file == saved else file
        config = _resumed(saved, str(preset_name), preset, file, flags)
    elif parent := _policy_folder(merge(preset, file, flags)):
        values = merge(_without_sparse_settings(preset), remembered_by(parent, False), file, flags)
        config = _with_policy(build(TrainConfig, values), path=parent)
    else:
        values = merge(preset, file, flags)
        config = build(TrainConfig, merge({"policy": implied_weights(group_in(values, "policy"))}, values))

    config = dataclasses.replace(config, env=settled_env(config.env, flags))
    if config.policy.push_to_hub and "push_to_hub" not in group_in(merge({} if is_saved else file, flags), "policy"):
        config = _with_policy(config, push_to_hub=False)  # A saved file may be a stranger's.
    if not start.checkpoint:  # A train_config.json that only serves as a recipe may describe other data.
        config = dataclasses.replace(config, recorded_env=None)
    if config.backend.type in ("single", "xla") and "num_processes" not in merge(file, flags):
        config = dataclasses.replace(config, num_processes=1)  # Not a preset's or a checkpoint's number.
    return dataclasses.replace(config, output_dir=output_dir), start


def resolve_eval(flags: Values, resolve_served: Callable[[Values, Values], EvalCommandConfig]) -> EvalCommandConfig:
    """`resolve_served` takes over if there is a --policy.url, with all that was asked and the command line's part."""
    flags = lerobot.translate(flags, is_training=False)
    path = take_config_path(flags)
    asked = merge(lerobot.translate(read_config(path), path, is_training=False), flags)
    if not is_null(group_in(asked, "policy").get("url")):
        return resolve_served(asked, flags)
    lerobot_only.refuse_missing_models(asked)
    folder = _policy_folder(asked)
    if folder:
        _note_if_best(asked)
    else:
        build(EvalCommandConfig, asked)  # A mistyped flag is the likelier cause.
        raise InputError("there is no policy to evaluate. Set --policy.path to a run or a checkpoint, or --policy.url.")
    config = build(EvalCommandConfig, merge(remembered_by(folder, with_env=not offline.is_asked_for(asked)), asked))
    config = dataclasses.replace(config, env=settled_env(config.env, flags))
    return _with_policy(offline.checked(config, asked, flags), path=folder)


def resolve_export(flags: Values) -> ExportConfig:
    folder = _policy_folder(flags)
    if folder is None:
        build(ExportConfig, flags)  # A mistyped flag is the likelier cause.
        raise InputError("there is no policy to export. Set --policy.path to a run or a checkpoint.")
    return _with_policy(build(ExportConfig, merge({"policy": read_policy_settings(folder)}, flags)), path=folder)


def resolve_dataset_job(kind: type[DatasetJob], flags: Values) -> DatasetJob:
    flags = dict(flags)
    config = build(kind, merge(read_config(take_config_path(flags)), flags))
    if not config.dataset.is_given:
        raise InputError("there is no dataset. Set --dataset.root or --dataset.repo_id.")
    for name in "eval_episodes", "eval_split", "weights":
        if getattr(config.dataset, name):
            log.warning(f"--dataset.{name} only affects training. Here each selected episode is read once.")
    return config


def resolve_record(flags: Values) -> RecordConfig:
    flags = dict(flags)
    preset = read_preset(flags.pop("preset", None))
    preset = {"env": preset.get("env"), **preset.get("record", {})}
    config = build(RecordConfig, merge(preset, read_config(take_config_path(flags)), flags))
    return dataclasses.replace(config, env=config.env.settled()) if config.env and config.env.has_expert else config


def _read_saved(checkpoint: Path) -> Values:
    if is_lerobot_checkpoint(checkpoint / POLICY_FOLDER):
        raise InputError(f"{checkpoint} is LeRobot's, so it cannot be resumed. Fine-tune it with --policy.path.")
    return read_config(checkpoint / POLICY_FOLDER / TRAIN_CONFIG_FILE)


def _resumed(saved: Values, preset_name: str, preset: Values, file: Values, flags: Values) -> TrainConfig:
    def build_with(layer: Values) -> TrainConfig:
        return build(TrainConfig, merge(carried_over(saved, merge(layer, file, flags)), layer, file, flags))

    if group_in(saved, "policy").get("path"):  # That policy's settings overrode the preset's from the start.
        preset = {key: value for key, value in preset.items() if key != "policy"}
    config = apply_preset(preset_name, preset, build_with) if preset else build_with({})
    check_same_recipe(build(TrainConfig, saved), config)
    return config


def _without_sparse_settings(preset: Values) -> Values:
    """A saved policy overrides a preset's, but its file leaves out the sparse settings that are at their defaults."""
    if not (policy := group_in(preset, "policy")):
        return preset
    fields = dataclasses.fields(choose(PolicyConfig, policy.get("type"), "policy."))
    sparse = {field.name for field in fields if field.metadata.get("sparse")}
    return preset | {"policy": {name: value for name, value in policy.items() if name not in sparse}}


def _with_policy(config: PolicyJob, **changes: Any) -> PolicyJob:
    return dataclasses.replace(config, policy=dataclasses.replace(config.policy, **changes))


def _note_if_best(asked: Values) -> None:
    if "/checkpoints/best/" in f"/{text_of(group_in(asked, 'policy')['path'], 'policy.path')}/":
        log.info("this checkpoint was picked for its score in training, so its score on those episodes is optimistic")


def _policy_folder(asked: Values) -> Path | None:
    path = group_in(asked, "policy").get("path")
    if isinstance(path, str) and path.startswith(("ws://", "wss://")):
        raise InputError("--policy.path takes a saved policy. To score a server, give its address as --policy.url.")
    return None if is_null(path) else find_policy(text_of(path, "policy.path"))


def remembered_by(folder: Path, with_env: bool) -> Values:
    """Return the settings that a saved policy remembers."""
    values: Values = {"policy": read_policy_settings(folder)}
    if (folder / TRAIN_CONFIG_FILE).is_file():
        trained = read_config(folder / TRAIN_CONFIG_FILE)
        values["eval"] = {"seen_seeds": group_in(trained, "eval").get("seen_seeds", [])}
        if with_env and is_lerobot_checkpoint(folder):
            values["env"] = lerobot.env_of(group_in(trained, "env"), values["policy"])
        elif with_env:
            values["env"] = trained.get("env") or trained.get("recorded_env")
    return values


def remembered_evaluation(folder: Path) -> Values:
    """Return the environment and the training seeds, which a server or an export passes on to `eval`."""
    return {name: value for name, value in remembered_by(folder, with_env=True).items() if name != "policy"}


def _read_recipe(path: Path | None, flags: Values, is_saved: bool = False) -> Values:
    """A file saved beside weights may be a stranger's, so its wandb settings and its local paths are dropped."""
    values = read_config(path)
    take(values, "policy.trained_on")  # It describes another run's data.
    if lerobot.is_train_config(values):
        values = lerobot.as_recipe(values)
        log.info(f"{path} is LeRobot's. Here its batch size is the global one, and it uploads nothing.")
    if is_saved:
        if parsed(take(values, "wandb.enable"), "wandb.enable") and "enable" not in group_in(flags, "wandb"):
            log.warning(f"{path} enables wandb, which for a new run takes --wandb.enable=true.")
        root, repo_id = (group_in(values, "dataset").get(name) for name in ("root", "repo_id"))
        is_elsewhere = isinstance(root, str) and "://" not in root and not user_path(root).exists()
        if "repo_id" in group_in(flags, "dataset") or (repo_id and is_elsewhere):
            take(values, "dataset.root")
    return lerobot.translate(lerobot_only.without_replaced(values, flags), path)


def settled_env(env: EnvConfig | None, flags: Values) -> EnvConfig | None:
    """A file may come from a stranger, and importing a module runs its code. Settling several tasks would import it."""
    if env is None:
        return None
    typed = group_in(flags, "env").get("task")
    if ":" in env.task and (is_null(typed) or task_names(type(env.first_task()), typed) != env.task_names()):
        raise InputError(
            f"the environment {env.task} imports a module, which only the command line may ask for. "
            f"If you trust it, add --env.task={shlex.quote(env.task)}."
        )
    return env.settled()


def _with_launcher_flags(flags: Values, asked: Values) -> Values:
    """The launcher's settings count as flags, and must not contradict what the user `asked` for."""
    stated = dict(flatten(asked))
    for flag, value in launcher_flags().items():
        layer = nested(flag, value)
        is_stated = stated.get(flag, "auto") != "auto"
        if is_stated and build(TrainConfig, nested(flag, stated[flag])) != build(TrainConfig, layer):
            raise InputError(f"the launcher asks for {value}, but --{flag}={stated[flag]}. Drop one of the two.")
        flags = merge(flags, layer)
    return flags
