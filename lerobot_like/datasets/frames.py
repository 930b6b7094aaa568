"""One camera's pictures by row: decoded on demand, or kept in a memory-mapped file that a host shares."""

import mmap
import multiprocessing
import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from lerobot_like import console, pulse
from lerobot_like.datasets import cache_folder
from lerobot_like.datasets.source import Source
from lerobot_like.errors import InputError


class Frames:
    """Decodes whatever is asked for. `starts` has each episode's first row, and then the number of rows."""

    def __init__(self, source: Source, key: str, episodes: list[int], starts: np.ndarray) -> None:
        self._source, self._key, self._episodes, self._starts = source, key, episodes, starts
        self.shape = source.shape(key)

    def read(self, rows: np.ndarray) -> np.ndarray:
        """(*rows.shape, height, width, 3) uint8."""
        wanted, places = np.unique(rows, return_inverse=True)
        slots = self._slots(wanted)
        pictures = np.empty((len(wanted), *self.shape), np.uint8)
        # Neighbouring rows are decoded in one go.
        for run in np.split(np.arange(len(wanted)), np.flatnonzero((np.diff(wanted) > 1) | (np.diff(slots) > 0)) + 1):
            slot = slots[run[0]]
            first = int(wanted[run[0]] - self._starts[slot])
            decoded = self._source.frames(self._key, self._episodes[slot], range(first, first + len(run)))
            for place, picture in zip(run, decoded, strict=True):
                pictures[place] = picture
        return pictures if np.array_equal(wanted, rows) else pictures[places.reshape(rows.shape)]

    def _slots(self, rows: np.ndarray) -> np.ndarray:
        """Where in the list of episodes each row lies."""
        return np.searchsorted(self._starts, rows, side="right") - 1


class CachedFrames(Frames):
    """Decodes each episode once. The file holds all pictures, then one byte per episode that says "whole".

    That byte is written after the pictures are on disk, so a kill leaves nothing half trusted. Writing takes no
    lock: two processes that decode the same episode write the same bytes. Raises OSError if there is no room.
    """

    def __init__(self, source: Source, key: str, episodes: list[int], starts: np.ndarray) -> None:
        super().__init__(source, key, episodes, starts)
        self.n_bytes = int(starts[-1]) * int(np.prod(self.shape))
        self.path = cache_folder.path_for(*source.frames_identity(key, episodes))
        self._file: Any = None
        cache_folder.make_room(self.path, self.n_bytes + len(episodes), source.config.cache_limit_gb * 1e9)
        self._open()
        self._was_whole = self._whole.all()
        self._helpers: list[Any] = []
        self._taken = mmap.mmap(-1, len(episodes))  # Shared with the helpers.

    def __getstate__(self) -> dict[str, Any]:
        # A worker maps the file again; pickling the map would copy every picture.
        return {**self.__dict__, "_file": None, "_pictures": None, "_whole": None, "_taken": None, "_helpers": []}

    def read(self, rows: np.ndarray) -> np.ndarray:
        if self._file is None:
            self._open()
        for slot in self._slots(rows).flat:
            self._ensure(slot)
        pictures = np.empty((*rows.shape, *self.shape), np.uint8)
        flat = torch.from_numpy(pictures).view(rows.size, self._pictures.shape[1])
        torch.index_select(self._pictures, 0, torch.tensor(rows.ravel()), out=flat)  # numpy would copy on one thread.
        return pictures

    def fill(self, part: int = 0, parts: int = 1) -> None:
        """Decode all that is missing. Of `parts` processes that do so together, each starts on its own part."""
        verb = "reusing" if self._was_whole else "caching"
        console.say(f"{verb} {self._key} ({self.n_bytes / 1e9:.2f} GB) in {self.path.parent}")
        slots = self._missing(part, parts)
        with console.Progress("caching frames", len(slots), "episodes") as progress:
            for slot in slots:
                self._take(slot)
                progress.advance()
            for helper in self._helpers:
                helper.join()
            self._helpers = []
            for slot in slots:  # Whatever a helper failed at fails here too, where it is reported.
                self._ensure(slot)

    def start_helpers(self, count: int, part: int, parts: int, prepare: Callable[[], None]) -> None:
        """Processes that begin the filling now, while this one does something else."""

        def help_out() -> None:
            prepare()
            with suppress(Exception), console.muted():
                for slot in self._missing(part, parts):
                    self._take(slot)
            os._exit(0)

        context = multiprocessing.get_context("fork")
        for _ in range(min(count, len(self._missing(part, parts)))):
            self._helpers.append(context.Process(target=help_out, daemon=True))
            self._helpers[-1].start()

    def _missing(self, part: int, parts: int) -> list[int]:
        return sorted(np.flatnonzero(self._whole == 0).tolist(), key=lambda slot: ((slot - part) % parts, slot))

    def _take(self, slot: int) -> None:
        if not self._taken[slot]:  # Two may both take it, which wastes only time.
            self._taken[slot] = 1
            self._ensure(slot)

    def _open(self) -> None:
        self._file = cache_folder.claim(self.path, self.n_bytes + len(self._episodes))
        mapped = np.asarray(np.memmap(self._file, np.uint8, mode="r"))
        with warnings.catch_warnings(action="ignore"):  # That the map is read-only.
            self._pictures = torch.from_numpy(mapped[: self.n_bytes]).view(int(self._starts[-1]), -1)
        self._whole = mapped[self.n_bytes :]

    def _ensure(self, slot: int) -> None:
        if self._whole[slot]:
            return
        start, stop = self._starts[slot : slot + 2].tolist()
        for row, picture in enumerate(self._source.frames(self._key, self._episodes[slot], range(stop - start)), start):
            self._write(picture.tobytes(), row * picture.nbytes)
        with pulse.patiently():
            os.fsync(self._file.fileno())
        self._write(b"\1", self.n_bytes + slot)

    def _write(self, content: bytes, offset: int) -> None:
        # Not through the map: there a full disk would be a crash instead of an error.
        while content:
            try:
                written = os.pwrite(self._file.fileno(), content, offset)
            except OSError as error:
                raise InputError(
                    f"cannot write {self.path}: {error.strerror}. Make room, move the cache with "
                    "LEROBOT_LIKE_CACHE, or use --dataset.cache=false."
                ) from error
            content, offset = content[written:], offset + written


def open_frames(source: Source, key: str, episodes: list[int], starts: np.ndarray) -> Frames:
    if source.config.cache and not source.config.streaming:
        try:
            return CachedFrames(source, key, episodes, starts)
        except OSError as error:
            console.warn(
                f"{key} will be decoded on demand, which is slower, as its cache cannot be kept in "
                f"{cache_folder.folder()}: {error.strerror or error}. --dataset.resize makes it smaller, and "
                "LEROBOT_LIKE_CACHE chooses another folder."
            )
    return Frames(source, key, episodes, starts)
