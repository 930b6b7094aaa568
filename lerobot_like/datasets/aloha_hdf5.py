"""The recordings of ACT and ALOHA: one HDF5 file for each episode."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from lerobot_like.datasets import limits, pixels
from lerobot_like.datasets.memo import Memo
from lerobot_like.datasets.reader import Reader
from lerobot_like.datasets.store import Store
from lerobot_like.errors import InputError, require_extra
from lerobot_like.features import ACTION, ENV_STATE, REWARD, STATE, Arrays

EPISODE_FILE = re.compile(r"episode_(\d+)\.(hdf5|h5)")

_KEYS = {
    "observations/qpos": STATE,
    "observations/qvel": "observation.velocity",
    "observations/env_state": ENV_STATE,
    "reward": REWARD,
}
_CAMERAS = "observation.images."
_USUAL_FPS = 50
_PICTURES_AT_ONCE = 16


class Hdf5Reader(Reader):
    format = "ALOHA HDF5"

    def __init__(self, store: Store, files: list[str], fps: float | None) -> None:
        super().__init__(store)
        require_extra("formats", "h5py", f"the HDF5 dataset {store.name}")
        self.fps, self._opened, self._whites = fps or _USUAL_FPS, Memo(8), Memo(64)
        self._files = {int(match[1]): file for file in files if (match := EPISODE_FILE.fullmatch(file))}
        if len(self._files) < len(files):
            raise InputError(f"{store.name} has two files for one episode number. Remove or rename one.")
        self.episodes = sorted(self._files)

    def cameras(self, episodes: list[int]) -> list[str]:
        arrays, cameras = self._arrays(episodes[0]), []
        for key in [key for key in arrays if key.startswith(_CAMERAS)]:
            if arrays[key].ndim <= 2 or pixels.is_picture_shape(arrays[key].shape[1:]):
                cameras.append(key)
            else:
                self.note(f"depth {key}", f"{key} in {self.store.name} is not in colour, so it is left out.")
        return cameras

    def length(self, episode: int) -> int:
        return len(self._arrays(episode)[ACTION])

    def read_columns(self, episode: int) -> Arrays:
        arrays = self._arrays(episode)
        with self.store.reading(self._files[episode]):
            numeric = [key for key, array in arrays.items() if array.dtype.kind in "fiub" and array.ndim <= 2]
            return {key: arrays[key][()] for key in numeric if not key.startswith(_CAMERAS)}

    def read_frames(self, key: str, episode: int, rows: range) -> Iterator[np.ndarray]:
        self.check_frames(key, episode)
        for start in rows[::_PICTURES_AT_ONCE]:
            with self.store.reading(self._files[episode]):
                stored = self._arrays(episode)[key][start : min(start + _PICTURES_AT_ONCE, rows.stop)]
                if stored.ndim == 4:
                    pictures: Any = pixels.as_levels(stored, self._white(key, episode))
                else:  # A decoder stops at a JPEG's end, so the zeros that pad it do no harm.
                    pictures = [pixels.decode_picture(bytes(row))[..., ::-1] for row in stored]
            yield from pictures

    def files(self, episode: int, cameras: list[str]) -> dict[str, bool]:
        return {self._files[episode]: True}

    def check_frames(self, key: str, episode: int) -> None:
        arrays = self._arrays(episode)
        if key not in arrays:
            raise InputError(f"{self.store.where(self._files[episode])} has no {key}. Choose with --dataset.cameras.")
        if arrays[key].ndim <= 2:
            self.note(
                "colours",
                f"{self.store.name} is compressed. ALOHA's recorder exchanges red and blue in its JPEGs, so they "
                "are exchanged back. `lerobot-like inspect` shows the result.",
            )

    def _white(self, key: str, episode: int) -> int:
        return self._whites.get((key, episode), lambda: pixels.full_scale(self._arrays(episode)[key]))

    def _arrays(self, episode: int) -> dict[str, Any]:
        return self._opened.get(episode, lambda: self._open(self._files[episode]))

    def _open(self, file: str) -> dict[str, Any]:
        """The arrays that have a row for each step, under LeRobot's keys."""
        import h5py

        where, found = self.store.where(file), {}
        opened = self.store.open(file)
        with self.store.reading(file):
            # This visits no links, so none can lead to another file.
            h5py.File(opened, "r").visititems(lambda name, item: found.update({name: item}))
        arrays = {name: item for name, item in found.items() if isinstance(item, h5py.Dataset) and item.ndim}
        if "action" not in arrays:
            raise InputError(f"{where} has no /action, so it is not an ALOHA recording. Check the path.")
        kept = {}
        for name, array in arrays.items():
            if array.external or array.is_virtual:
                raise InputError(f"/{name} in {where} leads outside the dataset, to other files. Store it inside.")
            at_once = (_PICTURES_AT_ONCE, *array.shape[1:]) if "images/" in name or array.ndim > 2 else array.shape
            for shape in at_once, array.chunks or ():
                limits.check_numbers(shape, f"/{name} in {where}")
            if name.startswith("observations/") and len(array) != len(arrays["action"]):
                raise InputError(f"/{name} in {where} has {len(array)} rows, but /action has {len(arrays['action'])}.")
            if name != "compress_len" and len(array) == len(arrays["action"]):
                kept[_KEYS.get(name, re.sub("^observations", "observation", name).replace("/", "."))] = array
        return kept
