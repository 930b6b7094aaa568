"""Parsing of a command line into nested dicts."""

from collections.abc import Sequence
from typing import Any

from lerobot_like.errors import InputError
from lerobot_like.utils.flag_text import FlagText, NoValue, unpacked


def parse_flags(arguments: Sequence[str]) -> dict[str, Any]:
    """Parse `--a.b=value` and `--a.b value`. A flag without a value is true. If a flag repeats, the last one wins.

    `--a.b:=text` is text in quotes, whatever it looks like. Python's strings reach other processes that way.
    """
    values: dict[str, Any] = {}
    remaining = list(arguments)
    while remaining:
        argument = remaining.pop(0)
        name, equals, text = argument.removeprefix("--").partition("=")
        value: str = NoValue("true")
        if equals and name.endswith(":"):
            name, value = name.removesuffix(":"), text
        elif equals:
            value = FlagText(text)
        elif remaining and not remaining[0].startswith("--"):
            value = FlagText(remaining.pop(0))
        if not argument.startswith("--") or "" in name.split("."):
            raise InputError(
                f"{argument!r} is not a flag. Write --name=value, with quotes around a value that has spaces."
            )
        *group_names, field_name = name.split(".")
        group = values
        for key in group_names:
            earlier = unpacked(group.get(key), key)  # As in `--env.kwargs='{a: 1}' --env.kwargs.b=2`.
            group[key] = earlier if isinstance(earlier, dict) else {}
            group = group[key]
        group[field_name] = value
    return values
