"""Keeping the frame cache within its limit. A file that some run is using holds a shared lock, and is never evicted."""

import fcntl
import hashlib
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from lerobot_like import console
from lerobot_like.files import cache_home

_VERSION = 2
_SHARE_OF_FREE_DISK = 0.8


def folder() -> Path:
    return cache_home() / "frames"


def path_for(pictures: object, version: object) -> Path:
    return folder() / f"{_digest(pictures)}-{_digest((_VERSION, version))}.uint8"


def make_room(path: Path, size: int, limit: float) -> None:
    """Evict what was used longest ago, but only if that helps. Otherwise raise OSError."""
    path.parent.mkdir(parents=True, exist_ok=True)
    idle: list[tuple[Path, os.stat_result]] = []
    busy: list[os.stat_result] = []
    for other in path.parent.glob("*.uint8"):
        with suppress(FileNotFoundError):  # Another run may be tidying too.
            if other == path:
                continue
            if other.name.split("-")[0] == path.name.split("-")[0]:  # Decoded from files that have changed since.
                other.unlink()
            elif _is_in_use(other):
                busy.append(other.stat())
            else:
                idle.append((other, other.stat()))
    room = limit - sum(status.st_size for status in busy)
    if size > room:
        raise OSError(f"it takes {size / 1e9:.3g} GB, and --dataset.cache_limit_gb leaves {max(0, room) / 1e9:.3g}")
    # The files are sparse, so the free space does not show what those in use have yet to take.
    needed = max(0, size - (_on_disk(path.stat()) if path.exists() else 0))
    promised = sum(max(0, status.st_size - _on_disk(status)) for status in busy)
    free = shutil.disk_usage(path.parent).free
    most_free = free + sum(_on_disk(status) for _, status in idle)
    if needed and needed + promised > _SHARE_OF_FREE_DISK * most_free:
        raise OSError(f"{(needed + promised) / 1e9:.1f} GB are needed, and {most_free / 1e9:.1f} GB are free")
    room -= sum(status.st_size for _, status in idle)
    for other, status in sorted(idle, key=lambda each: each[1].st_mtime):
        if size <= room and (not needed or needed + promised <= _SHARE_OF_FREE_DISK * free):
            break
        console.say(f"evicting {other} ({status.st_size / 1e9:.2f} GB) from the cache")
        other.unlink(missing_ok=True)
        room, free = room + status.st_size, free + _on_disk(status)


def claim(path: Path, size: int) -> BinaryIO:
    """Open or create the file, and keep it from eviction for as long as it stays open."""
    file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0)
    with suppress(OSError):  # Where there are no locks, eviction still cannot take an open file's contents away.
        fcntl.flock(file, fcntl.LOCK_SH)
    file.truncate(size)  # This also marks it as just used.
    return file


def _is_in_use(path: Path) -> bool:
    try:
        with path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return True
    except OSError:
        return False
    return False


def _on_disk(status: os.stat_result) -> int:
    return status.st_blocks * 512


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
