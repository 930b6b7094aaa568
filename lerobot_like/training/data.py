"""Opening a run's dataset, and fitting the policy to it and to the environment."""

from pathlib import Path

from lerobot_like import console
from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.datasets.dataset import Dataset, open_reader
from lerobot_like.errors import InputError, nearest
from lerobot_like.features import REWARD, camera_keys, renamed
from lerobot_like.training import checks
from lerobot_like.training.config import ONLINE_SEEDS, TrainConfig
from lerobot_like.training.recording import Recording, find_or_record, read_recording


def open_given(config: TrainConfig) -> Dataset | None:
    if not config.dataset.is_given:
        return None
    dataset = _open(config, config.dataset.folder())
    config.dataset.root = config.dataset.root and dataset.root  # Absolute, to resume from any directory.
    return dataset


def open_recorded(config: TrainConfig, devices: DeviceEnv) -> Dataset:
    env = config.recorded_env or config.env  # A resumed run keeps its data, whatever it evaluates in.
    assert env is not None
    return _open(config, find_or_record(env, config.record, devices))


def fit_policy(config: TrainConfig, dataset: Dataset | None) -> None:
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
        checks.check_fits_dataset(config.policy, dataset.features, "the dataset")
    if config.env:
        config.policy = config.policy.fitted_to(simulated, "the environment")
        checks.check_fits_env(config.policy, config.env)
    if config.is_online:
        config.eval.seen_seeds = sorted({*config.eval.seen_seeds, (ONLINE_SEEDS[0], ONLINE_SEEDS[-1])})


def check_dataset(config: TrainConfig, dataset: Dataset) -> None:
    if config.policy.learns_from_reward:
        if REWARD not in dataset.keys:
            raise InputError(
                f"this policy learns from rewards, but {dataset.root} has no {REWARD}. If it has them under "
                "another name, use --rename_map; otherwise use --policy.type=act or diffusion."
            )
        dataset.check_finite(REWARD)
    if recording := read_recording(dataset.root):
        _follow_recording(config, recording)


def _open(config: TrainConfig, root: Path) -> Dataset:
    policy, size = config.policy, config.dataset.resize
    if size is None and policy.resize_inputs:  # A policy that was trained on resized frames goes on so.
        size = next((policy.input_features[key].shape[1:] for key in camera_keys(policy.input_features)), None)
    dataset = Dataset(open_reader(root), config.dataset.episodes, config.dataset.cache, policy.rename_map, size)
    known = [*dataset.raw_keys, *(config.env.features() if config.env else ())]
    for key in config.rename_map.keys() - set(known):
        guess = nearest(key, known)
        fix = f"Did you mean {guess}?" if guess else f"It has {', '.join(dataset.raw_keys)}."
        raise InputError(f"--rename_map renames {key}, which the dataset does not have. {fix}")
    return dataset


def _follow_recording(config: TrainConfig, recording: Recording) -> None:
    """Evaluate on other seeds than the recording's, but with its look."""
    if config.recorded_env not in (None, recording.env):
        raise InputError(
            "the dataset was recorded with other --env.* settings than the one that this run was trained on. Give "
            "that one with --dataset.root, or start a new run from these weights with --policy.path."
        )
    config.recorded_env = recording.env
    config.eval.seen_seeds = sorted({*config.eval.seen_seeds, recording.seed_span})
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
