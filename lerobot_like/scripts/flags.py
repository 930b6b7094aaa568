"""Splitting a command line into nested values, and writing `--help` from a config class."""

import dataclasses
import json
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from lerobot_like import settings
from lerobot_like.errors import InputError

_WIDTH = 120


def parse_flags(arguments: Sequence[str]) -> dict[str, Any]:
    """Takes `--a.b=value` and `--a.b value`. A flag alone is true, and of a repeated one the last counts."""
    values: dict[str, Any] = {}
    remaining = list(arguments)
    while remaining:
        argument = remaining.pop(0)
        name, equals, text = argument.removeprefix("--").partition("=")
        if not argument.startswith("--") or "" in name.split("."):
            raise InputError(
                f"{argument!r} is not a flag. Write --name=value, with quotes around a value that has spaces."
            )
        value: Any = True
        if equals:
            value = settings.FlagText(text)
        elif remaining and not remaining[0].startswith("--"):
            value = settings.FlagText(remaining.pop(0))
        *groups, last = name.split(".")
        group = values
        for key in groups:
            if not isinstance(group.get(key), dict):
                group[key] = {}
            group = group[key]
        group[last] = value
    return values


def help_text(verb: str, kind: type, sources: dict[str, str]) -> str:
    lines = [f"usage: lerobot-like {verb} [--flag=value ...]", "", str(kind.__doc__), ""]
    lines += [_entry(flag, text) for flag, text in sources.items()]
    return "\n".join([*lines, *_entries(kind, "")])


def _entries(kind: Any, prefix: str) -> Iterator[str]:
    for field, hint in settings.fields_of(kind):
        if field.metadata.get("hidden"):
            continue
        if group := settings.group_of(hint):
            for name, variant in (settings.choices_of(group) or {"": group}).items():
                yield f"\n--{field.name}.type={name}" if name else f"\n{field.name}"
                yield from _entries(variant, f"{prefix}{field.name}.")
            continue
        default = field.default_factory() if field.default_factory is not dataclasses.MISSING else field.default
        shown = "..." if isinstance(default, dict) else json.dumps(default).strip('"').replace(" ", "")
        takes = settings.describe(hint)
        choices = f" Takes {takes}." if "Literal" in str(hint) and not isinstance(default, dict) else ""
        yield _entry(f"--{prefix}{field.name}={shown}", field.metadata["help"] + choices)


def _entry(flag: str, text: str) -> str:
    return textwrap.fill(
        text, _WIDTH, initial_indent=f"  {flag:<38} ", subsequent_indent=" " * 41, break_on_hyphens=False
    )
