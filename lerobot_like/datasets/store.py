"""Where a dataset's files are: a folder, the hub or a bucket. Files go by their relative names, and are only read."""

import abc
import os
import stat
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path, PurePosixPath
from typing import IO, Any

from lerobot_like import console, hub, pulse
from lerobot_like.datasets.config import lerobot_home
from lerobot_like.datasets.memo import Memo
from lerobot_like.errors import InputError, first_line
from lerobot_like.files import MOST_JSON_BYTES, parse_json, read_limited

_LFS_POINTER = b"version https://git-lfs"
_DOWNLOAD_THREADS, _HUB_TIMEOUT_S = 8, 120
_BLOCK_BYTES = 2**20
_MOST_INDEX_BYTES = 2**29


class Store(abc.ABC):
    name: str  # For messages. It also tells datasets apart in the frame cache.
    is_remote = False  # Whether each look at a file crosses the network.

    @abc.abstractmethod
    def files(self, folder: str = "") -> list[str]:
        """All that lie in `folder` or below it, sorted."""

    @abc.abstractmethod
    def version(self, file: str) -> object:
        """Changes when the file does."""

    @abc.abstractmethod
    def location(self) -> Path | str:
        """A path or a URL, for a library that finds the files itself."""

    @abc.abstractmethod
    def _open(self, file: str) -> IO[bytes]: ...

    def fetch(self, files: Sequence[str]) -> None:  # noqa: B027
        """A hint that these will be read whole."""

    def where(self, file: str) -> str:
        return f"{self.name}/{file}"

    def open(self, file: str) -> IO[bytes]:
        self.check_inside(file, "a file's name")
        with self.reading(file):
            opened = self._open(file)
            is_pointer = opened.read(len(_LFS_POINTER)) == _LFS_POINTER
            opened.seek(0)
        if is_pointer:
            raise InputError(f"{self.where(file)} is a Git LFS pointer, not the file itself. Run there: git lfs pull")
        return opened

    def check_inside(self, file: str, source: str) -> None:
        if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts:
            raise InputError(f"{source} in {self.name} leads outside the dataset: {file}. Mend it.")

    @contextmanager
    def reading(self, file: str) -> Iterator[None]:
        """Turns a library's complaint about `file` into ours."""
        try:
            pulse.beat()
            with pulse.patiently() if self.is_remote else nullcontext():
                yield
        except (InputError, MemoryError):
            raise
        except Exception as error:  # Each decoder and each file system has kinds of its own.
            reason = getattr(error, "strerror", None) or first_line(error)
            raise InputError(f"cannot read {self.where(file)}: {reason}. Copy or download it again.") from error

    def read_json(self, file: str) -> list[dict[str, Any]]:
        """The one object in a .json file, or each line's in a .jsonl file."""
        is_lines = file.endswith(".jsonl")
        with self.open(file) as opened, self.reading(file):
            text = read_limited(opened, self.where(file), _MOST_INDEX_BYTES if is_lines else MOST_JSON_BYTES)
        return [
            parse_json(part, self.where(file)) for part in (filter(str.strip, text.split("\n")) if is_lines else [text])
        ]


class Folder(Store):
    def __init__(self, root: Path) -> None:
        self.name, self._root = str(root), root

    def files(self, folder: str = "") -> list[str]:
        found, seen = [], set()
        for parent, folders, names in os.walk(self._root / folder, followlinks=True):
            real = os.path.realpath(parent)
            folders[:] = [] if real in seen else [name for name in folders if not name.startswith(".")]
            seen.add(real)  # Links may run in a circle.
            prefix = Path(parent).relative_to(self._root)
            found += [(prefix / name).as_posix() for name in names if Path(parent, name).exists()]
        return sorted(found)

    def version(self, file: str) -> object:
        with self.reading(file):
            status = (self._root / file).stat()
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def location(self) -> Path:
        return self._root

    def _open(self, file: str) -> IO[bytes]:
        if not stat.S_ISREG((self._root / file).stat().st_mode):  # A pipe or a device may never end.
            raise OSError("it is not a plain file")
        return (self._root / file).open("rb")


class _Listed(Store):
    """Lists its files once."""

    _versions: dict[str, object]

    def files(self, folder: str = "") -> list[str]:
        return sorted(file for file in self._versions if not folder or file.startswith(f"{folder}/"))

    def version(self, file: str) -> object:
        return self._versions[file]


class Bucket(_Listed):
    """Any fsspec URL, read in ranges."""

    is_remote = True

    def __init__(self, url: str) -> None:
        self.name, self._connection = url.rstrip("/"), Memo(1)
        try:
            with pulse.patiently():
                system, root = self._connect()
                listing = system.find(root, detail=True)
        except Exception as error:
            fix = 'Run: pip install "lerobot_like[s3]"' if "s3fs" in str(error) else "Check the URL and the credentials"
            raise InputError(f"cannot list {url}: {first_line(error)}. {fix}.") from error
        marks = ("size", "ETag", "etag", "md5Hash", "blob_id", "mtime")
        self._versions = {
            path.removeprefix(root).lstrip("/"): [info.get(mark) for mark in marks] for path, info in listing.items()
        }

    def location(self) -> str:
        return self.name

    def _connect(self) -> tuple[Any, str]:
        import fsspec

        return self._connection.get("", lambda: fsspec.url_to_fs(self.name, skip_instance_cache=True))

    def _open(self, file: str) -> IO[bytes]:
        system, root = self._connect()
        return system.open(f"{root}/{file}", "rb", block_size=_BLOCK_BYTES)


class HubDownloads(_Listed):
    """One commit of a repository. A file is downloaded when it is first needed, once for all processes on a host."""

    def __init__(self, repo: str, commit: str, files: list[str]) -> None:
        self.name, self._repo, self._commit = repo, repo, commit
        self._versions = dict.fromkeys(files, commit)

    def fetch(self, files: Sequence[str]) -> None:
        bar = console.Progress("fetching", len(files), "files")
        with hub.transferring(), ThreadPoolExecutor(_DOWNLOAD_THREADS) as pool, bar:
            for _ in pool.map(self._download, files):
                bar.advance()

    def location(self) -> Path:
        self.fetch(self.files())
        return hub.download(f"{self._repo}@{self._commit}", "dataset", ["*"])

    def _open(self, file: str) -> IO[bytes]:
        return self._download(file).open("rb")

    def _download(self, file: str) -> Path:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        place: Any = {"repo_type": "dataset", "revision": self._commit}
        with hub.transferring(), self.reading(file):
            lerobots = try_to_load_from_cache(self._repo, file, cache_dir=lerobot_home() / "hub", **place)
            return Path(lerobots if isinstance(lerobots, str) else hf_hub_download(self._repo, file, **place))


def open_store(location: Path | str, streaming: bool = False) -> Store:
    if isinstance(location, Path):
        return Folder(location)
    if "://" in location:
        return Bucket(location)
    from huggingface_hub import HfApi
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()  # One for each file.
    repo, _, revision = location.partition("@")
    try:
        with hub.transferring():
            info = HfApi().dataset_info(repo, revision=revision or None, timeout=_HUB_TIMEOUT_S)
    except Exception as error:  # The client raises many kinds, which differ between its versions.
        if copy := _cached_copy(repo, revision or "main"):
            console.warn(f"the hub does not give {location} ({first_line(error)}), so the copy in {copy} is used.")
            return Folder(copy)
        raise InputError(
            f"the dataset {location} is neither a folder, nor in LeRobot's cache, nor on the hub: {first_line(error)}. "
            "Check the id and the revision; for a private one, run: hf auth login"
        ) from error
    if streaming:
        return Bucket(f"hf://datasets/{repo}@{info.sha}")
    # Fetching by the revision's name leaves a note of its commit, by which the copy is found when the hub is away.
    hub.download(location, "dataset", ["meta/info.json"])
    return HubDownloads(repo, str(info.sha), [each.rfilename for each in info.siblings or []])


def _cached_copy(repo: str, revision: str) -> Path | None:
    """By the cache's documented layout. The client itself would refuse a copy that has only some of the files."""
    from huggingface_hub.constants import HF_HUB_CACHE

    for cache in Path(HF_HUB_CACHE), lerobot_home() / "hub":
        folder = cache / f"datasets--{repo.replace('/', '--')}"
        pointer = folder / "refs" / revision
        copy = folder / "snapshots" / (pointer.read_text().strip() if pointer.is_file() else revision)
        if copy.is_dir():
            return copy
    return None
