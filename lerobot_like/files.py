"""Reading small files with clear errors, and writing so that nobody sees half a file."""

import fcntl
import json
import os
import shutil
import time
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from lerobot_like import pulse
from lerobot_like.errors import InputError, first_line

PARTIAL_SUFFIX = ".partial"
MOST_JSON_BYTES, MOST_VALUES, MOST_DEPTH = 2**25, 2_000_000, 32
_HOST = f"{zlib.crc32(os.uname().nodename.encode()):08x}"
_JUST_MADE_S = 2


def cache_home() -> Path:
    """Where decoded frames and automatic recordings live."""
    if chosen := os.environ.get("LEROBOT_LIKE_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "lerobot_like"


def read_text(path: Path, most_bytes: int = MOST_JSON_BYTES) -> str:
    try:
        with path.open("rb") as file:
            return read_limited(file, str(path), most_bytes)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from error


def read_limited(file: IO[bytes], where: str, most_bytes: int) -> str:
    content = b""
    while len(content) <= most_bytes and (piece := file.read(2**24)):
        content += piece
    if len(content) > most_bytes:
        raise InputError(f"{where} is larger than the {most_bytes >> 20} MiB that such a file may be. Check the path.")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{where} is not UTF-8 text. Check the path, or save it as UTF-8.") from error


def parse_json(text: str, where: str) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} is not valid JSON: {first_line(error)}. Mend or restore it.") from error
    if not isinstance(content, dict):
        raise InputError(f"{where} must hold a JSON object, not a {type(content).__name__}.")
    check_nesting(content, where)
    return content


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(read_text(path), str(path))


def check_nesting(content: Any, where: str, inside: Callable[[Any], Any] = lambda value: value) -> None:
    """Refuse what is absurdly deep or, as YAML's aliases allow in a few lines, absurdly large."""
    level, count = [content], 0
    for _ in range(MOST_DEPTH):
        groups = [group for value in level if isinstance(group := inside(value), dict | list | tuple)]
        if (count := count + sum(map(len, groups))) > MOST_VALUES:
            raise InputError(f"{where} holds more than {MOST_VALUES:,} values. Check that it is the right file.")
        if not (level := [item for group in groups for item in (group.values() if isinstance(group, dict) else group)]):
            return
    raise InputError(f"{where} is nested more than {MOST_DEPTH} deep. Check that it is the right file.")


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """One of our own JSON files, less its `format_version`."""
    content = read_json(path)
    version = content.pop("format_version", None)
    if version not in range(1, newest + 1):
        fix = "It was not written by lerobot_like" if version is None else "Upgrade lerobot_like"
        raise InputError(f"{path} has format_version {version}; this release reads up to {newest}. {fix}.")
    return content


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Yield a hidden name that replaces `path` in one step, flushed to disk, if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = _partial_name(path)
    try:
        yield partial
        flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with whole_file(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def check_can_create(folder: Path, flag: str) -> None:
    """Refuse now a folder that could not be written after the work is done."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir():
        raise InputError(f"cannot write to {folder}: {existing} is not a folder. Choose another {flag}.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(f"cannot write to {folder}: {existing} is read-only. Choose another {flag}.")


@contextmanager
def whole_folder(folder: Path, seal: str | None = None) -> Iterator[Path]:
    """Yield a hidden folder that becomes `folder`, flushed to disk, if the block succeeds.

    Raises FileExistsError, and overwrites nothing, if by then `folder` has content. Where the entries have to
    appear one by one, the one named `seal` comes last.
    """
    folder = folder.resolve()
    # An empty folder that exists may be a mount point or a shell's directory, so it is filled, not replaced.
    partial = _partial_name(folder / "new" if folder.is_dir() else folder)
    _sweep(partial.parent)
    partial.mkdir(parents=True)
    claim = os.open(partial, os.O_RDONLY)
    try:
        with suppress(OSError):  # Where there are no locks, there is no sweeping either.
            fcntl.flock(claim, fcntl.LOCK_SH)
        yield partial
        for path in (*partial.rglob("*"), partial):
            flush(path)
        if partial.parent == folder and not whole_entries(folder):
            for path in sorted(partial.iterdir(), key=lambda path: path.name == seal):
                path.rename(folder / path.name)
        else:
            try:
                partial.rename(folder)
            except OSError as error:
                if whole_entries(folder):
                    raise FileExistsError(folder) from error
                raise
        flush(partial.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        os.close(claim)


def remove_whole(folder: Path) -> None:
    """It loses its name first, so that a kill cannot leave half of it under that."""
    with pulse.patiently():
        shutil.rmtree(folder.rename(_partial_name(folder)), ignore_errors=True)


def whole_entries(folder: Path, pattern: str = "*") -> list[Path]:
    return [path for path in folder.glob(pattern) if path.suffix != PARTIAL_SUFFIX]


def _partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}-{_HOST}{PARTIAL_SUFFIX}")


def _sweep(parent: Path) -> None:
    """Remove what killed processes have left. Only this host's, since a lock may not show on another."""
    for path in parent.glob(f".*-{_HOST}{PARTIAL_SUFFIX}"):
        with suppress(OSError), ExitStack() as stack:
            stack.callback(os.close, descriptor := os.open(path, os.O_RDONLY | os.O_DIRECTORY))
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if time.time() - path.stat().st_mtime > _JUST_MADE_S:
                shutil.rmtree(path)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with pulse.patiently():
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
