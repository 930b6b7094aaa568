"""One camera's frames by row: decoded on demand, or cached in a memory-mapped file that a host's processes share."""

import mmap
import multiprocessing
import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from lerobot_like.datasets.io import cache_folder
from lerobot_like.datasets.sampling.windows import episode_of
from lerobot_like.datasets.source import Source
from lerobot_like.errors import InputError
from lerobot_like.utils import console, heartbeat
from lerobot_like.utils.console import log


class Frames:
    """Decodes frames on demand. `starts` has each episode's first row, and then the number of rows.

    A `position` is an index into `episodes`.
    """

    def __init__(self, source: Source, key: str, episodes: list[int], starts: np.ndarray) -> None:
        self._source = source
        self._key = key
        self._episodes = episodes
        self._starts = starts
        self.shape = source.shape(key)

    def read(self, rows: np.ndarray) -> np.ndarray:
        """Return the frames at `rows`, as (*rows.shape, height, width, 3) uint8."""
        unique_rows, inverse = np.unique(rows, return_inverse=True)
        positions = episode_of(unique_rows, self._starts)
        frames = np.empty((len(unique_rows), *self.shape), np.uint8)
        # Consecutive rows of one episode are decoded with a single seek.
        breaks = np.flatnonzero((np.diff(unique_rows) > 1) | (np.diff(positions) > 0)) + 1
        for run in np.split(np.arange(len(unique_rows)), breaks):
            position = positions[run[0]]
            first = int(unique_rows[run[0]] - self._starts[position])
            decoded = self._source.frames(self._key, self._episodes[position], range(first, first + len(run)))
            for index, frame in zip(run, decoded, strict=True):
                frames[index] = frame
        return frames if np.array_equal(unique_rows, rows) else frames[inverse.reshape(rows.shape)]


class CachedFrames(Frames):
    """Decodes each episode once. The cache file holds all frames, followed by a "valid" byte for each episode.

    That byte is set only after the episode's frames are on disk, so a killed process never leaves a partial episode
    marked valid. Writing needs no lock, because two processes that decode the same episode write the same bytes.
    The constructor raises OSError if there is no space.
    """

    def __init__(self, source: Source, key: str, episodes: list[int], starts: np.ndarray) -> None:
        super().__init__(source, key, episodes, starts)
        self.n_bytes = int(starts[-1]) * int(np.prod(self.shape))
        self.path = cache_folder.path_for(*source.cache_key(key, episodes))
        self._file: Any = None
        cache_folder.make_room(self.path, self.n_bytes + len(episodes), source.config.cache_limit_gb * 1e9)
        self._open()
        self._was_complete = self._valid.all()
        self._workers: list[Any] = []
        self._claimed = mmap.mmap(-1, len(episodes))  # One flag for each episode, shared with the forked workers.

    def __getstate__(self) -> dict[str, Any]:
        # The receiving process maps the file again. Pickling the map would copy every frame.
        return {**self.__dict__, "_file": None, "_frames": None, "_valid": None, "_claimed": None, "_workers": []}

    def read(self, rows: np.ndarray) -> np.ndarray:
        if self._file is None:
            self._open()
        for position in episode_of(rows, self._starts).flat:
            self._ensure_cached(position)
        frames = np.empty((*rows.shape, *self.shape), np.uint8)
        flat = torch.from_numpy(frames).view(rows.size, self._frames.shape[1])
        torch.index_select(self._frames, 0, torch.tensor(rows.ravel()), out=flat)  # numpy would copy on one thread.
        return frames

    def fill(self, part: int = 0, parts: int = 1) -> None:
        """Decode every missing episode. Each of the `parts` processes that call this starts on its own shard."""
        verb = "reusing" if self._was_complete else "caching"
        log.info(f"{verb} {self._key} ({self.n_bytes / 1e9:.2f} GB) in {self.path.parent}")
        missing = self._missing(part, parts)
        with console.Progress("caching frames", len(missing), "episodes") as progress:
            for position in missing:
                self._cache_unless_claimed(position)
                progress.advance()
            for worker in self._workers:
                worker.join()
            self._workers = []
            for position in missing:  # An episode that failed in a worker fails again here, where it is reported.
                self._ensure_cached(position)

    def start_workers(self, count: int, part: int, parts: int, prepare: Callable[[], None]) -> None:
        """Fork up to `count` processes that call `prepare` and fill the cache in the background. `fill` joins them."""

        def work() -> None:
            prepare()
            with suppress(Exception), console.muted():
                for position in self._missing(part, parts):
                    self._cache_unless_claimed(position)
            os._exit(0)

        context = multiprocessing.get_context("fork")
        for _ in range(min(count, len(self._missing(part, parts)))):
            self._workers.append(context.Process(target=work, daemon=True))
            self._workers[-1].start()

    def _missing(self, part: int, parts: int) -> list[int]:
        """Return the positions of the episodes that are not cached yet, with those of shard `part` first."""
        missing = np.flatnonzero(self._valid == 0).tolist()
        return sorted(missing, key=lambda position: ((position - part) % parts, position))

    def _cache_unless_claimed(self, position: int) -> None:
        if not self._claimed[position]:  # Two processes may race for it, which only wastes time.
            self._claimed[position] = 1
            self._ensure_cached(position)

    def _open(self) -> None:
        self._file = cache_folder.open_locked(self.path, self.n_bytes + len(self._episodes))
        mapped = np.asarray(np.memmap(self._file, np.uint8, mode="r"))
        with warnings.catch_warnings(action="ignore"):  # torch warns that the array is read-only.
            self._frames = torch.from_numpy(mapped[: self.n_bytes]).view(int(self._starts[-1]), -1)
        self._valid = mapped[self.n_bytes :]

    def _ensure_cached(self, position: int) -> None:
        if self._valid[position]:
            return
        start, stop = self._starts[position : position + 2].tolist()
        decoded = self._source.frames(self._key, self._episodes[position], range(stop - start))
        for row, frame in enumerate(decoded, start):
            self._write(frame.tobytes(), row * frame.nbytes)
        with heartbeat.keep_alive():
            os.fsync(self._file.fileno())
        self._write(b"\1", self.n_bytes + position)
        if self._valid.all():
            cache_folder.share(self.path, self._file)

    def _write(self, content: bytes, offset: int) -> None:
        # Writing through the map would turn a full disk into SIGBUS instead of an error.
        while content:
            try:
                written = os.pwrite(self._file.fileno(), content, offset)
            except OSError as error:
                raise InputError(
                    f"cannot write {self.path}: {error.strerror}. Free some space, move the cache with "
                    "LEROBOT_LIKE_CACHE, or use --dataset.cache=false."
                ) from error
            content = content[written:]
            offset += written


def open_frames(source: Source, key: str, episodes: list[int], starts: np.ndarray) -> Frames:
    """Return a camera's frames, cached if the config asks for that and there is space."""
    if source.config.cache and not source.config.streaming:
        try:
            return CachedFrames(source, key, episodes, starts)
        except OSError as error:
            log.warning(
                f"{key} will be decoded on demand, which is slower, because it cannot be cached in "
                f"{cache_folder.folder()}: {error.strerror or error}. Make it smaller with --dataset.resize, or "
                "choose another folder with LEROBOT_LIKE_CACHE."
            )
    return Frames(source, key, episodes, starts)
