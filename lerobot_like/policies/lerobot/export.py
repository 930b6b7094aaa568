"""Writing a policy as a `pretrained_model` folder for LeRobot 0.7.1."""

import dataclasses
import json
import math
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from lerobot_like.errors import InputError
from lerobot_like.features import ACTION, ENV_STATE, IMAGE, STATE, Batch, camera_keys
from lerobot_like.policies.act.config import ACTConfig
from lerobot_like.policies.common.normalizer import STATS_OF
from lerobot_like.policies.config import CONFIG_FILE, TRANSIENT_FIELDS, WEIGHTS_FILE, PolicyConfig
from lerobot_like.policies.denoising.config import FILM_FIELDS
from lerobot_like.policies.denoising.options import ACTING_OPTIONS, LOSS_OPTIONS
from lerobot_like.policies.diffusion.config import DiffusionConfig
from lerobot_like.policies.lerobot.config import EPS, POSTPROCESSOR_FILE, PREPROCESSOR_FILE, TYPES
from lerobot_like.policies.lerobot.names import lerobot_names
from lerobot_like.policies.networks.spatial_softmax import coordinate_grid
from lerobot_like.policies.policy import Policy
from lerobot_like.policies.relative.config import RELATIVE_FIELDS
from lerobot_like.policies.tdmpc.config import ANGLE_FIELDS, TDMPC2_FIELDS, TDMPCConfig
from lerobot_like.policies.tdmpc.model import MIN_IMAGE_SIDE
from lerobot_like.utils import files
from lerobot_like.utils.columns import is_unchanged
from lerobot_like.utils.console import log
from lerobot_like.utils.settings import to_dict
from lerobot_like.utils.tensors import write_tensors

_RESNET_STRIDE = 32


def export_policy(policy: Policy, folder: Path) -> None:
    config = policy.config
    if unsupported := list(_unsupported_by_lerobot(config)):
        raise InputError(f"LeRobot cannot express {', nor '.join(unsupported)}. Train without that to export.")
    _check_columns(config)
    keys, rename_map = _exported_keys(config)
    features = {keys[key]: to_dict(feature) for key, feature in config.features.items()}
    normalization = {"eps": config.normalization_eps or EPS, "norm_map": config.normalization_mapping}

    to_cpu = _step("device_processor", device="cpu", float_dtype=None)
    preprocessor = [_step("rename_observations_processor", rename_map=rename_map), _step("to_batch_processor"), to_cpu]
    if config.resize_inputs and (cameras := camera_keys(config.features)):
        size = config.features[cameras[0]].shape[1:]
        preprocessor.append(_step("image_crop_resize_processor", crop_params_dict=None, resize_size=size))
    normalizer = _step("normalizer_processor", features=features, **normalization)
    unnormalizer = _step("unnormalizer_processor", features={ACTION: features[ACTION]}, **normalization)

    with files.atomic_folder(folder, seal=CONFIG_FILE) as partial:
        files.write_json(partial / CONFIG_FILE, _settings(config, features))
        write_tensors(partial / WEIGHTS_FILE, _weights(policy))
        stats = _stats(policy, keys, guard_constant_columns=config.normalization_eps is None)
        _write_processor(partial / PREPROCESSOR_FILE, [*preprocessor, normalizer], normalizer, stats)
        stats = _stats(policy, keys, guard_constant_columns=False)
        _write_processor(partial / POSTPROCESSOR_FILE, [unnormalizer, to_cpu], unnormalizer, stats)
    if rename_map:
        log.warning(
            f"LeRobot's commands drop a saved renaming, so give them --rename_map={shlex.quote(json.dumps(rename_map))}"
        )


def _check_columns(config: PolicyConfig) -> None:
    if (data := config.trained_on) is None:
        return
    for key, parts in data.parts.items():
        if key not in config.features or is_unchanged(key, parts, data.recorded):
            continue
        built = f"--dataset.columns built {key} from {', '.join(map(str, parts))}"
        if key != ACTION:
            raise InputError(
                f"LeRobot cannot express this policy's input: {built}, and LeRobot has no processor step that slices "
                f"or joins columns. If the robot's code will build {key} itself, add --policy.trained_on=null."
            )
        log.warning(f"{built}. The export gives that one vector, in that order, and the robot's code has to split it.")


def _unsupported_by_lerobot(config: PolicyConfig) -> Iterator[str]:
    """Yield each thing in `config` that LeRobot's policy of the same type lacks or refuses."""
    inputs = config.input_features
    policy_type = to_dict(config)["type"]
    sizes = [inputs[key].shape[1:] for key in camera_keys(inputs)]
    if policy_type not in TYPES:
        yield f"--policy.type={policy_type}"
    if config.uses_language:
        yield f"{policy_type} with --policy.language_encoder"
    if STATE not in inputs:
        yield f"{policy_type} without {STATE}"
    if len(set(sizes)) > 1 and (config.resize_inputs or isinstance(config, DiffusionConfig)):
        yield f"{policy_type} with cameras of different sizes (see --dataset.resize)"
    if isinstance(config, ACTConfig | DiffusionConfig):
        if config.use_relative_actions:
            yield "--policy.use_relative_actions"
        if not sizes and ENV_STATE not in inputs:
            yield f"{policy_type} with neither a camera nor {ENV_STATE}"
        if sizes and not config.vision_backbone.startswith("resnet"):
            yield f"--policy.vision_backbone={config.vision_backbone}"
    if isinstance(config, DiffusionConfig):
        yield from (f"--policy.{name}={value}" for name, value in to_dict(config).items() if name in ACTING_OPTIONS)
        if config.prediction_type == "v_prediction":
            yield "--policy.prediction_type=v_prediction"
    if isinstance(config, ACTConfig) and config.replace_final_stride_with_dilation:
        if sizes and config.vision_backbone in ("resnet18", "resnet34"):
            yield f"--policy.replace_final_stride_with_dilation on {config.vision_backbone}"
    elif isinstance(config, DiffusionConfig) and config.denoiser != "unet":
        yield f"--policy.denoiser={config.denoiser}"
    elif isinstance(config, DiffusionConfig):
        multiple = 2 ** len(config.down_dims)
        if config.horizon % multiple:
            yield f"--policy.horizon={config.horizon}, which is not a multiple of {multiple}"
    elif isinstance(config, TDMPCConfig):
        if len(sizes) > 1:
            yield "tdmpc with several cameras"
        if any(height != width or height < MIN_IMAGE_SIDE for height, width in sizes):
            yield f"tdmpc with images that are not square, or under {MIN_IMAGE_SIDE} pixels (see --dataset.resize)"
        if config.use_mpc and config.uncertainty_regularizer_coeff and config.q_ensemble_size == 1:
            yield "--policy.uncertainty_regularizer_coeff with one Q head"
        yield from (f"--policy.{name}={value}" for name, value in to_dict(config).items() if name in TDMPC2_FIELDS)
        if config.angle_dims:
            yield f"--policy.angle_dims={config.angle_dims}"


def _exported_keys(config: PolicyConfig) -> tuple[dict[str, str], dict[str, str]]:
    """Return the exported name of each of our keys, and the rename map from the robot's keys to those names.

    LeRobot's commands drop a saved rename map, so a camera keeps the robot's key wherever it can.
    """
    keys = {ACTION: ACTION}
    rename_map = {}
    for key, feature in config.input_features.items():
        raw = config.raw_key(key)
        if not raw.startswith("observation."):
            raise InputError(
                f"LeRobot cannot express the key {raw}: it drops keys that do not start with 'observation.'. "
                f"Give the robot's name for {key} in --rename_map, or '{{}}' if the names are the same."
            )
        if feature.type != "VISUAL":
            keys[key] = key
        elif isinstance(config, TDMPCConfig):  # LeRobot's TD-MPC looks for its camera under this key only.
            keys[key] = IMAGE
        else:  # LeRobot resizes only the keys that contain "image".
            keys[key] = raw if "image" in raw else f"observation.images.{raw.removeprefix('observation.')}"
        if raw != keys[key]:
            rename_map[raw] = keys[key]
    return keys, rename_map


def _settings(config: PolicyConfig, features: dict[str, Any]) -> dict[str, Any]:
    omitted = {*TRANSIENT_FIELDS, *(field.name for field in dataclasses.fields(config) if "hidden" in field.metadata)}
    # A policy that reads these has been refused.
    omitted.update(RELATIVE_FIELDS, ANGLE_FIELDS, ("snap_to_known_task", "backbone_input_size", "freeze_batch_norm"))
    if isinstance(config, DiffusionConfig):
        omitted.update(FILM_FIELDS, LOSS_OPTIONS)  # None of them changes what a U-Net predicts.
        omitted.add("optimizer_lr_backbone")  # Of LeRobot's policies, only ACT has it.
    settings = {name: value for name, value in to_dict(config).items() if name not in omitted}
    settings["input_features"] = {key: feature for key, feature in features.items() if key != ACTION}
    if "vision_backbone" in settings:
        settings["pretrained_backbone_weights"] = None  # They are in the export, and a robot may be offline.
        if not camera_keys(config.features):
            settings["vision_backbone"] = "resnet18"  # LeRobot checks the name even when it builds no backbone.
    if "compile_model" in settings:
        settings["compile_model"] = False  # Otherwise LeRobot would expect other tensor names.
    return settings | {"push_to_hub": False}


def _weights(policy: Policy) -> Batch:
    state, config = policy.state_dict(), policy.config
    weights = {theirs: state[ours].contiguous() for ours, theirs in lerobot_names(policy).items()}
    if isinstance(config, DiffusionConfig) and (cameras := camera_keys(config.features)):
        # LeRobot stores each spatial softmax's coordinate grid, which we compute.
        _, crop_size = config.image_sizes(cameras[0])
        height, width = (math.ceil(side / _RESNET_STRIDE) for side in crop_size)
        for name in [name for name in weights if name.endswith(".pool.nets.bias")]:
            weights[name.replace(".nets.bias", ".pos_grid")] = coordinate_grid(height, width)
    return weights


def _stats(policy: Policy, keys: dict[str, str], guard_constant_columns: bool) -> Batch:
    """Return the statistics to export. The guard gives a constant column a scale of 1, as our normalizer does."""
    normalizer = policy.normalizer
    stats: Batch = {}
    for key, mode in normalizer.modes.items():
        values = normalizer.stats(key)
        if guard_constant_columns and mode != "IDENTITY":
            is_constant = normalizer.is_constant(key)
            if mode == "MEAN_STD":
                values["std"] = values["std"].masked_fill(is_constant, 1.0) - EPS  # LeRobot adds EPS back.
            else:
                low, high = STATS_OF[mode]
                offset, _ = normalizer.offset_and_scale(key)
                values[low] = torch.where(is_constant, offset - 1, values[low])
                values[high] = torch.where(is_constant, offset + 1, values[high])
        stats |= {f"{keys[key]}.{name}": values[name].clone() for name in STATS_OF[mode]}
    return stats


def _step(name: str, **options: Any) -> dict[str, Any]:
    return {"registry_name": name, "config": options}


def _write_processor(path: Path, steps: list[dict[str, Any]], stats_step: dict[str, Any], stats: Batch) -> None:
    """Write a processor's steps, and `stats` as the state of `stats_step`, which is one of them."""
    state_file = f"{path.stem}_step_{steps.index(stats_step)}_{stats_step['registry_name']}.safetensors"
    stats_step["state_file"] = state_file
    write_tensors(path.with_name(state_file), stats)
    files.write_json(path, {"name": path.stem, "steps": steps})
