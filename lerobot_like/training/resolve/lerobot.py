"""LeRobot's flags and train_config.json files, of any version, as ours. What is passed over is said."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lerobot_like import console
from lerobot_like.errors import InputError
from lerobot_like.policies.lerobot.config import TYPES, as_lerobot_reads
from lerobot_like.settings import MAX_SEED, parsed
from lerobot_like.training.resolve.layers import Values, flatten, group_in, merge, nested, take

_OWN_TYPES = {"policy": TYPES, "env": ("aloha", "pusht")}
_ABOUT_ONE_RUN = ("resume", "device", "job", "save_checkpoint_to_hub", "parallelism", "eval.recording")
_RENAMED = {
    "env_eval_freq": "eval_freq",
    "cudnn_deterministic": "deterministic",
    "device": "policy.device",
    "policy.pretrained_path": "policy.path",
    "accelerator.compile.enabled": "compile",
    "accelerator.init_process_group.timeout": "backend.timeout_s",
}
_DIFFUSERS_SCHEDULES = {"constant_with_warmup": "constant", "cosine_annealing_with_warmup": "cosine"}
# For a flag's value, the flags that stand for it here; or None, to leave it as it is.
_BY_VALUE: dict[str, Callable[[Any], Values | None]] = {
    "save_checkpoint": lambda value: {} if value else {"save_freq": 0},
    "eval.batch_size": lambda value: {} if value == 0 else None,  # "Choose for me."
    "max_eval_samples": lambda value: {"max_eval_samples": MAX_SEED} if value == 0 else None,  # "All."
    "env.obs_type": lambda value: {"env.obs_type": "pixels_agent_pos"} if value == "pixels" else None,
    "accelerator.mixed_precision": lambda value: {} if value in ("no", False) else {"precision": value},
    "scheduler.name": lambda value: {"scheduler.type": _DIFFUSERS_SCHEDULES.get(str(value), value)},
    "scheduler.type": lambda value: {
        "scheduler.type": (_DIFFUSERS_SCHEDULES | {"diffuser": "cosine"}).get(str(value), value)
    },
    **{
        name: lambda value, name=name: {name: 0} if isinstance(value, int) and value < 0 else None
        for name in ("eval_freq", "log_freq", "save_freq")
    },
}
# Flags that would change the run: the values that ask for nothing, and what to do about any other.
_REFUSED: dict[str, tuple[tuple[Any, ...], str]] = {
    "accelerator.gradient_accumulation.steps": ((1,), "Multiply --batch_size by it, and set --micro_batch_size"),
    "parallelism.dp_shard": ((1,), "Use --backend.type=fsdp"),
    "dataset.exclude_episodes": ((None, []), "List the others in --dataset.episodes"),
    "dataset.subfolder": ((None,), "Give that folder as --dataset.root"),
    "dataset.repo_type": (("dataset",), "Give the bucket's URL as --dataset.root"),
    "policy.pretrained_revision": ((None,), "Write --policy.path=OWNER/NAME@REVISION"),
    "policy.dtype": ((None, "float32", "torch.float32"), "Weights stay in fp32; use --precision"),
    "optimizer.nesterov": ((False,), "Drop it"),
    "optimizer.dampening": ((0,), "Drop it"),
    "ema.type": (("constant",), "The average has a constant rate: use --ema.type=constant, or --ema.decay"),
    "ema.update_after_step": ((0,), "The average starts with the run"),
    "eval.recording": ((False,), "Drop it"),
    "save_checkpoint_to_hub": ((False,), "--policy.push_to_hub=true uploads the last policy"),
    **dict.fromkeys(
        ("peft", "policy.use_peft", "reward_model", "sample_weighting", "use_rabc"), ((None, False), "Drop it")
    ),
    **dict.fromkeys(("env.server", "job.target"), ((None, "local"), "Everything runs here")),
}
# Flags that change nothing here, by why not. A name covers its whole group, and with a * any ending.
_MEANINGLESS = {
    "the arithmetic is set by --precision=tf32, bf16 or fp16": "tf32 use_amp policy.use_amp",
    "curves go to metrics.jsonl, report.html and, with --wandb.enable, wandb": "trackio",
    "--num_processes and --backend.* spread the work": "accelerator parallelism",
    "--num_processes shares the episodes": "eval.use_async_envs env.max_parallel_tasks",
    "frames are decoded by PyAV, and matched to rows by counting": (
        "dataset.video_backend dataset.video_decoder_cache_size dataset.depth_output_unit "
        "dataset.return_uint8 dataset.local_files_only tolerance_s"
    ),
    "the loader is set by --num_workers and --dataset.buffer_size": (
        "prefetch_factor persistent_workers dataloader_multiprocessing_context "
        "dataset.streaming_* dataset.storage_options"
    ),
    "augmentation is set by --dataset.image_transforms.{brightness,contrast,saturation,hue,crop}": " ".join(
        f"dataset.image_transforms.{name}" for name in ("tfs", "max_num_transforms", "random_order", "backend", "gpu_*")
    ),
    "the simulator decides that": (
        "env.fps env.render_mode env.features env.features_map env.visualization_* "
        "env.disable_env_checker env.instruction"
    ),
    "the policy's recipe applies wherever no --optimizer.* or --scheduler.* flag is set": "use_policy_training_preset",
    "the optimizer is always fused": "optimizer.fused policy.optimizer_fused",
    "checkpoints are always whole safetensors files": "checkpoint_format checkpoint_path",
    "wandb gets curves and videos only, and a resumed run finds its own id": (
        "wandb.disable_artifact wandb.run_id wandb.add_tags"
    ),
    "no code is ever taken from a checkpoint": "trust_remote_code policy.trust_remote_code",
    "what it sets up does not exist here": "job rabc_* eval.recording_*",
}


def translate(values: Values, file: Path | None = None, is_training: bool = True) -> Values:
    """From the command line, each flag that is passed over gets a line. From a `file`, all get one."""
    values, ours = copy.deepcopy(values), dict[str, Any]()
    # A plug-in's fields are its own, whatever they are called.
    foreign = [name for name, types in _OWN_TYPES.items() if group_in(values, name).get("type", types[0]) not in types]
    untouched = {name: values.pop(name) for name in foreign}
    if group_in(values, "ema").get("type") == "constant":
        values["ema"].setdefault("decay", 0.999)
    for theirs, flag in _RENAMED.items():
        if (value := take(values, theirs)) is not None:
            values = merge(values, nested(flag, value))
    for flag, (harmless, fix) in _REFUSED.items():
        if (value := take(values, flag)) is not None and parsed(value, flag) not in harmless:
            raise InputError(f"LeRobot's --{flag}{f' in {file}' if file else ''} is not supported here. {fix}.")
    for flag, convert in reversed(_BY_VALUE.items()):
        value = dict(flatten(values)).get(flag)
        if value is not None and (converted := convert(parsed(value, flag))) is not None:
            take(values, flag)
            ours |= converted
    for flag, value in ours.items():
        values = merge(values, nested(flag, value))
    if group_in(values, "optimizer").get("type") == "adam":
        values["optimizer"] = {"weight_decay": 0.0, **values["optimizer"], "type": "adamw"}
        console.warn("adam is run as adamw, which is the same unless there is a weight decay.")
    passed_over = _take_meaningless(values, {} if is_training else {"--output_dir names the results": "job_name"})
    if file and passed_over:
        console.warn(f"these in {file} are LeRobot's and mean nothing here: {', '.join(passed_over)}.")
    for flag, reason in {} if file else passed_over.items():
        console.warn(f"--{flag} is LeRobot's and means nothing here: {reason}.")
    return merge(values, untouched)


def is_train_config(values: Values) -> bool:
    """Whether LeRobot saved it, with every field filled in."""
    return "use_policy_training_preset" in values and "input_features" in group_in(values, "policy")


def as_recipe(saved: Values) -> Values:
    """Such a file, less what LeRobot had derived, and less what was about that one run."""
    derived = ("optimizer", "scheduler") if saved["use_policy_training_preset"] else ()
    values = {name: value for name, value in copy.deepcopy(saved).items() if value is not None and name not in derived}
    for name in _ABOUT_ONE_RUN:
        take(values, name)
    try:
        if (passes := take(values, "accelerator.gradient_accumulation.steps") or 1) > 1:
            values |= {"batch_size": passes * saved["batch_size"], "micro_batch_size": saved["batch_size"]}
        policy = as_lerobot_reads(saved["policy"] | {"input_features": saved["policy"]["input_features"] or {}})
        if f"{saved.get('output_dir')}/checkpoints/" in str(policy.get("pretrained_path")):  # It had been resumed.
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
        raise InputError(f"the policy in --config_path lacks or garbles {error}. Restore the file.") from error
    return values


def env_of(theirs: Values, policy: Values) -> Values | None:
    """The environment in its train_config.json. The other fields follow from these, or concern only its videos."""
    if theirs.get("type") not in _OWN_TYPES["env"]:
        return None
    names = ("type", "task", "episode_length", "obs_type")
    env = {name: theirs[name] for name in names if theirs.get(name) is not None}
    for feature in policy["input_features"].values():  # The size that its config states need not be the one used.
        if feature["type"] == "VISUAL":
            env |= dict(zip(("observation_height", "observation_width"), feature["shape"][1:], strict=False))
    return env | {"obs_type": "pixels_agent_pos"} if env.get("obs_type") == "pixels" else env


def _take_meaningless(values: Values, more: dict[str, str]) -> dict[str, str]:
    reasons = {name: reason for reason, names in (_MEANINGLESS | more).items() for name in names.split()}
    found = {}
    for flag, _ in list(flatten(values)):
        for name, reason in reasons.items():
            if f"{flag}.".startswith(name[:-1] if name.endswith("*") else f"{name}."):
                found[".".join(flag.split(".")[: name.count(".") + 1])] = reason
    for name in *found, *reasons:  # An empty group has no flag to be found by.
        take(values, name)
    return found
