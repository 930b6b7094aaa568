"""Splitting a command line into nested values."""

from collections.abc import Sequence
from typing import Any

from lerobot_like import settings
from lerobot_like.errors import InputError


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
