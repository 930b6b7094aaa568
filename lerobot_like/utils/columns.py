"""The language of `--dataset.columns`, and what a policy remembers of its data. Imports neither torch nor NumPy."""

import functools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field
from typing import NamedTuple

from lerobot_like.errors import InputError, nearest
from lerobot_like.features import ACTION, ENV_STATE, REWARD, STATE, is_feature
from lerobot_like.utils.settings import remembered

Columns = dict[str, list[str]]  # Key -> its parts, each KEY or KEY[SELECTOR].

_MAX_SIZE = 1_000_000
_MAX_LISTED_NAMES = 100
_PART = re.compile(r"(.+?)\s*\[(.*)\]", re.DOTALL)
_INDEX = re.compile(r"-?[0-9]{1,18}")


@dataclass(frozen=True)
class Column:
    """One row of a recorded column. Its dimensions are counted, and named, in flattened order."""

    shape: tuple[int, ...]
    names: list[str] | None = None

    @classmethod
    def of(cls, shape: Sequence[int], names: Sequence[str] = ()) -> "Column":
        """Names count only if there is one for each dimension. Many datasets name the axes instead."""
        names = [str(name) for name in names]
        are_usable = len(names) == math.prod(shape) and all(name and "\0" not in name for name in names)
        return cls(tuple(shape) or (1,), names if are_usable else None)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def size_text(self) -> str:
        return "x".join(map(str, self.shape))


class Part(NamedTuple):
    """Some dimensions of a recorded column."""

    key: str
    indices: list[int]
    selector: str | None = None  # What stood in the brackets.

    def __str__(self) -> str:
        return self.key if self.selector is None else f"{self.key}[{self.selector}]"


@dataclass(frozen=True)
class TrainedOn:
    """What a policy remembers of its data. Keys are those after --rename_map."""

    fps: float = remembered(MISSING, above=0)
    names: dict[str, list[str]] = field(default_factory=dict)  # Of the policy's own vectors, where they are known.
    columns: dict[str, list[str]] = field(default_factory=dict)
    recorded: dict[str, Column] = field(default_factory=dict)  # The columns that the policy's vectors come from.

    @functools.cached_property
    def parts(self) -> dict[str, list[Part]]:
        return {
            key: [select(text, self.recorded, "the policy's data") for text in texts]
            for key, texts in self.columns.items()
        }


def checked_columns(columns: Mapping[str, str | Sequence[str]]) -> Columns:
    """Return --dataset.columns with a list for each key, after the checks that need no data."""
    for key, texts in columns.items():
        if not is_feature(key) and key != REWARD:
            raise InputError(
                f"--dataset.columns cannot build {key}. It builds {ACTION}, {STATE}, {ENV_STATE}, any other "
                f"observation.NAME, and {REWARD}."
            )
        if not texts:
            raise InputError(f"--dataset.columns builds {key} from nothing. List at least one column.")
    return {key: [texts] if isinstance(texts, str) else list(texts) for key, texts in columns.items()}


def select(text: str, recorded: Mapping[str, Column], where: str, rename_map: Mapping[str, str] | None = None) -> Part:
    """Return the dimensions that `text` asks for, or raise an InputError that lists the valid choices."""
    match = None if text in recorded else _PART.fullmatch(text.strip())
    typed_key, selector = match.groups() if match else (text.strip(), None)
    # A column may be given by its name before --rename_map, or by its name in a zarr.
    spellings = typed_key, (rename_map or {}).get(typed_key), f"observation.{typed_key}"
    key = next((spelling for spelling in spellings if spelling in recorded), None)
    if key is None:
        guess = nearest(typed_key, recorded)
        advice = f"Did you mean {guess}? " if guess else ""
        listed = ", ".join(f"{key} ({column.size_text})" for key, column in recorded.items())
        raise InputError(
            f"--dataset.columns names {typed_key}, which is no numeric column of {where}. {advice}It has {listed}."
        )
    column = recorded[key]
    if column.size > _MAX_SIZE:
        raise InputError(f"{key} has {column.size} dimensions, but --dataset.columns takes at most {_MAX_SIZE}.")
    if selector is None:
        return Part(key, list(range(column.size)))
    items = [selector] if selector in (column.names or ()) else [item.strip() for item in selector.split(",")]
    try:
        return Part(key, [index for item in items for index in _indices(item, column)], selector)
    except ValueError as error:
        named = f", named {list_names(column.names)}" if column.names else ", with no names"
        raise InputError(
            f"--dataset.columns asks for {text}, but {error}. In {where}, {key} has {column.size} dimensions: "
            f"0 to {column.size - 1}, or the slice [0:{column.size}]{named}."
        ) from None


def is_ready_made(key: str, parts: Sequence[Part], available: Iterable[str]) -> bool:
    """Return whether `key` itself is available in place of all its parts, as from a simulator that never split it."""
    keys = set(available)
    return key in keys and not any(part.key in keys for part in parts)


def is_unchanged(key: str, parts: Sequence[Part], recorded: Mapping[str, Column]) -> bool:
    """Return whether `parts` only spell out the vector that was recorded as `key`."""
    indices = [index for part in parts for index in part.indices]
    is_one_vector = all(part.key == key for part in parts) and len(recorded[key].shape) == 1
    return is_one_vector and indices == list(range(recorded[key].size))


def size_of(parts: Sequence[Part]) -> int:
    return sum(len(part.indices) for part in parts)


def names_of(parts: Sequence[Part], recorded: Mapping[str, Column]) -> list[str] | None:
    """Return the built dimensions' names. One that is missing or already taken starts with its column's key."""
    if len(parts) == 1 and parts[0].selector is None:
        return recorded[parts[0].key].names
    names: dict[str, None] = {}  # An ordered set.
    for part in parts:
        column = recorded[part.key]
        for index in part.indices:
            if column.names:
                name = column.names[index]
                name = f"{part.key}.{name}" if name in names else name
            else:
                name = part.key if column.size == 1 else f"{part.key}.{index}"
            names[f"{name}.{len(names)}" if name in names else name] = None
    return list(names)


def list_names(names: Sequence[str]) -> str:
    listed = ", ".join(names[:_MAX_LISTED_NAMES])
    return f"{listed} and more" if len(names) > _MAX_LISTED_NAMES else listed


def _indices(item: str, column: Column) -> Sequence[int]:
    """Read a name, an index or a slice. Unlike Python's, a slice may not reach past either end."""
    names, size = column.names or [], column.size
    if item in names:
        index = names.index(item)
        if names.count(item) > 1 or (_INDEX.fullmatch(item) and int(item) != index):
            raise ValueError(f"{item} could mean more than one dimension, so use a slice")
        return [index]
    if _INDEX.fullmatch(item):
        if not -size <= int(item) < size:
            raise ValueError(f"there is no dimension {item}")
        return [int(item) % size]
    if ":" not in item:
        guess = nearest(item, names)
        raise ValueError(f"no dimension is named '{item}'" + (f" (did you mean {guess}?)" if guess else ""))
    texts = [text.strip() for text in item.split(":")]
    if len(texts) > 3 or not all(_INDEX.fullmatch(text) for text in texts if text):
        raise ValueError("a slice is START:STOP or START:STOP:STEP, in integers")
    bounds = [int(text) if text else None for text in texts]
    if any(abs(bound or 0) > size for bound in bounds[:2]):
        raise ValueError(f"the slice {item} reaches past the end")
    if not (indices := range(size)[slice(*bounds)]):
        raise ValueError(f"the slice {item} is empty")
    return indices
