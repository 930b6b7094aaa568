"""The format of ACT and ALOHA: one HDF5 file for each episode."""

import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from lerobot_like.datasets.formats.reader import Reader
from lerobot_like.datasets.io import limits, pixels
from lerobot_like.datasets.io.lru_cache import LRUCache
from lerobot_like.datasets.io.store import Store
from lerobot_like.errors import InputError, require_extra
from lerobot_like.features import ACTION, ENV_STATE, REWARD, STATE, Arrays
from lerobot_like.utils.text import plural

EPISODE_FILE = re.compile(r"episode_(\d+)\.(hdf5|h5)")

_KEYS = {
    "observations/qpos": STATE,
    "observations/qvel": "observation.velocity",
    "observations/env_state": ENV_STATE,
    "reward": REWARD,
}
_CAMERA_PREFIX = "observation.images."
_DEFAULT_FPS = 50
_FRAMES_PER_READ = 16
_MAX_MATRIX_SIZE = 1024  # Values in a row. More is an image or a point cloud, and too much to hold in memory.


class Hdf5Reader(Reader):
    format = "ALOHA HDF5"

    def __init__(self, store: Store, files: list[str], fps: float | None) -> None:
        super().__init__(store)
        require_extra("formats", "h5py", f"the HDF5 dataset {store.name}")
        self.fps = fps or _DEFAULT_FPS
        self._open_episodes = LRUCache(8)
        self._max_values = LRUCache(64)
        self._camera_errors: dict[tuple[str, str], str] = {}  # By file and key. Only a selected camera may fail.
        self._files = {int(match[1]): file for file in files if (match := EPISODE_FILE.fullmatch(file))}
        if len(self._files) < len(files):
            raise InputError(f"{store.name} has two files with the same episode index. Remove or rename one.")
        self.episodes = sorted(self._files)

    def cameras(self, episodes: list[int]) -> list[str]:
        cameras = []
        for key, array in self._arrays(episodes[0]).items():
            if not key.startswith(_CAMERA_PREFIX):
                continue
            if _is_compressed(array) or pixels.is_image_shape(array.shape[1:]):
                cameras.append(key)
            else:
                self.note(f"depth {key}", f"{key} in {self.store.name} is not an RGB camera, so it is left out.")
        return cameras

    def length(self, episode: int) -> int:
        arrays = self._arrays(episode)
        return len(arrays[ACTION] if ACTION in arrays else next(iter(arrays.values())))

    def read_columns(self, episode: int) -> Arrays:
        arrays = self._arrays(episode)
        columns = {}
        for key, array in arrays.items():
            if key.startswith(_CAMERA_PREFIX) or array.dtype.kind not in "fiub":
                continue
            if array.ndim > 2 and (self.is_legacy or math.prod(array.shape[1:]) > _MAX_MATRIX_SIZE):
                self.note(f"matrix {key}", f"{key} in {self.store.name} has shape {array.shape[1:]}, and is left out.")
                continue
            limits.check_elements(array.shape, f"{key} in {self.store.where(self._files[episode])}")
            with self.store.reading(self._files[episode]):
                columns[key] = array[()]
        return columns

    def read_frames(self, key: str, episode: int, rows: range) -> Iterator[np.ndarray]:
        self.check_frames(key, episode)
        for start in rows[::_FRAMES_PER_READ]:
            with self.store.reading(self._files[episode]):
                stored = self._arrays(episode)[key][start : min(start + _FRAMES_PER_READ, rows.stop)]
                if stored.ndim == 4:
                    frames: Any = pixels.to_uint8(stored, self._max_value(key, episode))
                else:  # BGR JPEGs. The decoder ignores the zeros that pad them to one length.
                    frames = [pixels.decode_image(bytes(row))[..., ::-1] for row in stored]
            yield from frames

    def files(self, episode: int, cameras: list[str]) -> dict[str, bool]:
        return {self._files[episode]: True}

    def check_frames(self, key: str, episode: int) -> None:
        arrays = self._arrays(episode)
        if key not in arrays:
            raise InputError(
                f"{self.store.where(self._files[episode])} has no {key}. Select other cameras with --dataset.cameras."
            )
        if error := self._camera_errors.get((self._files[episode], key)):
            raise InputError(f"{error} Or leave the camera out with --dataset.cameras.")
        if _is_compressed(arrays[key]):
            self.note(
                "colours",
                f"{self.store.name} is compressed. ALOHA's recorder swaps red and blue in its JPEGs, so they are "
                "swapped back. Check the result with `lerobot-like inspect`.",
            )

    def _max_value(self, key: str, episode: int) -> int:
        return self._max_values.get((key, episode), lambda: pixels.infer_max_value(self._arrays(episode)[key]))

    def _arrays(self, episode: int) -> dict[str, Any]:
        return self._open_episodes.get(episode, lambda: self._open(self._files[episode]))

    def _open(self, file: str) -> dict[str, Any]:
        """Return the file's arrays that have one row for each step, under LeRobot's keys."""
        import h5py

        where = self.store.where(file)
        opened = self.store.open(file)
        items: dict[str, Any] = {}
        with self.store.reading(file):
            # `visititems` does not follow links, so none can lead to another file.
            h5py.File(opened, "r").visititems(items.__setitem__)
        arrays = {name: item for name, item in items.items() if isinstance(item, h5py.Dataset) and item.ndim}
        # Without /action, --dataset.columns can build one from its parts or from the joints' positions.
        names = ["action", "observations/qpos", *(name for name in arrays if "action" in name)]
        if (timed := next((name for name in names if name in arrays), None)) is None:
            raise InputError(f"{where} has no /action, so it is not an ALOHA recording. Check the path.")
        length = len(arrays[timed])
        per_step = {}
        for name, array in arrays.items():
            key = _KEYS.get(name) or re.sub("^observations", "observation", name).replace("/", ".")
            try:
                _check_array(name, array, timed, length, where)
            except InputError as error:
                if not key.startswith(_CAMERA_PREFIX):
                    raise
                self._camera_errors[file, key] = str(error)
            if name != "compress_len" and (len(array) == length or key.startswith(_CAMERA_PREFIX)):
                per_step[key] = array
            elif "action" in name:
                self.note(f"rows {name}", f"/{name} in {where} has {len(array)} rows, not {length}, so it is left out.")
        return per_step


def _is_compressed(camera: Any) -> bool:
    return camera.ndim <= 2


def _check_array(name: str, array: Any, timed: str, length: int, where: str) -> None:
    if array.external or array.is_virtual:
        raise InputError(f"/{name} in {where} points to files outside the dataset. Store it in the episode's file.")
    is_read_in_slices = "images/" in name or array.ndim > 2
    read_shape = (_FRAMES_PER_READ, *array.shape[1:]) if is_read_in_slices else array.shape
    limits.check_elements(read_shape, f"/{name} in {where}")
    limits.check_elements(array.chunks or (), f"/{name} in {where}")
    if name.startswith("observations/") and len(array) != length:
        raise InputError(
            f"/{name} in {where} has {plural(len(array), 'row')}, but /{timed} has {length}. "
            "Restore the file, or leave the episode out with --dataset.exclude_episodes."
        )
