"""What other packages add through entry points. A plug-in is imported only when it is asked for."""

from importlib.metadata import entry_points
from typing import Any

from lerobot_like.errors import InputError, first_line

POLICIES, ENVS, DATASETS = "lerobot_like.policies", "lerobot_like.envs", "lerobot_like.datasets"


def names(group: str) -> list[str]:
    return sorted(entry_points(group=group).names)


def load(group: str, name: str) -> Any:
    found = {entry.value: entry for entry in entry_points(group=group, name=name)}
    if len(found) > 1:
        raise InputError(f"two plug-ins are named {name}: {' and '.join(found)}. Uninstall one.")
    (entry,) = found.values()
    try:
        return entry.load()
    except Exception as error:  # Anybody's code, which may raise anything.
        raise InputError(
            f"the plug-in {name} ({entry.value}) cannot be imported: {type(error).__name__}: {first_line(error)}. "
            "Mend or uninstall its package."
        ) from error
