"""One camera's pictures by row: decoded on demand, or kept in a memory-mapped file that a host shares."""

import hashlib
import os
import shutil
from collections.abc import Sequence
from typing import Any

import numpy as np

from lerobot_like import console
from lerobot_like.datasets.reader import Reader
from lerobot_like.errors import InputError
from lerobot_like.files import cache_home
from lerobot_like.pictures import resize_levels

_CACHE_VERSION = 1
_SHARE_OF_FREE_DISK = 0.8


class Frames:
    """Decodes whatever is asked for."""

    def __init__(self, reader: Reader, key: str, episodes: list[int], size: Sequence[int] | None = None) -> None:
        self._reader, self._key, self._episodes, self._size = reader, key, episodes, size and tuple(size)
        self._sources = sorted({path for episode in episodes for path in reader.frame_sources(key, episode)})
        self._starts = np.cumsum([0] + [reader.lengths[episode] for episode in episodes])
        # The first picture is a surer guide to the size than the metadata.
        first = next(reader.read_frames(key, episodes[0], range(1)))
        self.shape: tuple[int, ...] = (*size, 3) if size else first.shape

    @property
    def n_bytes(self) -> int:
        return int(self._starts[-1]) * int(np.prod(self.shape))

    def read(self, rows: np.ndarray) -> np.ndarray:
        """(*rows.shape, height, width, 3) uint8."""
        pictures = np.empty((*rows.shape, *self.shape), np.uint8)
        for row in np.unique(rows):
            slot = int(self._slots(row))
            offset = int(row - self._starts[slot])
            (picture,) = self._reader.read_frames(self._key, self._episodes[slot], range(offset, offset + 1))
            pictures[rows == row] = self._checked(picture, slot)
        return pictures

    def _slots(self, rows: np.ndarray) -> np.ndarray:
        """Where in the list of episodes each row lies."""
        return np.searchsorted(self._starts, rows, side="right") - 1

    def _checked(self, picture: np.ndarray, slot: int) -> np.ndarray:
        if self._size:
            return resize_levels(picture, self._size)
        if picture.shape != self.shape:
            raise InputError(
                f"{self._key} has shape {picture.shape} in episode {self._episodes[slot]} of {self._reader.root}, "
                f"but {self.shape} in episode {self._episodes[0]}. Use --dataset.resize or --dataset.episodes."
            )
        return picture


class CachedFrames(Frames):
    """Decodes each episode once. The file holds all pictures, then one byte per episode that says "whole".

    That byte is written after the pictures are on disk, so a kill leaves nothing half trusted. There is no
    lock: two processes that decode the same episode write the same bytes.
    """

    def __init__(self, reader: Reader, key: str, episodes: list[int], size: Sequence[int] | None = None) -> None:
        super().__init__(reader, key, episodes, size)
        self._choice = _digest(str(reader.root.resolve()), key, episodes, self._size)
        versions = [(path.stat().st_size, path.stat().st_mtime_ns) for path in self._sources]
        self.path = cache_home() / "frames" / f"{self._choice}-{_digest(_CACHE_VERSION, versions)}.uint8"
        self._file: Any = None

    def __getstate__(self) -> dict[str, Any]:
        # A worker maps the file again; pickling the map would copy every picture.
        return {**self.__dict__, "_file": None, "_pictures": None, "_whole": None}

    def reserve(self, promised: int) -> int:
        """Open the file, and return the bytes that it has yet to take. Raises OSError if it cannot be kept.

        The files are sparse, so the free space does not show what was `promised` to other cameras.
        """
        self.path.parent.mkdir(parents=True, exist_ok=True)
        for other in self.path.parent.glob(f"{self._choice}-*"):
            if other != self.path:  # Decoded from files that have changed since.
                other.unlink(missing_ok=True)
        needed = max(0, self.n_bytes - (self.path.stat().st_blocks * 512 if self.path.exists() else 0))
        free = shutil.disk_usage(self.path.parent).free
        if needed and promised + needed > _SHARE_OF_FREE_DISK * free:
            raise OSError(f"{(promised + needed) / 1e9:.1f} GB are needed, and {free / 1e9:.1f} GB are free")
        self._open()
        return needed

    def _open(self) -> None:
        self._file = os.fdopen(os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0)
        self._file.truncate(self.n_bytes + len(self._episodes))
        mapped = np.asarray(np.memmap(self._file, np.uint8, mode="r"))
        self._pictures = mapped[: self.n_bytes].reshape(-1, *self.shape)
        self._whole = mapped[self.n_bytes :]

    def read(self, rows: np.ndarray) -> np.ndarray:
        if self._file is None:
            self._open()
        for slot in self._slots(rows).flat:
            self._ensure(slot)
        return self._pictures[rows]

    def fill(self, part: int = 0, parts: int = 1) -> None:
        """Decode all that is missing. Of `parts` processes that do so together, each starts on its own part."""
        slots = sorted(np.flatnonzero(self._whole == 0).tolist(), key=lambda slot: ((slot - part) % parts, slot))
        if slots:
            console.say(f"caching {self._key} ({self.n_bytes / 1e9:.2f} GB) in {self.path.parent}")
        with console.Progress("caching frames", len(slots), "episodes") as progress:
            for slot in slots:
                self._ensure(slot)
                progress.advance()

    def _ensure(self, slot: int) -> None:
        if self._whole[slot]:
            return
        start, stop = self._starts[slot : slot + 2]
        pictures = self._reader.read_frames(self._key, self._episodes[slot], range(stop - start))
        for row, picture in enumerate(pictures, start):
            picture = self._checked(picture, slot)
            self._write(picture.tobytes(), row * picture.nbytes)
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


def open_cameras(reader: Reader, episodes: list[int], cache: bool, size: Sequence[int] | None) -> dict[str, Frames]:
    cameras: dict[str, Frames] = {}
    promised = 0
    for key in reader.camera_keys if cache else []:
        cached = CachedFrames(reader, key, episodes, size)
        try:
            promised += cached.reserve(promised)
            cameras[key] = cached
        except OSError as error:
            console.warn(
                f"{key} will be decoded on demand, which is slower, as its cache cannot be kept in "
                f"{cached.path.parent}: {error.strerror or error}. LEROBOT_LIKE_CACHE chooses another folder."
            )
    return {key: cameras.get(key) or Frames(reader, key, episodes, size) for key in reader.camera_keys}


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
