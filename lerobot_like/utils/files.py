"""Size-limited reads with clear errors, and atomic writes of files and folders."""

import fcntl
import json
import os
import shutil
import time
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from lerobot_like.errors import InputError, first_line
from lerobot_like.utils import heartbeat

PARTIAL_SUFFIX = ".partial"
MAX_JSON_BYTES = 2**25
MAX_VALUES = 2_000_000
MAX_DEPTH = 32

_READ_CHUNK_BYTES = 2**24
_HOST_ID = f"{zlib.crc32(os.uname().nodename.encode()):08x}"
_LOCK_GRACE_S = 2  # A partial folder that is newer than this may not have been locked by its writer yet.


def cache_home() -> Path:
    """Return the folder that holds decoded frames and automatic recordings."""
    if override := os.environ.get("LEROBOT_LIKE_CACHE"):
        return Path(override).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "lerobot_like"


def read_text(path: Path, max_bytes: int = MAX_JSON_BYTES) -> str:
    try:
        with path.open("rb") as file:
            return read_limited(file, str(path), max_bytes)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from error


def read_limited(file: IO[bytes], source: str, max_bytes: int) -> str:
    """Return the file's UTF-8 text, and stop reading once it exceeds `max_bytes`. Errors call it `source`."""
    content = b""
    while len(content) <= max_bytes and (chunk := file.read(_READ_CHUNK_BYTES)):
        content += chunk
    if len(content) > max_bytes:
        raise InputError(f"{source} is larger than the {max_bytes >> 20} MiB limit for such a file. Check the path.")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{source} is not UTF-8 text, at line {line}. Check the path, or save it as UTF-8.") from error


def parse_json(text: str, source: str, parse_float: Callable[[str], Any] | None = None) -> dict[str, Any]:
    try:
        content = json.loads(text, parse_float=parse_float)
    except (ValueError, RecursionError) as error:
        reason = first_line(error)
        if isinstance(error, json.JSONDecodeError) and "\n" not in text:  # It may be any line of a .jsonl file.
            reason = f"{error.msg}: column {error.colno}"
        raise InputError(f"{source} is not valid JSON: {reason}. Fix or restore it.") from error
    if not isinstance(content, dict):
        raise InputError(f"{source} must hold a JSON object, not a {type(content).__name__}.")
    check_nesting(content, source)
    return content


def starts_with(path: Path, prefix: str) -> bool:
    """Return whether `path` is a file that begins with `prefix`, without reading the rest."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(expected := prefix.encode())) == expected


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(read_text(path), str(path))


def check_nesting(content: Any, source: str, unwrap: Callable[[Any], Any] = lambda value: value) -> None:
    """Reject content that is nested too deep or has too many values, which a few YAML aliases can cause.

    `unwrap` maps a node to the container of its children, if the node is not that container itself.
    """
    level = [content]
    n_values = 0
    for _ in range(MAX_DEPTH):
        containers = [value for value in map(unwrap, level) if isinstance(value, dict | list | tuple)]
        n_values += sum(map(len, containers))
        if n_values > MAX_VALUES:
            raise InputError(f"{source} holds more than {MAX_VALUES:,} values. Check that it is the right file.")
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
        if not level:
            return
    raise InputError(f"{source} is nested more than {MAX_DEPTH} deep. Check that it is the right file.")


def read_versioned(path: Path, max_version: int) -> dict[str, Any]:
    """Read a JSON file that this package wrote, and return it without its `format_version`."""
    return without_version(read_json(path), str(path), max_version)


def without_version(content: dict[str, Any], source: str, max_version: int) -> dict[str, Any]:
    version = content.pop("format_version", None)
    if version not in range(1, max_version + 1):
        advice = "It was not written by lerobot_like" if version is None else "Upgrade lerobot_like"
        raise InputError(f"{source} has format_version {version}; this release reads up to {max_version}. {advice}.")
    return content


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path. If the block succeeds, flush that file to disk and rename it over `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = _partial_path(path)
    try:
        yield partial
        flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def check_can_create(folder: Path, flag: str) -> None:
    """Raise InputError if `folder` cannot be written, so that a command fails before its work and not after."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir():
        raise InputError(f"cannot write to {folder}: {existing} is not a folder. Choose another {flag}.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(f"cannot write to {folder}: {existing} is read-only. Choose another {flag}.")


@contextmanager
def atomic_folder(folder: Path, seal: str | None = None) -> Iterator[Path]:
    """Yield a temporary folder. If the block succeeds, flush it to disk and rename it to `folder`.

    If `folder` has content by then, raise FileExistsError and overwrite nothing. An existing empty folder may be a
    mount point or a shell's working directory, so it is filled entry by entry instead of being replaced. The entry
    named `seal` is then moved last, so its presence shows that the folder is complete.
    """
    folder = folder.resolve()
    fill_in_place = folder.is_dir()
    partial = _partial_path(folder / "new" if fill_in_place else folder)
    _remove_stale_partials(partial.parent)
    partial.mkdir(parents=True)
    lock = os.open(partial, os.O_RDONLY)
    try:
        with suppress(OSError):  # On a file system without locks, no other process can lock and remove it either.
            fcntl.flock(lock, fcntl.LOCK_SH)
        yield partial
        for path in (*partial.rglob("*"), partial):
            flush(path)
        if fill_in_place and not finished_entries(folder):
            for path in sorted(partial.iterdir(), key=lambda path: path.name == seal):
                path.rename(folder / path.name)
        else:
            try:
                partial.rename(folder)
            except OSError as error:
                if finished_entries(folder):
                    raise FileExistsError(folder) from error
                raise
        flush(partial.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        os.close(lock)


def remove_atomically(folder: Path) -> None:
    """Rename the folder and then delete it, so that a kill cannot leave part of it under its real name."""
    with heartbeat.keep_alive():
        shutil.rmtree(folder.rename(_partial_path(folder)), ignore_errors=True)


def finished_entries(folder: Path, pattern: str = "*") -> list[Path]:
    """Return the entries that match `pattern`, without the temporary ones of atomic writes."""
    return [path for path in folder.glob(pattern) if path.suffix != PARTIAL_SUFFIX]


def flush(path: Path) -> None:
    """Call fsync on a file or a folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with heartbeat.keep_alive():
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}-{_HOST_ID}{PARTIAL_SUFFIX}")


def _remove_stale_partials(parent: Path) -> None:
    """Delete the temporary folders of killed processes. Skip those of other hosts, whose locks may not show here."""
    for path in parent.glob(f".*-{_HOST_ID}{PARTIAL_SUFFIX}"):
        with suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Fails while its writer is alive.
                if time.time() - path.stat().st_mtime > _LOCK_GRACE_S:
                    shutil.rmtree(path)
            finally:
                os.close(descriptor)
