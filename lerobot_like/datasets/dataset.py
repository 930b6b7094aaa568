"""The selected episodes of a dataset, concatenated into one sequence of rows."""

import abc
import hashlib
import operator
import os
from collections.abc import Iterable

import numpy as np
import torch

from lerobot_like.datasets import mixing, selection, statistics
from lerobot_like.datasets.config import DatasetConfig
from lerobot_like.datasets.frames import CachedFrames, Frames, open_frames
from lerobot_like.datasets.sampling.windows import WindowReader, episode_of
from lerobot_like.datasets.signature import N_SIGNATURE_FRAMES, Signature, compute_signature
from lerobot_like.datasets.source import Source, open_source
from lerobot_like.errors import InputError
from lerobot_like.features import (
    ACTION,
    ENV_STATE,
    KNOWN_TASK,
    REWARD,
    STATE,
    TASK,
    TASK_EMBEDDING,
    TERMINAL,
    Arrays,
    Batch,
    Feature,
    FeatureType,
    Stats,
    is_feature,
)
from lerobot_like.utils import console, process_state
from lerobot_like.utils.console import log

_N_FRAMES_FOR_STATS = 200
_FEATURE_TYPES: dict[str, FeatureType] = {ACTION: "ACTION", ENV_STATE: "ENV"}  # Other numeric features are STATE.


class Rows(WindowReader):
    """The concatenated episodes of a `Source`. Subclasses decide how the values are loaded."""

    episodes: list[int]
    keys: list[str]

    def __init__(self, source: Source) -> None:
        self.source = source
        self.fps = source.fps
        self.tasks = source.tasks

    def __len__(self) -> int:
        return int(self.starts[-1])

    def sample_counts(self, skipped_last_rows: int) -> np.ndarray:
        """Return the number of samples in each episode. Its first row starts one, however short it is."""
        return np.maximum(1, np.diff(self.starts) - skipped_last_rows)

    def dataset_slices(self) -> list[slice]:
        """Return where each of the source's datasets lies in `episodes`. A slice may be empty."""
        return mixing.slices(self.source.by_dataset(self.episodes))

    def dataset_rows(self) -> list[range]:
        return [range(self.starts[part.start], self.starts[part.stop]) for part in self.dataset_slices()]

    def _values(self, key: str, rows: np.ndarray) -> np.ndarray:
        if key == TERMINAL and key not in self.keys:  # The end of a recording need not be a terminal state.
            return np.zeros(rows.shape, bool)
        if key in (TASK_EMBEDDING, KNOWN_TASK) and (table := self.source.task_table):
            positions = table.positions(self._task_indices(rows))
            if (positions < 0).any():  # A stream's episodes are checked only when they are read.
                raise no_sentence_error(self.source, self.episodes[episode_of(rows[positions < 0], self.starts)[0]])
            return (table.embeddings if key == TASK_EMBEDDING else table.known_rows)[positions]
        return self._load(key, rows)

    def _task_indices(self, rows: np.ndarray) -> np.ndarray:
        if "task_index" not in self.keys:
            return np.full(rows.shape, -1)
        return self._load("task_index", rows).reshape(*rows.shape, -1)[..., 0]

    def _is_image(self, key: str, values: np.ndarray) -> bool:
        return key in self.source.camera_keys and super()._is_image(key, values)

    @abc.abstractmethod
    def _load(self, key: str, rows: np.ndarray) -> np.ndarray:
        """Return the values of one of `keys` at `rows`."""


class RowsWithImageIndices(Rows):
    """A view that returns each image's row index in place of the image, for when the images are on the device."""

    def __init__(self, dataset: Rows) -> None:
        super().__init__(dataset.source)
        self._dataset = dataset
        self.episodes = dataset.episodes
        self.keys = dataset.keys
        self.starts = dataset.starts

    def _load(self, key: str, rows: np.ndarray) -> np.ndarray:
        return rows if key in self.source.camera_keys else self._dataset._load(key, rows)


class Dataset(Rows, torch.utils.data.Dataset):
    """A map-style dataset. Numeric columns are held in memory; images come from the frame cache or the decoder."""

    def __init__(self, source: Source, episodes: list[int]) -> None:
        super().__init__(source)
        self.episodes = episodes
        tables = []
        with console.Progress("opening the dataset", len(episodes), "episodes") as progress:
            for episode in episodes:
                tables.append(source.columns(episode))
                for key in source.camera_keys:
                    source.check_frames(key, episode)
                progress.advance()
        self.starts = np.cumsum([0, *map(source.length, episodes)])
        for table, start in zip(tables, self.starts[:-1], strict=True):
            if "index" not in table or len(source.readers) > 1:
                table["index"] = start + np.arange(len(table["frame_index"]))
        self._columns = {key: np.concatenate([table.pop(key) for table in tables]) for key in self._common_keys(tables)}
        self._cameras: dict[str, Frames] = {}
        self.keys = [*source.camera_keys, *self._columns]
        self.features = {key: Feature("VISUAL", (3, *source.shape(key)[:2])) for key in source.camera_keys}
        for key in filter(is_feature, self._columns):
            self.features[key] = Feature(_FEATURE_TYPES.get(key, "STATE"), self._columns[key].shape[1:])

    def __getitem__(self, index: int) -> Batch:
        """Return one frame under LeRobot's keys. Images are (3, height, width) uint8."""
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"there is no frame {index} in a dataset of {len(self)}")
        batch = self.read(np.array([index % len(self)]), dict.fromkeys(self.keys))
        return {key: values[0].contiguous() for key, values in batch.items()}

    def caches(self, keys: Iterable[str]) -> list[CachedFrames]:
        """Return the frame caches of the cameras among `keys` that have one."""
        cameras = [self._camera(key) for key in keys if key in self.source.camera_keys]
        return [frames for frames in cameras if isinstance(frames, CachedFrames)]

    def fill_cache(self, keys: Iterable[str], part: int = 0, parts: int = 1) -> None:
        """Decode the cameras among `keys` into the cache, as process `part` of the `parts` that share the work."""
        for frames in self.caches(keys):
            frames.fill(part, parts)

    def first_episodes_of_tasks(self) -> dict[int, int]:
        """Return each task index that a frame has, with the first episode that has it."""
        indices, rows = np.unique(self._task_indices(np.arange(len(self))), return_index=True)
        return dict(zip(indices.tolist(), np.take(self.episodes, episode_of(rows, self.starts)).tolist(), strict=True))

    def stats(self, keys: Iterable[str], use_imagenet_stats: bool) -> Stats:
        """Compute normalisation statistics from the selected episodes. Stored ones could be stale or missing."""
        return {key: self._stats_of(key, use_imagenet_stats) for key in keys}

    def fingerprint(self) -> str:
        """Return a hash of the episodes. It excludes the images, because decoders differ slightly."""
        digest = hashlib.sha256(self.starts.astype("<i8").tobytes())
        for column in self._training_columns().values():
            digest.update(np.ascontiguousarray(column).data)
        return digest.hexdigest()[:16]

    def signature(self) -> Signature:
        rows = np.linspace(0, len(self) - 1, N_SIGNATURE_FRAMES).astype(int)
        images = {
            key: Frames(self.source, key, self.episodes, self.starts).read(rows) for key in self.source.camera_keys
        }
        return compute_signature(self.starts, self._training_columns(), images)

    def check_finite(self, keys: Iterable[str]) -> None:
        for key in self._columns.keys() & set(keys):
            bad_entries = np.argwhere(~np.isfinite(self._columns[key]))
            if len(bad_entries):
                row = bad_entries[0, 0]
                position = int(episode_of(row, self.starts))
                raise non_finite_error(self.source, key, self.episodes[position], row - self.starts[position])

    def _load(self, key: str, rows: np.ndarray) -> np.ndarray:
        return self._camera(key).read(rows) if key in self.source.camera_keys else self._columns[key][rows]

    def _training_columns(self) -> Arrays:
        columns = {key: self._columns[key] for key in sorted({*self.features, REWARD} & self._columns.keys())}
        if table := self.source.task_table:
            columns[TASK] = table.checksums[table.positions(self._task_indices(np.arange(len(self))))]
        return columns

    def _camera(self, key: str) -> Frames:
        """Open a camera on first use, so that an unused one takes no space in the cache."""
        if key not in self._cameras:
            self._cameras[key] = open_frames(self.source, key, self.episodes, self.starts)
        return self._cameras[key]

    def _common_keys(self, tables: list[Arrays]) -> list[str]:
        """Return the keys that every episode has with the same shape."""
        common = []
        for key in dict.fromkeys(key for table in tables for key in table):
            sizes = [f"size {table[key].shape[1:]}" if key in table else "absent" for table in tables]
            outlier = next((position for position, size in enumerate(sizes) if size != sizes[0]), None)
            if outlier is None:
                common.append(key)
                continue
            mismatch = (
                f"{key} is {sizes[0]} in {self.source.where(self.episodes[0])}, "
                f"but {sizes[outlier]} in {self.source.where(self.episodes[outlier])}"
            )
            if key in (ACTION, STATE):
                if len(self.source.readers) > 1:
                    mismatch += ". Match the datasets with --rename_map or --dataset.columns"
                raise InputError(f"{mismatch}. Fix the data, or leave some out with --dataset.exclude_episodes.")
            log.warning(f"{mismatch}, so it is left out.")
        return common

    def _stats_of(self, key: str, use_imagenet_stats: bool) -> Arrays:
        if key in self.source.camera_keys:
            rows = np.linspace(0, len(self) - 1, min(len(self), _N_FRAMES_FOR_STATS)).astype(int)
            return statistics.camera_stats((self._load(key, row[None]) for row in rows), use_imagenet_stats)
        return statistics.column_stats(self._columns[key]) | statistics.quantiles(self._columns[key])


def non_finite_error(source: Source, key: str, episode: int, row: int) -> InputError:
    return InputError(
        f"{key} has a NaN or infinite value at row {row} of {source.where(episode)}. "
        f"Fix the value, or leave the episode out with {source.exclusion_flag([episode])}."
    )


def no_sentence_error(source: Source, episode: int) -> InputError:
    return InputError(
        f"{source.where(episode)} has frames whose task is missing or an empty sentence, and a policy with a language "
        "encoder needs one. Fix the dataset's tasks, give it a sentence with --dataset.single_task, or leave the "
        f"episode out with {source.exclusion_flag([episode])}."
    )


@process_state.settings_restored()
def load_dataset(
    path_or_repo_id: str | os.PathLike, episodes: Iterable[int | str | range] | None = None, *, cache: bool = True
) -> Dataset:
    """Open a dataset in any known format from a path, a bucket URL, or a hub id with an optional @REVISION."""
    selected = None if episodes is None else selection.from_python(episodes)
    source = open_source(DatasetConfig(repo_id=os.fspath(path_or_repo_id), episodes=selected, cache=cache))
    source.check_complete()
    return Dataset(source, source.episodes)
