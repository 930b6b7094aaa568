"""Opening a dataset for a policy, and what the policy remembers of it."""

import dataclasses

from lerobot_like.config.train import TrainConfig
from lerobot_like.datasets.config import DatasetConfig
from lerobot_like.datasets.layout import Layout, Reading
from lerobot_like.datasets.source import Source, open_source
from lerobot_like.envs import EnvConfig
from lerobot_like.features import ACTION, ENV_STATE, STATE, Feature, FeatureType, camera_keys, renamed
from lerobot_like.policies import PolicyConfig
from lerobot_like.policies.relative.config import RelativeActionsConfig
from lerobot_like.utils.columns import Column
from lerobot_like.utils.console import log

_VECTORS: dict[str, FeatureType] = {STATE: "STATE", ENV_STATE: "ENV"}


def open_as_trained(settings: DatasetConfig, policy: PolicyConfig) -> Source:
    """Open a dataset as a saved policy saw its own: its keys, columns, order of joints, cameras and image size.

    `policy.raw_observation` turns its rows into what `select_action` takes. `settings.columns` is not used.
    """
    settings = dataclasses.replace(settings, columns=None)
    return _open(settings, policy, Reading(policy.trained_on, is_legacy=policy.trained_on is None))


def open_for_new_run(settings: DatasetConfig, policy: PolicyConfig) -> Source:
    return _open(settings, policy, _new_reading(policy))


def remembering(policy: PolicyConfig, config: TrainConfig, source: Source | None) -> PolicyConfig:
    """Return a new run's policy with the columns, names and rate of its data, or with no data, of its environment."""
    if source:
        layout, fps = source.layout, source.fps
    else:
        assert config.env is not None
        layout, fps = _simulated_layout(config.env, config.dataset, policy), config.env.fps
    return dataclasses.replace(policy, trained_on=layout.trained_on(fps, (*_VECTORS, ACTION, *policy.features)))


def without_stale_renames(config: TrainConfig, source: Source | None) -> PolicyConfig:
    """Return a new run's policy without the inherited renames whose keys neither its data nor its environment has."""
    policy = config.policy
    if config.rename_map or not policy.path:
        return policy
    present = {*(source.raw_keys if source else ()), *(config.env.features() if config.env else ())}
    if stale := [key for key in policy.rename_map if key not in present]:
        log.info(f"the data has no {', '.join(stale)}, so the policy's --rename_map for that is dropped")
    return dataclasses.replace(
        policy, rename_map={old: new for old, new in policy.rename_map.items() if old in present}
    )


def needs_names(settings: DatasetConfig, policy: PolicyConfig) -> bool:
    """Return whether the flags may refer to joints by name."""
    return bool(settings.columns) or (isinstance(policy, RelativeActionsConfig) and policy.use_relative_actions)


def _open(settings: DatasetConfig, policy: PolicyConfig, reading: Reading) -> Source:
    cameras = camera_keys(policy.input_features)
    if settings.resize is None and policy.resize_inputs and cameras:  # A policy trained on resized frames stays so.
        _, height, width = policy.input_features[cameras[0]].shape
        settings = dataclasses.replace(settings, resize=(height, width))
    source = open_source(settings, policy.rename_map, reading)
    if policy.input_features and set(cameras) <= set(source.camera_keys):  # The others may even lack files.
        source.camera_keys = cameras
    return source


def _new_reading(policy: PolicyConfig) -> Reading:
    vectors = [key for key, kind in _VECTORS.items() if not policy.can_read(key, Feature(kind, (2, 2)))]
    return Reading(inherited=policy.trained_on if policy.path else None, flattened=(*vectors, ACTION))


def _simulated_layout(env: EnvConfig, settings: DatasetConfig, policy: PolicyConfig) -> Layout:
    columns, reading = settings.built_columns, _new_reading(policy)
    names = {}
    if needs_names(settings, policy) or (reading.inherited and reading.inherited.columns):
        with env.each_task()[0].make() as simulator:  # Only a simulator knows its joints' names.
            names = simulator.column_names
    recorded = {
        key: Column.of(feature.shape, names.get(key, ()))
        for key, feature in env.features().items()
        if feature.type != "VISUAL"
    }
    reading = dataclasses.replace(reading, flattened=tuple(key for key in reading.flattened if key != ACTION))
    return Layout({"the environment": renamed(recorded, policy.rename_map)}, columns, policy.rename_map, reading)
