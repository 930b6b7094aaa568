"""From a grid to its combinations, each with a folder's name."""

import hashlib
import itertools
import math
import re
from collections import Counter
from typing import Any, NamedTuple

from lerobot_like.comparison.command import MAX_GROUPS
from lerobot_like.errors import InputError
from lerobot_like.utils.flag_text import unpacked
from lerobot_like.utils.settings import flatten

MAX_RUNS = MAX_GROUPS
_EXAMPLE = "--grid='{seed: [1,2,3], optimizer.lr: [1e-4,1e-3]}'"
_SET_BY_THE_SWEEP = ("output_dir", "resume", "print_config")
_MAX_NAME_CHARACTERS = 120


class Combination(NamedTuple):
    name: str  # It depends on the values alone, so a grid can grow or be reordered.
    flags: dict[str, str]  # As typed.

    def arguments(self) -> list[str]:
        return [f"--{flag}={value}" for flag, value in self.flags.items()]


def by_dotted_flag(grid: Any) -> Any:
    """Accept `{optimizer: {lr: [...]}}`, `--grid.optimizer.lr=[...]` and `{--optimizer.lr: [...]}` too."""
    grid = unpacked(grid, "grid")
    if not isinstance(grid, dict):
        return {} if grid is None else grid
    grid = {flag.removeprefix("--"): unpacked(values, f"grid.{flag}") for flag, values in flatten(grid)}
    for flag, values in grid.items():
        if not isinstance(values, list):
            raise InputError(f"the grid needs a list of values in brackets for {flag}, as in {_EXAMPLE}.")
    return grid


def combinations(grid: dict[str, list[Any]]) -> list[Combination]:
    """Return the grid's product. Flags that are joined in one key, as in `a+b`, take each value together."""
    if not grid:
        raise InputError(f"the grid is empty. Set it, as in {_EXAMPLE}.")
    flags_of = {key: [flag.strip() for flag in key.split("+")] for key in grid}
    for flag, count in Counter(flag for flags in flags_of.values() for flag in flags).items():
        if count > 1:
            raise InputError(f"the grid sets {flag} twice. Keep one.")
        if flag in _SET_BY_THE_SWEEP or not re.fullmatch(r"[^\s=:]+", flag):
            raise InputError(f"the grid cannot vary {flag!r}. Its keys are train's flags, as in {_EXAMPLE}.")
    for key, values in grid.items():
        if not values:
            raise InputError(f"the grid has no values for {key}. List some, or drop it.")
    if (size := math.prod(map(len, grid.values()))) > MAX_RUNS:
        raise InputError(f"the grid has {size} combinations, and a sweep takes at most {MAX_RUNS}. Split it.")
    choices = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    return [
        Combination(_name(chosen), {flag: value for key, value in chosen.items() for flag in flags_of[key]})
        for chosen in choices
    ]


def _name(chosen: dict[str, str]) -> str:
    """A value that cannot stand in a name as it is adds a hash, which keeps the names distinct."""
    pairs = sorted((key.split("+")[0].strip(), value) for key, value in chosen.items())
    name = "_".join(f"{flag}-{value}" for flag, value in pairs)
    if len(name) <= _MAX_NAME_CHARACTERS and all(re.fullmatch(r"[a-z0-9.+-]+", value) for _, value in pairs):
        return name
    readable = re.sub(r"[^A-Za-z0-9.+_-]+", "-", name)[:_MAX_NAME_CHARACTERS].strip("-")
    return f"{readable}_{hashlib.sha256(ascii(pairs).encode()).hexdigest()[:6]}"
