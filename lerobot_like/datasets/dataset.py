"""The chosen episodes of a dataset, as one run of rows."""

import hashlib
import operator
import os
from collections.abc import Iterable

import numpy as np
import torch

from lerobot_like import console
from lerobot_like.datasets import statistics
from lerobot_like.datasets.config import DatasetConfig
from lerobot_like.datasets.frames import CachedFrames, Frames, open_frames
from lerobot_like.datasets.signature import PICTURES_LOOKED_AT, Signature, sign
from lerobot_like.datasets.source import Source, open_source
from lerobot_like.datasets.windows import window_rows
from lerobot_like.errors import InputError
from lerobot_like.features import (
    ACTION,
    ENV_STATE,
    REWARD,
    STATE,
    TERMINAL,
    Arrays,
    Batch,
    Feature,
    Stats,
    Windows,
    is_feature,
    pad_key,
)

_PICTURES_FOR_STATS = 200


class Rows:
    """Episodes end to end, cut into samples. Subclasses say where the values come from."""

    episodes: list[int]
    keys: list[str]
    starts: np.ndarray  # Each episode's first row, and then the number of rows.

    def __init__(self, source: Source) -> None:
        self.source, self.fps, self.tasks = source, source.fps, source.tasks

    def __len__(self) -> int:
        return int(self.starts[-1])

    def read(self, rows: np.ndarray, windows: Windows) -> Batch:
        """One sample per row. A key with a window gets a time axis after the batch's, and a padding mask."""
        batch = {}
        for key, offsets in windows.items():
            wanted = rows
            if offsets is not None:
                wanted, padding = window_rows(rows, offsets, self.starts)
                batch[pad_key(key)] = torch.from_numpy(padding)
            if key == TERMINAL and key not in self.keys:  # A recording's end says nothing of the task's.
                batch[key] = torch.zeros(wanted.shape, dtype=torch.bool)
                continue
            values = torch.from_numpy(self._values(key, wanted))
            # Only the axes move. The memory stays channels-last, which convolutions prefer.
            is_picture = key in self.source.camera_keys and values.dtype == torch.uint8
            batch[key] = values.movedim(-1, -3) if is_picture else values
        return batch

    def count_unpadded(self, key: str, rows: np.ndarray, offsets: range) -> int:
        return int(np.count_nonzero(~window_rows(rows, offsets, self.starts)[1]))

    def sample_counts(self, skipped_last_rows: int) -> np.ndarray:
        """How many of each episode's rows start a sample. It always keeps its first."""
        return np.maximum(1, np.diff(self.starts) - skipped_last_rows)

    def _values(self, key: str, rows: np.ndarray) -> np.ndarray:
        raise NotImplementedError


class RowsForPictures(Rows):
    """The same samples with each picture's row in its place, for a device that holds the pictures itself."""

    def __init__(self, whole: Rows) -> None:
        super().__init__(whole.source)
        self._whole, self.episodes, self.keys, self.starts = whole, whole.episodes, whole.keys, whole.starts

    def _values(self, key: str, rows: np.ndarray) -> np.ndarray:
        return rows if key in self.source.camera_keys else self._whole._values(key, rows)


class Dataset(Rows, torch.utils.data.Dataset):
    """Numbers are held in memory; pictures come from the frame cache or the decoder."""

    def __init__(self, source: Source, episodes: list[int]) -> None:
        super().__init__(source)
        self.episodes, pieces = episodes, []
        with console.Progress("opening the dataset", len(episodes), "episodes") as progress:
            for episode in episodes:
                pieces.append(source.columns(episode))
                for key in source.camera_keys:
                    source.check_frames(key, episode)
                progress.advance()
        self.starts = np.cumsum([0, *map(source.length, episodes)])
        for piece, start in zip(pieces, self.starts, strict=False):
            if "index" not in piece or len(source.readers) > 1:
                piece["index"] = start + np.arange(len(piece["frame_index"]))
        self._columns = {key: np.concatenate([piece.pop(key) for piece in pieces]) for key in self._shared_keys(pieces)}
        self._cameras: dict[str, Frames] = {}
        self.keys = [*source.camera_keys, *self._columns]
        self.features = {key: Feature("VISUAL", (3, *source.shape(key)[:2])) for key in source.camera_keys}
        for key in filter(is_feature, self._columns):
            kind = "ACTION" if key == ACTION else "ENV" if key == ENV_STATE else "STATE"
            self.features[key] = Feature(kind, self._columns[key].shape[1:])  # type: ignore[arg-type]

    def __getitem__(self, index: int) -> Batch:
        """One frame under LeRobot's keys. Images are (3, height, width) uint8."""
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"there is no frame {index} in a dataset of {len(self)}")
        batch = self.read(np.array([index % len(self)]), dict.fromkeys(self.keys))
        return {key: values[0].contiguous() for key, values in batch.items()}

    def caches(self, keys: Iterable[str]) -> list[CachedFrames]:
        cameras = [self._camera(key) for key in keys if key in self.source.camera_keys]
        return [frames for frames in cameras if isinstance(frames, CachedFrames)]

    def fill_cache(self, keys: Iterable[str], part: int = 0, parts: int = 1) -> None:
        for frames in self.caches(keys):
            frames.fill(part, parts)

    def stats(self, keys: Iterable[str], use_imagenet_stats: bool) -> Stats:
        """Computed from the chosen episodes, so they cannot be stale or missing."""
        return {key: self._stats_of(key, use_imagenet_stats) for key in keys}

    def fingerprint(self) -> str:
        """Tells whether two copies hold the same episodes. Pictures are left out, as decoders differ slightly."""
        digest = hashlib.sha256(self.starts.astype("<i8").tobytes())
        for column in self._learnt_from().values():
            digest.update(np.ascontiguousarray(column).data)
        return digest.hexdigest()[:16]

    def signature(self) -> Signature:
        rows, cameras = np.linspace(0, len(self) - 1, PICTURES_LOOKED_AT).astype(int), self.source.camera_keys
        pictures = {key: Frames(self.source, key, self.episodes, self.starts).read(rows) for key in cameras}
        return sign(self.starts, self._learnt_from(), pictures)

    def check_finite(self, keys: Iterable[str]) -> None:
        for key in self._columns.keys() & set(keys):
            if len(broken := np.argwhere(~np.isfinite(self._columns[key]))):
                slot = np.searchsorted(self.starts, broken[0, 0], side="right") - 1
                raise not_finite(self.source, key, self.episodes[slot], broken[0, 0] - self.starts[slot])

    def _values(self, key: str, rows: np.ndarray) -> np.ndarray:
        return self._camera(key).read(rows) if key in self.source.camera_keys else self._columns[key][rows]

    def _learnt_from(self) -> Arrays:
        return {key: self._columns[key] for key in sorted({*self.features, REWARD} & self._columns.keys())}

    def _camera(self, key: str) -> Frames:
        """On first use, so that one that nobody reads takes no room in the cache."""
        if key not in self._cameras:
            self._cameras[key] = open_frames(self.source, key, self.episodes, self.starts)
        return self._cameras[key]

    def _shared_keys(self, pieces: list[Arrays]) -> list[str]:
        shared = []
        for key in dict.fromkeys(key for piece in pieces for key in piece):
            sizes = [f"size {piece[key].shape[1:]}" if key in piece else "absent" for piece in pieces]
            if (odd := next((slot for slot, size in enumerate(sizes) if size != sizes[0]), None)) is None:
                shared.append(key)
                continue
            first, other = (self.source.where(self.episodes[slot]) for slot in (0, odd))
            complaint = f"{key} is {sizes[0]} in {first}, but {sizes[odd]} in {other}"
            if key in (ACTION, STATE):
                raise InputError(f"{complaint}. Mend it, or choose episodes that agree with --dataset.episodes.")
            console.warn(f"{complaint}, so it is left out.")
        return shared

    def _stats_of(self, key: str, use_imagenet_stats: bool) -> Arrays:
        if key in self.source.camera_keys:
            rows = np.linspace(0, len(self) - 1, min(len(self), _PICTURES_FOR_STATS)).astype(int)
            return statistics.camera_stats((self._values(key, row[None]) for row in rows), use_imagenet_stats)
        return statistics.column_stats(self._columns[key]) | statistics.quantiles(self._columns[key])


def not_finite(source: Source, key: str, episode: int, row: int) -> InputError:
    return InputError(
        f"{key} has a NaN or infinite value at row {row} of {source.where(episode)}. "
        "Mend it, or leave the episode out with --dataset.episodes."
    )


def load_dataset(
    path_or_repo_id: str | os.PathLike, episodes: Iterable[int] | None = None, *, cache: bool = True
) -> Dataset:
    """Open a dataset in any known format: a path, a bucket's URL, or a hub id with perhaps an @REVISION."""
    chosen = None if episodes is None else list(episodes)
    source = open_source(DatasetConfig(repo_id=os.fspath(path_or_repo_id), episodes=chosen, cache=cache))
    source.check_whole()
    return Dataset(source, source.episodes)
