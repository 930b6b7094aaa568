"""Diffusion Policy's zarr replay buffer, in a folder or a zip: arrays under data/, with all episodes concatenated."""

import functools
import math
import operator
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from lerobot_like.datasets.formats.reader import Reader
from lerobot_like.datasets.io import limits, pixels
from lerobot_like.datasets.io.lru_cache import LRUCache
from lerobot_like.datasets.io.store import Store
from lerobot_like.errors import InputError, require_extra
from lerobot_like.features import ACTION, DONE, IMAGE, REWARD, STATE, Arrays
from lerobot_like.utils.files import MAX_JSON_BYTES, parse_json, read_limited

_EPISODE_ENDS = "meta/episode_ends"
_KEYS = {"action": ACTION, "state": STATE, "reward": REWARD, "img": IMAGE}
_DEFAULT_FPS = 10  # The control rate of the paper's tasks.
_SAFE_CODECS = ("blosc", "zlib", "gzip", "zstd", "lz4", "bz2", "lzma", "delta", "shuffle")  # Others may unpickle.


class ZarrReader(Reader):
    format = "Diffusion Policy zarr"

    def __init__(self, store: Store, archive: str | None, fps: float | None) -> None:
        """Read `store` itself or, if `archive` is given, that zip file in it."""
        super().__init__(store)
        require_extra("formats", "zarr", f"the zarr dataset {store.name}")
        self.fps = fps or _DEFAULT_FPS
        self._archive = archive
        self._open_arrays = LRUCache(64)
        self._chunks = LRUCache(16)
        self._max_values = LRUCache(64)
        self._files = self._list_files()
        self._prefix = self._find_prefix()
        self._starts = self._read_starts()
        self.episodes = list(range(len(self._starts) - 1))

        self._note_arrays_without_metadata()
        shapes = self._find_arrays()
        for name, shape in shapes.items():
            if len(shape) <= 3:  # A camera is checked on first use, so that one that is left out cannot fail.
                self._check_array(name, shape)
        self._shapes = shapes
        self._checked_cameras: set[str] = set()
        self._cameras = {
            _KEYS.get(name, f"observation.images.{name.replace('/', '.')}"): name
            for name, shape in shapes.items()
            if pixels.is_image_shape(shape[1:])
        }
        self._numeric = [name for name, shape in shapes.items() if len(shape) <= 3]
        for name in sorted(shapes.keys() - {*self._numeric, *self._cameras.values()}):
            where = self._where(f"data/{name}")
            self.note(f"depth {name}", f"{where} has shape {shapes[name][1:]}, which is not RGB, so it is left out.")
        self._is_pusht = _is_pusht({name: shape[1:] for name, shape in shapes.items()})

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
            from lerobot_like.datasets.formats import pusht  # It needs shapely, from the `formats` extra.

            columns |= pusht.derived_columns(columns[STATE])
        return columns | {DONE: np.arange(start, stop) == stop - 1}

    def read_frames(self, key: str, episode: int, rows: range) -> Iterator[np.ndarray]:
        self.check_frames(key, episode)
        name = f"data/{self._cameras[key]}"
        start = int(self._starts[episode])
        all_frames = (self._read(name, row, row + 1) for row in range(self._starts[-1]))
        max_value = self._max_values.get(name, lambda: pixels.infer_max_value(all_frames))
        for row in rows:
            with self.store.reading(self._archive or name):
                frame = pixels.to_uint8(self._read(name, start + row, start + row + 1)[0], max_value)
            yield frame

    def check_frames(self, key: str, episode: int) -> None:
        name = self._cameras[key]
        if name not in self._checked_cameras:
            try:
                self._check_array(name, self._shapes[name])
            except InputError as error:
                raise InputError(f"{error} Or leave the camera out with --dataset.cameras.") from error
            self._checked_cameras.add(name)

    def files(self, episode: int, cameras: list[str]) -> dict[str, bool]:
        return {}

    def shared_files(self, key: str) -> list[str]:
        if self._archive:
            return [self._archive]
        return [file for file in self._files if file.startswith((f"data/{self._cameras[key]}/", _EPISODE_ENDS))]

    def _list_files(self) -> list[str]:
        if not self._archive:
            return self.store.files()
        with self.store.open(self._archive) as file, self.store.reading(self._archive):
            return sorted(zipfile.ZipFile(file).namelist())

    def _find_prefix(self) -> str:
        """Return the path of the zarr's root among the files. A zip may hold the folder, or only its contents."""
        marker = f"{_EPISODE_ENDS}/.zarray"
        for file in self._files:
            if file.endswith(marker):
                return file.removesuffix(marker)
        raise InputError(
            f"{self._where('')} has no {_EPISODE_ENDS} in zarr format 2, as Diffusion Policy writes it. Check the path."
        )

    def _read_starts(self) -> np.ndarray:
        where = self._where(_EPISODE_ENDS)
        ends = self._array(_EPISODE_ENDS)
        if ends is None or ends.ndim != 1:
            raise InputError(f"{where} is not a one-dimensional array of numbers. Fix or restore it.")
        limits.check_rows(ends.shape[0], where)
        starts = np.append(0, self._read(_EPISODE_ENDS, 0, ends.shape[0])).astype(np.int64)
        if (np.diff(starts) <= 0).any():
            raise InputError(f"{where} does not increase from one episode to the next. Fix or restore it.")
        return starts

    def _find_arrays(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of each numeric array under data/."""
        folder = f"{self._prefix}data/"
        shapes = {}
        for file in self._files:
            if file.startswith(folder) and file.endswith("/.zarray"):
                name = file[len(folder) : -len("/.zarray")]
                if (shape := self._declared_shape(name)) is not None:
                    shapes[name] = shape
        if not shapes:
            raise InputError(
                f"{self._where('')} has {_EPISODE_ENDS}, but no numeric array under data/. Git leaves such a folder "
                "out if .gitignore names `data`. Copy or download it again."
            )
        return shapes

    def _note_arrays_without_metadata(self) -> None:
        folder = f"{self._prefix}data/"
        arrays = tuple(file.removesuffix(".zarray") for file in self._files if file.endswith("/.zarray"))
        for file in self._files:
            parent, _, name = file.rpartition("/")
            if file.startswith(folder) and re.fullmatch(r"\d+(\.\d+)*", name) and not file.startswith(arrays):
                where = self._where(parent.removeprefix(self._prefix))
                self.note(f"metadata {parent}", f"{where} has chunks but no .zarray, so it is left out. Copy it again.")

    def _declared_shape(self, name: str) -> tuple[int, ...] | None:
        """Return an array's shape without opening it, or None if it is not to be read."""
        path = f"{self._prefix}data/{name}"
        with self.store.reading(self._archive or path):
            metadata = self._read_metadata(path)
            if not _is_numeric(metadata):
                return None
            shape, codec = tuple(map(int, metadata["shape"])), _unsafe_codec(metadata)
        if codec and name not in _KEYS and len(shape) <= 3:
            where = self._where(f"data/{name}")
            self.note(
                f"codec {name}", f"{where} uses the codec {codec}, which is not known to be safe. It is left out."
            )
            return None
        return shape

    def _check_array(self, name: str, shape: tuple[int, ...]) -> None:
        where = self._where(f"data/{name}")
        if not shape or shape[0] < self._starts[-1]:
            raise InputError(
                f"{where} has shape {shape}, but {_EPISODE_ENDS} ends at row {self._starts[-1]}. Fix or restore it."
            )
        if shape[0] > self._starts[-1]:
            self.note(
                "surplus",
                f"{where} has {shape[0]} rows, but {_EPISODE_ENDS} ends at row {self._starts[-1]}. The rest is left "
                "out. That is right if it is an unfinished episode; if each episode has extra rows there, later "
                "episodes get the wrong ones.",
            )
        chunk_shape = self._array(f"data/{name}").chunks
        n_expected = math.prod(math.ceil(size / chunk) for size, chunk in zip(shape, chunk_shape, strict=True))
        folder = f"{self._prefix}data/{name}/"
        n_present = sum(file.startswith(folder) and file.removeprefix(folder)[:1].isdigit() for file in self._files)
        n_missing = n_expected - n_present
        if n_missing <= 0:
            return
        # zarr silently reads a missing chunk as zeros. That is accepted only for arrays that may really be zero.
        if name in ("action", "state") or len(shape) == 4:
            raise InputError(
                f"{where} lacks {n_missing} of its chunk files. Copy or download it again; or, if they are meant "
                "to be all zeros, write it with zarr's write_empty_chunks=True."
            )
        self.note(f"chunks {name}", f"{where} lacks {n_missing} of its chunk files, which are read as zeros.")

    def _where(self, name: str) -> str:
        return self.store.where("/".join(filter(None, (self._archive, name))))

    def _array(self, name: str) -> Any:
        return self._open_arrays.get(name, lambda: self._open(f"{self._prefix}{name}"))

    def _open(self, name: str) -> Any:
        """Open an array after checking its metadata. Return None for strings and objects, which are never opened."""
        import zarr

        location = self._open_arrays.get("", self.store.location)
        where = self._where(name)
        with self.store.reading(self._archive or name):
            metadata = self._read_metadata(name)
            if not _is_numeric(metadata):
                return None
            if (codec := _unsafe_codec(metadata)) is not None:
                raise InputError(f"{where} uses the codec {codec}, which is not known to be safe. Use blosc.")
            shape = metadata["shape"]
            limits.check_elements(metadata["chunks"], where)
            limits.check_elements(shape[1:] if len(shape) > 3 else shape, where)  # Images are read one at a time.
            store: Any = str(location)
            if self._archive:
                store = zarr.storage.ZipStore(Path(location, self._archive), mode="r")
            return self.store.retrying(lambda: zarr.open_array(store, path=name, mode="r"))

    def _read_metadata(self, name: str) -> dict[str, Any]:
        if not self._archive:
            return self.store.read_json(f"{name}/.zarray")
        with self.store.open(self._archive) as file, zipfile.ZipFile(file).open(f"{name}/.zarray") as member:
            return parse_json(read_limited(member, self._where(name), MAX_JSON_BYTES), self._where(name))

    def _read(self, name: str, start: int, stop: int) -> np.ndarray:
        """Return a range of rows. The latest chunks are cached, since a chunk is decompressed in full for any row."""
        array = self._array(name)
        chunk_rows = array.chunks[0]
        cache = self._chunks.get(name, lambda: LRUCache(2))
        parts = []
        with self.store.reading(self._archive or name):
            for first in range(start - start % chunk_rows, stop, chunk_rows):
                read_chunk = functools.partial(operator.getitem, array, slice(first, first + chunk_rows))
                chunk = cache.get(first, functools.partial(self.store.retrying, read_chunk))
                parts.append(chunk[max(0, start - first) : stop - first])
        return np.concatenate(parts) if parts else np.empty(0)


def _is_numeric(metadata: dict[str, Any]) -> bool:
    return bool(re.fullmatch(r"[<>|][fiub]\d", str(metadata["dtype"])))


def _unsafe_codec(metadata: dict[str, Any]) -> str | None:
    codecs = [codec["id"] for codec in (metadata["compressor"], *(metadata.get("filters") or ())) if codec]
    return next((str(codec) for codec in codecs if codec not in _SAFE_CODECS), None)


def _is_pusht(row_shapes: dict[str, tuple[int, ...]]) -> bool:
    has_observations = row_shapes.get("keypoint") == (9, 2) or row_shapes.get("img") == (96, 96, 3)
    return has_observations and row_shapes.get("state") == (5,) and row_shapes.get("action") == (2,)
