"""Opening a run's dataset, and fitting the policy to it and to the environment."""

import dataclasses
import math
import os
import signal
import sys
from pathlib import Path

import torch

from lerobot_like import console
from lerobot_like.backends import launch
from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.datasets.config import DatasetConfig
from lerobot_like.datasets.dataset import Dataset
from lerobot_like.datasets.source import open_source
from lerobot_like.datasets.stream import EPISODES_LOOKED_AT, Stream, spread
from lerobot_like.errors import InputError, nearest
from lerobot_like.features import ACTION, REWARD, STATE, camera_keys, renamed
from lerobot_like.training import checks
from lerobot_like.training.config import ONLINE_SEEDS, TrainConfig
from lerobot_like.training.recording import Recording, find_or_record, read_recording

Data = tuple[Dataset | Stream, Dataset | None]  # To train on, and held out.
_MOST_HELPERS = 8


def open_given(config: TrainConfig) -> Data:
    if config.dataset.root:  # Absolute, to resume from any directory.
        roots = [str(location) for location in config.dataset.locations()]
        config.dataset.root = roots if roots[1:] else roots[0]
    return _open(config, config.dataset)


def open_recorded(config: TrainConfig, devices: DeviceEnv) -> Data:
    env = config.recorded_env or config.env  # A resumed run keeps its data, whatever it evaluates in.
    assert env is not None
    return _open(config, dataclasses.replace(config.dataset, root=str(find_or_record(env, config.record, devices))))


def fit_policy(config: TrainConfig, dataset: Dataset | Stream | None) -> None:
    """Decide what the policy reads, and check that the dataset and the environment both give it."""
    simulated = renamed(config.env.features(), config.policy.rename_map) if config.env else {}
    if size := config.dataset.resize:
        config.policy.resize_inputs = True
        simulated |= {key: simulated[key].resized(size) for key in camera_keys(simulated)}
    if dataset:
        offered = dataset.features
        if simulated and simulated.keys() <= offered.keys():  # PushT's data has pictures and keypoints, for one.
            offered = {key: feature for key, feature in offered.items() if key in simulated}
        config.policy = config.policy.fitted_to(offered, "the dataset")
        checks.check_fits_dataset(config.policy, dataset.features)  # Before the environment, the likelier cause.
    if config.env:
        config.policy = config.policy.fitted_to(simulated, "the environment")
        checks.check_fits_env(config.policy, config.env)
    if config.is_online:
        config.eval.seen_seeds = sorted({*config.eval.seen_seeds, (ONLINE_SEEDS[0], ONLINE_SEEDS[-1])})


def start_caching(config: TrainConfig, dataset: Dataset | Stream | None, devices: DeviceEnv) -> None:
    """On this rank's spare cores, while it builds the policy."""
    if (
        isinstance(dataset, Dataset)
        and sys.platform == "linux"
        and (caches := dataset.caches(config.policy.input_features))
    ):
        n_helpers = math.ceil(min(_MOST_HELPERS, launch.spare_cores(devices.local_world_size)) / len(caches))
        for frames in caches:
            frames.start_helpers(n_helpers, devices.local_rank, devices.local_world_size, _prepare_helper)


def _prepare_helper() -> None:
    launch.exit_with_parent(os.getppid())
    torch.set_num_threads(1)  # The parent's threads are not here.
    for number in launch.STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)


def check_dataset(config: TrainConfig, dataset: Dataset | Stream, held_out: Dataset | None) -> None:
    source = dataset.source
    if config.policy.learns_from_reward and REWARD not in dataset.keys:
        raise InputError(
            f"this policy learns from rewards, but {source.name} has no {REWARD}. If it has them under "
            "another name, use --rename_map; otherwise use --policy.type=act or diffusion."
        )
    for part in filter(None, (dataset, held_out)):
        checks.check_fits_dataset(config.policy, part.features)
        part.check_finite(config.policy.windows())
    roots = [location for location in source.config.locations() if isinstance(location, Path)]
    recordings = [recording for root in roots if (recording := read_recording(root))]
    config.eval.seen_seeds = sorted({*config.eval.seen_seeds, *(each.seed_span for each in recordings)})
    if recordings:
        _follow_recording(config, recordings[0])
    rules = source.frame_rules
    console.say(
        f"dataset: {len(dataset.episodes)} episodes, {len(dataset)} frames"
        + (f", and {len(held_out.episodes)} episodes held out" if held_out else "")
        + (f"; video frames are found by {' and by '.join(rules)}" if rules else "")
    )


def _open(config: TrainConfig, settings: DatasetConfig) -> Data:
    policy = config.policy
    read = camera_keys(policy.input_features)
    if settings.resize is None and policy.resize_inputs and read:  # A policy trained on resized frames goes on so.
        _, height, width = policy.input_features[read[0]].shape
        settings = dataclasses.replace(settings, resize=(height, width))
    source = open_source(settings, policy.rename_map)
    if policy.input_features and set(read) <= set(source.camera_keys):  # The others need not even be whole.
        source.camera_keys = read
    source.check_whole()
    training, held_out = source.split()
    dataset = (Stream if settings.streaming else Dataset)(source, training)
    source.check_renaming(config.rename_map, config.env.features() if config.env else ())
    _suggest_renaming(dataset)
    held_out = spread(held_out, EPISODES_LOOKED_AT) if settings.streaming else held_out
    return dataset, Dataset(source, held_out) if config.validates else None


def _suggest_renaming(dataset: Dataset | Stream) -> None:
    others = [key for key in dataset.keys if key not in dataset.source.camera_keys]
    guesses = {
        nearest(usual.rpartition(".")[2], others) or nearest(usual, [key for key in others if "state" in key]): usual
        for usual in (ACTION, STATE)
        if usual not in others
    }
    pairs = ", ".join(f"{key}: {usual}" for key, usual in guesses.items() if key and "environment" not in key)
    fix = f"Perhaps use --rename_map='{{{pairs}}}'." if pairs else "Use --rename_map."
    if ACTION not in others:
        raise InputError(f"{dataset.source.name} has no '{ACTION}' to learn, only {', '.join(others)}. {fix}")
    if pairs:
        console.warn(f"{dataset.source.name} has no {STATE}, so the policy will not read the robot's state. {fix}")


def _follow_recording(config: TrainConfig, recording: Recording) -> None:
    """Evaluate with the recording's look."""
    if config.recorded_env not in (None, recording.env):
        raise InputError(
            "the dataset was recorded with other --env.* settings than the one that this run was trained on. Give "
            "that one with --dataset.root, or start a new run from these weights with --policy.path."
        )
    config.recorded_env = recording.env
    if config.env is None:
        return
    if config.env.task != recording.env.task:
        raise InputError(
            f"the dataset shows {recording.env.task}, but the environment is {config.env.task}. "
            f"Set --env.task={recording.env.task}."
        )
    for name in config.env.look_fields:
        if (recorded := getattr(recording.env, name)) != getattr(config.env, name):
            console.warn(f"evaluation will use --env.{name}={recorded}, because the dataset was recorded so.")
            setattr(config.env, name, recorded)
