"""The episodes that a user chose, from one dataset or several, under one set of keys and at one picture size."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from lerobot_like import console, pulse
from lerobot_like.datasets import limits
from lerobot_like.datasets.config import DatasetConfig, lerobot_home
from lerobot_like.datasets.formats import open_reader
from lerobot_like.datasets.reader import Reader
from lerobot_like.errors import InputError, nearest
from lerobot_like.features import REWARD, Arrays, is_feature, renamed
from lerobot_like.pictures import resize_levels

_MOST_LISTED = 40


@dataclasses.dataclass
class _Part:
    reader: Reader
    first_episode: int
    first_task: int
    cameras: dict[str, str] = dataclasses.field(default_factory=dict)  # The reader's key for each of ours.


class Source:
    """With several datasets, each one's episode and task numbers go on from those of the one before."""

    def __init__(self, config: DatasetConfig, rename_map: Mapping[str, str] | None = None) -> None:
        self.config, self._rename_map = config, rename_map or {}
        self._locations = config.locations()
        self.readers = [open_reader(each, config.streaming, config.fps) for each in self._locations]
        self.name, self.fps = " and ".join(reader.store.name for reader in self.readers), self.readers[0].fps
        self.tasks: dict[int, str] = {}
        self.raw_keys: dict[str, None] = {}  # All that have been seen, before renaming.
        self._parts: list[_Part] = []
        self._homes: dict[int, _Part] = {}
        for reader in self.readers:
            if not reader.episodes:
                raise InputError(f"{reader.store.name} has no episodes. Check the path, or copy it again.")
            if abs(reader.fps / self.fps - 1) > 0.01:
                console.warn(f"{reader.store.name} runs at {reader.fps:g} Hz, and the first dataset at {self.fps:g}.")
            part = _Part(reader, max(self._homes, default=-1) + 1, max(self.tasks, default=-1) + 1)
            self._parts.append(part)
            self._homes |= {part.first_episode + episode: part for episode in reader.episodes}
            self.tasks |= {part.first_task + index: text for index, text in reader.tasks.items()}
        self.episodes = self._choose_episodes(config.episodes)
        self.camera_keys = self._choose_cameras(config.cameras)
        self._lengths: dict[int, int] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}

    @property
    def frame_rules(self) -> list[str]:
        """How rows have been matched to video frames so far."""
        return sorted({rule for reader in self.readers for rule in reader.frame_rules})

    def split(self) -> tuple[list[int], list[int]]:
        """The episodes to train on, and those held out: the last of each dataset."""
        groups = [list(group) for _, group in itertools.groupby(self.episodes, lambda each: id(self._homes[each]))]
        counts = [math.ceil(len(group) * self.config.eval_split - 1e-9) for group in groups]
        held_out = [episode for group, n in zip(groups, counts, strict=True) for episode in group[len(group) - n :]]
        if len(held_out) == len(self.episodes):
            raise InputError(f"--dataset.eval_split holds out all {len(held_out)} episodes. Lower it, or record more.")
        return sorted({*self.episodes} - {*held_out}), held_out

    def missing_files(self, episode: int) -> list[str]:
        reader = self._homes[episode].reader
        return [reader.store.where(file) for file, is_there in self._files(episode).items() if not is_there]

    def check_whole(self) -> None:
        """Refuse episodes with missing files, and fetch those of the rest."""
        if missing := list(dict.fromkeys(file for each in self.episodes for file in self.missing_files(each))):
            whole = [episode for episode in self._homes if not self.missing_files(episode)]
            flag = (
                f"--dataset.episodes={whole}".replace(" ", "") if len(whole) <= _MOST_LISTED else "--dataset.episodes"
            )
            fix = (
                f"Episodes {spans(whole)} are whole: use {flag}" if whole else "No episode is whole: restore the files"
            )
            raise InputError(f"{missing_text(missing)}. {fix}, or leave a camera out with --dataset.cameras.")
        for part in self._parts:
            own = [episode for episode in self.episodes if self._homes[episode] is part]
            part.reader.store.fetch(list(dict.fromkeys(file for episode in own for file in self._files(episode))))

    def length(self, episode: int) -> int:
        if episode not in self._lengths:
            part = self._homes[episode]
            self._lengths[episode] = limits.check_rows(
                part.reader.length(episode - part.first_episode), self.where(episode)
            )
        if not self._lengths[episode]:
            raise InputError(f"{self.where(episode)} has no rows. Leave it out with --dataset.episodes.")
        return self._lengths[episode]

    def where(self, episode: int) -> str:
        store = self._homes[episode].reader.store
        return f"episode {episode} ({store.where(next(iter(self._files(episode)), '')).rstrip('/')})"

    def columns(self, episode: int) -> Arrays:
        """Features are float32, and have at least one axis after the rows'."""
        part, length = self._homes[episode], self.length(episode)
        raw = part.reader.read_columns(episode - part.first_episode)
        self.raw_keys |= dict.fromkeys(raw)
        columns, rows = renamed(raw, self._rename_map), np.arange(length)
        for key, values in columns.items():
            if len(values) != length:
                raise InputError(
                    f"{self.where(episode)} has {len(values)} rows, but its metadata says {length}. A remote dataset "
                    "is read by its metadata, so mend that, or download it."
                )
            if is_feature(key):
                columns[key] = values.astype(np.float32).reshape(length, *(values.shape[1:] or (1,)))
            elif values.size == length:
                columns[key] = values.reshape(length).astype(np.float32 if key == REWARD else values.dtype)
        filled: Arrays = {
            "timestamp": (columns.get("frame_index", rows) / self.fps).astype(np.float32),
            "frame_index": rows,
            "task_index": rows * 0,
        }
        columns = filled | columns | {"episode_index": np.full(length, episode)}
        return columns | {"task_index": columns["task_index"] + part.first_task}

    def check_renaming(self, keys: Iterable[str], known_elsewhere: Iterable[str] = ()) -> None:
        """Once some columns have been read: refuse to rename what is not there."""
        for key in sorted({*keys} - {*self.raw_keys, *known_elsewhere}):
            guess = nearest(key, self.raw_keys)
            fix = f"Did you mean {guess}?" if guess else f"It has {', '.join(self.raw_keys)}."
            raise InputError(f"--rename_map renames {key}, which the dataset does not have. {fix}")

    def check_frames(self, key: str, episode: int) -> None:
        part = self._homes[episode]
        part.reader.check_frames(part.cameras[key], episode - part.first_episode)

    def frames(self, key: str, episode: int, rows: range) -> Iterator[np.ndarray]:
        part = self._homes[episode]
        for picture in part.reader.read_frames(part.cameras[key], episode - part.first_episode, rows):
            pulse.beat()
            if self.config.resize:
                picture = resize_levels(picture, self.config.resize)
            if picture.shape != self._shapes.setdefault(key, picture.shape):
                raise InputError(
                    f"{key} has shape {picture.shape} in {self.where(episode)}, but {self._shapes[key]} in others. "
                    "Give them one size with --dataset.resize."
                )
            yield picture

    def shape(self, key: str) -> tuple[int, ...]:
        """The first picture is a surer guide than the metadata."""
        return self._shapes.get(key) or next(self.frames(key, self.episodes[0], range(1))).shape

    def frames_identity(self, key: str, episodes: Sequence[int]) -> tuple[object, object]:
        """Which pictures these are, and something that changes when any file behind them does."""
        versions = []
        for part in self._parts:
            own = [each - part.first_episode for each in episodes if self._homes[each] is part]
            files = {file for each in own for file in part.reader.files(each, [part.cameras[key]])}
            files |= {*part.reader.shared_files(part.cameras[key])}
            versions.append([(file, part.reader.store.version(file)) for file in sorted(files)])
        return (self._locations, [part.cameras[key] for part in self._parts], list(episodes), self.shape(key)), versions

    def _files(self, episode: int) -> dict[str, bool]:
        part = self._homes[episode]
        return part.reader.files(episode - part.first_episode, [part.cameras[key] for key in self.camera_keys])

    def _choose_episodes(self, asked: Sequence[int] | None) -> list[int]:
        """In the dataset's own order, as LeRobot has them."""
        chosen = sorted(self._homes if asked is None else map(operator.index, asked))
        if not chosen:
            raise InputError(f"no episodes to read from {self.name}: --dataset.episodes is empty.")
        if len(set(chosen)) < len(chosen):
            raise InputError("--dataset.episodes names an episode twice. Name each once.")
        if absent := [episode for episode in chosen if episode not in self._homes]:
            raise InputError(
                f"{self.name} has no episode {absent[0]}, only {spans(list(self._homes))}. Check --dataset.episodes."
            )
        return chosen

    def _choose_cameras(self, asked: Sequence[str] | None) -> list[str]:
        for part in self._parts:
            own = [each - part.first_episode for each in self.episodes if self._homes[each] is part]
            raw = part.reader.cameras(own or part.reader.episodes)
            self.raw_keys |= dict.fromkeys(raw)
            part.cameras = renamed({key: key for key in raw}, self._rename_map)
        offered = list(dict.fromkeys(key for part in self._parts for key in part.cameras))
        shared = [key for key in offered if all(key in part.cameras for part in self._parts)]
        if asked is None:
            if shared != offered:
                left_out = ", ".join(key for key in offered if key not in shared)
                console.warn(f"not every dataset has {left_out}, so that is left out. --rename_map can match keys up.")
            return shared
        chosen = set()
        for name in asked:
            fitting = [key for key in shared if name in (key, self._parts[0].cameras[key], key.rpartition(".")[2])]
            if not fitting:
                guess = nearest(name, shared)
                fix = f"Did you mean {guess}?" if guess else f"There are: {', '.join(shared) or 'none'}."
                raise InputError(f"--dataset.cameras names {name}, which {self.name} does not have. {fix}")
            chosen |= set(fitting)
        return [key for key in shared if key in chosen]


def open_source(config: DatasetConfig, rename_map: Mapping[str, str] | None = None) -> Source:
    """LeRobot's local copy of a hub dataset may hold only some of its files. Then the hub is asked."""
    source = Source(config, rename_map)
    in_lerobots_cache = [reader.store.name.startswith(str(lerobot_home().absolute())) for reader in source.readers]
    lacks_camera = any(kind.startswith("no files") for reader in source.readers for kind in reader.notes)
    if not config.root and all(in_lerobots_cache) and (lacks_camera or any(map(source.missing_files, source.episodes))):
        console.say(f"{source.name} lacks some files, so the hub is asked")
        try:
            return Source(dataclasses.replace(config, revision="main"), rename_map)
        except InputError as error:
            console.warn(f"the local copy has to do, since {error}")
    return source


def missing_text(files: Sequence[str]) -> str:
    others = f", as are {len(files) - 1} more files up to {files[-1]}" if files[1:] else ""
    return f"{files[0]} is missing{others}"


def spans(numbers: Sequence[int]) -> str:
    """Rising numbers in few words, as in "0 to 2, 7"."""
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    words = [f"{run[0]} to {run[-1]}" if run[1:] else str(run[0]) for run in runs]
    return ", ".join(words[:_MOST_LISTED]) + (" and more" if words[_MOST_LISTED:] else "")
