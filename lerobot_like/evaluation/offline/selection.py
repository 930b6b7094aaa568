"""Which episodes to score, and which of them the policy was trained on."""

import dataclasses
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from typing import NamedTuple

import numpy as np

from lerobot_like.config.merge import group_in, read_config
from lerobot_like.datasets import selection
from lerobot_like.datasets.config import DatasetConfig
from lerobot_like.datasets.source import Source
from lerobot_like.errors import InputError
from lerobot_like.evaluation.offline import digests, episodes
from lerobot_like.features import ACTION, Arrays, camera_keys
from lerobot_like.policies import PolicyConfig
from lerobot_like.runs.folder import TRAIN_CONFIG_FILE
from lerobot_like.utils import console
from lerobot_like.utils.settings import build

_SPLIT_FIELDS = (*selection.LIST_FIELDS, "eval_split")
_MAX_KEPT_BYTES = 2**23


class Selection(NamedTuple):
    episodes: list[int]
    kind: str  # "held_out", "listed" or "all".
    trained_on: set[int] | None  # Those of `episodes`, or None if that cannot be told.
    mean_action: np.ndarray
    already_read: dict[int, Arrays]  # The vectors of the first episodes, which is all of a usual held-out set.


class _Split(NamedTuple):
    trained: set[int]
    held_out: list[int]


def select(source: Source, policy: PolicyConfig, policy_folder: Path) -> Selection:
    """Choose the episodes and read their numbers once, so that a fault in any is refused before the policy runs."""
    episodes.check_has_cameras(source, policy)
    listed = digests.read(policy_folder)
    by_name = None if listed else _split_by_name(source, policy_folder)
    if source.config.holds_out:
        kind, chosen = "listed", source.split()[1]
    elif source.config.episodes is not None:
        kind, chosen = "listed", source.episodes
    else:
        held_out = _find_held_out(source, policy, listed) if listed else by_name.held_out if by_name else []
        kind, chosen = ("held_out", held_out) if held_out else ("all", source.episodes)
    restrict(source, chosen)
    episodes.check_image_sizes(source, policy)

    trained_digests = set(listed.trained if listed else ())
    trained_on = by_name.trained & set(chosen) if by_name else set()
    action_sum = np.zeros(policy.features[ACTION].shape)
    already_read, n_bytes = {}, 0
    with console.Progress("checking the dataset", len(chosen), "episodes") as progress:
        for episode in chosen:
            vectors = episodes.read_vectors(source, episode, policy)
            for key in camera_keys(policy.input_features):
                source.check_frames(key, episode)
            action_sum += vectors[ACTION].sum(0, dtype=np.float64)
            if trained_digests and digests.digest(vectors) in trained_digests:
                trained_on.add(episode)
            n_bytes += sum(values.nbytes for values in vectors.values())
            if n_bytes <= _MAX_KEPT_BYTES:
                already_read[episode] = vectors
            progress.advance()
    mean_action = (action_sum / sum(map(source.length, chosen))).astype(np.float32)
    return Selection(chosen, kind, trained_on if listed or by_name else None, mean_action, already_read)


def restrict(source: Source, chosen: list[int]) -> None:
    """Only the episodes that are scored need to be complete, or to be downloaded."""
    source.episodes = chosen
    source.check_complete()


def _find_held_out(source: Source, policy: PolicyConfig, listed: digests.EpisodeDigests) -> list[int]:
    """Look for the run's held-out episodes where they were, and then for the rest anywhere."""

    def digests_of(candidates: Sequence[int], wanted: set[str]) -> dict[int, str]:
        found, lengths = {}, digests.lengths_of(wanted)
        with console.Progress("finding the held-out episodes", len(candidates), "episodes") as progress:
            for episode in candidates:
                with suppress(InputError):  # The run may have left it out for that very fault.
                    if str(source.length(episode)) in lengths:
                        found[episode] = digests.digest(episodes.read_vectors(source, episode, policy))
                progress.advance()
        return {episode: text for episode, text in found.items() if text in wanted}

    places = set(listed.held_out)
    indices, wanted = {index for index, _ in places}, {text for _, text in places}
    candidates = [episode for episode in source.episodes if source.origin(episode)[1] in indices]
    in_place = digests_of(candidates, wanted)
    in_place = {episode: text for episode, text in in_place.items() if (source.origin(episode)[1], text) in places}
    missing = wanted - set(in_place.values())
    return sorted([*in_place, *(digests_of(source.episodes, missing) if missing else ())])


def _split_by_name(source: Source, policy_folder: Path) -> _Split | None:
    """For a policy that lists no episodes, repeat its run's split on those datasets whose names are the run's."""
    path = policy_folder / TRAIN_CONFIG_FILE
    saved = group_in(read_config(path), "dataset") if path.is_file() else {}
    given = [str(location) for location in source.config.locations()]
    with suppress(InputError), console.muted():  # After an error it cannot be told, and the user is warned of that.
        fields = {name: saved[name] for name in ("root", "repo_id", *_SPLIT_FIELDS) if saved.get(name) is not None}
        run = build(DatasetConfig, fields)
        named = run.root or run.repo_id or []
        names = [named] if isinstance(named, str) else named
        matches = [_same_dataset(name, given) for name in names]
        if not set(given) <= set(matches):
            return None
        # Lists number the episodes of all datasets in a row, so they need the others too. A fraction does not.
        has_lists = any(getattr(run, name) for name in selection.LIST_FIELDS)
        locations = [match or name for match, name in zip(matches, names, strict=True) if match or has_lists]
        trained_source = Source(dataclasses.replace(run, root=None, repo_id=locations, cameras=[]))
        trained, held_out = (set(map(trained_source.origin, part)) for part in trained_source.split())
        return _Split(
            {episode for episode in source.episodes if source.origin(episode) in trained},
            [episode for episode in source.episodes if source.origin(episode) in held_out],
        )
    return None


def _same_dataset(name: str, given: list[str]) -> str | None:
    """Return the given dataset at that location, or else the only one whose folder or repository has that name."""
    namesakes = [location for location in given if PurePath(location).name == PurePath(name).name]
    if name in given:
        return name
    if Path(name).exists():  # It has not moved, so a namesake is another dataset, unless a link leads to it.
        return next((location for location in given if Path(location).resolve() == Path(name).resolve()), None)
    return namesakes[0] if len(namesakes) == 1 else None
