"""Flags, files and presets as nested values, and how one overrides another. Imports no torch."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lerobot_like.errors import InputError, first_line
from lerobot_like.policies.locate import find_policy
from lerobot_like.runs.folder import FORMAT_VERSION, TRAIN_CONFIG_FILE
from lerobot_like.utils import files, hub
from lerobot_like.utils.flag_text import YAML_ERRORS, Unquoted, load_yaml
from lerobot_like.utils.settings import text_of, user_path

Values = dict[str, Any]

_PRESETS = Path(__file__).with_name("presets")
_MAX_YAML_BYTES = 2**20


def preset_names() -> list[str]:
    return sorted(path.stem for path in _PRESETS.glob("*.yaml"))


def describe_preset(name: str) -> str:
    """Return the opening comment of the preset's file."""
    lines = (_PRESETS / f"{name}.yaml").read_text().splitlines()
    return "\n".join(line.removeprefix("# ") for line in itertools.takewhile(lambda line: line.startswith("#"), lines))


def merge(*layers: Mapping[str, Any]) -> Values:
    """Later layers win, key by key. A group whose `type` changes is replaced whole, as are a rename_map and columns."""
    merged: Values = {}
    for layer in layers:
        for key, value in layer.items():
            below = merged.get(key)
            if isinstance(value, Mapping) and isinstance(below, Mapping):
                both_have_types = key in ("policy", "env") and "type" in value and "type" in below
                retyped = both_have_types and value["type"] != below["type"]
                value = value if retyped or key in ("rename_map", "columns") else merge(below, value)
            merged[key] = value
    return merged


def read_preset(name: object) -> Values:
    if name is None:
        return {}
    if text_of(name, "preset") not in preset_names():
        raise InputError(f"there is no preset {name!r}. Use one of: {', '.join(preset_names())}.")
    return read_config(_PRESETS / f"{name}.yaml")


def take_config_path(flags: Values) -> Path | None:
    """Remove --config_path from `flags`. A checkpoint's folder, or a hub id, stands for its train_config.json."""
    if "config_path" not in flags:
        return None
    path = user_path(text_of(flags.pop("config_path"), "config_path"))
    is_on_hub = (
        hub.is_repo_id(str(path)) and not path.exists() and path.suffix.lower() not in (".json", ".yaml", ".yml")
    )
    return find_policy(path) / TRAIN_CONFIG_FILE if path.is_dir() or is_on_hub else path


def read_config(path: Path | None) -> Values:
    """Return a file's settings. At its top level, `policy.type` stands for `type` under `policy`, as in a flag."""
    if path is None:
        return {}
    values = _read_json(path) if path.suffix.lower() == ".json" else _read_yaml(path)
    return merge(*(nested(str(key), value) for key, value in values.items()))


def _read_json(path: Path) -> Values:
    values = files.parse_json(files.read_text(path), str(path), parse_float=_float_or_text)
    return files.read_versioned(path, FORMAT_VERSION) if "format_version" in values else values


def _float_or_text(text: str) -> float | str:
    """Keep 1.10 as typed, in case it is a name."""
    return float(text) if repr(float(text)) == text else Unquoted(text)


def _read_yaml(path: Path) -> Values:
    text = files.read_text(path, _MAX_YAML_BYTES)
    try:
        values = load_yaml(text, str(path))
    except YAML_ERRORS as error:
        mark = getattr(error, "problem_mark", None)
        reason = f"line {mark.line + 1}: {getattr(error, 'problem', '')}" if mark else first_line(error)
        has_odd_spaces = "\N{NO-BREAK SPACE}" in text
        fix = "Replace its no-break spaces" if has_odd_spaces else "Check its indentation, brackets and quotes"
        raise InputError(f"{path} is not valid YAML ({reason}). {fix}.") from error
    if not isinstance(values, dict | None):
        found = "a list" if isinstance(values, list) else "one value"
        raise InputError(f"{path} must hold 'name: value' pairs, not {found}.")
    return values or {}


def group_in(values: Values, name: str) -> Values:
    return values[name] if isinstance(values.get(name), dict) else {}


def take(values: Values, flag: str) -> Any:
    """Remove `flag` and return its value. A group that it leaves empty goes too."""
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
