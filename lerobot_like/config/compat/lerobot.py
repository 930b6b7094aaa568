"""Translating LeRobot's flags and train_config.json files, of any version, into ours. Ignored flags get a warning."""

import copy
from pathlib import Path
from typing import Any

from lerobot_like.config.compat import lerobot_only
from lerobot_like.config.merge import Values, group_in, merge, nested, take
from lerobot_like.errors import InputError
from lerobot_like.policies.lerobot import options as policy_options
from lerobot_like.policies.lerobot.config import TYPES, with_lerobot_semantics
from lerobot_like.policies.lerobot.options import Unsupported
from lerobot_like.utils.console import log
from lerobot_like.utils.flag_text import FlagText, is_null, parsed, unpacked
from lerobot_like.utils.settings import MAX_SEED, flatten

# The types that LeRobot also has. Any other type's fields are its own, whatever they are called.
_SHARED_TYPES = {"policy": TYPES, "env": ("aloha", "pusht", "metaworld")}
# These describe the run that saved a train_config.json, and not its recipe.
_RUN_FLAGS = ("resume", "device", "job", "save_checkpoint_to_hub", "parallelism", "eval.recording")
_RENAMED = {
    "env_eval_freq": "eval_freq",
    "cudnn_deterministic": "deterministic",
    "device": "policy.device",
    "policy.pretrained_path": "policy.path",
    "accelerator.compile.enabled": "compile",
    "accelerator.init_process_group.timeout": "backend.timeout_s",
}
_SCHEDULES = {"constant_with_warmup": "constant", "cosine_annealing_with_warmup": "cosine"}
# Flags whose translation depends on their value. Where two set the same flag, the later one wins.
_CONVERTED = (
    "save_freq",
    "log_freq",
    "eval_freq",
    "scheduler.type",
    "scheduler.name",
    "accelerator.mixed_precision",
    "env.obs_type",
    "max_eval_samples",
    "eval.batch_size",
    "save_checkpoint",
    "policy.input_features",
    "policy.output_features",
    "policy.replace_final_stride_with_dilation",
)
_FEATURE_OFF = Unsupported((None, False), "Drop it")
_LOCAL_ONLY = Unsupported((None, "local"), "Everything runs locally, so drop it")
_CONSTANT_EMA = "The EMA has a constant decay: use --ema.decay=0.999"
_EMA_SCHEDULE = ("inv_gamma", "power", "min_decay", "max_decay", "sigma_rel")
_SCHEDULE_FIELDS = """peak_lr decay_lr cooldown_steps decay_steps freeze_steps warmup_steps_heads num_cycles
num_vqvae_training_steps decay_type min_lr_ratio num_stable_steps warmup_type"""
_OPTIMIZER_FIELDS = "optimizer_groups seed soft_prompt_lr_scale soft_prompt_warmup_lr_scale"
_FIRST_FORMAT = Unsupported(
    (None,),
    "It is from before 0.3. Write --dataset.repo_id, --policy.type, --env.type and --steps, or start from a --preset",
)
# Flags that would change the run, and so are refused unless they have a neutral value.
_UNSUPPORTED = {
    **dict.fromkeys(["hydra", "dataset_repo_id", "training", "train_steps", "offline"], _FIRST_FORMAT),
    "accelerator.gradient_accumulation.steps": Unsupported(
        (1,), "Multiply --batch_size by it, and set --micro_batch_size"
    ),
    "parallelism.dp_shard": Unsupported((1,), "Use --backend.type=fsdp"),
    "dataset.subfolder": Unsupported((None,), "Give that folder as --dataset.root"),
    "dataset.repo_type": Unsupported(("dataset",), "Give the bucket's URL as --dataset.root"),
    "policy.pretrained_revision": Unsupported((None,), "Write --policy.path=OWNER/NAME@REVISION"),
    **{f"policy.{name}": option for name, option in policy_options.UNSUPPORTED.items()},
    "optimizer.nesterov": Unsupported((False,), "Drop it"),
    "optimizer.dampening": Unsupported((0,), "Drop it"),
    **{f"optimizer.{name}": Unsupported((None,), lerobot_only.OPTIMIZER_FIX) for name in _OPTIMIZER_FIELDS.split()},
    **{f"scheduler.{name}": Unsupported((None,), lerobot_only.SCHEDULE_FIX) for name in _SCHEDULE_FIELDS.split()},
    "ema.type": Unsupported(("constant",), _CONSTANT_EMA),
    **{f"ema.{name}": Unsupported((), _CONSTANT_EMA) for name in ("enable", *_EMA_SCHEDULE)},
    "ema.update_after_step": Unsupported((0,), "The EMA starts at the first step, so drop it"),
    "ema.use_for_eval": Unsupported((True,), "The EMA is what is evaluated and saved, so drop it"),
    "eval.recording": Unsupported((False,), "Drop it"),
    "save_checkpoint_to_hub": Unsupported((False,), "--policy.push_to_hub=true uploads the last policy"),
    "peft": _FEATURE_OFF,
    "reward_model": _FEATURE_OFF,
    "sample_weighting": _FEATURE_OFF,
    "use_rabc": _FEATURE_OFF,
    "env.server": _LOCAL_ONLY,
    "job.target": _LOCAL_ONLY,
}
# Flags that have no effect here, each with the reason. A name covers its whole group, and a final * any suffix.
_IGNORED = {
    **{f"policy.{name}": reason for name, reason in policy_options.IGNORED.items()},
    **dict.fromkeys(["tf32", "use_amp"], policy_options.IGNORED["use_amp"]),
    "optimizer.fused": policy_options.IGNORED["optimizer_fused"],
    "trust_remote_code": policy_options.IGNORED["trust_remote_code"],
    "trackio": "metrics go to metrics.jsonl, report.html and, if enabled, wandb and TensorBoard",
    **dict.fromkeys(["accelerator", "parallelism"], "--num_processes and --backend.* distribute the work"),
    **dict.fromkeys(["eval.use_async_envs", "env.max_parallel_tasks"], "--num_sim_workers distributes the episodes"),
    **dict.fromkeys(
        [
            "dataset.video_backend",
            "dataset.video_decoder_cache_size",
            "dataset.depth_output_unit",
            "dataset.return_uint8",
            "dataset.local_files_only",
            "tolerance_s",
        ],
        "frames are decoded by PyAV, and matched to rows by index",
    ),
    **dict.fromkeys(
        [
            "prefetch_factor",
            "persistent_workers",
            "dataloader_multiprocessing_context",
            "dataset.streaming_*",
            "dataset.storage_options",
        ],
        "the data loader is set by --num_workers and --dataset.buffer_size",
    ),
    **dict.fromkeys(
        [
            f"dataset.image_transforms.{name}"
            for name in ("tfs", "max_num_transforms", "random_order", "backend", "gpu_*")
        ],
        "augmentation is set by --dataset.image_transforms.{brightness,contrast,saturation,hue,crop,shift}",
    ),
    **dict.fromkeys(
        [
            "env.fps",
            "env.render_mode",
            "env.features",
            "env.features_map",
            "env.visualization_*",
            "env.disable_env_checker",
            "env.instruction",
        ],
        "the simulator determines it",
    ),
    "env.multitask_eval": "every task in --env.task is evaluated",
    "use_policy_training_preset": "the policy's recipe applies wherever no --optimizer.* or --scheduler.* flag is set",
    **dict.fromkeys(["checkpoint_format", "checkpoint_path"], "checkpoints are always unsharded safetensors files"),
    **dict.fromkeys(
        ["wandb.disable_artifact", "wandb.run_id", "wandb.add_tags", "wandb.resume", "wandb.console*"],
        "wandb gets only metrics and videos, and a resumed run finds its own id",
    ),
    **dict.fromkeys(["job", "rabc_*", "eval.recording_*"], "the feature that it configures does not exist here"),
}
_IGNORED_IN_EVAL = _IGNORED | {"job_name": "--output_dir names the results"}


def translate(values: Values, file: Path | None = None, is_training: bool = True) -> Values:
    """Return `values` with LeRobot's flags replaced by ours. `file` is their source, if not the command line."""
    values = copy.deepcopy(values)
    untouched = {}
    for group, types in _SHARED_TYPES.items():
        if group_in(values, group).get("type", types[0]) not in types:
            untouched[group] = values.pop(group)

    where = f" in {file}" if file else ""
    _translate_ema(values)
    for name in "optimizer", "scheduler":  # There, null leaves them to the policy.
        if is_null(values.get(name)):
            values.pop(name, None)
    for theirs, ours in _RENAMED.items():
        value = take(values, theirs)
        if value is not None and (ours.startswith("policy.") or not is_null(value)):
            values = merge(values, nested(ours, value))
    lerobot_only.refuse_missing_recipes(values, where)
    _take_unsupported(values, where)
    values = _convert_values(values)
    if group_in(values, "optimizer").get("type") == "adam":
        values["optimizer"] = {"weight_decay": 0.0, **values["optimizer"], "type": "adamw"}
        log.warning("adam is run as adamw, which is the same unless there is a weight decay.")

    ignored = _take_ignored(values, _IGNORED if is_training else _IGNORED_IN_EVAL)
    if not file:
        for flag, reason in ignored.items():
            log.warning(f"--{flag} is LeRobot's and has no effect here: {reason}.")
    elif ignored:
        log.warning(f"these settings in {file} are LeRobot's and have no effect here: {', '.join(ignored)}.")
    return merge(values, untouched)


def is_train_config(values: Values) -> bool:
    """Return whether `values` is a train_config.json that LeRobot saved, with every field filled in."""
    return "use_policy_training_preset" in values and "input_features" in group_in(values, "policy")


def as_recipe(saved: Values) -> Values:
    """Return LeRobot's train_config.json without the values that it derived, and without those about that one run."""
    derived = ("optimizer", "scheduler") if saved["use_policy_training_preset"] else ()
    values = {name: value for name, value in copy.deepcopy(saved).items() if value is not None and name not in derived}
    for name in _RUN_FLAGS:
        take(values, name)
    try:
        accumulation_steps = take(values, "accelerator.gradient_accumulation.steps") or 1
        if accumulation_steps > 1:
            values["batch_size"] = accumulation_steps * saved["batch_size"]
            values["micro_batch_size"] = saved["batch_size"]
        policy = with_lerobot_semantics(saved["policy"] | {"input_features": saved["policy"]["input_features"] or {}})
        was_resumed = f"{saved.get('output_dir')}/checkpoints/" in str(policy.get("pretrained_path"))
        if was_resumed:
            del policy["pretrained_path"]
        values["policy"] = policy | {
            "output_features": {},
            "normalization_eps": None,
            "device": None,
            "push_to_hub": False,
            "repo_id": None,
        }
        if env := group_in(saved, "env"):
            values["env"] = env_of(env, policy) or env
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"the policy in --config_path has a missing or malformed entry: {error}. Restore the file."
        ) from error
    return values


def env_of(saved_env: Values, policy: Values) -> Values | None:
    """Return our settings for the environment in LeRobot's train_config.json, or None if we do not have it."""
    if saved_env.get("type") not in _SHARED_TYPES["env"]:
        return None
    # LeRobot's other fields follow from these, or affect only its videos.
    names = ("type", "task", "episode_length", "obs_type")
    env = {name: saved_env[name] for name in names if saved_env.get(name) is not None}
    # The image size comes from the policy, because the one in the env's config need not be the one that was used.
    for feature in policy["input_features"].values():
        if feature["type"] == "VISUAL":
            env |= dict(zip(("observation_height", "observation_width"), feature["shape"][1:], strict=False))
    if env.get("obs_type") == "pixels":
        env["obs_type"] = "pixels_agent_pos"
    return env


def _translate_ema(values: Values) -> None:
    """LeRobot turns its EMA on with --ema.type, and for a time did so with --ema.enable."""
    ema = group_in(values, "ema")
    is_enabled = unpacked(ema.get("enable"), "ema.enable")
    if is_enabled is False or ("ema" in values and is_null(values["ema"])):
        values["ema"] = {"decay": None}
    elif ema.get("type") == "constant":
        ema.setdefault("decay", 0.999)
    elif is_enabled is True and not is_null(ema.get("decay")):  # A decay takes the schedule's place there too.
        values["ema"] = {name: value for name, value in ema.items() if name not in ("enable", *_EMA_SCHEDULE)}


def _take_unsupported(values: Values, where: str) -> None:
    for flag, option in _UNSUPPORTED.items():
        value = take(values, flag)
        if value is not None and not is_null(value) and parsed(value, flag) not in option.neutral_values:
            raise InputError(f"LeRobot's --{flag}{where} is not supported here. {option.fix}.")


def _convert_values(values: Values) -> Values:
    given = dict(flatten(values))
    replacements: Values = {}
    for flag in _CONVERTED:
        if flag in given and (ours := _convert(flag, unpacked(given[flag], flag))) is not None:
            take(values, flag)
            replacements |= ours
    return merge(values, *(nested(flag, value) for flag, value in replacements.items()))


def _convert(flag: str, value: Any) -> Values | None:
    """Return the flags that replace `--flag=value`, or None to keep it as it is."""
    match flag:
        case "save_freq" | "log_freq" | "eval_freq" if isinstance(value, int) and value < 0:
            return {flag: 0}
        case "scheduler.type" if value == "diffuser":
            return {flag: "cosine"}
        case "scheduler.type" | "scheduler.name" if value is not None:
            return {"scheduler.type": _SCHEDULES.get(str(value), value)}
        case "accelerator.mixed_precision":
            return {} if value in (None, False, "no") else {"precision": value}
        case "env.obs_type" if value == "pixels":
            return {flag: "pixels_agent_pos"}
        case "max_eval_samples" if value == 0:  # In LeRobot, 0 means all of them.
            return {flag: MAX_SEED}
        case "eval.batch_size" if value == 0:  # In LeRobot, 0 means automatic.
            return {}
        case "save_checkpoint":
            return {"save_freq": 0} if value in (False, 0) else {}
        case "policy.input_features" | "policy.output_features" if value is None:  # Take them from the dataset.
            return {flag: FlagText("{}")}  # As text, it replaces a saved policy's instead of merging with them.
        case "policy.replace_final_stride_with_dilation" if value in (0, 1):  # LeRobot declares it as an int.
            return {flag: bool(value)}
    return None


def _take_ignored(values: Values, reasons: dict[str, str]) -> dict[str, str]:
    """Remove the flags that `reasons` covers, and return the reason for each one that was found."""
    found = {}
    for flag, _ in flatten(values):
        for name, reason in reasons.items():
            prefix = name.removesuffix("*") if name.endswith("*") else f"{name}."
            if f"{flag}.".startswith(prefix):
                depth = name.count(".") + 1
                found[".".join(flag.split(".")[:depth])] = reason  # A group is reported once, not flag by flag.
    for name in *found, *reasons:  # An empty group has no flags, so it was not found above.
        take(values, name)
    return found
