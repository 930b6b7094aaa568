"""Reading small files with clear errors, and writing so that nobody sees half a file."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lerobot_like.errors import InputError, first_line

PARTIAL_SUFFIX = ".partial"


def cache_home() -> Path:
    """Where decoded frames and automatic recordings live."""
    if chosen := os.environ.get("LEROBOT_LIKE_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "lerobot_like"


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Check the path, or save it as UTF-8.") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {first_line(error)}. Mend or restore it.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
    return content


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """One of our own JSON files, less its `format_version`."""
    content = read_json(path)
    version = content.pop("format_version", None)
    if version not in range(1, newest + 1):
        fix = "It was not written by lerobot_like" if version is None else "Upgrade lerobot_like"
        raise InputError(f"{path} has format_version {version}; this release reads up to {newest}. {fix}.")
    return content


def write_text(path: Path, text: str) -> None:
    """Replace `path` in one step."""
    partial = _partial_name(path)
    partial.write_text(text, encoding="utf-8")
    _flush(partial)
    partial.replace(path)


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
    partial.mkdir(parents=True)
    try:
        yield partial
        for path in (*partial.rglob("*"), partial):
            _flush(path)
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
        _flush(partial.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def whole_entries(folder: Path, pattern: str = "*") -> list[Path]:
    return [path for path in folder.glob(pattern) if path.suffix != PARTIAL_SUFFIX]


def _partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
