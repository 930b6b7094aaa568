"""Opening a run's dataset, and fitting the policy to it and to the environment."""

import dataclasses
import math
import os
import signal
import sys

from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.config import validate
from lerobot_like.config.perturbations import check_augmentation, check_perturbations
from lerobot_like.config.train import TrainConfig
from lerobot_like.datasets.config import DatasetConfig
from lerobot_like.datasets.dataset import Dataset
from lerobot_like.datasets.io.store import FolderStore
from lerobot_like.datasets.source import format_ranges
from lerobot_like.datasets.stream import Stream, from_each_dataset
from lerobot_like.envs.recording import Recording
from lerobot_like.envs.tasks import padded_like
from lerobot_like.errors import InputError
from lerobot_like.features import ENV_STATE, REWARD, camera_keys
from lerobot_like.fitting import angles, coverage, sources, transfer
from lerobot_like.policies import PolicyConfig
from lerobot_like.recording import find_or_record, read_recording
from lerobot_like.runtime import launcher, worker_pool
from lerobot_like.utils.console import log
from lerobot_like.utils.text import plural

Splits = tuple[Dataset | Stream, Dataset | None]  # To train on, and held out for validation.
_MAX_CACHE_WORKERS = 8


def open_given(config: TrainConfig, is_resumed: bool) -> Splits:
    return _open(config, config.dataset, config.policy, is_resumed)


def open_recorded(config: TrainConfig, policy: PolicyConfig, devices: DeviceEnv, is_resumed: bool) -> Splits:
    env = config.recorded_env or config.env  # A resumed run keeps its data, whatever it evaluates in.
    assert env is not None
    root = find_or_record(env, config.record, devices, config.num_sim_workers)
    return _open(config, dataclasses.replace(config.dataset, root=str(root)), policy, is_resumed)


def padded_as_recorded(config: TrainConfig, dataset: Dataset | Stream | None) -> TrainConfig:
    """One task that is evaluated alone keeps the padding that it has in a recording of several."""
    env = config.env
    if not (env and dataset) or env.features().get(ENV_STATE) in (None, dataset.features.get(ENV_STATE)):
        return config
    return dataclasses.replace(config, env=padded_like(env, [each.env for each in recordings_of(dataset, False)]))


def fit_policy(config: TrainConfig, dataset: Dataset | Stream | None, is_resumed: bool) -> PolicyConfig:
    """Return the policy's config with its features, which the dataset and the environment must both provide."""
    policy = config.policy
    if not is_resumed:
        source = dataset.source if dataset else None
        policy = sources.remembering(sources.without_stale_renames(config, source), config, source)
    simulated = policy.as_seen(config.env.features()) if config.env else {}
    if size := config.dataset.resize:
        policy = dataclasses.replace(policy, resize_inputs=True)
        simulated |= {key: simulated[key].resized(size) for key in camera_keys(simulated)}
    offered = dataset.features if dataset else simulated
    if simulated and simulated.keys() <= offered.keys():  # PushT's data, for one, has both images and keypoints.
        offered = {key: feature for key, feature in offered.items() if key in simulated}
    if not is_resumed:
        policy = transfer.refitted(policy, offered)
    if dataset:
        policy = policy.fitted_to(offered, "the dataset")
        validate.check_fits_dataset(policy, dataset.features)  # Before the environment, as it is the likelier cause.
    if config.env:
        policy = policy.fitted_to(simulated, "the environment")
        validate.check_fits_env(policy, config.env)
        if config.evaluates:
            check_perturbations(config.eval, policy, config.env)
            validate.check_instructions(config.eval, policy, config.env)
    check_augmentation(config.dataset, policy)
    return angles.with_angle_dims(policy, config.env)


def start_caching(dataset: Dataset | Stream | None, policy: PolicyConfig, devices: DeviceEnv) -> None:
    """Start decoding frames on this rank's spare cores, while it builds the policy."""
    if not isinstance(dataset, Dataset) or sys.platform != "linux":
        return
    caches = dataset.caches(policy.input_features)
    n_workers = min(_MAX_CACHE_WORKERS, launcher.spare_cores(devices.local_world_size))
    for cache in caches:
        per_camera = math.ceil(n_workers / len(caches))
        cache.start_workers(per_camera, devices.local_rank, devices.local_world_size, _init_cache_worker)


def check_dataset(policy: PolicyConfig, dataset: Dataset | Stream, held_out: Dataset | None) -> None:
    if policy.learns_from_reward and REWARD not in dataset.keys:
        raise InputError(
            f"this policy learns from rewards, but {dataset.source.name} has no {REWARD}. If it has them under "
            "another name, use --rename_map; otherwise use --policy.type=act or diffusion."
        )
    for split in filter(None, (dataset, held_out)):
        validate.check_fits_dataset(policy, split.features)
        split.check_finite(policy.windows())
    summary = f"dataset: {plural(len(dataset.episodes), 'episode')}, {plural(len(dataset), 'frame')}"
    if held_out:
        summary += f", and {plural(len(held_out.episodes), 'episode')} held out"
    if rules := dataset.source.frame_rules:
        summary += f"; video frames are found by {' and by '.join(rules)}"
    log.info(summary)
    if len(dataset.source.readers) > 1:
        _describe_mixture(dataset, held_out, policy)


def recordings_of(dataset: Dataset | Stream | None, local_only: bool) -> list[Recording]:
    """Return the notes that `record` has left with the datasets, if it made them."""
    stores = [reader.store for reader in dataset.source.readers] if dataset else []
    stores = [store for store in stores if isinstance(store, FolderStore) or not local_only]
    return [recording for store in stores if (recording := read_recording(store))]


def _describe_mixture(dataset: Dataset | Stream, held_out: Dataset | None, policy: PolicyConfig) -> None:
    source, parts = dataset.source, dataset.dataset_slices()
    counts = dataset.sample_counts(policy.skipped_last_rows())
    weights = source.config.weights or [counts[part].sum() for part in parts]
    validated = source.by_dataset(held_out.episodes if held_out else [])
    for name, weight, part, own_held_out in zip(source.short_names, weights, parts, validated, strict=True):
        line = f"  {name}: {100 * weight / sum(weights):.3g}% of the samples"
        if episodes := dataset.episodes[part]:
            line += f", from episodes {format_ranges(episodes)}"
        log.info(f"{line}; validated on episodes {format_ranges(own_held_out)}" if own_held_out else line)


def _init_cache_worker() -> None:
    worker_pool.init_worker(os.getppid(), on_stop_signal=signal.SIG_DFL)


def _open(config: TrainConfig, settings: DatasetConfig, policy: PolicyConfig, is_resumed: bool) -> Splits:
    source = (sources.open_as_trained if is_resumed else sources.open_for_new_run)(settings, policy)
    coverage.check_has_cameras(policy, source)
    source.check_complete()
    training, held_out = source.split()
    dataset = (Stream if settings.streaming else Dataset)(source, training)
    source.check_renaming(config.rename_map, config.env.features() if config.env else ())
    coverage.check_each_dataset(source)
    coverage.check_standard_keys(source)
    if settings.streaming:
        held_out = from_each_dataset(source, held_out)
    return dataset, Dataset(source, held_out) if config.validates else None
