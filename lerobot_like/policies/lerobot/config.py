"""Translating LeRobot's config.json and processor files into our settings. Imports no torch.

Up to LeRobot 0.3.3 the normalization statistics are stored with the weights. From 0.4.0 they are in files of their
own, which the steps of a preprocessor and a postprocessor name.
"""

import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from lerobot_like.errors import InputError
from lerobot_like.features import ACTION, STATE, FeatureType
from lerobot_like.policies.config import CONFIG_FILE, TRANSIENT_FIELDS, PolicyConfig
from lerobot_like.policies.lerobot.options import IGNORED, UNSUPPORTED
from lerobot_like.utils.console import log
from lerobot_like.utils.files import read_json

PREPROCESSOR_FILE = "policy_preprocessor.json"
POSTPROCESSOR_FILE = "policy_postprocessor.json"
EPS = 1e-8  # LeRobot's normalization epsilon, unless its files give another.
TYPES = ("act", "diffusion", "tdmpc")

# These say how the checkpoint's own run was started, compiled and published, and do not carry over.
_RUN_OPTIONS = {*TRANSIENT_FIELDS, "pretrained_path", "pretrained_revision", "compile_model", "compile_mode"} - {"path"}
# The defaults of these differ between LeRobot's versions, so a missing one cannot be filled in.
_REQUIRED = ("input_features", "output_features", "normalization_mapping")
_REQUIRED_BY_TYPE = {"diffusion": ("horizon", "n_action_steps", "crop_shape", "use_group_norm")}
_STEP_NUMBER = re.compile(r"_step_\d+")
_STEP_OPTIONS = {
    "to_batch_processor": set(),
    "device_processor": {"device", "float_dtype"},
    "rename_observations_processor": {"rename_map"},
    "image_crop_resize_processor": {"crop_params_dict", "resize_size"},
    "normalizer_processor": {"eps", "features", "norm_map"},
    "unnormalizer_processor": {"eps", "features", "norm_map"},
}


@dataclass(frozen=True)
class _Step:
    name: str
    options: dict[str, Any]
    state_file: Path | None


def read_settings(folder: Path) -> dict[str, Any]:
    """Return the settings of the LeRobot checkpoint in `folder`, ready to build a PolicyConfig from."""
    path = folder / CONFIG_FILE
    saved = read_json(path)
    policy_type = saved.pop("type", None)
    if policy_type not in TYPES:
        found = "no type" if policy_type is None else f"a policy of type {policy_type}"
        raise InputError(f"{path} describes {found}. Only LeRobot's {', '.join(TYPES)} from 2025 on can be opened.")
    fields = dataclasses.fields(PolicyConfig.get_choice_class(policy_type))
    supported = {field.name for field in fields if "help" in field.metadata} - {"path"}
    settings = {"type": policy_type}
    for name, value in saved.items():
        if name in IGNORED or name in _RUN_OPTIONS or _is_neutral(name, value):
            continue
        if name not in supported:
            raise InputError(
                f"{path} sets {name} to {value}, which is not supported here and could change the policy's "
                "actions. If you know that it does not, remove it from a copy of that file."
            )
        settings[name] = value
    for name in (*_REQUIRED, *_REQUIRED_BY_TYPE.get(policy_type, ())):
        if name not in settings or (name in _REQUIRED and not settings[name]):
            raise InputError(f"{path} does not state {name}, and it cannot be guessed. Restore the file.")
    try:
        return with_lerobot_semantics(settings) | _processor_settings(folder, settings)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise InputError(
            f"the JSON files in {folder} have a missing or malformed entry: {error}. Restore them."
        ) from error


def stats_files(folder: Path) -> tuple[Path | None, Path | None] | None:
    """Return the files with the inputs' and the action's statistics, or None if they are stored with the weights."""
    if not _has_processors(folder):
        return None
    normalizer, unnormalizer = _normalization_steps(folder)
    return _existing(normalizer.state_file), _existing(unnormalizer.state_file)


def with_lerobot_semantics(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that make our policy behave as LeRobot's does with `settings`."""
    # LeRobot lists other STATE features, such as observation.effort, but never feeds them to the network.
    inputs = {
        key: feature
        for key, feature in settings["input_features"].items()
        if feature["type"] != "STATE" or key == STATE
    }
    settings = settings | {"input_features": inputs, "normalization_eps": EPS}
    settings["normalization_mapping"] = _fill_modes(settings["normalization_mapping"])
    if "replace_final_stride_with_dilation" in settings:  # LeRobot declares it as an int.
        settings["replace_final_stride_with_dilation"] = bool(settings["replace_final_stride_with_dilation"])
    return settings


def _existing(state_file: Path | None) -> Path | None:
    """A state file's name has its step's number, which changes when steps are added to the processor or removed."""
    if state_file is None or state_file.exists():
        return state_file
    name = _STEP_NUMBER.sub("", state_file.name)
    matches = [path for path in state_file.parent.iterdir() if _STEP_NUMBER.sub("", path.name) == name]
    if len(matches) != 1:
        return state_file
    log.warning(f"a processor names {state_file}, which is missing, so {matches[0].name} is read instead.")
    return matches[0]


def _is_neutral(name: str, value: Any) -> bool:
    return name in UNSUPPORTED and value in UNSUPPORTED[name].neutral_values


def _processor_settings(folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """Return what the processors do. This overrides config.json, because LeRobot's policy does none of it itself."""
    if not _has_processors(folder):
        return {}
    normalizer, unnormalizer = _normalization_steps(folder)
    modes = _fill_modes(normalizer.options["norm_map"])
    modes["ACTION"] = _fill_modes(unnormalizer.options["norm_map"])["ACTION"]
    found = {"normalization_mapping": modes, "normalization_eps": normalizer.options.get("eps", EPS)}
    inputs = with_lerobot_semantics(settings)["input_features"]
    for key, feature in inputs.items():
        if modes[feature["type"]] != "IDENTITY" and key not in normalizer.options["features"]:
            raise InputError(f"{folder / PREPROCESSOR_FILE} has no statistics for {key}. Restore the file.")

    steps = _read_steps(folder / PREPROCESSOR_FILE)
    steps = [step for step in steps if step.name not in ("to_batch_processor", "device_processor")]
    if steps[-1] == normalizer:  # Anywhere else, it is refused below.
        steps.pop()
    for step in steps:
        if step.name == "rename_observations_processor" and "rename_map" not in found:
            found["rename_map"] = step.options.get("rename_map") or {}
        elif _only_resizes_to_input_size(step, inputs):
            found["resize_inputs"] = True
        else:
            raise InputError(f"{folder / PREPROCESSOR_FILE} uses {step.name} in a way that is not supported here.")
    return found


def _only_resizes_to_input_size(step: _Step, inputs: dict[str, Any]) -> bool:
    size = step.options.get("resize_size")
    if not size or step.options.get("crop_params_dict"):
        return False
    cameras = {key: feature for key, feature in inputs.items() if feature["type"] == "VISUAL"}
    return all("image" in key and feature["shape"][1:] == size for key, feature in cameras.items())


def _fill_modes(modes: dict[str, str]) -> dict[str, str]:
    """LeRobot does not normalize a feature type that has no mode."""
    return {feature_type: modes.get(feature_type, "IDENTITY") for feature_type in get_args(FeatureType)}


def _has_processors(folder: Path) -> bool:
    return (folder / PREPROCESSOR_FILE).exists() or (folder / POSTPROCESSOR_FILE).exists()


def _normalization_steps(folder: Path) -> tuple[_Step, _Step]:
    """Return the preprocessor's normalizer and the postprocessor's unnormalizer."""
    normalizer = _single_step(folder / PREPROCESSOR_FILE, "normalizer_processor")
    path = folder / POSTPROCESSOR_FILE
    unnormalizer = _single_step(path, "unnormalizer_processor")
    if any(step.name not in (unnormalizer.name, "device_processor") for step in _read_steps(path)):
        raise InputError(f"{path} does more than unnormalize the {ACTION}, which is not supported here.")
    return normalizer, unnormalizer


def _single_step(path: Path, name: str) -> _Step:
    matching = [step for step in _read_steps(path) if step.name == name]
    if len(matching) != 1:
        raise InputError(f"{path} has {len(matching)} {name} steps instead of one, so its statistics are unknown.")
    return matching[0]


def _read_steps(path: Path) -> list[_Step]:
    steps = []
    for entry in read_json(path)["steps"]:
        name = entry.get("registry_name") or entry["class"]
        options = entry.get("config") or {}
        if name not in _STEP_OPTIONS:
            raise InputError(f"{path} has the step {name}, which is not supported here.")
        for option, value in options.items():
            changes_dtype = option == "float_dtype" and not _is_neutral("dtype", value)
            if option not in _STEP_OPTIONS[name] or changes_dtype:
                raise InputError(f"{path} sets {option} to {value} in {name}, which is not supported here.")
        state_file = entry.get("state_file")
        if state_file and Path(state_file).name != state_file:
            raise InputError(f"{path} names {state_file}, which is outside its folder.")
        steps.append(_Step(name, options, path.parent / state_file if state_file else None))
    return steps
