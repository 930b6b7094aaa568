"""Lists of episodes, such as `[0-9,12]`, and the episodes that the `--dataset.*` lists select together."""

import bisect
import itertools
import operator
import re
from collections.abc import Iterable, Sequence
from typing import Any

from lerobot_like.errors import InputError
from lerobot_like.utils.files import MAX_VALUES

EpisodeList = list[int | str]  # Indices, and ranges such as "0-9" with both ends included.
Span = tuple[int, int]  # The first and the last episode.

LIST_FIELDS = ("episodes", "exclude_episodes", "eval_episodes")

_ITEM = re.compile(r"\s*(\d{1,20})\s*(?:[-\N{EN DASH}]\s*(\d{1,20})\s*)?")


def parse(items: EpisodeList | None, field: str) -> list[Span]:
    """Return the list's spans in order. They are not expanded, so a huge one costs nothing."""
    spans = []
    for item in items or []:
        match = _ITEM.fullmatch(str(item))
        if not match:
            raise InputError(
                f"--dataset.{field} cannot hold {str(item)[:40]}. Each item is an episode's index, at least 0, or a "
                "range with both ends included, as in [0-9,12]."
            )
        first, last = int(match[1]), int(match[2] or match[1])
        if last < first:
            raise InputError(f"the range {item} in --dataset.{field} runs backwards. Write {last}-{first}.")
        spans.append((first, last))
    return sorted(spans)


def format_list(episodes: Iterable[int]) -> str:
    """Return episodes as the value of a flag, as in "[0-9,12]"."""
    return format_spans((episode, episode) for episode in sorted(set(episodes)))


def format_spans(spans: Iterable[Span]) -> str:
    """Return sorted spans as the value of a flag. Lists that name the same episodes give the same text."""
    joined: list[Span] = []
    for first, last in spans:
        if joined and joined[-1][1] + 1 == first:
            first, _ = joined.pop()
        joined.append((first, last))
    items = [str(first) if first == last else f"{first}-{last}" for first, last in joined]
    return f"[{','.join(items)}]"


def from_python(episodes: Iterable[Any]) -> EpisodeList:
    """Convert any iterable of indices and ranges. A `range`, alone or as an item, keeps Python's meaning."""
    items: EpisodeList = []
    for item in [episodes] if isinstance(episodes, range | str) else episodes:
        if isinstance(item, range) and item.step == 1 and item:
            items.append(f"{item[0]}-{item[-1]}")
        elif isinstance(item, range):
            items += item[: MAX_VALUES + 1]
        elif hasattr(item, "__index__") and "bool" not in str(getattr(item, "dtype", type(item))):
            items.append(operator.index(item))
        else:
            items.append(str(item))
        if len(items) > MAX_VALUES:
            raise InputError(f"a list of episodes may have at most {MAX_VALUES:,} items. Write ranges, as in '0-9'.")
    return items


def select(
    available: Sequence[int],
    choices: str,
    episodes: EpisodeList | None,
    exclude_episodes: EpisodeList | None,
    eval_episodes: EpisodeList | None,
) -> tuple[list[int], list[int]]:
    """Return the episodes to read, and those among them that `eval_episodes` holds out.

    Both are in the dataset's order, whatever the order of the lists. `choices` describes `available` for a message.
    """
    chosen = set(available) if episodes is None else _expand(episodes, "episodes", available, choices)
    excluded = _expand(exclude_episodes, "exclude_episodes", available, choices)
    held_out = _expand(eval_episodes, "eval_episodes", available, choices)
    if both := excluded & held_out:
        raise InputError(
            f"--dataset.exclude_episodes and --dataset.eval_episodes overlap in {format_list(both)}. "
            f"Name each episode in only one of them: {choices}."
        )
    selected = (chosen - excluded) | held_out
    if not selected:
        cause = "--dataset.exclude_episodes leaves none" if chosen else "--dataset.episodes is empty"
        raise InputError(f"there are no episodes to read, since {cause}: {choices}.")
    return sorted(selected), sorted(held_out)


def evenly_spaced(items: Sequence[int], max_count: int) -> list[int]:
    count = min(max_count, len(items))
    spacing = (len(items) - 1) / max(1, count - 1)
    return [items[round(index * spacing)] for index in range(count)]


def _expand(items: EpisodeList | None, field: str, available: Sequence[int], choices: str) -> set[int]:
    """A range's ends must exist. Between them it skips any gaps, such as a deleted episode_N.hdf5 leaves."""
    spans = parse(items, field)
    for (_, last), (first, _) in itertools.pairwise(spans):
        if first <= last:
            raise InputError(f"--dataset.{field} names episode {first} twice. Name each once: {choices}.")
    episodes: set[int] = set()
    for first, last in spans:
        inside = available[bisect.bisect_left(available, first) : bisect.bisect_right(available, last)]
        if not inside or (inside[0], inside[-1]) != (first, last):
            absent = last if inside and inside[0] == first else first
            raise InputError(f"there is no episode {absent}: {choices}. Check --dataset.{field}.")
        episodes.update(inside)
    return episodes
