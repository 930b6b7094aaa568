"""Telling a dataset's format from its files. Plug-ins are asked about what no built-in reader knows."""

from pathlib import Path

from lerobot_like import plugins
from lerobot_like.datasets import lerobot_v2, lerobot_v3
from lerobot_like.datasets.aloha_hdf5 import EPISODE_FILE, Hdf5Reader
from lerobot_like.datasets.lerobot_meta import INFO
from lerobot_like.datasets.reader import Reader
from lerobot_like.datasets.store import Folder, open_store
from lerobot_like.datasets.zarr_replay import ZarrReader
from lerobot_like.errors import InputError

_EXPECTED = f"LeRobot's {INFO}, ALOHA's episode_N.hdf5 files, or Diffusion Policy's zarr"


def open_reader(location: Path | str, streaming: bool = False, fps: float | None = None) -> Reader:
    if isinstance(location, Path) and location.is_file():
        if location.suffix == ".zip":
            return ZarrReader(Folder(location.parent), location.name, fps)
        if EPISODE_FILE.fullmatch(location.name):
            return Hdf5Reader(Folder(location.parent), [location.name], fps)
        if reader := _ask_plugins(location, fps):
            return reader
        raise InputError(f"{location} is not a dataset. Give a folder that holds {_EXPECTED}, or a zipped zarr.")
    store = open_store(location, streaming)
    meta = store.files("meta")
    if INFO in meta:
        if fps:
            raise InputError(f"{store.name} states its own rate, in {INFO}. Drop --dataset.fps.")
        (info,) = store.read_json(INFO)
        has_v3_index = any(file.startswith(f"{lerobot_v3.INDEX}/") and file.endswith(".parquet") for file in meta)
        # After a conversion in place there may be both indexes, and then the label decides.
        is_v2 = lerobot_v2.INDEX in meta and str(info.get("codebase_version")).startswith("v2")
        if not has_v3_index and lerobot_v2.INDEX not in meta and "file_index" in str(info.get("data_path")):
            raise InputError(f"{store.name} has no files under {lerobot_v3.INDEX}. Copy or download it again.")
        return (lerobot_v3.LeRobotV3Reader if has_v3_index and not is_v2 else lerobot_v2.LeRobotV2Reader)(store, info)
    if any(file.startswith("meta/episode_ends/") for file in meta):
        return ZarrReader(store, None, fps)
    files = store.files()
    if episodes := [file for file in files if EPISODE_FILE.fullmatch(file)]:
        return Hdf5Reader(store, episodes, fps)
    if reader := _ask_plugins(location, fps):
        return reader
    marks = (INFO, "meta/episode_ends/.zarray", "episode_0.hdf5")
    inner = next((file.removesuffix(f"/{mark}") for file in files for mark in marks if file.endswith(f"/{mark}")), None)
    hint = f"Did you mean {store.where(inner)}?" if inner else f"Give the folder that holds {_EXPECTED}."
    raise InputError(f"{store.name} is not a dataset in any known format. {hint}")


def _ask_plugins(location: Path | str, fps: float | None) -> Reader | None:
    readers = (plugins.load(plugins.DATASETS, name)(location, fps) for name in plugins.names(plugins.DATASETS))
    return next(filter(None, readers), None)
