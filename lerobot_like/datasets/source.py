"""The episodes that the user selected from one or more datasets, with their keys renamed and their images resized."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from lerobot_like.datasets import mixing, selection
from lerobot_like.datasets.config import DatasetConfig, lerobot_home
from lerobot_like.datasets.formats.detect import open_reader
from lerobot_like.datasets.formats.reader import Reader
from lerobot_like.datasets.io import limits
from lerobot_like.datasets.layout import Layout, Reading, Recorded, check_renaming_loses_nothing
from lerobot_like.datasets.tasks import TaskTable
from lerobot_like.errors import InputError, nearest
from lerobot_like.features import REWARD, Arrays, is_feature, renamed
from lerobot_like.utils import heartbeat
from lerobot_like.utils.columns import Column
from lerobot_like.utils.console import log
from lerobot_like.utils.text import plural

_MAX_LISTED = 40  # Episodes, or ranges of them, in one message.


@dataclasses.dataclass
class _Part:
    """One of the concatenated datasets."""

    reader: Reader
    episode_offset: int
    task_offset: int
    recorded_cameras: list[str] = dataclasses.field(default_factory=list)
    cameras: dict[str, str] = dataclasses.field(default_factory=dict)  # Renamed key -> the reader's key.
    name: str = ""  # Its location as it was given, which no other part has.
    has_single_task: bool = False


class Source:
    """Concatenates datasets. Each one's episode and task indices continue from those of the one before."""

    def __init__(
        self, config: DatasetConfig, rename_map: Mapping[str, str] | None = None, reading: Reading | None = None
    ) -> None:
        reading = reading or Reading()
        self.config = config
        self._rename_map = rename_map or {}
        self._locations = config.locations()
        self.readers = [open_reader(location, config.streaming, config.fps) for location in self._locations]
        self.name = " and ".join(reader.store.name for reader in self.readers)
        self.short_names = mixing.short_names(self._locations)
        self.fps = self.readers[0].fps
        self.tasks: dict[int, str] = {}
        self.task_table: TaskTable | None = None  # A run that conditions on language sets it.
        self.raw_keys: dict[str, None] = {}  # An ordered set of the keys seen so far, before renaming.
        self._parts: list[_Part] = []
        self._part_of: dict[int, _Part] = {}  # For every episode, selected or not.
        for reader, single_task in zip(self.readers, config.single_tasks, strict=True):
            reader.is_legacy = reading.is_legacy
            self._append(reader, single_task)
        self._no_task = max(self.tasks, default=-1) + 1  # The index for rows that have none.
        lists = config.episodes, config.exclude_episodes, config.eval_episodes
        self.episodes, self._eval_episodes = selection.select(list(self._part_of), self._describe_episodes(), *lists)
        self.camera_keys = self._select_cameras(config.cameras)
        self._lengths: dict[int, int] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self.layout = Layout(dict(self._recorded_columns()), config.built_columns, self._rename_map, reading)
        if cameras := [key for key in self.layout.parts if key in self.all_camera_keys]:
            raise InputError(f"--dataset.columns builds vectors, but {cameras[0]} is a camera. Build another key.")

    @property
    def all_camera_keys(self) -> list[str]:
        """Every camera of any of the datasets, selected or not."""
        return list(dict.fromkeys(key for part in self._parts for key in part.cameras))

    @property
    def frame_rules(self) -> list[str]:
        """The rules that have been used so far to match rows to video frames."""
        return sorted({rule for reader in self.readers for rule in reader.frame_rules})

    def by_dataset(self, episodes: Sequence[int]) -> list[list[int]]:
        """Return those of `episodes` that each dataset holds."""
        return [[episode for episode in episodes if self._part_of[episode] is part] for part in self._parts]

    def local_episodes(self) -> list[list[int]]:
        """Return each dataset's selected episodes, by their indices in that dataset."""
        return [self._local_episodes(part, self.episodes) for part in self._parts]

    def origin(self, episode: int) -> tuple[str, int]:
        """Return the location of the dataset that holds an episode, and the episode's index there."""
        part, local_episode = self._resolve(episode)
        return part.name, local_episode

    def split(self) -> tuple[list[int], list[int]]:
        """Return the training episodes and the validation episodes, which are by default the last of each dataset."""
        held_out = list(self._eval_episodes)
        for episodes in self.by_dataset(self.episodes):
            count = math.ceil(len(episodes) * self.config.eval_split - 1e-9)  # 0.07 * 100 is just over 7.
            held_out += episodes[len(episodes) - count :]
        if len(held_out) == len(self.episodes):
            flag = "--dataset.eval_episodes" if self._eval_episodes else "--dataset.eval_split"
            raise InputError(
                f"{flag} holds out all of the data ({plural(len(held_out), 'episode')}). "
                f"Hold out less, or use more episodes: {self._describe_episodes()}."
            )
        training = sorted(set(self.episodes) - set(held_out))
        if self.config.weights:
            training = mixing.sampled_episodes(self.by_dataset(training), self.config.weights, self.short_names)
        return training, held_out

    def missing_files(self, episode: int) -> list[str]:
        store = self._part_of[episode].reader.store
        return [store.where(file) for file, exists in self._files(episode).items() if not exists]

    def check_complete(self) -> None:
        """Refuse the selected episodes if any of their files is missing. Otherwise download those files."""
        missing = list(dict.fromkeys(file for episode in self.episodes for file in self.missing_files(episode)))
        if missing:
            raise InputError(
                f"{describe_missing(missing)}. {self._suggest_episodes()}, or leave a camera out with "
                "--dataset.cameras."
            )
        for part in self._parts:
            episodes = [episode for episode in self.episodes if self._part_of[episode] is part]
            part.reader.store.fetch(list(dict.fromkeys(file for episode in episodes for file in self._files(episode))))

    def exclusion_flag(self, episodes: Iterable[int]) -> str:
        """Return the flag that leaves out `episodes` too. It replaces the earlier list, and so repeats it."""
        spans = selection.parse(self.config.exclude_episodes, "exclude_episodes")
        added = [(each, each) for each in episodes if not any(first <= each <= last for first, last in spans)]
        return f"--dataset.exclude_episodes={selection.format_spans(sorted([*spans, *added]))}"

    def length(self, episode: int) -> int:
        if episode not in self._lengths:
            part, local_episode = self._resolve(episode)
            self._lengths[episode] = limits.check_rows(part.reader.length(local_episode), self.where(episode))
        if not self._lengths[episode]:
            raise InputError(f"{self.where(episode)} has no rows. Leave it out with --dataset.exclude_episodes.")
        return self._lengths[episode]

    def where(self, episode: int) -> str:
        """Return an episode's index and file, for a message."""
        first_file = next(iter(self._files(episode)), "")
        return f"episode {episode} ({self._part_of[episode].reader.store.where(first_file).rstrip('/')})"

    def columns(self, episode: int) -> Arrays:
        """Return an episode's numeric columns. Features are float32, and have at least two dimensions."""
        part, local_episode = self._resolve(episode)
        length = self.length(episode)
        raw = part.reader.read_columns(local_episode)
        self.raw_keys |= dict.fromkeys(raw)
        columns = renamed(raw, self._rename_map)
        columns = self.layout.apply(part.name, columns, lambda: self.where(episode))
        for key, values in columns.items():
            if len(values) != length:
                raise InputError(
                    f"{self.where(episode)} has {plural(len(values), 'row')}, but its metadata says {length}. A remote "
                    "dataset is indexed by its metadata, so fix the metadata, or download the dataset."
                )
            if is_feature(key):
                columns[key] = values.astype(np.float32).reshape(length, *(values.shape[1:] or (1,)))
            elif values.size == length:
                columns[key] = values.reshape(length).astype(np.float32 if key == REWARD else values.dtype)
        rows = np.arange(length)
        defaults: Arrays = {
            "timestamp": (columns.get("frame_index", rows) / self.fps).astype(np.float32),
            "frame_index": rows,
            "task_index": np.zeros_like(rows),
        }
        columns = defaults | columns
        columns["episode_index"] = np.full(length, episode)
        if part.has_single_task:
            columns["task_index"] = np.full(length, part.task_offset)
        elif len(self._parts) > 1:
            columns["task_index"] = self._renumber_tasks(part, columns["task_index"])
        return columns

    def check_renaming(self, keys: Iterable[str], known_elsewhere: Iterable[str] = ()) -> None:
        """Refuse to rename a key that does not exist. Call this after some columns have been read."""
        unknown = set(keys) - {*self.raw_keys, *known_elsewhere}
        if unknown:
            key = min(unknown)
            guess = nearest(key, self.raw_keys)
            fix = f"Did you mean {guess}?" if guess else f"It has {', '.join(self.raw_keys)}."
            raise InputError(f"--rename_map renames {key}, which the dataset does not have. {fix}")

    def check_frames(self, key: str, episode: int) -> None:
        part, local_episode = self._resolve(episode)
        part.reader.check_frames(part.cameras[key], local_episode)

    def frames(self, key: str, episode: int, rows: range) -> Iterator[np.ndarray]:
        """Yield a camera's resized frames for consecutive rows of an episode, as (height, width, 3) uint8."""
        part, local_episode = self._resolve(episode)
        for frame in part.reader.read_frames(part.cameras[key], local_episode, rows):
            heartbeat.beat()
            if self.config.resize:
                from lerobot_like.utils.images import resize_uint8  # It imports torch, which `inspect` can do without.

                frame = resize_uint8(frame, self.config.resize)
            if frame.shape != self._shapes.setdefault(key, frame.shape):
                raise InputError(
                    f"{key} has shape {frame.shape} in {self.where(episode)}, but {self._shapes[key]} in other "
                    "episodes. Give them one size with --dataset.resize."
                )
            yield frame

    def shape(self, key: str) -> tuple[int, ...]:
        """Return a camera's frame shape. It comes from a decoded frame, since the metadata may be wrong."""
        return self._shapes.get(key) or next(self.frames(key, self.episodes[0], range(1))).shape

    def cache_key(self, key: str, episodes: Sequence[int]) -> tuple[object, object]:
        """Return the identity of a camera's frames, and a version that changes with any file that they come from."""
        versions = []
        for part in self._parts:
            camera = part.cameras[key]
            files: set[str] = set()
            for local_episode in self._local_episodes(part, episodes):
                files.update(part.reader.files(local_episode, [camera]))
            files.update(part.reader.shared_files(camera))
            versions.append([(file, part.reader.store.version(file)) for file in sorted(files)])
        identity = self._locations, [part.cameras[key] for part in self._parts], list(episodes), self.shape(key)
        return identity, versions

    def _append(self, reader: Reader, single_task: str | None) -> None:
        if not reader.episodes:
            raise InputError(f"{reader.store.name} has no episodes. Check the path, or copy it again.")
        if abs(reader.fps / self.fps - 1) > 0.01:
            log.warning(f"{reader.store.name} runs at {reader.fps:g} Hz, but the first dataset at {self.fps:g} Hz.")
        part = _Part(reader, max(self._part_of, default=-1) + 1, max(self.tasks, default=-1) + 1)
        part.name = str(self._locations[len(self._parts)])
        self._parts.append(part)
        self._part_of |= {part.episode_offset + episode: part for episode in reader.episodes}
        part.has_single_task = single_task is not None
        tasks = reader.tasks if single_task is None else {0: single_task}
        self.tasks |= {part.task_offset + index: text for index, text in tasks.items()}

    def _renumber_tasks(self, part: _Part, indices: np.ndarray) -> np.ndarray:
        """An index that its own dataset does not define must not get another dataset's task."""
        undefined = set(indices.tolist()) - part.reader.tasks.keys()
        if not undefined:
            return indices + part.task_offset
        self.tasks[self._no_task] = ""
        return np.where(np.isin(indices, list(undefined)), self._no_task, indices + part.task_offset)

    def _recorded_columns(self) -> Iterator[tuple[str, Recorded]]:
        """Yield each dataset's name and renamed columns, as its first readable episode has them."""
        for part in self._parts:
            if raw := self._first_columns(part):
                self.raw_keys |= dict.fromkeys(raw)
                names, is_legacy = part.reader.column_names, part.reader.is_legacy
                check_renaming_loses_nothing(list(raw), part.recorded_cameras, self._rename_map, part.name, is_legacy)
                columns = {key: Column.of(values.shape[1:], names.get(key, ())) for key, values in raw.items()}
                yield part.name, renamed(columns, self._rename_map)

    def _first_columns(self, part: _Part) -> Arrays:
        for episode in self._local_episodes(part, self.episodes):
            with suppress(InputError):  # The error is reported when the episode is read.
                if all(part.reader.files(episode, []).values()) and self.length(episode + part.episode_offset):
                    return part.reader.read_columns(episode)
        return {}

    def _resolve(self, episode: int) -> tuple[_Part, int]:
        """Return the dataset that holds an episode, and the episode's index in that dataset."""
        part = self._part_of[episode]
        return part, episode - part.episode_offset

    def _local_episodes(self, part: _Part, episodes: Iterable[int]) -> list[int]:
        return [episode - part.episode_offset for episode in episodes if self._part_of[episode] is part]

    def _files(self, episode: int) -> dict[str, bool]:
        part, local_episode = self._resolve(episode)
        return part.reader.files(local_episode, [part.cameras[key] for key in self.camera_keys])

    def _describe_episodes(self) -> str:
        groups = zip(self.readers, self.by_dataset(list(self._part_of)), strict=True)
        return ", and ".join(f"{reader.store.name} has episodes {format_ranges(group)}" for reader, group in groups)

    def _suggest_episodes(self) -> str:
        complete = [episode for episode in self._part_of if not self.missing_files(episode)]
        if not complete:
            return "No episode is complete: restore the files"
        incomplete = self.exclusion_flag(self._part_of.keys() - set(complete))
        value = f"=[{','.join(map(str, complete))}]" if len(complete) <= _MAX_LISTED else ""
        return (
            f"Leave the incomplete episodes out with {incomplete}, select the complete "
            f"ones ({format_ranges(complete)}) with --dataset.episodes{value}"
        )

    def _select_cameras(self, requested: Sequence[str] | None) -> list[str]:
        for part in self._parts:
            raw_keys = part.reader.cameras(self._local_episodes(part, self.episodes) or part.reader.episodes)
            self.raw_keys |= dict.fromkeys(raw_keys)
            part.recorded_cameras = raw_keys
            part.cameras = renamed({key: key for key in raw_keys}, self._rename_map)
        all_keys = self.all_camera_keys
        common = [key for key in all_keys if all(key in part.cameras for part in self._parts)]
        if requested is None:
            if common != all_keys:
                dropped = ", ".join(key for key in all_keys if key not in common)
                log.warning(f"not every dataset has {dropped}, so that is left out. Use --rename_map to match keys.")
            return common
        selected: set[str] = set()
        for name in requested:
            matches = [key for key in common if name in (key, self._parts[0].cameras[key], key.rpartition(".")[2])]
            if not matches:
                guess = nearest(name, common)
                fix = f"Did you mean {guess}?" if guess else f"Its cameras are: {', '.join(common) or 'none'}."
                raise InputError(f"--dataset.cameras names {name}, which {self.name} does not have. {fix}")
            selected.update(matches)
        return [key for key in common if key in selected]


def open_source(
    config: DatasetConfig, rename_map: Mapping[str, str] | None = None, reading: Reading | None = None
) -> Source:
    """Open the datasets. If LeRobot's local copy of a hub dataset lacks some files, read from the hub instead."""
    source = Source(config, rename_map, reading)
    lerobot_cache = str(lerobot_home().absolute())
    if config.root or not all(reader.store.name.startswith(lerobot_cache) for reader in source.readers):
        return source
    lacks_camera = any(kind.startswith("no files") for reader in source.readers for kind in reader.notes)
    if lacks_camera or any(map(source.missing_files, source.episodes)):
        log.info(f"{source.name} lacks some files, so it is read from the hub")
        try:
            return Source(dataclasses.replace(config, revision="main"), rename_map, reading)
        except InputError as error:
            log.warning(f"using the incomplete local copy, because {error}")
    return source


def describe_missing(files: Sequence[str]) -> str:
    if len(files) == 1:
        return f"{files[0]} is missing"
    return f"{files[0]} is missing, and {plural(len(files) - 1, 'more file')} up to {files[-1]}"


def format_ranges(numbers: Sequence[int]) -> str:
    """Format increasing integers compactly, as in "0 to 2, 7"."""
    ranges = []
    for _, group in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in group]
        ranges.append(f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]))
    text = ", ".join(ranges[:_MAX_LISTED])
    return f"{text} and more" if len(ranges) > _MAX_LISTED else text
