"""A folder's list of its own files, by which a damaged or missing one is found."""

import hashlib
from pathlib import Path

from lerobot_like import files
from lerobot_like.errors import InputError

FILE = "checksums.json"
_FORMAT_VERSION = 1


def write(folder: Path) -> None:
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    listed = {path.relative_to(folder).as_posix(): _digest(path) for path in paths}
    files.write_json(folder / FILE, {"format_version": _FORMAT_VERSION, "sha256": listed})


def damage(folder: Path, only: str | None = None) -> str | None:
    """What is wrong with the listed files, or with the one named `only`. A folder with no list has none."""
    if not (folder / FILE).exists():
        return None
    try:
        listed = files.read_versioned(folder / FILE, _FORMAT_VERSION).get("sha256")
    except InputError as error:
        return str(error).split(". ")[0]
    if not isinstance(listed, dict) or not listed:
        return f"{folder / FILE} lists no files"
    for name in [name for name in listed if only in (None, name)]:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            return f"{folder / FILE} names {name}, which is outside its folder"
        try:
            if not (folder / name).is_file():
                return f"{folder / name} is missing"
            if _digest(folder / name) != listed[name]:
                return f"{folder / name} does not match its checksum"
        except OSError as error:
            return f"{folder / name} cannot be read ({error.strerror})"
    return None


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
