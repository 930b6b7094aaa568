"""From each dataset's recorded columns to those that are read: joined by name, and built by `--dataset.columns`."""

import json
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lerobot_like.errors import InputError
from lerobot_like.features import ACTION, ENV_STATE, REWARD, STATE, Arrays
from lerobot_like.utils.columns import (
    Column,
    Columns,
    Part,
    TrainedOn,
    is_ready_made,
    list_names,
    names_of,
    select,
    size_of,
)
from lerobot_like.utils.console import log

Recorded = dict[str, Column]


@dataclass(frozen=True)
class Reading:
    """What a policy needs of the way in which a dataset is read."""

    trained_on: TrainedOn | None = None  # Build the same columns, and put named dimensions in the same order.
    inherited: TrainedOn | None = None  # Build those of its columns that the data needs, unless others are asked for.
    flattened: tuple[str, ...] = ()  # The keys that must be vectors.
    is_legacy: bool = False  # As for a policy with no `trained_on`: join by position, and read depth videos as colour.


class Layout:
    """`datasets` has each one's columns after renaming, by its name. The first with names for a key sets its order."""

    def __init__(
        self,
        datasets: Mapping[str, Recorded],
        asked: Columns | None,
        rename_map: Mapping[str, str],
        reading: Reading,
    ) -> None:
        self.datasets = datasets
        self._is_legacy = reading.is_legacy
        self.recorded: Recorded = {}
        self._origins: dict[str, str] = {}  # For each of `recorded`, where it comes from.
        known = {"the policy's data": reading.trained_on.recorded} if reading.trained_on else {}
        for name, columns in {**known, **datasets}.items():
            for key, column in columns.items():
                if key not in self.recorded or (column.names and self.recorded[key] == Column(column.shape)):
                    self.recorded[key], self._origins[key] = column, name

        where = " and ".join(datasets)
        self.parts = {
            key: [select(text, self.recorded, where, rename_map) for text in texts]
            for key, texts in (self._choose_columns(asked, reading) if datasets else {}).items()
        }
        if REWARD in self.parts and size_of(self.parts[REWARD]) != 1:
            raise InputError(f"--dataset.columns gives {REWARD} {size_of(self.parts[REWARD])} dimensions. Select one.")
        names = {key: column.names for key, column in self.recorded.items()}
        names |= {key: names_of(parts, self.recorded) for key, parts in self.parts.items()}
        self.names = {key: each for key, each in names.items() if each}
        self._plans = {name: self._plan(name) for name in datasets}
        self._changes_nothing = not (asked or any(self._plans.values()))

    @property
    def sources(self) -> set[str]:
        """The keys that others are built from."""
        return {part.key for parts in self.parts.values() for part in parts}

    def apply(self, dataset: str, columns: Arrays, where: Callable[[], str]) -> Arrays:
        """Return an episode's renamed columns, with those that are built or reordered. `where` names the episode."""
        if self._changes_nothing:
            return columns
        if dataset not in self._plans:
            raise InputError(f"{where()} could not be read when {dataset} was opened. Try again.")
        changed = {}
        for key, parts in self._plans[dataset].items():
            pieces = []
            for part, indices in parts:
                values, expected = columns.get(part.key), self.datasets[dataset][part.key]
                if values is not None and (values.shape[1:] or (1,)) == expected.shape:
                    pieces.append(values.reshape(len(values), -1).take(indices, axis=1))
                elif key in self.parts:
                    raise InputError(
                        f"--dataset.columns needs {part.key} of size {expected.size_text}, but {where()} lacks it or "
                        "has it in another size. Leave the episode out with --dataset.exclude_episodes."
                    )
            if key in self.parts:
                changed[key] = np.concatenate(pieces, axis=1)
            elif pieces:  # An episode that differs from the rest is reported where they are joined.
                changed[key] = pieces[0].reshape(columns[key].shape)
        return columns | changed

    def trained_on(self, fps: float, keys: Iterable[str]) -> TrainedOn:
        """Return what a policy whose features are `keys` remembers."""
        keys = list(keys)
        needed = {*self.sources, *(key for key in keys if key not in self.parts)}
        return TrainedOn(
            float(fps),
            names={key: self.names[key] for key in keys if key in self.names},
            columns={key: list(map(str, parts)) for key, parts in self.parts.items()},
            recorded={key: column for key, column in self.recorded.items() if key in needed},
        )

    def _choose_columns(self, asked: Columns | None, reading: Reading) -> Columns:
        if reading.trained_on:
            return reading.trained_on.columns
        if asked is None and (inherited := reading.inherited):
            asked = {key: texts for key, texts in inherited.columns.items() if self._still_needs(key, inherited)}
        matrices = [key for key in reading.flattened if key in self.recorded and len(self.recorded[key].shape) > 1]
        return {key: [key] for key in matrices} | (asked or {})

    def _still_needs(self, key: str, inherited: TrainedOn) -> bool:
        parts, own = inherited.parts[key], self.recorded.get(key)
        has_same_parts = all(
            part.key in self.recorded and self.recorded[part.key].shape == inherited.recorded[part.key].shape
            for part in parts
        )
        if own and own.size == size_of(parts):
            has_built_names = own.names is not None and own.names == inherited.names.get(key)
            if has_built_names or not has_same_parts:
                log.info(f"the dataset's {key} fits the policy as it is, so its --dataset.columns for that is dropped")
                return False
        if missing := [part.key for part in parts if part.key not in self.recorded]:
            raise InputError(
                f"the policy builds {key} from {', '.join(map(str, parts))}, but the dataset has no {missing[0]}, only "
                f"{', '.join(self.recorded)}. Build a {key} of size {size_of(parts)} from those with --dataset.columns."
            )
        if not has_same_parts:
            log.warning(
                f"the policy builds {key} from {', '.join(map(str, parts))}, but that data has another size here. For "
                "another robot, set --dataset.columns, or read the data as it is with --dataset.columns={}."
            )
        return True

    def _plan(self, dataset: str) -> dict[str, list[tuple[Part, np.ndarray]]]:
        """Return the parts of each key that is not read as this dataset recorded it."""
        own = self.datasets[dataset]
        plan = {}
        for key, column in own.items():
            reference = self.recorded[key]
            if key not in self.parts and column != reference and column.shape == reference.shape and column.size > 1:
                whole = Part(key, list(range(column.size)))
                if (found := self._find(whole, dataset, is_essential=key in (ACTION, STATE, ENV_STATE))) != whole:
                    plan[key] = [found]
        for key, parts in self.parts.items():
            if is_ready_made(key, parts, own):
                built = Column.of((size_of(parts),), self.names.get(key, ()))
                plan[key] = [self._find(Part(key, list(range(built.size))), dataset, reference=built)]
            else:
                plan[key] = [self._find(part, dataset) for part in parts]
        return {key: [(part, np.array(part.indices)) for part in parts] for key, parts in plan.items()}

    def _find(self, part: Part, dataset: str, is_essential: bool = True, reference: Column | None = None) -> Part:
        """Return the dimensions of a dataset that hold what `part` means: by name if possible, else by position."""
        origin = "--dataset.columns" if reference else self._origins[part.key]
        reference = reference or self.recorded[part.key]
        own = self.datasets[dataset].get(part.key)
        if own == reference:
            return part
        wanted = _names_at(reference, part)
        positions = {name: index for index, name in enumerate(own.names or ())} if own else {}
        has_same_size = own is not None and own.size == reference.size
        if wanted and own and len(positions) == own.size and set(wanted) <= positions.keys():
            found = part._replace(indices=[positions[name] for name in wanted])
            if len(set(reference.names or ())) == reference.size and (has_same_size or part.selector is not None):
                return self._reordered(part, found, dataset, origin)

        found = select(str(part), self.datasets[dataset], dataset)
        if len(found.indices) != len(part.indices):
            raise InputError(
                f"{part} has {len(part.indices)} dimensions in {origin}, but {len(found.indices)} in {dataset}. "
                "Select the same ones from both with --dataset.columns, by name or by slice."
            )
        names = _names_at(self.datasets[dataset][found.key], found)
        if names != wanted:
            difference = f"{part} is {_describe(wanted)} in {origin}, but {_describe(names)} in {dataset}"
            if is_essential and not self._is_legacy and _have_moved(wanted, names):
                raise InputError(
                    f"{difference}, so they can be joined neither by name nor by position. Select the shared "
                    "dimensions by name with --dataset.columns, or correct the names."
                )
            log.warning(f"{difference}. They are joined by position: check that they mean the same.")
        return found

    def _reordered(self, part: Part, found: Part, dataset: str, origin: str) -> Part:
        if found == part:
            return part
        difference = f"{dataset} has the dimensions of {part.key} in another order than {origin}"
        if self._is_legacy:
            log.warning(
                f"{difference}. This run began by joining them by position, which mixes them up, and goes on doing "
                "so. A new run joins them by name."
            )
            return part
        log.warning(f"{difference}. They are matched by name, and read in the order of {origin}.")
        return found


def check_renaming_loses_nothing(
    keys: Sequence[str], cameras: Sequence[str], rename_map: Mapping[str, str], dataset: str, is_legacy: bool
) -> None:
    """Refuse to rename two of a dataset's keys to one, and warn if a renamed key replaces another."""
    everything = [*cameras, *keys]
    for target in dict.fromkeys(rename_map.values()):
        renamed = [key for key in everything if rename_map.get(key) == target]
        problem = f"--rename_map renames {' and '.join(renamed)} of {dataset} to one key, {target}"
        if len(renamed) > 1 and is_legacy:
            log.warning(f"{problem}. This run began by using only {renamed[-1]}, and goes on doing so.")
        elif len(renamed) > 1 and set(renamed) & set(cameras):
            raise InputError(f"{problem}, so all but one would be lost. Give each its own.")
        elif len(renamed) > 1:
            raise InputError(f"{problem}, so all but one would be lost. To join them, use {flag({target: renamed})}.")
        elif renamed and target in everything and target not in rename_map:
            log.warning(f"the {target} of {dataset} is not used, because --rename_map puts {renamed[0]} in its place.")


def flag(columns: Columns) -> str:
    """Return --dataset.columns, ready to paste into a shell."""

    def quoted(text: str) -> str:
        is_plain = text.replace(".", "_").isidentifier()
        return text if is_plain else json.dumps(text, ensure_ascii=False)

    entries = ", ".join(f"{quoted(key)}: [{', '.join(map(quoted, texts))}]" for key, texts in columns.items())
    return f"--dataset.columns={shlex.quote(f'{{{entries}}}')}"


def _names_at(column: Column, part: Part) -> list[str] | None:
    return [column.names[index] for index in part.indices] if column.names else None


def _have_moved(first: list[str] | None, second: list[str] | None) -> bool:
    """Return whether a name that both have stands at different positions."""
    shared = set(first or ()) & set(second or ())
    return any(one != other and {one, other} & shared for one, other in zip(first or (), second or (), strict=False))


def _describe(names: list[str] | None) -> str:
    return f"({list_names(names)})" if names else "unnamed"
