"""Writing a policy as a `pretrained_model` folder for LeRobot 0.7.1."""

import dataclasses
import json
import math
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from lerobot_like import console, files
from lerobot_like.errors import InputError
from lerobot_like.features import ACTION, ENV_STATE, IMAGE, STATE, Batch, camera_keys
from lerobot_like.policies import ACTConfig, DiffusionConfig, PolicyConfig, TDMPCConfig
from lerobot_like.policies.config import PASSING_FIELDS
from lerobot_like.policies.diffusion.vision import cell_places
from lerobot_like.policies.lerobot.config import EPS, POSTPROCESSOR_FILE, PREPROCESSOR_FILE, TYPES
from lerobot_like.policies.lerobot.names import lerobot_names
from lerobot_like.policies.locate import CONFIG_FILE, WEIGHTS_FILE
from lerobot_like.policies.normalizer import STATS_OF
from lerobot_like.policies.policy import Policy
from lerobot_like.policies.tdmpc.model import SMALLEST_SIDE
from lerobot_like.settings import to_dict
from lerobot_like.tensors import write_tensors

_RESNET_STRIDE = 32


def export_policy(policy: Policy, folder: Path) -> None:
    config = policy.config
    if obstacles := list(_obstacles(config)):
        raise InputError(f"LeRobot cannot express {', nor '.join(obstacles)}. Train without that to export.")
    keys, rename_map = _keys(config)
    features = {keys[key]: to_dict(feature) for key, feature in config.features.items()}
    scaling = {"eps": config.normalization_eps or EPS, "norm_map": config.normalization_mapping}
    on_cpu = _step("device_processor", device="cpu", float_dtype=None)
    before = [_step("rename_observations_processor", rename_map=rename_map), _step("to_batch_processor"), on_cpu]
    if config.resize_inputs and (cameras := camera_keys(config.features)):
        size = config.features[cameras[0]].shape[1:]
        before.append(_step("image_crop_resize_processor", crop_params_dict=None, resize_size=size))
    before.append(_step("normalizer_processor", features=features, **scaling))
    after = [_step("unnormalizer_processor", features={ACTION: features[ACTION]}, **scaling), on_cpu]

    with files.whole_folder(folder, seal=CONFIG_FILE) as partial:
        files.write_json(partial / CONFIG_FILE, _settings(config, features))
        write_tensors(partial / WEIGHTS_FILE, _weights(policy))
        for file, steps, index in (PREPROCESSOR_FILE, before, len(before) - 1), (POSTPROCESSOR_FILE, after, 0):
            name = Path(file).stem
            steps[index]["state_file"] = f"{name}_step_{index}_{steps[index]['registry_name']}.safetensors"
            write_tensors(partial / steps[index]["state_file"], _stats(policy, keys, to_divide_by=steps is before))
            files.write_json(partial / file, {"name": name, "steps": steps})
    if rename_map:
        console.warn(
            f"LeRobot's commands drop a saved renaming, so give them --rename_map={shlex.quote(json.dumps(rename_map))}"
        )


def _obstacles(config: PolicyConfig) -> Iterator[str]:
    """What LeRobot's policy of the same type lacks or refuses."""
    inputs, kind = config.input_features, to_dict(config)["type"]
    sizes = [inputs[key].shape[1:] for key in camera_keys(inputs)]
    if kind not in TYPES:
        yield f"--policy.type={kind}"
    if STATE not in inputs:
        yield f"{kind} without {STATE}"
    if len(set(sizes)) > 1 and (config.resize_inputs or isinstance(config, DiffusionConfig)):
        yield f"{kind} with cameras of different sizes (see --dataset.resize)"
    if isinstance(config, ACTConfig | DiffusionConfig):
        if not sizes and ENV_STATE not in inputs:
            yield f"{kind} with neither a camera nor {ENV_STATE}"
        if sizes and not config.vision_backbone.startswith("resnet"):
            yield f"--policy.vision_backbone={config.vision_backbone}"
    if isinstance(config, ACTConfig) and config.replace_final_stride_with_dilation:
        if sizes and config.vision_backbone in ("resnet18", "resnet34"):
            yield f"--policy.replace_final_stride_with_dilation on {config.vision_backbone}"
    elif isinstance(config, DiffusionConfig):
        if config.horizon % (multiple := 2 ** len(config.down_dims)):
            yield f"--policy.horizon={config.horizon}, which is not a multiple of {multiple}"
    elif isinstance(config, TDMPCConfig):
        if len(sizes) > 1:
            yield "tdmpc with several cameras"
        if any(height != width or height < SMALLEST_SIDE for height, width in sizes):
            yield f"tdmpc with pictures that are not square, or under {SMALLEST_SIDE} pixels (see --dataset.resize)"
        if config.use_mpc and config.uncertainty_regularizer_coeff and config.q_ensemble_size == 1:
            yield "--policy.uncertainty_regularizer_coeff with one Q head"


def _keys(config: PolicyConfig) -> tuple[dict[str, str], dict[str, str]]:
    """Each of our keys in the exported policy, and the renaming that takes the robot's keys to those.

    LeRobot's commands drop a saved renaming, so a camera keeps the robot's key wherever it can.
    """
    keys, rename_map = {ACTION: ACTION}, {}
    for key, feature in config.input_features.items():
        raw = config.raw_key(key)
        if not raw.startswith("observation."):
            raise InputError(
                f"LeRobot cannot express the key {raw}: it drops all that do not start with 'observation.'. "
                f"Say what the robot calls {key} with --rename_map, where '{{}}' means the same."
            )
        keys[key] = key
        if feature.type == "VISUAL":  # Its TD-MPC finds the camera under one key only, and it resizes by name.
            fitting = raw if "image" in raw else f"observation.images.{raw.removeprefix('observation.')}"
            keys[key] = IMAGE if isinstance(config, TDMPCConfig) else fitting
        if raw != keys[key]:
            rename_map[raw] = keys[key]
    return keys, rename_map


def _settings(config: PolicyConfig, features: dict[str, Any]) -> dict[str, Any]:
    ours_only = {*PASSING_FIELDS, *(field.name for field in dataclasses.fields(config) if "hidden" in field.metadata)}
    settings = {name: value for name, value in to_dict(config).items() if name not in ours_only}
    settings["input_features"] = {key: feature for key, feature in features.items() if key != ACTION}
    if "vision_backbone" in settings:
        settings["pretrained_backbone_weights"] = None  # They are in the file, and a robot may be offline.
        if not camera_keys(config.features):
            settings["vision_backbone"] = "resnet18"  # Never built, but checked.
    if "compile_model" in settings:
        settings["compile_model"] = False  # LeRobot would then look for other tensor names.
    return settings | {"push_to_hub": False}


def _weights(policy: Policy) -> Batch:
    state, config = policy.state_dict(), policy.config
    weights = {theirs: state[ours].contiguous() for ours, theirs in lerobot_names(policy).items()}
    for name in [name for name in weights if name.endswith(".pool.nets.bias")]:
        assert isinstance(config, DiffusionConfig)
        height, width = (
            math.ceil(side / _RESNET_STRIDE) for side in config.picture_sizes(camera_keys(config.features)[0])[1]
        )
        weights[name.replace(".nets.bias", ".pos_grid")] = cell_places(height, width)
    return weights


def _stats(policy: Policy, keys: dict[str, str], to_divide_by: bool) -> Batch:
    """Statistics under which LeRobot's arithmetic gives our results, for constant columns too."""
    normalizer = policy.normalizer
    stats: Batch = {}
    for key, mode in normalizer.modes.items():
        values = normalizer.stats(key)
        if to_divide_by and mode != "IDENTITY" and policy.config.normalization_eps is None:
            (first, second), is_constant = STATS_OF[mode], normalizer.is_constant(key)
            centre = normalizer.centre_and_spread(key)[0]
            if mode == "MEAN_STD":
                values[second] = values[second].masked_fill(is_constant, 1.0) - EPS
            else:
                values[first] = torch.where(is_constant, centre - 1, values[first])
                values[second] = torch.where(is_constant, centre + 1, values[second])
        stats |= {f"{keys[key]}.{name}": values[name].clone() for name in STATS_OF[mode]}
    return stats


def _step(name: str, **options: Any) -> dict[str, Any]:
    return {"registry_name": name, "config": options}
