"""Diffusion Policy's replay buffers: arrays under data/ with all episodes end to end, in a folder or a zip."""

import math
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from lerobot_like.datasets import limits, pixels
from lerobot_like.datasets.memo import Memo
from lerobot_like.datasets.reader import Reader
from lerobot_like.datasets.store import Store
from lerobot_like.errors import InputError, require_extra
from lerobot_like.features import ACTION, DONE, IMAGE, REWARD, STATE, Arrays
from lerobot_like.files import MOST_JSON_BYTES, parse_json, read_limited

_ENDS = "meta/episode_ends"
_KEYS = {"action": ACTION, "state": STATE, "reward": REWARD, "img": IMAGE}
_PUSHT_SHAPES = {"state": (5,), "action": (2,)}
_PUSHT_MARKS = {"keypoint": (9, 2), "img": (96, 96, 3)}  # Either will do.
_USUAL_FPS = 10  # The paper's tasks run at this rate.
_SAFE_CODECS = ("blosc", "zlib", "gzip", "zstd", "lz4", "bz2", "lzma", "delta", "shuffle")  # Others may unpickle.


class ZarrReader(Reader):
    format = "Diffusion Policy zarr"

    def __init__(self, store: Store, archive: str | None, fps: float | None) -> None:
        """With an `archive`, the buffer is that zip file in `store`."""
        super().__init__(store)
        require_extra("formats", "zarr", f"the zarr dataset {store.name}")
        self.fps, self._archive = fps or _USUAL_FPS, archive
        self._opened, self._chunks, self._whites = Memo(64), Memo(16), Memo(64)
        self._names = self._list()
        if not (marks := [name for name in self._names if name.endswith(f"{_ENDS}/.zarray")]):
            raise InputError(f"{self._where('')} has no {_ENDS} in zarr format 2, as Diffusion Policy writes it.")
        self._prefix = marks[0].removesuffix(f"{_ENDS}/.zarray")  # A zip may hold the folder, or its contents.
        if self._array(_ENDS) is None or self._array(_ENDS).ndim != 1:
            raise InputError(f"{self._where(_ENDS)} is not a list of numbers. Mend it.")
        limits.check_rows(self._array(_ENDS).shape[0], self._where(_ENDS))
        self._starts = np.append(0, self._read(_ENDS, 0, self._array(_ENDS).shape[0])).astype(np.int64)
        if (np.diff(self._starts) <= 0).any():
            raise InputError(f"{self._where(_ENDS)} does not rise from one episode to the next. Mend it.")
        self.episodes = list(range(len(self._starts) - 1))

        data = f"{self._prefix}data/"
        names = [
            name[len(data) : -len("/.zarray")]
            for name in self._names
            if name.startswith(data) and name.endswith("/.zarray")
        ]
        shapes = {name: array.shape for name in names if (array := self._array(f"data/{name}")) is not None}
        for name, shape in shapes.items():
            self._check(name, shape)
        self._cameras = {
            _KEYS.get(name, f"observation.images.{name.replace('/', '.')}"): name
            for name, shape in shapes.items()
            if pixels.is_picture_shape(shape[1:])
        }
        self._numeric = [name for name, shape in shapes.items() if len(shape) <= 3]
        row_shapes = {name: shape[1:] for name, shape in shapes.items()}.items()
        self._is_pusht = _PUSHT_SHAPES.items() <= row_shapes and bool(_PUSHT_MARKS.items() & row_shapes)

    def cameras(self, episodes: list[int]) -> list[str]:
        return list(self._cameras)

    def length(self, episode: int) -> int:
        return int(self._starts[episode + 1] - self._starts[episode])

    def read_columns(self, episode: int) -> Arrays:
        start, stop = self._starts[episode : episode + 2].tolist()
        columns = {
            _KEYS.get(name, f"observation.{name.replace('/', '.')}"): self._read(f"data/{name}", start, stop)
            for name in self._numeric
        }
        if self._is_pusht:
            from lerobot_like.datasets import pusht

            columns |= pusht.derived_columns(columns[STATE])
        return columns | {DONE: np.arange(start, stop) == stop - 1}

    def read_frames(self, key: str, episode: int, rows: range) -> Iterator[np.ndarray]:
        name, first = f"data/{self._cameras[key]}", int(self._starts[episode])
        white = self._whites.get(
            name, lambda: pixels.full_scale(self._read(name, row, row + 1) for row in range(self._starts[-1]))
        )
        for row in rows:
            with self.store.reading(self._archive or name):
                picture = pixels.as_levels(self._read(name, first + row, first + row + 1)[0], white)
            yield picture

    def files(self, episode: int, cameras: list[str]) -> dict[str, bool]:
        return {}

    def shared_files(self, key: str) -> list[str]:
        if self._archive:
            return [self._archive]
        return [name for name in self._names if name.startswith((f"data/{self._cameras[key]}/", _ENDS))]

    def _check(self, name: str, shape: tuple[int, ...]) -> None:
        where, array = self._where(f"data/{name}"), self._array(f"data/{name}")
        if shape[:1] < (self._starts[-1],):
            raise InputError(f"{where} is {shape}, but the episodes have {self._starts[-1]} rows. Mend it.")
        # zarr reads a missing chunk as zeros without a word. Only what may well be all zeros gets away with that.
        folder = f"{self._prefix}data/{name}/"
        present = sum(each.startswith(folder) and each[len(folder) :][:1].isdigit() for each in self._names)
        if (
            missing := math.prod(-(-size // part) for size, part in zip(shape, array.chunks, strict=True)) - present
        ) > 0:
            if name in ("action", "state") or len(shape) == 4:
                raise InputError(
                    f"{where} lacks {missing} of its chunk files. Copy or download it again; or, if they are meant "
                    "to be all zeros, write it with zarr's write_empty_chunks=True."
                )
            self.note(f"chunks {name}", f"{where} lacks {missing} of its chunk files, which are read as zeros.")

    def _list(self) -> list[str]:
        if not self._archive:
            return self.store.files()
        with self.store.open(self._archive) as file, self.store.reading(self._archive):
            return sorted(zipfile.ZipFile(file).namelist())

    def _where(self, name: str) -> str:
        return self.store.where("/".join(filter(None, (self._archive, name))))

    def _array(self, name: str) -> Any:
        return self._opened.get(name, lambda: self._open(f"{self._prefix}{name}"))

    def _open(self, name: str) -> Any:
        import zarr

        location = self._opened.get("", self.store.location)
        with self.store.reading(self._archive or name):
            if self._archive:
                with self.store.open(self._archive) as file, zipfile.ZipFile(file).open(f"{name}/.zarray") as member:
                    layout = parse_json(read_limited(member, self._where(name), MOST_JSON_BYTES), self._where(name))
            else:
                (layout,) = self.store.read_json(f"{name}/.zarray")
            if not re.fullmatch(r"[<>|][fiub]\d", str(layout["dtype"])):
                return None  # Text or objects, which are never opened.
            codecs = [codec["id"] for codec in (layout["compressor"], *(layout.get("filters") or ())) if codec]
            if unsafe := [codec for codec in codecs if codec not in _SAFE_CODECS]:
                raise InputError(f"{self._where(name)} uses the codec {unsafe[0]}. Store it with blosc instead.")
            limits.check_numbers(layout["chunks"], self._where(name))
            limits.check_numbers(
                layout["shape"][1:] if len(layout["shape"]) > 3 else layout["shape"], self._where(name)
            )
            store: Any = (
                zarr.storage.ZipStore(Path(location, self._archive), mode="r") if self._archive else str(location)
            )
            return zarr.open_array(store, path=name, mode="r")

    def _read(self, name: str, start: int, stop: int) -> np.ndarray:
        """By whole chunks, of which the latest are kept: a chunk holds many rows, and is decompressed as one."""
        array, pieces = self._array(name), []
        size = array.chunks[0]
        latest = self._chunks.get(name, lambda: Memo(2))
        with self.store.reading(self._archive or name):
            for first in range(start // size * size, stop, size):
                chunk = latest.get(first, lambda first=first: array[first : first + size])  # type: ignore[misc]
                pieces.append(chunk[max(0, start - first) : stop - first])
        return np.concatenate(pieces) if pieces else np.empty(0)
