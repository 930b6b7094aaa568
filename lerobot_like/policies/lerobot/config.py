"""LeRobot's config.json and processor files, as our settings. Imports no torch.

Up to 0.3.3 the statistics lie among the weights. From 0.4.0, two lists of processor steps name their files.
"""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from lerobot_like.errors import InputError
from lerobot_like.features import ACTION, FeatureType
from lerobot_like.files import read_json
from lerobot_like.policies.config import PolicyConfig

PREPROCESSOR_FILE = "policy_preprocessor.json"
POSTPROCESSOR_FILE = "policy_postprocessor.json"
EPS = 1e-8  # What LeRobot adds to a spread, unless its files say otherwise.
TYPES = ("act", "diffusion", "tdmpc")

# Where and how fast it ran, and how it was published. None of them changes what the weights compute.
_HARMLESS = {
    *("device", "use_amp", "optimizer_fused", "compile_model", "compile_mode", "trust_remote_code"),
    *("push_to_hub", "repo_id", "private", "tags", "license", "pretrained_path", "pretrained_revision"),
}
_HARMLESS_VALUES = {"use_peft": (False, None), "dtype": (None, "float32", "torch.float32")}
# Their defaults differ between LeRobot's versions, so an absent one cannot be filled in.
_ALWAYS_STATED = ("input_features", "output_features", "normalization_mapping")
_STATED = {"diffusion": ("horizon", "n_action_steps", "crop_shape", "use_group_norm")}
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


def read_settings(folder: Path, config_file: str) -> dict[str, Any]:
    path = folder / config_file
    theirs = read_json(path)
    kind = theirs.pop("type", None)
    if kind not in TYPES:
        found = "no type" if kind is None else f"a policy of type {kind}"
        raise InputError(f"{path} describes {found}. Only LeRobot's {', '.join(TYPES)} from 2025 on can be opened.")
    ours = {field.name for field in dataclasses.fields(PolicyConfig.get_choice_class(kind)) if "help" in field.metadata}
    settings = {"type": kind}
    for name, value in theirs.items():
        if name in _HARMLESS or value in _HARMLESS_VALUES.get(name, ()):
            continue
        if name not in ours - {"path"}:
            raise InputError(
                f"{path} sets {name} to {value}, which is not supported here and could change the policy's "
                "actions. If you know that it does not, remove it from a copy of that file."
            )
        settings[name] = value
    for name in (*_ALWAYS_STATED, *_STATED.get(kind, ())):
        if name not in settings or (name in _ALWAYS_STATED and not settings[name]):
            raise InputError(f"{path} does not state {name}, and it cannot be guessed. Restore the file.")
    try:
        return as_lerobot_reads(settings) | _processing(folder, settings)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise InputError(f"the JSON files in {folder} lack or garble {error}. Restore them.") from error


def stats_files(folder: Path) -> tuple[Path | None, Path | None] | None:
    """The files with the inputs' and the action's statistics. None in the older layout."""
    if not _has_processors(folder):
        return None
    return _only(folder, PREPROCESSOR_FILE, "normalizer").state_file, _only(
        folder, POSTPROCESSOR_FILE, "unnormalizer"
    ).state_file


def as_lerobot_reads(settings: dict[str, Any]) -> dict[str, Any]:
    # A further STATE feature, such as observation.effort, is listed there but never reaches the network.
    inputs = {
        key: feature
        for key, feature in settings["input_features"].items()
        if feature["type"] != "STATE" or key == "observation.state"
    }
    settings = settings | {"input_features": inputs, "normalization_eps": EPS}
    settings["normalization_mapping"] = _all_modes(settings["normalization_mapping"])
    if "replace_final_stride_with_dilation" in settings:  # It is declared as an int there.
        settings["replace_final_stride_with_dilation"] = bool(settings["replace_final_stride_with_dilation"])
    return settings


def _processing(folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """What the processors do. They have the last word, since LeRobot's policy does none of it."""
    if not _has_processors(folder):
        return {}
    normalizer, unnormalizer = (
        _only(folder, PREPROCESSOR_FILE, "normalizer"),
        _only(folder, POSTPROCESSOR_FILE, "unnormalizer"),
    )
    modes = _all_modes(normalizer.options["norm_map"]) | {
        "ACTION": _all_modes(unnormalizer.options["norm_map"])["ACTION"]
    }
    found = {"normalization_mapping": modes, "normalization_eps": normalizer.options.get("eps", EPS)}
    inputs = as_lerobot_reads(settings)["input_features"]
    for key, feature in inputs.items():
        if modes[feature["type"]] != "IDENTITY" and key not in normalizer.options["features"]:
            raise InputError(f"{folder / PREPROCESSOR_FILE} has no statistics for {key}. Restore the file.")
    order = [
        step
        for step in _steps(folder, PREPROCESSOR_FILE)
        if step.name not in ("to_batch_processor", "device_processor")
    ]
    for step in order[:-1] if order[-1] == normalizer else order:
        size = step.options.get("resize_size")
        cameras = {key: feature["shape"][1:] for key, feature in inputs.items() if feature["type"] == "VISUAL"}
        if step.name == "rename_observations_processor" and "rename_map" not in found:
            found["rename_map"] = step.options.get("rename_map") or {}
        elif (
            size
            and not step.options.get("crop_params_dict")
            and all("image" in key and size == cameras[key] for key in cameras)
        ):
            found["resize_inputs"] = True
        else:
            raise InputError(f"{folder / PREPROCESSOR_FILE} uses {step.name} in a way that is not supported here.")
    return found


def _all_modes(modes: dict[str, str]) -> dict[str, str]:
    return {kind: modes.get(kind, "IDENTITY") for kind in get_args(FeatureType)}


def _has_processors(folder: Path) -> bool:
    return (folder / PREPROCESSOR_FILE).exists() or (folder / POSTPROCESSOR_FILE).exists()


def _only(folder: Path, file: str, kind: str) -> _Step:
    steps = _steps(folder, file)
    matching = [step for step in steps if step.name == f"{kind}_processor"]
    if len(matching) != 1:
        raise InputError(f"{folder / file} has {len(matching)} {kind} steps, not one, so its statistics are unknown.")
    if kind == "unnormalizer" and any(step not in matching and step.name != "device_processor" for step in steps):
        raise InputError(f"{folder / file} does more than unnormalise the {ACTION}, which is not supported here.")
    return matching[0]


def _steps(folder: Path, file: str) -> list[_Step]:
    steps = []
    for entry in read_json(folder / file)["steps"]:
        name, options = entry.get("registry_name") or entry["class"], entry.get("config") or {}
        if name not in _STEP_OPTIONS:
            raise InputError(f"{folder / file} has the step {name}, which is not supported here.")
        for option, value in options.items():
            if option not in _STEP_OPTIONS[name] or (
                option == "float_dtype" and value not in _HARMLESS_VALUES["dtype"]
            ):
                raise InputError(f"{folder / file} sets {option} to {value} in {name}, which is not supported here.")
        state_file = entry.get("state_file")
        if state_file and Path(state_file).name != state_file:
            raise InputError(f"{folder / file} names {state_file}, which is outside its folder.")
        steps.append(_Step(name, options, folder / state_file if state_file else None))
    return steps
