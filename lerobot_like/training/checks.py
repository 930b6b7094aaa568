"""Refusing what cannot work before any time is spent on it. Imports no torch."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from lerobot_like import console, hub
from lerobot_like.backends import deepspeed_config, launch
from lerobot_like.backends.config import BackendConfig
from lerobot_like.envs import EnvConfig
from lerobot_like.errors import InputError, require_extra
from lerobot_like.features import Feature, camera_keys
from lerobot_like.policies import PolicyConfig
from lerobot_like.training.config import EvalConfig, OnlineConfig, TrainConfig

_DEFAULT_VIDEOS = 2
# Rules of thumb: with fewer samples than this, a device spends its step on overhead and on the exchange.
_WORTHWHILE_BATCH = {"cpu": 4, "accelerator": 8}


def check_train(config: TrainConfig, n_processes: int) -> None:
    if not (config.dataset.is_given or config.env or config.recorded_env):
        raise InputError("there is nothing to train on. Set --dataset.root, or --env.type=aloha to record a dataset.")
    _check_online(config)
    if config.keep_stats and not config.policy.path:
        raise InputError("--keep_stats keeps a saved policy's statistics, but there is none. Set --policy.path.")
    check_split(config.batch_size, n_processes, "processes")
    _check_backend(config, n_processes)
    repo = config.policy.repo_id
    if config.policy.push_to_hub and not (repo and hub.is_repo_id(repo) and "@" not in repo):
        raise InputError("--policy.push_to_hub needs a place on the hub. Set --policy.repo_id=OWNER/NAME.")
    if repo and not config.policy.push_to_hub:
        console.warn(f"nothing is uploaded to --policy.repo_id={repo} unless you add --policy.push_to_hub=true.")
    if config.wandb.enable:
        require_extra("wandb", "wandb", "--wandb.enable")
    config.dataset.check_outside(config.output_dir or Path("outputs"))
    if config.eval_steps and not config.dataset.eval_split:
        raise InputError("--eval_steps validates on held-out episodes. Hold some out, as in --dataset.eval_split=0.1.")
    if config.dataset.eval_split and not config.has_dataset:
        raise InputError("--dataset.eval_split needs a dataset to hold episodes out of. Set --dataset.root.")
    if config.dataset.on_device and (config.dataset.streaming or config.is_online or config.backend.type == "xla"):
        raise InputError("--dataset.on_device does not work with streaming, online training or XLA. Drop it.")
    if config.best_by == "eval" and not config.evaluates:
        raise InputError("--keep_best=eval needs evaluations. Set --env.type and --eval_freq.")
    if config.best_by == "val_loss" and not config.validates:
        raise InputError("--keep_best=val_loss needs validation. Set --dataset.eval_split.")
    if config.evaluates:
        config.eval.seeds()


def check_split(batch_size: int, parts: int, unit: str) -> None:
    if batch_size % parts:
        raise InputError(
            f"--batch_size={batch_size} cannot be split over {parts} {unit}. Use {_near(batch_size, parts)}."
        )


def _near(number: int, factor: int) -> str:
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
    periods = {"save_freq": config.save_freq, "eval_freq": config.eval_freq if config.evaluates else 0}
    periods["eval_steps"] = config.eval_steps or 0
    for name, period in periods.items():
        if period % backend.steps_in_a_round and period < config.steps:
            raise InputError(
                f"--{name}={period} falls between averagings, which come every --backend.sync_every="
                f"{backend.sync_every} steps. Use {_near(period, backend.sync_every)}."
            )


def check_policy_fits_backend(policy: PolicyConfig, backend: BackendConfig, is_training: bool) -> None:
    if not is_training and backend.type in ("fsdp", "deepspeed", "local_sgd"):
        console.warn(f"{backend.type} is a way to train. Here each process runs a whole copy of the policy.")
    for name in policy.clashes_with(backend.type, is_training):
        raise InputError(f"--policy.{name} does not work with --backend.type={backend.type}. Set it to false.")


def _check_online(config: TrainConfig) -> None:
    online = config.online
    if not config.has_dataset and not (config.is_online and config.policy.learns_from_reward):
        raise InputError(
            "there is no dataset, and this environment has no expert to record one. Set --dataset.root, or learn "
            "online from rewards with --policy.type=tdmpc --online.enable=true."
        )
    if not config.is_online:
        if dataclasses.replace(online, enable=None) != OnlineConfig() and online.enable is None:
            console.warn("with a dataset, training is offline and --online.* is unused. Add --online.enable=true.")
        return
    if not config.policy.learns_from_reward:
        raise InputError("only a policy that learns from rewards can train online. Use --policy.type=tdmpc.")
    if config.env is None:
        raise InputError("online training needs an environment to play in. Set --env.type.")
    if online.offline_steps and not config.has_dataset:
        raise InputError("--online.offline_steps needs a dataset to take them on. Set --dataset.root.")
    if online.capacity <= config.env.time_limit:
        raise InputError(f"--online.capacity cannot hold one episode. Use {config.env.time_limit + 1} or more.")
    if config.dataset.streaming:
        raise InputError("online training cannot mix with a stream. Drop --dataset.streaming.")
    if config.num_workers:
        raise InputError("online batches depend on the latest weights, so no worker can make them. Drop --num_workers.")


def check_fits_dataset(policy: PolicyConfig, offered: Mapping[str, Feature]) -> None:
    if misfit := _misfit(policy, offered, "the dataset"):
        raise InputError(f"{misfit[1]}. Use --rename_map, --dataset.resize, or a policy made for this dataset.")


def check_fits_env(policy: PolicyConfig, env: EnvConfig) -> None:
    offered = policy.as_seen(env.features())
    if misfit := _misfit(policy, offered, "the environment"):
        key, complaint = misfit
        if key in offered and key in camera_keys(policy.features):
            height, width = policy.features[key].shape[1:]
            raise InputError(f"{complaint}. Set --env.observation_height={height} --env.observation_width={width}.")
        flag = "--env.task" if key in offered else "--env.obs_type and --rename_map"
        raise InputError(f"{complaint}. Check {flag}; with --env=null, training needs no environment.")


def check_videos(config: EvalConfig, env: EnvConfig) -> None:
    if config.n_videos and (problem := env.video_problem()):
        raise InputError(f"videos cannot be made, since {problem} (--eval.n_videos=0 needs no OpenGL.)")


def count_videos(config: EvalConfig, env: EnvConfig) -> int:
    check_videos(config, env)
    if config.n_videos is None and (problem := env.video_problem()):
        console.warn(f"there will be no videos, since {problem}")
        return 0
    return min(config.n_episodes, _DEFAULT_VIDEOS if config.n_videos is None else config.n_videos)


def warn_of_little_work(batch_size: int, n_processes: int, n_local_processes: int, on_cpu: bool) -> None:
    share, enough = batch_size // n_processes, _WORTHWHILE_BATCH["cpu" if on_cpu else "accelerator"]
    if n_processes > 1 and share < enough:
        console.warn(
            f"--batch_size={batch_size} leaves each of {n_processes} devices only {share} per step, which is "
            f"probably too little work to gain from them. Use fewer processes, or --batch_size={enough * n_processes} "
            "(another recipe)."
        )
    if on_cpu and n_local_processes > launch.usable_cores():
        console.warn(
            f"{n_local_processes} processes share {launch.usable_cores()} cores, and will slow each other down."
        )


def _misfit(policy: PolicyConfig, offered: Mapping[str, Feature], source: str) -> tuple[str, str] | None:
    """The first key that does not fit, and how."""
    for key, feature in policy.features.items():
        if key not in offered:
            return key, f"the policy expects {key}, but {source} gives only {', '.join(offered)}"
        if offered[key].shape != feature.shape:
            return (
                key,
                f"the policy expects {key} at {feature.size_text}, but {source} gives {offered[key].size_text}",
            )
    return None
