"""Finding the episodes that a LeRobot v3.0 index puts in a file that does not exist, as it may after a merge.

Episodes are stored in order, so a run of such episodes can only be in the file of the episode before it or after it,
or in a file that the index never names. No other file is opened, since that could mean downloading it.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping

from lerobot_like.datasets.formats.templates import FileId

Declared = Mapping[int, FileId | None]  # Each episode's file according to the index, in the episodes' order.


def by_content(
    declared: Declared, existing: Collection[FileId], episodes_in: Callable[[FileId], Collection[int]]
) -> dict[int, FileId]:
    """Return the file of each lost episode that exactly one file holds."""
    runs = list(_lost_runs(declared, existing))
    if not runs:
        return {}
    lost = {episode for _, run, _ in runs for episode in run}
    neighbours = {file for before, _, after in runs for file in (*before, *after)}
    holders: dict[int, list[FileId]] = {}
    for file in sorted(neighbours | (set(existing) - set(declared.values()))):
        for episode in lost.intersection(episodes_in(file)):
            holders.setdefault(episode, []).append(file)
    return {episode: files[0] for episode, files in holders.items() if len(files) == 1}


def by_size(
    declared: Declared, existing: Collection[FileId], lengths: Mapping[int, int], size_of: Callable[[FileId], int]
) -> dict[int, FileId]:
    """Return the files of the lost episodes whose rows exactly fill what those files have to spare."""
    used: Counter[FileId | None] = Counter()
    for episode, file in declared.items():
        used[file] += lengths[episode]
    found: dict[int, FileId] = {}
    for before, run, after in _lost_runs(declared, existing):
        # A file that the index never names may be a stale one of the same size, unless it names none that exists.
        candidates = dict.fromkeys([*before, *after]) or sorted(existing)
        spare = {file: size_of(file) - used[file] for file in candidates}
        if min(spare.values(), default=0) < 0 or sum(spare.values()) != sum(lengths[episode] for episode in run):
            continue
        placed = {}
        for episode in run:
            file = next((file for file, size in spare.items() if size), None)
            if file is None or lengths[episode] > spare[file]:
                break
            spare[file] -= lengths[episode]
            placed[episode] = file
        else:
            found |= placed
            for episode, file in placed.items():
                used[file] += lengths[episode]
    return found


def _lost_runs(
    declared: Declared, existing: Collection[FileId]
) -> Iterator[tuple[list[FileId], list[int], list[FileId]]]:
    """Yield each run of lost episodes, between lists of the file before it and the file after it, if any."""
    episodes = list(declared)
    files = [[file] if file is not None and file in existing else [] for file in declared.values()]
    for is_found, group in itertools.groupby(range(len(files)), lambda position: bool(files[position])):
        if not is_found:
            positions = list(group)
            first, stop = positions[0], positions[-1] + 1
            yield files[first - 1] if first else [], episodes[first:stop], files[stop] if stop < len(files) else []
