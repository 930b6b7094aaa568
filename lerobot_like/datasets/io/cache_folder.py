"""The frame cache's folder, with LRU eviction. A run holds a shared lock on each file in use, which protects it.

Hosts may share the folder, and a network file system does not keep one host's memory map in step with another's
writes. So each host fills a file of its own, which takes the name that all hosts open only once it is complete.
"""

import fcntl
import hashlib
import os
import shutil
import socket
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from lerobot_like.utils.console import log
from lerobot_like.utils.files import cache_home

_FORMAT_VERSION = 2
_MAX_FRACTION_OF_FREE_DISK = 0.8


def folder() -> Path:
    return cache_home() / "frames"


def path_for(identity: object, version: object) -> Path:
    return folder() / f"{_digest(identity)}-{_digest((_FORMAT_VERSION, version))}.uint8"


def make_room(path: Path, size: int, limit: float) -> None:
    """Evict least recently used files until `size` bytes fit at `path`. If they never would, raise OSError first."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path = path if path.exists() else _own_path(path)
    idle, in_use = _scan_others(path)
    quota = limit - sum(status.st_size for status in in_use)
    if size > quota:
        raise OSError(f"it takes {size / 1e9:.3g} GB, and --dataset.cache_limit_gb leaves {max(0, quota) / 1e9:.3g} GB")

    needed = size
    with suppress(FileNotFoundError):
        needed = max(0, size - _allocated(path.stat()))
    if needed:  # The files are sparse, so the free space does not show how much those in use will still grow.
        needed += sum(max(0, status.st_size - _allocated(status)) for status in in_use)
    free = shutil.disk_usage(path.parent).free
    max_free = free + sum(_allocated(status) for status in idle.values())
    if needed > _MAX_FRACTION_OF_FREE_DISK * max_free:
        raise OSError(f"{needed / 1e9:.1f} GB are needed, and {max_free / 1e9:.1f} GB are free")

    quota -= sum(status.st_size for status in idle.values())
    for other, status in sorted(idle.items(), key=lambda item: item[1].st_mtime):
        if size <= quota and needed <= _MAX_FRACTION_OF_FREE_DISK * free:
            break
        log.info(f"evicting {other} ({status.st_size / 1e9:.2f} GB) from the cache")
        other.unlink(missing_ok=True)
        quota += status.st_size
        free += _allocated(status)


def open_locked(path: Path, size: int) -> BinaryIO:
    """Open or create a cache file, and protect it from eviction for as long as it stays open."""
    try:
        descriptor = os.open(path, os.O_RDWR)
    except FileNotFoundError:
        descriptor = os.open(_own_path(path), os.O_RDWR | os.O_CREAT, 0o666)
    file = os.fdopen(descriptor, "r+b", buffering=0)
    with suppress(OSError):  # Without locks the file may be evicted, but it stays readable while it is open.
        fcntl.flock(file, fcntl.LOCK_SH)
    file.truncate(size)  # This also updates the modification time, which orders eviction.
    return file


def share(path: Path, file: BinaryIO) -> None:
    """Give this host's complete `file` the name `path`, unless another host has been first."""
    own_path = _own_path(path)
    with suppress(OSError):  # Another process here has done it, or there are no hard links and it stays this host's.
        if os.path.samestat(own_path.stat(), os.fstat(file.fileno())):
            os.fsync(file.fileno())
            with suppress(FileExistsError):  # A rename would replace that file under the hosts that read it.
                os.link(own_path, path)
            own_path.unlink()


def _own_path(path: Path) -> Path:
    return path.with_stem(f"{path.stem}-{_digest(socket.gethostname())}")


def _scan_others(path: Path) -> tuple[dict[Path, os.stat_result], list[os.stat_result]]:
    """Delete stale versions of `path`. Return the other cache files that are idle, and those in use."""
    idle = {}
    in_use = []
    identity, version, *_ = path.stem.split("-")
    for other in path.parent.glob("*.uint8"):
        if other == path or other.stem == f"{identity}-{version}":  # It may have been shared just now.
            continue
        with suppress(FileNotFoundError):  # Another run may be evicting too.
            if other.stem.startswith(f"{identity}-") and not other.stem.startswith(f"{identity}-{version}"):
                other.unlink()
            elif _is_in_use(other):
                in_use.append(other.stat())
            else:
                idle[other] = other.stat()
    return idle, in_use


def _is_in_use(path: Path) -> bool:
    try:
        with path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return True
    except OSError:
        return False
    return False


def _allocated(status: os.stat_result) -> int:
    return status.st_blocks * 512


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
