"""Recognising a run's episodes by their content, wherever they now lie and whatever they are numbered."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lerobot_like.datasets.dataset import Dataset, Rows
from lerobot_like.datasets.source import Source
from lerobot_like.errors import InputError
from lerobot_like.evaluation.offline.episodes import read_vectors, vector_keys
from lerobot_like.features import Arrays
from lerobot_like.policies import PolicyConfig
from lerobot_like.runs.folder import FORMAT_VERSION, PROGRESS_FILE, STATE_FOLDER
from lerobot_like.utils import files
from lerobot_like.utils.console import log
from lerobot_like.utils.settings import build


@dataclass(frozen=True)
class EpisodeDigests:
    """What progress.json holds under "episodes"."""

    trained: list[str]
    held_out: list[tuple[int, str]]  # Each with its index in its own dataset, since two episodes may be equal.


def digest(vectors: Arrays) -> str:
    """Return LENGTH:HASH for an episode's `vector_keys`. Images are left out, because decoders differ slightly."""
    columns = [np.ascontiguousarray(vectors[key], "<f4") for key in sorted(vectors)]
    return f"{len(columns[0])}:{hashlib.sha256(b''.join(column.tobytes() for column in columns)).hexdigest()[:12]}"


def lengths_of(digests: Iterable[str]) -> set[str]:
    """Return the lengths of these episodes. One of another length need not be read."""
    return {text.partition(":")[0] for text in digests}


def of_run(policy: PolicyConfig, dataset: Rows | None) -> EpisodeDigests | None:
    """Return a run's episodes, with those of the policy that it fine-tunes. A stream's are too many to read."""
    if dataset is not None and not isinstance(dataset, Dataset):
        return None
    parent = read(policy.path) if policy.path else None
    trained = {*(parent.trained if parent else ()), *(_digests(dataset, policy) if dataset else ())}
    return EpisodeDigests(sorted(trained), list(_held_out(dataset.source, policy)) if dataset else [])


def read(policy_folder: Path) -> EpisodeDigests | None:
    """Return the episodes that the checkpoint around `policy_folder` lists, if there is one and it does."""
    path = policy_folder.parent / STATE_FOLDER / PROGRESS_FILE
    try:
        listed = files.read_versioned(path, FORMAT_VERSION).get("episodes") if path.is_file() else None
        return None if listed is None else build(EpisodeDigests, listed, f"{path}:episodes.")
    except InputError as error:  # The weights are of use without it.
        log.warning(f"the episodes that the policy was trained on are not known, because {error}")
        return None


def _digests(dataset: Dataset, policy: PolicyConfig) -> Iterator[str]:
    windows = dict.fromkeys(vector_keys(policy))
    for start, stop in zip(dataset.starts[:-1], dataset.starts[1:], strict=True):
        yield digest({key: values.numpy() for key, values in dataset.read(np.arange(start, stop), windows).items()})


def _held_out(source: Source, policy: PolicyConfig) -> Iterator[tuple[int, str]]:
    for episode in source.split()[1]:
        with suppress(InputError):  # With --eval_steps=0 nothing has read them, and training does not need them.
            yield source.origin(episode)[1], digest(read_vectors(source, episode, policy))
