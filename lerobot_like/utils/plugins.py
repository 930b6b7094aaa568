"""Plug-ins, which other packages register as entry points. A plug-in is imported only when it is used."""

from importlib.metadata import entry_points
from typing import Any

from lerobot_like.errors import InputError, first_line

POLICIES = "lerobot_like.policies"
ENVS = "lerobot_like.envs"
DATASETS = "lerobot_like.datasets"


def names(group: str) -> list[str]:
    return sorted(entry_points(group=group).names)


def load(group: str, name: str) -> Any:
    """Import and return the object that the entry point refers to."""
    entries = {entry.value: entry for entry in entry_points(group=group, name=name)}
    if len(entries) > 1:
        raise InputError(f"more than one plug-in is named {name}: {' and '.join(entries)}. Keep only one installed.")
    (entry,) = entries.values()
    try:
        return entry.load()
    except Exception as error:  # Third-party code may raise anything.
        raise InputError(
            f"the plug-in {name} ({entry.value}) cannot be imported: {type(error).__name__}: {first_line(error)}. "
            "Fix or uninstall its package."
        ) from error
