"""Read-only access to a dataset's files by relative path, in a folder, on the hub or in a bucket."""

import abc
import functools
import io
import os
import stat
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from multiprocessing.pool import ThreadPool
from pathlib import Path, PurePosixPath
from typing import IO, Any, TypeVar, cast

from lerobot_like.datasets.config import lerobot_home
from lerobot_like.datasets.io.lru_cache import LRUCache
from lerobot_like.datasets.io.remote_file import RemoteFile
from lerobot_like.errors import InputError, RunError, first_line
from lerobot_like.utils import console, heartbeat, hub, retry
from lerobot_like.utils.console import log
from lerobot_like.utils.files import MAX_JSON_BYTES, parse_json, read_limited

T = TypeVar("T")

_LFS_POINTER = b"version https://git-lfs"
_DOWNLOAD_THREADS = 8
_HUB_TIMEOUT_S = 120
_MAX_OPEN_FILES = 256
_MAX_JSONL_BYTES = 2**29
_VERSION_FIELDS = ("size", "ETag", "etag", "md5Hash", "blob_id", "mtime")  # Each fsspec backend has some of these.


class Store(abc.ABC):
    name: str  # For messages.
    is_remote = False  # Whether every read goes over the network.

    @abc.abstractmethod
    def files(self, folder: str = "") -> list[str]:
        """Return the sorted paths of all files under `folder`, recursively."""

    @abc.abstractmethod
    def version(self, file: str) -> object:
        """Return a value that changes when the file does."""

    @abc.abstractmethod
    def location(self) -> Path | str:
        """Return a path or a URL, for a library that opens the files itself."""

    @abc.abstractmethod
    def _open(self, file: str) -> IO[bytes]: ...

    def fetch(self, files: Sequence[str]) -> None:  # noqa: B027
        """Prefetch files that will be read in full, if this store downloads its files."""

    def where(self, file: str) -> str:
        """Return a file's full path, for a message."""
        return f"{self.name}/{file}"

    def open(self, file: str) -> IO[bytes]:
        self.check_inside(file, "a file name")
        with self.reading(file):
            opened = self._open(file)
            is_pointer = opened.read(len(_LFS_POINTER)) == _LFS_POINTER
            opened.seek(0)
        if is_pointer:
            raise InputError(f"{self.where(file)} is a Git LFS pointer, not the file itself. Run there: git lfs pull")
        return opened

    def check_inside(self, file: str, source: str) -> None:
        """Refuse a path that escapes the dataset. `source` says where the path came from."""
        if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts:
            raise InputError(
                f"{source} in {self.name} points outside the dataset: {file}. Use a relative path inside it."
            )

    @contextmanager
    def reading(self, file: str) -> Iterator[None]:
        """Turn any error raised while reading `file` into an InputError that names it."""
        try:
            heartbeat.beat()
            with heartbeat.keep_alive() if self.is_remote else nullcontext():
                yield
        except (InputError, RunError, MemoryError):
            raise
        except Exception as error:  # Each decoder and each file system has its own exception types.
            reason = getattr(error, "strerror", None) or first_line(error)
            raise InputError(f"cannot read {self.where(file)}: {reason}. Copy or download it again.") from error

    def retrying(self, read: Callable[[], T]) -> T:
        """Return `read()`. If it goes over the network, wait out a restart of the server or its rate limit."""
        return retry.retrying(read, self.name) if self.is_remote else read()

    def read_json(self, file: str) -> dict[str, Any]:
        return parse_json(self._read_text(file, MAX_JSON_BYTES), self.where(file))

    def read_json_lines(self, file: str) -> dict[str, dict[str, Any]]:
        """Return the object on each line of a .jsonl file, by a phrase that locates it for a message."""
        lines = enumerate(io.StringIO(self._read_text(file, _MAX_JSONL_BYTES), newline=None), start=1)
        located = ((f"line {number} of {self.where(file)}", line.rstrip()) for number, line in lines)
        return {where: parse_json(line, where) for where, line in located if line}

    def _read_text(self, file: str, max_bytes: int) -> str:
        with self.open(file) as opened, self.reading(file):
            return read_limited(opened, self.where(file), max_bytes)


class FolderStore(Store):
    def __init__(self, root: Path) -> None:
        self.name = str(root)
        self._root = root

    def files(self, folder: str = "") -> list[str]:
        found = []
        visited = set()  # Symlinks may form a cycle.
        for parent, subfolders, names in os.walk(self._root / folder, followlinks=True):
            real_path = os.path.realpath(parent)
            subfolders[:] = [] if real_path in visited else [name for name in subfolders if not name.startswith(".")]
            visited.add(real_path)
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
        if not stat.S_ISREG((self._root / file).stat().st_mode):  # Reading a pipe or a device may never end.
            raise OSError("it is not a regular file")
        return (self._root / file).open("rb")


class _ListedStore(Store):
    """A store that lists its files once, when it is opened."""

    _versions: dict[str, Any]

    def files(self, folder: str = "") -> list[str]:
        return sorted(file for file in self._versions if not folder or file.startswith(f"{folder}/"))

    def version(self, file: str) -> object:
        return self._versions[file]


class _RangeStore(_ListedStore):
    """A store that is read with range requests, and keeps nothing on disk."""

    is_remote = True

    def __init__(self, name: str) -> None:
        self.name = name
        self._id = uuid.uuid4()  # Its files may have changed since another store cached their blocks.

    @abc.abstractmethod
    def _size(self, file: str) -> int: ...

    @abc.abstractmethod
    def _read_range(self, file: str, start: int, stop: int) -> bytes: ...

    def _open(self, file: str) -> IO[bytes]:
        if file not in self._versions:
            raise FileNotFoundError("there is no such file")

        def fetch(start: int, stop: int) -> bytes:
            return self.retrying(lambda: self._read_range(file, start, stop))

        return cast(IO[bytes], RemoteFile((self._id, file), self._size(file), fetch))


class BucketStore(_RangeStore):
    """Any fsspec URL."""

    def __init__(self, url: str) -> None:
        super().__init__(url.rstrip("/"))
        self._connection = LRUCache(1)  # Each process opens its own.
        self._open_files = LRUCache(_MAX_OPEN_FILES)  # Opening one may take a request.
        try:
            with heartbeat.keep_alive():
                filesystem, root = self._connect()
                listing = filesystem.find(root, detail=True)
        except Exception as error:
            fix = 'Run: pip install "lerobot_like[s3]"' if "s3fs" in str(error) else "Check the URL and the credentials"
            raise InputError(f"cannot list {url}: {first_line(error)}. {fix}.") from error
        self._versions = {
            path.removeprefix(root).lstrip("/"): [info.get(name) for name in _VERSION_FIELDS]
            for path, info in listing.items()
        }

    def location(self) -> str:
        return self.name

    def _connect(self) -> tuple[Any, str]:
        import fsspec

        return self._connection.get("", lambda: fsspec.url_to_fs(self.name, skip_instance_cache=True))

    def _size(self, file: str) -> int:
        size, *_ = self._versions[file]
        return self.retrying(lambda: self._handle(file).seek(0, os.SEEK_END)) if size is None else size

    def _read_range(self, file: str, start: int, stop: int) -> bytes:
        handle = self._handle(file)
        handle.seek(start)
        return handle.read(stop - start)

    def _handle(self, file: str) -> IO[bytes]:
        return self._open_files.get(file, functools.partial(self._open_unchanged, file))

    def _open_unchanged(self, file: str) -> IO[bytes]:
        filesystem, root = self._connect()
        handle = filesystem.open(f"{root}/{file}", "rb", cache_type="none")
        now = [getattr(handle, "details", {}).get(name) for name in _VERSION_FIELDS]
        if any(None not in pair and pair[0] != pair[1] for pair in zip(now, self._versions[file], strict=True)):
            raise InputError(f"{self.where(file)} has changed since it was listed. Start again once it stays the same.")
        return handle


class StreamedHubStore(_RangeStore):
    """One commit of a hub repository. The hub's fsspec file system would list it again in each worker."""

    def __init__(self, repo_id: str, commit: str, sizes: dict[str, int]) -> None:
        super().__init__(repo_id)
        self._commit, self._sizes = commit, sizes
        self._versions = dict.fromkeys(sizes, commit)

    def location(self) -> str:
        return f"hf://datasets/{self.name}@{self._commit}"

    def _size(self, file: str) -> int:
        return self._sizes[file]

    def _read_range(self, file: str, start: int, stop: int) -> bytes:
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

        url = hf_hub_url(self.name, file, repo_type="dataset", revision=self._commit)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        response = get_session().get(url, headers=headers, timeout=_HUB_TIMEOUT_S, follow_redirects=True)
        hf_raise_for_status(response)
        return response.content


class HubStore(_ListedStore):
    """One commit of a hub repository. Each file is downloaded on first use, once for all processes on a host."""

    def __init__(self, repo_id: str, commit: str, files: list[str]) -> None:
        self.name = repo_id
        self._commit = commit
        self._versions = dict.fromkeys(files, commit)

    def fetch(self, files: Sequence[str]) -> None:
        progress = console.Progress("fetching", len(files), "files")
        # After Ctrl-C, an executor would wait for threads that may be waiting out a rate limit.
        with hub.transferring(bars=False), ThreadPool(_DOWNLOAD_THREADS) as pool, progress:
            for _ in pool.imap(self._download, files):
                progress.advance()

    def location(self) -> Path:
        self.fetch(self.files())
        return hub.download(f"{self.name}@{self._commit}", "dataset", ["*"])

    def _open(self, file: str) -> IO[bytes]:
        return self._download(file).open("rb")

    def _download(self, file: str) -> Path:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        options: Any = {"repo_type": "dataset", "revision": self._commit}
        with hub.transferring(bars=False), self.reading(file):  # The client would draw one for each file.
            lerobot_copy = try_to_load_from_cache(self.name, file, cache_dir=lerobot_home() / "hub", **options)
            if isinstance(lerobot_copy, str):
                return Path(lerobot_copy)
            return Path(retry.retrying(lambda: hf_hub_download(self.name, file, **options), self.name))


def open_store(location: Path | str, streaming: bool = False) -> Store:
    """Open a folder, a bucket URL or a hub id. With `streaming`, files on the hub are read without being saved."""
    if isinstance(location, Path):
        return FolderStore(location)
    if "://" in location:
        return BucketStore(location)
    return _open_hub_store(location, streaming)


def _open_hub_store(location: str, streaming: bool) -> Store:
    repo_id, _, revision = location.partition("@")
    try:
        commit, sizes = hub.request(lambda: _list_hub_dataset(repo_id, revision or None), location)
    except Exception as error:  # The client raises many types, which differ between its versions.
        if snapshot := _cached_snapshot(repo_id, revision or "main"):
            log.warning(f"cannot get {location} from the hub ({first_line(error)}), so the copy in {snapshot} is used.")
            return FolderStore(snapshot)
        if isinstance(error, RunError):
            raise
        raise InputError(
            f"the dataset {location} is neither a folder, nor in LeRobot's cache, nor on the hub: {first_line(error)}. "
            "Check the id and the revision; for a private dataset, run: hf auth login"
        ) from error
    if streaming:
        return StreamedHubStore(repo_id, commit, sizes)
    # Downloading by the revision's name records its commit in the cache, which lets us find the snapshot offline.
    hub.download(location, "dataset", ["meta/info.json"])
    return HubStore(repo_id, commit, list(sizes))


def _list_hub_dataset(repo_id: str, revision: str | None) -> tuple[str, dict[str, int]]:
    """Return the revision's commit, and the size of each file. The info's own `siblings` may be empty or cut short."""
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import RepoFile

    api = HfApi()
    commit = str(api.dataset_info(repo_id, revision=revision, timeout=_HUB_TIMEOUT_S).sha)
    tree = api.list_repo_tree(repo_id, recursive=True, revision=commit, repo_type="dataset")
    return commit, {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}


def _cached_snapshot(repo_id: str, revision: str) -> Path | None:
    """Find a snapshot by the hub cache's documented layout. The client itself would refuse a partial one."""
    from huggingface_hub.constants import HF_HUB_CACHE

    for cache in Path(HF_HUB_CACHE), lerobot_home() / "hub":
        folder = cache / f"datasets--{repo_id.replace('/', '--')}"
        ref = folder / "refs" / revision
        snapshot = folder / "snapshots" / (ref.read_text().strip() if ref.is_file() else revision)
        if snapshot.is_dir():
            return snapshot
    return None
