"""Config dataclasses: declaring their fields, and building them from flags or from a config file's values.

draccus provides the `--GROUP.type` registries and decodes single values. This module walks the fields itself,
so that every error names the flag and the values that it accepts.
"""

import abc
import copy
import dataclasses
import inspect
import math
import operator
import os
import pkgutil
import types
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

import draccus

from lerobot_like.errors import InputError, nearest
from lerobot_like.utils import plugins
from lerobot_like.utils.flag_text import NULL_WORDS, FlagText, NoValue, Unquoted, as_typed, is_null, parsed, unpacked

T = TypeVar("T")

MAX_SEED = 2**32 - 1  # The simulators seed NumPy's RandomState, which accepts nothing larger.

# Limits on the magnitude of every number, in addition to its field's own range.
_MAX_INT = 2**64
_MAX_FLOAT = 3e38  # About the largest float32.

_COMPARISONS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}
_TYPE_NAMES = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "text",
    Path: "a path",
    FlagText: "a value",
}


class Composite(abc.ABC):
    """A config that stands for several of one class. Its registry's `BUILDER` makes it from that class's flags."""

    @abc.abstractmethod
    def to_values(self) -> dict[str, Any]:
        """Return those flags."""


def setting(default: Any, help: str, **limits: float) -> Any:
    """Declare a config field with its `--help` text and its range: `at_least`, `above`, `at_most`, `below`."""
    metadata = {"help": help, "limits": limits}
    if isinstance(default, dict | list):
        return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def remembered(default: Any, **limits: float) -> Any:
    """Declare a config field that the program fills in and saves, and that `--help` hides."""
    field = setting(default, "")
    field.metadata = types.MappingProxyType({"hidden": True, "limits": limits})
    return field


def sparse_setting(default: Any, help: str, **limits: float) -> Any:
    """Declare a field that `to_dict` leaves out at its default, so that adding it changes no cache key or file."""
    field = setting(default, help, **limits)
    field.metadata = types.MappingProxyType({**field.metadata, "sparse": True})
    return field


def build(config_class: type[T], values: Any, prefix: str = "") -> T:
    """Build a config from nested dicts, or raise an InputError that names the flag, which starts with `prefix`."""
    group_flag = prefix.removesuffix(".")
    values = unpacked(values, group_flag)
    if not isinstance(values, Mapping):
        raise InputError(f"--{group_flag} is a group: set its fields, as in --{prefix}FIELD=VALUE.")
    values = dict(values)
    if choices_of(config_class):
        builder = getattr(config_class, "BUILDER", None)
        config_class = choose(config_class, values.pop("type", None), prefix)
        if builder:
            return pkgutil.resolve_name(builder)(config_class, values, prefix)
    fields = {field.name: (field, hint) for field, hint in fields_of(config_class)}
    for name, value in values.items():
        if name not in fields:
            raise _unknown_flag_error(config_class, prefix, str(name), value)
    for name, (field, _) in fields.items():
        is_required = field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
        if is_required and name not in values:
            raise InputError(f"--{prefix}{name} is missing. Set it.")
    return config_class(**{name: _field_value(*fields[name], value, prefix + name) for name, value in values.items()})


def choose(registry: Any, name: Any, prefix: str) -> Any:
    """Return the built-in or plug-in config class that `--GROUP.type=name` selects."""
    name = registry.default_choice_name() if name is None else text_of(name, f"{prefix}type")
    if isinstance(name, str) and name not in choices_of(registry) and name in plugins.names(registry.PLUGIN_GROUP):
        plugin = plugins.load(registry.PLUGIN_GROUP, name)
        if not (isinstance(plugin, type) and issubclass(plugin, registry) and not inspect.isabstract(plugin)):
            raise InputError(
                f"the plug-in {name} must be a subclass of {registry.__name__} that implements every abstract "
                f"method, but it is {plugin!r}. Fix or uninstall its package."
            )
        registry.register_subclass(str(name), plugin)
    if not isinstance(name, str) or name not in choices_of(registry):
        known = ", ".join(choice_names(registry))
        problem = "is missing" if name is None else f"cannot be {name!r}"
        raise InputError(f"--{prefix}type {problem}. Use one of: {known}; or install the plug-in that adds it.")
    return choices_of(registry)[name]


def to_dict(config: Any) -> Any:
    """Convert a config to JSON-serializable values. This is the inverse of `build`."""
    if isinstance(config, Composite):
        return config.to_values()
    if dataclasses.is_dataclass(config):
        values = {
            field.name: to_dict(getattr(config, field.name))
            for field in dataclasses.fields(config)
            if not (field.metadata.get("sparse") and getattr(config, field.name) == field.default)
        }
        if isinstance(config, draccus.ChoiceRegistry):
            return {"type": config.get_choice_name(type(config)), **values}
        return values
    if isinstance(config, dict):
        return {key: to_dict(value) for key, value in config.items()}
    if isinstance(config, list | tuple):
        return [to_dict(value) for value in config]
    return str(config) if isinstance(config, Path) else config


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield a `(dotted name, value)` pair for each leaf of nested dicts."""
    for key, value in values.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def user_path(text: str | os.PathLike) -> Path:
    """Return the path with `~` expanded, which a shell does not do after `--flag=`."""
    try:
        return Path(text).expanduser()
    except RuntimeError:  # `~name` with no such user is an ordinary file name.
        return Path(text)


def text_of(raw: Any, flag: str) -> str:
    """Return the name or path that a flag was given, as it was typed."""
    if isinstance(raw, NoValue) or (isinstance(raw, str) and not raw):
        raise InputError(f"--{flag} has no value. Write --{flag}=VALUE, and check that any shell variable is set.")
    if isinstance(raw, list | dict):
        raise InputError(f"--{flag}={as_typed(raw)[:200]} is not valid: it takes text. If it is a name, quote it.")
    text = os.fspath(raw) if isinstance(raw, os.PathLike) else as_typed(raw)
    if not isinstance(raw, str | int | float | os.PathLike) or "\0" in text:
        raise InputError(f"--{flag}={text[:200]!r} is not valid: it takes text.")
    return text


def fields_of(config_class: Any) -> list[tuple[dataclasses.Field, Any]]:
    """Return each field with its resolved type hint."""
    hints = typing.get_type_hints(config_class)
    return [(field, hints[field.name]) for field in dataclasses.fields(config_class)]


def choices_of(config_class: Any) -> dict[str, Any]:
    """Return the registered subclasses by `--GROUP.type`, or {} if the class is not the base of a registry."""
    return config_class.get_known_choices() if draccus.ChoiceRegistry in config_class.__bases__ else {}


def choice_names(registry: Any) -> list[str]:
    """Return every value of `--GROUP.type`, including the plug-ins that have not been imported."""
    return list(dict.fromkeys([*choices_of(registry), *plugins.names(registry.PLUGIN_GROUP)]))


def group_of(hint: Any) -> Any:
    """Return the config class in a field's type hint, or None if the field is a plain value."""
    return next((member for member in _union_members(hint) if dataclasses.is_dataclass(member)), None)


def describe(hint: Any) -> str:
    """Describe the values that a field of this type accepts, for help and error messages."""
    alternatives: list[str] = []
    for member in _union_members(hint):
        origin = typing.get_origin(member)
        if origin is Literal:
            alternatives.extend(map(str, typing.get_args(member)))
        elif origin is dict:
            alternatives.append("a mapping such as '{KEY: VALUE}'")
        elif origin in (list, tuple):
            alternatives.append(f"a list in brackets, each item {describe(typing.get_args(member)[0])}")
        else:
            alternatives.append(_TYPE_NAMES.get(member, "null"))
    return " or ".join(alternatives)


def _describe_range(limits: Mapping[str, float]) -> str:
    if "at_least" in limits and limits["at_least"] == limits.get("at_most"):
        return str(limits["at_least"])
    return " and ".join(f"{name.replace('_', ' ')} {limit}" for name, limit in limits.items())


def _union_members(hint: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return typing.get_args(hint) if is_union else (hint,)


def _field_value(field: dataclasses.Field, hint: Any, raw: Any, flag: str) -> Any:
    """Convert `raw` to the field's type, and check it, or each of its items, against the field's range."""
    try:
        value = _convert(hint, raw, flag)
    except (ValueError, OverflowError, draccus.utils.DraccusException):
        problem = " has no value" if isinstance(raw, NoValue) else f"={as_typed(raw)[:200]} is not valid"
        raise InputError(f"--{flag}{problem}: it takes {describe(hint)}.") from None
    limits = field.metadata.get("limits", {})
    is_sequence = isinstance(value, list | tuple)
    for number in value if is_sequence else [value]:
        is_number = isinstance(number, int | float)
        if is_number and not all(_COMPARISONS[name](number, limit) for name, limit in limits.items()):
            subject = "each item" if is_sequence else "it"
            raise InputError(f"--{flag}={as_typed(raw)} is out of range: {subject} must be {_describe_range(limits)}.")
    return value


def _convert(hint: Any, raw: Any, flag: str) -> Any:
    if hint is Any:
        return parsed(raw, flag)
    if hint is FlagText:  # Another flag's value, which that flag's type will read.
        return as_typed(raw)
    members = _union_members(hint)
    is_text = members[0] in (str, Path)
    if type(None) in members and (is_null(raw) or (not is_text and isinstance(raw, str) and raw in NULL_WORDS)):
        return None
    if group := group_of(hint):
        return build(group, raw, f"{flag}.")
    if is_text and list[str] in members and _is_list_of_names(raw, flag):
        return _convert(list[str], raw, flag)
    if is_text:
        return user_path(text_of(raw, flag)) if members[0] is Path else text_of(raw, flag)
    if isinstance(raw, str) and any(typing.get_origin(each) is Literal and raw in each.__args__ for each in members):
        return str(raw)

    value = unpacked(raw, flag)
    if isinstance(value, list) and list[float] in members[1:]:  # One number for all, or a list.
        return _convert(list[float], value, flag)
    origin, arguments = typing.get_origin(members[0]), typing.get_args(members[0])
    if origin is dict and isinstance(value, dict):
        key_type, item_type = arguments
        return {
            _convert(key_type, key, flag): _convert(item_type, item, f"{flag}.{key}") for key, item in value.items()
        }
    if origin in (list, tuple) and isinstance(value, list | tuple):
        item_types = arguments if origin is tuple and ... not in arguments else arguments[:1] * len(value)
        return origin(_convert(item_type, item, flag) for item_type, item in zip(item_types, value, strict=True))
    if str in members and not isinstance(value, list | dict) and type(value) not in members:
        is_integer_for_float = type(value) is int and float in members
        return float(value) if is_integer_for_float else text_of(raw, flag)
    if origin in (dict, list, tuple):
        raise ValueError(raw)
    return _convert_scalar(hint, value, flag)


def _is_list_of_names(raw: Any, flag: str) -> bool:
    """Tell `[first,second]` from the name of one folder, such as `[lab] picks`, or `[2026]` if there is one."""
    if not isinstance(raw, FlagText) or isinstance(raw, Unquoted):
        return isinstance(raw, list | tuple)
    if not (raw.startswith("[") and raw.rstrip().endswith("]")):
        return False
    if not os.path.lexists(raw):
        return True
    if os.path.lexists(inner := raw[1:-1]):
        raise InputError(f"--{flag}={raw} may mean the folder {raw} or the folder {inner}. Write ./{raw} or {inner}.")
    return False


def _convert_scalar(hint: Any, raw: Any, flag: str) -> Any:
    # draccus alone would accept null as any type, true as 1, and a list as its text.
    if not isinstance(raw, str | int | float) or (isinstance(raw, bool) and bool not in _union_members(hint)):
        raise ValueError(raw)
    value = draccus.decode(hint, raw)
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(raw)
    limit = _MAX_FLOAT if isinstance(value, float) else _MAX_INT
    if isinstance(value, int | float) and abs(value) > limit:
        raise InputError(f"--{flag}={str(raw)[:40]} is out of range: its magnitude must be at most {limit:.3g}.")
    return value


def _all_flags(config_class: Any, prefix: str) -> Iterator[str]:
    variants = list(choices_of(config_class).values())
    if variants:
        yield f"{prefix}type"
    for variant in variants or [config_class]:
        for field, hint in fields_of(variant):
            if group := group_of(hint):
                yield from _all_flags(group, f"{prefix}{field.name}.")
            else:
                yield prefix + field.name


def _unknown_flag_error(config_class: Any, prefix: str, name: str, value: Any) -> InputError:
    while isinstance(value, Mapping) and value:  # Rebuild the dotted flag as the user typed it.
        key, value = next(iter(value.items()))
        name = f"{name}.{key}"
    suggestion = nearest(name, _all_flags(config_class, ""))
    advice = f"Did you mean --{prefix}{suggestion}?" if suggestion else "--help lists the flags."
    return InputError(f"unknown flag --{prefix}{name}. {advice}")
