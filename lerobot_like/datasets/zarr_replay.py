"""Reads Diffusion Policy's replay buffers: arrays under data/ with all episodes end to end, in a folder or a zip."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from lerobot_like.datasets.reader import Reader
from lerobot_like.errors import InputError, first_line, require_extra
from lerobot_like.features import ACTION, DONE, IMAGE, REWARD, STATE, Arrays

_KEYS = {"action": ACTION, "state": STATE, "reward": REWARD, "img": IMAGE}
_PUSHT_SHAPES = {"state": (5,), "action": (2,), "keypoint": (9, 2)}
_USUAL_FPS = 10  # None is stored. The paper's tasks run at this rate.


def is_zarr(root: Path) -> bool:
    return root.suffix == ".zip" if root.is_file() else any((root / name).exists() for name in (".zgroup", "zarr.json"))


class ZarrReader(Reader):
    def __init__(self, root: Path) -> None:
        require_extra("formats", "zarr", f"the zarr dataset {root}")
        self.root, self.fps = root, _USUAL_FPS
        self._opened: tuple[int, Any] | None = None
        try:
            ends = np.asarray(self._group["meta/episode_ends"][:], np.int64)
            shapes = {name: array.shape for name, array in sorted(self._group["data"].arrays())}
        except Exception as error:  # zarr's kinds differ between its versions and its stores.
            raise InputError(
                f"{root} is not a Diffusion Policy replay buffer, with data/ and meta/episode_ends "
                f"({first_line(error)}). Check the path, or copy it again."
            ) from error
        self._starts = np.append(0, ends)
        if (np.diff(self._starts) <= 0).any():
            raise InputError(f"meta/episode_ends in {root} does not rise from one episode to the next. Mend it.")
        for name, shape in shapes.items():
            if shape[:1] < (self._starts[-1],):
                raise InputError(f"data/{name} in {root} is {shape}, but the episodes have {ends[-1]} rows. Mend it.")
        self.lengths = dict(enumerate(np.diff(self._starts).tolist()))
        self._cameras = {
            _KEYS.get(name, f"observation.images.{name}"): name
            for name, shape in shapes.items()
            if len(shape) == 4 and shape[-1] == 3
        }
        self.camera_keys = list(self._cameras)
        self._numeric = [name for name in shapes if name not in self._cameras.values()]
        self._is_pusht = all(shapes.get(name, ())[1:] == shape for name, shape in _PUSHT_SHAPES.items())
        self.tasks = {0: root.name.split(".")[0]}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_opened": None}

    def read_columns(self, episodes: list[int]) -> Arrays:
        whole = {_KEYS.get(name, f"observation.{name}"): self._read(name, slice(None)) for name in self._numeric}
        pieces = []
        for episode in episodes:
            start, stop = self._starts[episode : episode + 2]
            piece = {key: values[start:stop] for key, values in whole.items() if values.dtype.kind in "fiub"}
            if self._is_pusht:
                from lerobot_like.datasets import pusht

                piece |= pusht.derived_columns(piece[STATE])
            pieces.append(piece | {DONE: np.arange(start, stop) == stop - 1})
        return {key: np.concatenate([piece[key] for piece in pieces]) for key in pieces[0]}

    def read_frames(self, key: str, episode: int, rows: range) -> Iterator[np.ndarray]:
        name, first = self._cameras[key], int(self._starts[episode])
        stride = self._group["data"][name].chunks[0]
        for start in range(first + rows.start, first + rows.stop, stride):
            pictures = self._read(name, slice(start, min(start + stride, first + rows.stop)))
            yield from pictures if pictures.dtype == np.uint8 else pictures.round().clip(0, 255).astype(np.uint8)

    def frame_sources(self, key: str, episode: int) -> list[Path]:
        return self._sources[key]

    @functools.cached_property
    def _sources(self) -> dict[str, list[Path]]:
        if self.root.is_file():
            return {key: [self.root] for key in self._cameras}
        index = list((self.root / "meta").rglob("*"))
        return {key: [*(self.root / "data" / name).rglob("*"), *index] for key, name in self._cameras.items()}

    @property
    def _group(self) -> Any:
        if self._opened is None or self._opened[0] != os.getpid():  # A forked worker must not share a zip's cursor.
            import zarr

            store: Any = zarr.storage.ZipStore(self.root, mode="r") if self.root.is_file() else str(self.root)
            self._opened = os.getpid(), zarr.open_group(store, mode="r")
        return self._opened[1]

    def _read(self, name: str, rows: slice) -> np.ndarray:
        try:
            return self._group["data"][name][rows]
        except Exception as error:
            raise InputError(f"cannot read data/{name} in {self.root}: {first_line(error)}. Copy it again.") from error
