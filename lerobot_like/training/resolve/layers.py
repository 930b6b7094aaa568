"""Flags, files and presets as nested values, and how one lies over another. Imports no torch."""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lerobot_like import files, hub
from lerobot_like.errors import InputError, first_line
from lerobot_like.policies.locate import find_policy
from lerobot_like.settings import YAML_ERRORS, load_yaml, user_path
from lerobot_like.training.run_folder import FORMAT_VERSION, TRAIN_CONFIG_FILE

Values = dict[str, Any]

_PRESETS = Path(__file__).parents[2] / "presets"
_MOST_YAML_BYTES = 2**20


def preset_names() -> list[str]:
    return sorted(path.stem for path in _PRESETS.glob("*.yaml"))


def describe_preset(name: str) -> str:
    """Its file's opening comment."""
    lines = (_PRESETS / f"{name}.yaml").read_text().splitlines()
    return "\n".join(line.removeprefix("# ") for line in itertools.takewhile(lambda line: line.startswith("#"), lines))


def merge(*layers: Mapping[str, Any]) -> Values:
    """Later layers win, key by key. A group whose `type` changes starts afresh, as does a rename_map."""
    merged: Values = {}
    for layer in layers:
        for key, value in layer.items():
            below = merged.get(key)
            if isinstance(value, Mapping) and isinstance(below, Mapping):
                retyped = key in ("policy", "env") and value.get("type", below.get("type")) != below.get(
                    "type", value.get("type")
                )
                value = value if retyped or key == "rename_map" else merge(below, value)
            merged[key] = value
    return merged


def read_preset(name: object) -> Values:
    if name is None:
        return {}
    if name not in preset_names():
        raise InputError(f"there is no preset {name!r}. Use one of: {', '.join(preset_names())}.")
    return read_config(_PRESETS / f"{name}.yaml")


def take_config_path(flags: Values) -> Path | None:
    """Takes --config_path out of `flags`. A checkpoint's folder, or a hub id, stands for its train_config.json."""
    if "config_path" not in flags:
        return None
    path = user_path(str(flags.pop("config_path")))
    is_on_hub = (
        hub.is_repo_id(str(path)) and not path.exists() and path.suffix.lower() not in (".json", ".yaml", ".yml")
    )
    return find_policy(path) / TRAIN_CONFIG_FILE if path.is_dir() or is_on_hub else path


def read_config(path: Path | None) -> Values:
    if path is None:
        return {}
    if path.suffix.lower() == ".json":
        values = files.read_json(path)
        return files.read_versioned(path, FORMAT_VERSION) if "format_version" in values else values
    try:
        values = load_yaml(files.read_text(path, _MOST_YAML_BYTES), str(path))
    except YAML_ERRORS as error:
        mark = getattr(error, "problem_mark", None)
        reason = f"line {mark.line + 1}: {getattr(error, 'problem', '')}" if mark else first_line(error)
        raise InputError(f"{path} is not valid YAML ({reason}). Mend it.") from error
    if not isinstance(values, dict | None):
        raise InputError(f"{path} must hold 'name: value' pairs, not a {type(values).__name__}.")
    return values or {}


def group_in(values: Values, name: str) -> Values:
    return values[name] if isinstance(values.get(name), dict) else {}


def flatten(values: Values, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        yield from flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else [(f"{prefix}{key}", value)]


def take(values: Values, flag: str) -> Any:
    """Removes it, and any group that it leaves empty."""
    first, _, rest = flag.partition(".")
    if not rest:
        return values.pop(first, None)
    if not isinstance(group := values.get(first), dict) or not group:
        return None
    value = take(group, rest)
    if not group:
        del values[first]
    return value


def nested(flag: str, value: Any) -> Values:
    first, _, rest = flag.partition(".")
    return {first: nested(rest, value) if rest else value}
