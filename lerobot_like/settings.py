"""Config dataclasses: declaring a field, and building one from what a user typed or wrote.

draccus gives the `--GROUP.type` registries and converts single values. The walk over the fields is ours,
so that every error names the flag and what it takes.
"""

import copy
import dataclasses
import inspect
import math
import operator
import os
import types
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

import draccus
import yaml

from lerobot_like import plugins
from lerobot_like.errors import InputError, nearest
from lerobot_like.files import check_nesting

T = TypeVar("T")

MAX_SEED = 2**32 - 1  # The simulators seed NumPy's RandomState, which takes no more.

# PyYAML lets the last three escape: from an impossible date, from a misused tag.
YAML_ERRORS = (yaml.YAMLError, RecursionError, ValueError, AttributeError, KeyError)

_MOST_INT, _MOST_FLOAT = 2**64, 3e38  # For every number, whatever its own range. The second is float32's limit.
_LIMITS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}
_KIND_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text", Path: "a path"}


class FlagText(str):
    """A value from the command line. The field's type decides how it is read, so `007` can stay a name."""


def setting(default: Any, help: str, **limits: float) -> Any:
    """A config field with its `--help` line and its range: `at_least`, `above`, `at_most`, `below`."""
    metadata = {"help": help, "limits": limits}
    if isinstance(default, dict | list):
        return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def remembered(default: Any, **limits: float) -> Any:
    """A config field that is filled in for the user and saved, and that `--help` leaves out."""
    field = setting(default, "")
    field.metadata = types.MappingProxyType({"hidden": True, "limits": limits})
    return field


def build(kind: type[T], values: Any, prefix: str = "") -> T:
    """An instance of the config class `kind` from nested dicts, or an InputError that names the flag."""
    values = parsed(values, prefix[:-1])
    if not isinstance(values, Mapping):
        raise InputError(f"--{prefix[:-1]} is a group: set its fields, as in --{prefix}FIELD=VALUE.")
    values = dict(values)
    if choices_of(kind):
        kind = choose(kind, values.pop("type", None), prefix)
    fields = {field.name: (field, hint) for field, hint in fields_of(kind)}
    for name in values:
        if name not in fields:
            raise _unknown_flag(kind, prefix, str(name), values[name])
    for name, (field, _) in fields.items():
        if name not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise InputError(f"--{prefix}{name} is missing. Set it.")
    return kind(**{name: _field_value(*fields[name], value, prefix + name) for name, value in values.items()})


def choose(registry: Any, name: Any, prefix: str) -> Any:
    """The class that `--GROUP.type=name` means: a built-in one, or a plug-in's."""
    name = name or registry.default_choice_name()
    if isinstance(name, str) and name not in choices_of(registry) and name in plugins.names(registry.PLUGIN_GROUP):
        found = plugins.load(registry.PLUGIN_GROUP, name)
        if not (isinstance(found, type) and issubclass(found, registry) and not inspect.isabstract(found)):
            raise InputError(f"the plug-in {name} must name a whole subclass of {registry.__name__}, not {found!r}.")
        registry.register_subclass(str(name), found)
    if not isinstance(name, str) or name not in choices_of(registry):
        known = ", ".join(dict.fromkeys([*choices_of(registry), *plugins.names(registry.PLUGIN_GROUP)]))
        found = "is missing" if name is None else f"cannot be {name!r}"
        raise InputError(f"--{prefix}type {found}. Use one of: {known}; or install the plug-in that adds it.")
    return choices_of(registry)[name]


def to_dict(config: Any) -> Any:
    """The inverse of `build`, ready for JSON."""
    if dataclasses.is_dataclass(config):
        values = {field.name: to_dict(getattr(config, field.name)) for field in dataclasses.fields(config)}
        if isinstance(config, draccus.ChoiceRegistry):
            return {"type": config.get_choice_name(type(config)), **values}
        return values
    if isinstance(config, dict):
        return {key: to_dict(value) for key, value in config.items()}
    if isinstance(config, list | tuple):
        return [to_dict(value) for value in config]
    return str(config) if isinstance(config, Path) else config


def user_path(text: str | os.PathLike) -> Path:
    """With `~` expanded, which a shell does not do after `--flag=`."""
    try:
        return Path(text).expanduser()
    except RuntimeError:  # No such user, so it is just a name.
        return Path(text)


def load_yaml(text: str, where: str) -> Any:
    """Its aliases are counted before they are expanded."""

    def inside(node: Any) -> Any:
        return (
            [part for pair in node.value for part in pair]
            if isinstance(node, yaml.MappingNode)
            else getattr(node, "value", None)
        )

    check_nesting(yaml.compose(text, yaml.SafeLoader), where, inside)
    return yaml.safe_load(text)


def fields_of(kind: Any) -> list[tuple[dataclasses.Field, Any]]:
    hints = typing.get_type_hints(kind)
    return [(field, hints[field.name]) for field in dataclasses.fields(kind)]


def choices_of(kind: Any) -> dict[str, Any]:
    """The classes that `--GROUP.type` chooses from, if `kind` is the base of a registry."""
    return kind.get_known_choices() if draccus.ChoiceRegistry in kind.__bases__ else {}


def group_of(hint: Any) -> Any:
    """The config class behind a field's type, or None for a plain value."""
    return next((option for option in _options(hint) if dataclasses.is_dataclass(option)), None)


def describe(hint: Any) -> str:
    """What a field of this type takes, in words."""
    words: list[str] = []
    for option in _options(hint):
        origin = typing.get_origin(option)
        if origin is Literal:
            words.extend(typing.get_args(option))
        elif origin is dict:
            words.append("a mapping such as '{KEY: VALUE}'")
        elif origin in (list, tuple):
            words.append(f"a list in brackets, each item {describe(typing.get_args(option)[0])}")
        else:
            words.append(_KIND_NAMES.get(option, "null"))
    return " or ".join(words)


def _options(hint: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return typing.get_args(hint) if is_union else (hint,)


def _field_value(field: dataclasses.Field, hint: Any, raw: Any, flag: str) -> Any:
    try:
        value = _convert(hint, raw, flag)
    except (ValueError, OverflowError, draccus.utils.DraccusException):
        shown = "null" if raw is None else str(raw)[:200]
        raise InputError(f"--{flag}={shown} is not valid: it takes {describe(hint)}.") from None
    limits = field.metadata.get("limits", {})
    for number in value if isinstance(value, list | tuple) else [value]:
        if number is not None and not all(_LIMITS[name](number, limit) for name, limit in limits.items()):
            wanted = " and ".join(f"{name.replace('_', ' ')} {limit}" for name, limit in limits.items())
            raise InputError(f"--{flag}={raw} is out of range: it must be {wanted}.")
    return value


def _convert(hint: Any, raw: Any, flag: str) -> Any:
    if hint is Any:
        return parsed(raw, flag)
    options = _options(hint)
    if type(None) in options and (raw is None or raw in ("null", "None")):
        return None
    if group := group_of(hint):
        return build(group, raw, f"{flag}.")
    if options[:2] == (str, list[str]) and (isinstance(raw, list) or str(raw).startswith("[")):  # One, or several.
        return _convert(options[1], raw, flag)
    if options[0] in (str, Path):
        if not isinstance(raw, str | int | float | Path) or raw == "" or "\0" in str(raw):
            raise ValueError(raw)
        return user_path(str(raw)) if options[0] is Path else str(raw)
    raw = parsed(raw, flag)
    origin, items = typing.get_origin(options[0]), typing.get_args(options[0])
    if origin is dict and isinstance(raw, dict):
        return {_convert(items[0], key, flag): _convert(items[1], value, f"{flag}.{key}") for key, value in raw.items()}
    if origin in (list, tuple) and isinstance(raw, list | tuple):
        return draccus.decode(options[0], [_convert(items[0], item, flag) for item in raw])
    # draccus would let some of these through: null as any type, true as 1, a list as its text.
    is_scalar = isinstance(raw, str | int | float) and origin not in (dict, list, tuple)
    if not is_scalar or (isinstance(raw, bool) and bool not in options):
        raise ValueError(raw)
    value = draccus.decode(hint, raw)
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(raw)
    if isinstance(value, int | float) and abs(value) > (most := _MOST_FLOAT if isinstance(value, float) else _MOST_INT):
        raise InputError(f"--{flag}={str(raw)[:40]} is out of range: its size must be at most {most:.3g}.")
    return value


def parsed(raw: Any, flag: str) -> Any:
    """What was typed on the command line, read as YAML. Any other value is left as it is."""
    if not isinstance(raw, FlagText):
        return raw
    try:
        return int(raw) if raw.isdecimal() else load_yaml(str(raw), f"--{flag}")  # YAML would read 010 as octal.
    except YAML_ERRORS:
        raise InputError(f"--{flag}={raw} cannot be read. Check its brackets and quotes.") from None


def _flags(kind: Any, prefix: str) -> Iterator[str]:
    for variant in choices_of(kind).values() or [kind]:
        if variant is not kind:
            yield f"{prefix}type"
        for field, hint in fields_of(variant):
            group = group_of(hint)
            yield from _flags(group, f"{prefix}{field.name}.") if group else [prefix + field.name]


def _unknown_flag(kind: Any, prefix: str, name: str, value: Any) -> InputError:
    while isinstance(value, Mapping) and value:
        inner, value = next(iter(value.items()))
        name = f"{name}.{inner}"
    guess = nearest(name, _flags(kind, ""))
    fix = f"Did you mean --{prefix}{guess}?" if guess else "--help lists the flags."
    return InputError(f"unknown flag --{prefix}{name}. {fix}")
