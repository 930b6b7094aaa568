"""The chosen episodes of a dataset, as one run of rows."""

import hashlib
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from lerobot_like.datasets import statistics
from lerobot_like.datasets.config import find_dataset
from lerobot_like.datasets.frames import CachedFrames, open_cameras
from lerobot_like.datasets.lerobot_v3 import LeRobotV3Reader
from lerobot_like.datasets.reader import Reader
from lerobot_like.datasets.windows import window_rows
from lerobot_like.datasets.zarr_replay import ZarrReader, is_zarr
from lerobot_like.errors import InputError
from lerobot_like.features import (
    ACTION,
    ENV_STATE,
    REWARD,
    TERMINAL,
    Arrays,
    Batch,
    Feature,
    Stats,
    Windows,
    pad_key,
    renamed,
)

_PICTURES_FOR_STATS = 200


class Dataset(torch.utils.data.Dataset):
    """Numbers are held in memory; pictures come from the frame cache or the decoder."""

    def __init__(
        self,
        reader: Reader,
        episodes: Iterable[int] | None = None,
        cache: bool = True,
        rename_map: Mapping[str, str] | None = None,
        size: Sequence[int] | None = None,
    ) -> None:
        self.root, self.fps, self.tasks = reader.root, reader.fps, reader.tasks
        self.episodes = _choose_episodes(reader, episodes)
        self._starts = np.cumsum([0] + [reader.lengths[episode] for episode in self.episodes])
        columns, cameras = reader.read_columns(self.episodes), open_cameras(reader, self.episodes, cache, size)
        self._columns, self._cameras = renamed(columns, rename_map or {}), renamed(cameras, rename_map or {})
        self.raw_keys, self.keys = [*cameras, *columns], [*self._cameras, *self._columns]
        if REWARD in self._columns and self._columns[REWARD].size == len(self):
            self._columns[REWARD] = self._columns[REWARD].astype(np.float32).reshape(-1)
        self.features = {key: Feature("VISUAL", (3, *frames.shape[:2])) for key, frames in self._cameras.items()}
        for key, column in self._columns.items():
            if key == ACTION or key.startswith("observation."):
                shape = column.shape[1:] or (1,)  # The format stores size 1 as a scalar.
                self._columns[key] = column.astype(np.float32).reshape(-1, *shape)
                self.features[key] = Feature(
                    "ACTION" if key == ACTION else "ENV" if key == ENV_STATE else "STATE", shape
                )

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> Batch:
        """One frame under LeRobot's keys. Images are (3, height, width) uint8."""
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"there is no frame {index} in a dataset of {len(self)}")
        batch = self.read(np.array([index % len(self)]), dict.fromkeys(self.keys))
        return {key: values[0].contiguous() for key, values in batch.items()}

    def read(self, rows: np.ndarray, windows: Windows) -> Batch:
        """One sample per row. A key with a window gets a time axis after the batch's, and a padding mask."""
        batch = {}
        for key, offsets in windows.items():
            wanted = rows
            if offsets is not None:
                wanted, padding = window_rows(rows, offsets, self._starts)
                batch[pad_key(key)] = torch.from_numpy(padding)
            if key in self._cameras:
                # Only the axes move. The memory stays channels-last, which convolutions prefer.
                batch[key] = torch.from_numpy(self._cameras[key].read(wanted)).movedim(-1, -3)
            elif key == TERMINAL and key not in self._columns:  # A recording's end says nothing of the task's.
                batch[key] = torch.zeros(wanted.shape, dtype=torch.bool)
            else:
                batch[key] = torch.from_numpy(self._columns[key][wanted])
        return batch

    def sample_rows(self, skipped_last_rows: int) -> np.ndarray:
        """The rows that start a sample. An episode always keeps its first."""
        lengths = np.diff(self._starts)
        stops = self._starts[:-1] + np.maximum(1, lengths - skipped_last_rows)
        return np.flatnonzero(np.arange(len(self)) < np.repeat(stops, lengths))

    def count_unpadded(self, key: str, rows: np.ndarray, offsets: range) -> int:
        return int(np.count_nonzero(~window_rows(rows, offsets, self._starts)[1]))

    def fill_cache(self, keys: Iterable[str], part: int = 0, parts: int = 1) -> None:
        for key in keys:
            if isinstance(frames := self._cameras.get(key), CachedFrames):
                frames.fill(part, parts)

    def stats(self, keys: Iterable[str], use_imagenet_stats: bool) -> Stats:
        """Computed from the chosen episodes, so they cannot be stale or missing."""
        return {key: self._stats_of(key, use_imagenet_stats) for key in keys}

    def fingerprint(self) -> str:
        """Tells whether two copies hold the same episodes. Pictures are left out, as decoders differ slightly."""
        digest = hashlib.sha256(self._starts.astype("<i8").tobytes())
        for key in sorted({*self.features, REWARD} & self._columns.keys()):
            digest.update(self._columns[key].tobytes())
        return digest.hexdigest()[:16]

    def check_finite(self, key: str) -> None:
        if len(broken := np.argwhere(~np.isfinite(self._columns[key]))):
            episode = self.episodes[np.searchsorted(self._starts, broken[0, 0], side="right") - 1]
            raise InputError(
                f"{key} has a NaN or infinite value in episode {episode} of {self.root}. "
                "Mend it, or leave the episode out with --dataset.episodes."
            )

    def _stats_of(self, key: str, use_imagenet_stats: bool) -> Arrays:
        if key in self._cameras:
            rows = np.linspace(0, len(self) - 1, min(len(self), _PICTURES_FOR_STATS)).astype(int)
            return statistics.camera_stats((self._cameras[key].read(row[None]) for row in rows), use_imagenet_stats)
        self.check_finite(key)
        return statistics.column_stats(self._columns[key]) | statistics.quantiles(self._columns[key])


def load_dataset(
    path_or_repo_id: str | os.PathLike, episodes: Iterable[int] | None = None, *, cache: bool = True
) -> Dataset:
    """Open a dataset in a folder, or by its id in LeRobot's local cache."""
    return Dataset(open_reader(find_dataset(path_or_repo_id)), episodes, cache)


def open_reader(root: Path) -> Reader:
    return (ZarrReader if is_zarr(root) else LeRobotV3Reader)(root.absolute())


def _choose_episodes(reader: Reader, episodes: Iterable[int] | None) -> list[int]:
    """In the dataset's own order, as LeRobot has them."""
    chosen = sorted(reader.lengths if episodes is None else map(operator.index, episodes))
    if not chosen or not reader.lengths:
        raise InputError(f"no episodes to read from {reader.root}: it is empty, or --dataset.episodes is.")
    if len(set(chosen)) < len(chosen):
        raise InputError("--dataset.episodes names an episode twice. Name each once.")
    if missing := [episode for episode in chosen if episode not in reader.lengths]:
        raise InputError(
            f"{reader.root} has no episode {missing[0]}: its {len(reader.lengths)} episodes run from "
            f"{min(reader.lengths)} to {max(reader.lengths)}. Check --dataset.episodes."
        )
    return chosen
