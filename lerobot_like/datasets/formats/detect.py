"""Detecting a dataset's format from its files. Plug-ins are tried only if no built-in format matches."""

from pathlib import Path

from lerobot_like.datasets.formats import lerobot_v2, lerobot_v3
from lerobot_like.datasets.formats.aloha_hdf5 import EPISODE_FILE, Hdf5Reader
from lerobot_like.datasets.formats.lerobot_meta import INFO
from lerobot_like.datasets.formats.reader import Reader
from lerobot_like.datasets.formats.zarr_replay import ZarrReader
from lerobot_like.datasets.io.store import FolderStore, Store, open_store
from lerobot_like.errors import InputError
from lerobot_like.utils import plugins

_EXPECTED = f"LeRobot's {INFO}, ALOHA's episode_N.hdf5 files, or Diffusion Policy's zarr"
_MARKER_FILES = (INFO, "meta/episode_ends/.zarray", "episode_0.hdf5")


def open_reader(location: Path | str, streaming: bool = False, fps: float | None = None) -> Reader:
    if isinstance(location, Path) and location.is_file():
        return _open_single_file(location, fps)
    store = open_store(location, streaming)
    meta_files = store.files("meta")
    if INFO in meta_files:
        if fps:
            raise InputError(f"{store.name} has its own frame rate, in {INFO}. Drop --dataset.fps.")
        return _open_lerobot(store, meta_files)
    if any(file.startswith("meta/episode_ends/") for file in meta_files):
        return ZarrReader(store, None, fps)
    files = store.files()
    if episode_files := [file for file in files if EPISODE_FILE.fullmatch(file)]:
        return Hdf5Reader(store, episode_files, fps)
    if reader := _try_plugins(location, fps):
        return reader
    subfolder = _find_nested_dataset(files)
    hint = f"Did you mean {store.where(subfolder)}?" if subfolder else f"Give the folder that holds {_EXPECTED}."
    raise InputError(f"{store.name} is not a dataset in any known format. {hint}")


def _open_single_file(path: Path, fps: float | None) -> Reader:
    if path.suffix == ".zip":
        return ZarrReader(FolderStore(path.parent), path.name, fps)
    if EPISODE_FILE.fullmatch(path.name):
        return Hdf5Reader(FolderStore(path.parent), [path.name], fps)
    if reader := _try_plugins(path, fps):
        return reader
    raise InputError(f"{path} is not a dataset. Give a folder that holds {_EXPECTED}, or a zipped zarr.")


def _open_lerobot(store: Store, meta_files: list[str]) -> Reader:
    info = store.read_json(INFO)
    has_v2_index = lerobot_v2.INDEX in meta_files
    has_v3_index = any(file.startswith(f"{lerobot_v3.INDEX}/") and file.endswith(".parquet") for file in meta_files)
    if not has_v2_index and not has_v3_index and "file_index" in str(info.get("data_path")):
        raise InputError(f"{store.name} has no files under {lerobot_v3.INDEX}. Copy or download it again.")
    # An in-place conversion can leave both indexes. Only then does `codebase_version` decide.
    if not has_v3_index or (has_v2_index and str(info.get("codebase_version")).startswith("v2")):
        return lerobot_v2.LeRobotV2Reader(store, info)
    return lerobot_v3.LeRobotV3Reader(store, info)


def _try_plugins(location: Path | str, fps: float | None) -> Reader | None:
    for name in plugins.names(plugins.DATASETS):
        if reader := plugins.load(plugins.DATASETS, name)(location, fps):
            return reader
    return None


def _find_nested_dataset(files: list[str]) -> str | None:
    for file in files:
        for marker in _MARKER_FILES:
            if file.endswith(f"/{marker}"):
                return file.removesuffix(f"/{marker}")
    return None
