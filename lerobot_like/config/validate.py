"""Refusing what cannot work before any time is spent on it. Imports no torch."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from lerobot_like.backends import deepspeed_config
from lerobot_like.backends.config import BackendConfig
from lerobot_like.config.train import EvalConfig, OnlineConfig, TrainConfig
from lerobot_like.envs import EnvConfig
from lerobot_like.errors import InputError, require_extra
from lerobot_like.features import ENV_STATE, Feature, camera_keys, renamed
from lerobot_like.policies import PolicyConfig
from lerobot_like.runtime import launcher
from lerobot_like.utils import hub
from lerobot_like.utils.columns import is_ready_made
from lerobot_like.utils.console import log
from lerobot_like.utils.text import plural

# Rules of thumb: with fewer samples than this, a device spends its step on overhead and communication.
_MIN_EFFICIENT_BATCH = {"cpu": 4, "accelerator": 8}


def check_train(config: TrainConfig, n_processes: int) -> None:
    if not (config.dataset.is_given or config.env or config.recorded_env):
        raise InputError("there is nothing to train on. Set --dataset.root, or --env.type=aloha to record a dataset.")
    _check_online(config)
    if config.keep_stats and not config.policy.path:
        raise InputError("--keep_stats keeps a saved policy's statistics, but there is none. Set --policy.path.")
    check_split(config.batch_size, n_processes, config.backend.type)
    _check_backend(config, n_processes)
    repo = config.policy.repo_id
    if config.policy.push_to_hub and not (repo and hub.is_repo_id(repo) and "@" not in repo):
        raise InputError("--policy.push_to_hub needs a repository. Set --policy.repo_id=OWNER/NAME.")
    if repo and not config.policy.push_to_hub:
        log.warning(f"nothing is uploaded to --policy.repo_id={repo} unless you add --policy.push_to_hub=true.")
    for logger in config.enabled_loggers():
        require_extra(logger.EXTRA, logger.EXTRA, f"--{logger.EXTRA}.enable")
    config.dataset.check_outside(config.output_dir or Path("outputs"))
    if config.eval_steps and not config.dataset.holds_out:
        raise InputError("--eval_steps validates on held-out episodes. Hold some out, as in --dataset.eval_split=0.1.")
    if config.dataset.eval_split and not config.has_dataset:
        raise InputError("--dataset.eval_split needs a dataset to hold episodes out of. Set --dataset.root.")
    for name in "exclude_episodes", "eval_episodes", "weights":
        if getattr(config.dataset, name) and not config.has_dataset:
            raise InputError(f"--dataset.{name} needs a dataset to choose from. Set --dataset.root.")
    if config.dataset.on_device and (config.dataset.streaming or config.is_online or config.backend.type == "xla"):
        raise InputError("--dataset.on_device does not work with streaming, online training or XLA. Drop it.")
    _check_keep_best(config)
    if config.evaluates:
        config.eval.seeds()
    elif names := config.eval.perturbed_fields:
        log.warning(f"--eval.{names[0]} perturbs only evaluations, and this run has none. It does not change training.")


def _check_keep_best(config: TrainConfig) -> None:
    if config.best_by == "eval" and not config.evaluates:
        need = "evaluations. Set --env.type and --eval_freq"
    elif config.best_by in ("val_loss", "action_error") and not config.validates:
        need = "validation. Set --dataset.eval_split or --dataset.eval_episodes"
    else:
        return
    if config.keep_last or config.best_by == "action_error":
        raise InputError(f"--keep_best={config.best_by} needs {need}.")
    # Stored runs may have these settings, and have to resume.
    log.warning(f"there will be no checkpoints/best, since --keep_best={config.best_by} needs {need}.")


def check_split(batch_size: int, n_devices: int, backend: str) -> None:
    if backend == "xla" and batch_size % n_devices:
        raise InputError(
            f"XLA needs an even split, and --batch_size={batch_size} cannot be split over {n_devices} devices. "
            f"Use {_nearest_multiples(batch_size, n_devices)}."
        )
    if batch_size < n_devices:
        raise InputError(
            f"--batch_size={batch_size} is the global batch, and each of {n_devices} processes needs at least one "
            f"sample. Use --batch_size={n_devices} or more, or at most {plural(batch_size, 'process')}."
        )


def _nearest_multiples(number: int, factor: int) -> str:
    below = number // factor * factor
    return " or ".join(str(multiple) for multiple in (below, below + factor) if multiple)


def _check_backend(config: TrainConfig, n_processes: int) -> None:
    backend = config.backend
    if backend.resolve(n_processes) == "deepspeed":
        deepspeed_config.derive(backend, config.full_optimizer().grad_clip_norm)
    backend.check_supports(config.precision, config.compile)
    check_policy_fits_backend(config.policy, backend, is_training=True)
    if config.cuda_graphs and (not config.compile or config.micro_batch_size or backend.type == "fsdp"):
        raise InputError("--cuda_graphs needs --compile=true, and works with neither --micro_batch_size nor fsdp.")
    if (config.policy.device or "").startswith("cuda"):
        check_policys_cuda_graphs(config)
    periods = {"save_freq": config.save_freq, "eval_freq": config.eval_freq if config.evaluates else 0}
    periods["eval_steps"] = config.eval_steps or 0
    for name, period in periods.items():
        if period % backend.sync_period and period < config.steps:
            raise InputError(
                f"--{name}={period} falls between averagings, which come every --backend.sync_every="
                f"{backend.sync_every} steps. Use {_nearest_multiples(period, backend.sync_every)}."
            )


def check_policys_cuda_graphs(config: TrainConfig) -> None:
    """On a GPU, a policy's own CUDA graphs have the limits of --cuda_graphs."""
    fix = config.policy.cuda_graph_fix()
    if fix and (config.micro_batch_size or config.backend.type == "fsdp"):
        raise InputError(
            "the policy compiles itself into CUDA graphs, which work with neither --micro_batch_size nor fsdp. "
            f"Set {fix}."
        )


def check_policy_fits_backend(policy: PolicyConfig, backend: BackendConfig, is_training: bool) -> None:
    if not is_training and backend.type in ("fsdp", "deepspeed", "local_sgd"):
        log.warning(f"{backend.type} only affects training. Here each process runs a full copy of the policy.")
    if names := policy.unsupported_fields(backend.type, is_training):
        raise InputError(f"--policy.{names[0]} does not work with --backend.type={backend.type}. Set it to false.")


def _check_online(config: TrainConfig) -> None:
    online = config.online
    if not config.has_dataset and not (config.is_online and config.policy.learns_from_reward):
        raise InputError(
            "there is no dataset, and this environment has no expert to record one. Set --dataset.root, or learn "
            "online from rewards with --policy.type=tdmpc --online.enable=true."
        )
    if not config.is_online:
        if dataclasses.replace(online, enable=None) != OnlineConfig() and online.enable is None:
            log.warning("with a dataset, training is offline and --online.* is unused. Add --online.enable=true.")
        return
    if not config.policy.learns_from_reward:
        raise InputError("only a policy that learns from rewards can train online. Use --policy.type=tdmpc.")
    if config.env is None:
        raise InputError("online training needs an environment to collect episodes in. Set --env.type.")
    if len(config.env.task_names()) > 1:
        raise InputError(f"online training learns one task, but --env.task={config.env.task} has several. Choose one.")
    if online.offline_steps and not config.has_dataset:
        raise InputError("--online.offline_steps needs a dataset to train on. Set --dataset.root.")
    if online.capacity <= config.env.time_limit:
        raise InputError(f"--online.capacity cannot hold one episode. Use {config.env.time_limit + 1} or more.")
    if config.dataset.streaming:
        raise InputError("online training cannot mix with a stream. Drop --dataset.streaming.")
    if config.num_workers:
        raise InputError("online batches depend on the latest weights, so none can be prefetched. Drop --num_workers.")


def check_fits_dataset(policy: PolicyConfig, offered: Mapping[str, Feature]) -> None:
    if mismatch := _first_mismatch(policy, offered, "the dataset"):
        flags = "--rename_map, --dataset.resize, --dataset.columns"
        raise InputError(f"{mismatch[1]}. Use {flags}, or a policy made for this dataset.")


def check_fits_env(policy: PolicyConfig, env: EnvConfig) -> None:
    _check_env_has_parts(policy, env)
    offered = policy.as_seen(env.features())
    if mismatch := _first_mismatch(policy, offered, "the environment"):
        key, problem = mismatch
        if key in offered and key in camera_keys(policy.features):
            height, width = policy.features[key].shape[1:]
            raise InputError(f"{problem}. Set --env.observation_height={height} --env.observation_width={width}.")
        flag = "--env.task" if key in offered else "--env.obs_type and --rename_map"
        if key == ENV_STATE and key in offered and offered[key].shape < policy.features[key].shape:
            flag += f", or if its data was zero-padded, set --env.pad_state_to={policy.features[key].shape[0]}"
        raise InputError(f"{problem}. Check {flag}; with --env=null, training needs no environment.")


def _check_env_has_parts(policy: PolicyConfig, env: EnvConfig) -> None:
    if (data := policy.trained_on) is None:
        return
    offered = renamed(env.features(), policy.rename_map)
    for key, parts in data.parts.items():
        if key not in policy.input_features or is_ready_made(key, parts, offered):
            continue
        for part in parts:
            column, found = data.recorded[part.key], offered.get(part.key)
            if found is None or found.shape not in (column.shape, (column.size,)):
                raise InputError(
                    f"--dataset.columns builds {key} from {part.key} of size {column.size_text}, but the environment "
                    f"gives {found.size_text if found else 'only ' + ', '.join(offered)}. Check --env.task and "
                    "--env.obs_type; with --env=null, training needs no environment."
                )


def check_instructions(config: EvalConfig, policy: PolicyConfig, env: EnvConfig | None) -> None:
    if (config.instruction or config.instructions) and not policy.uses_language:
        flag = "--eval.instruction" if config.instruction else "--eval.instructions"
        raise InputError(f"{flag} does not apply: the policy was made without --policy.language_encoder. Drop it.")
    tasks = env.task_names() if env else []
    if unknown := [task for task in config.instructions or {} if task not in tasks]:
        raise InputError(f"--eval.instructions names {unknown[0]}, but the tasks are {', '.join(tasks)}. Use those.")


def check_videos(config: EvalConfig, env: EnvConfig) -> None:
    if config.n_videos and (problem := env.video_problem()):
        raise InputError(f"videos cannot be made, since {problem} (--eval.n_videos=0 needs no OpenGL.)")


def warn_if_inefficient(batch_size: int, n_processes: int, n_local_processes: int, on_cpu: bool) -> None:
    share, enough = batch_size // n_processes, _MIN_EFFICIENT_BATCH["cpu" if on_cpu else "accelerator"]
    if n_processes > 1 and share < enough:
        which = "some" if batch_size % n_processes else "each"
        log.warning(
            f"--batch_size={batch_size} leaves {which} of {n_processes} devices only {share} per step, which is "
            f"probably too little work to gain from them. Use fewer processes, or --batch_size={enough * n_processes} "
            "(another recipe)."
        )
    if on_cpu and n_local_processes > launcher.usable_cores():
        log.warning(
            f"{n_local_processes} processes share {launcher.usable_cores()} cores, and will slow each other down."
        )


def _first_mismatch(policy: PolicyConfig, offered: Mapping[str, Feature], source: str) -> tuple[str, str] | None:
    """Return the first key that does not fit, and what is wrong with it."""
    for key, feature in policy.features.items():
        if key not in offered:
            return key, f"the policy expects {key}, but {source} gives only {', '.join(offered)}"
        if offered[key].shape != feature.shape:
            return (
                key,
                f"the policy expects {key} at {feature.size_text}, but {source} gives {offered[key].size_text}",
            )
    return None
