"""Several datasets in one run: their names, their weights, and how they share a limited number of samples."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from lerobot_like.errors import InputError
from lerobot_like.utils.text import plural


def check_weights(weights: Sequence[float], datasets: Sequence[str]) -> None:
    """`datasets` are as the user named them. With none, the run records one."""
    n_datasets = len(datasets) or 1
    valid = f"Give one number of at least 0 for each dataset, in order: {', '.join(datasets) or 'the recording'}."
    if len(weights) != n_datasets:
        counts = f"{plural(len(weights), 'weight')} for {plural(n_datasets, 'dataset')}"
        raise InputError(f"--dataset.weights has {counts}. {valid} Or set --dataset.weights=null.")
    if min(weights) < 0:
        raise InputError(f"--dataset.weights has the negative weight {min(weights):g}. {valid}")
    if not any(weights):
        raise InputError("--dataset.weights are all 0, which leaves nothing to train on. Make at least one above 0.")


def sampled_episodes(groups: Sequence[list[int]], weights: Sequence[float], names: Sequence[str]) -> list[int]:
    """Return the training episodes, given for each dataset, of those datasets whose weight is above 0."""
    sampled = []
    for episodes, weight, name in zip(groups, weights, names, strict=True):
        if weight and not episodes:
            raise InputError(
                f"--dataset.weights gives {name} the weight {weight:g}, but none of its episodes is left to train on. "
                "Give it the weight 0, or keep some: episode indices run on from one dataset to the next."
            )
        if weight:
            sampled += episodes
    return sampled


def short_names(locations: Sequence[Path | str]) -> list[str]:
    """Name the datasets by as few of their paths' last parts as tell them all apart."""
    paths = [str(location).rstrip("/").split("/") for location in locations]
    for depth in range(1, max(map(len, paths)) + 1):
        names = ["/".join(parts[-depth:]) for parts in paths]
        if len(set(names)) == len(names):
            return names
    return [f"{index}/{parts[-1]}" for index, parts in enumerate(paths)]


def share_out(budget: int, sizes: Sequence[int]) -> list[int]:
    """Split `budget` evenly among the datasets. None gets more than its size, and none that has any gets nothing."""
    shares = [0] * len(sizes)
    for position, index in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        shares[index] = min(sizes[index], max(1, budget // (len(sizes) - position)))
        budget -= shares[index]
    return shares


def slices(groups: Sequence[Sequence[int]]) -> list[slice]:
    """Return where each group lies in their concatenation."""
    return [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(map(len, groups), initial=0))]
