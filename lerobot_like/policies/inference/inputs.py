"""Describing the raw observation that a policy takes. Imports no torch."""

from collections.abc import Iterable

from lerobot_like.features import renamed
from lerobot_like.policies.config import PolicyConfig
from lerobot_like.utils.columns import is_ready_made
from lerobot_like.utils.observations import Input


def describe_inputs(config: PolicyConfig, available: Iterable[str] = ()) -> dict[str, Input]:
    """Return each key that the policy reads, under the robot's name for it.

    A caller may instead have a key under the policy's name, or already built from its columns. `available` tells.
    """
    own_names = renamed({key: key for key in available}, config.rename_map)
    data = config.trained_on
    resizes = config.resize_inputs or getattr(config, "resize_shape", None) is not None
    inputs: dict[str, Input] = {}
    used: dict[str, set[int]] = {}
    for key, feature in config.input_features.items():
        if feature.type == "VISUAL":
            inputs[key] = Input("image", feature.shape, any_size=resizes)
        elif data and key in data.parts and not is_ready_made(key, data.parts[key], own_names):
            for part in data.parts[key]:
                used.setdefault(part.key, set()).update(part.indices)
        else:
            inputs[key] = Input("vector", feature.shape)
    for key, dimensions in used.items():
        assert data is not None
        inputs.setdefault(key, Input("vector", data.recorded[key].shape, used_dimensions=sorted(dimensions)))
    return {own_names.get(key) or config.raw_key(key): each for key, each in inputs.items()}
