"""A manifest of a folder's files and their SHA-256 digests, used to detect corrupt or missing files."""

import hashlib
from pathlib import Path

from lerobot_like.errors import InputError
from lerobot_like.utils import files

FILE = "checksums.json"
_FORMAT_VERSION = 1


def write(folder: Path) -> None:
    """Write the manifest of every file under `folder`."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    digests = {path.relative_to(folder).as_posix(): _sha256(path) for path in paths}
    files.write_json(folder / FILE, {"format_version": _FORMAT_VERSION, "sha256": digests})


def damage(folder: Path, only: str | None = None) -> str | None:
    """Describe the first file that fails verification, or return None if all pass or there is no manifest.

    With `only`, verify just the file of that relative name.
    """
    manifest = folder / FILE
    if not manifest.exists():
        return None
    try:
        digests = files.read_versioned(manifest, _FORMAT_VERSION).get("sha256")
    except InputError as error:
        return str(error).split(". ")[0]  # Only the cause: the caller adds its own advice.
    if not isinstance(digests, dict) or not digests:
        return f"{manifest} lists no files"
    for name, digest in digests.items():
        if only is not None and name != only:
            continue
        if Path(name).is_absolute() or ".." in Path(name).parts:
            return f"{manifest} names {name}, which is outside its folder"
        path = folder / name
        try:
            if not path.is_file():
                return f"{path} is missing"
            if _sha256(path) != digest:
                return f"{path} does not match its checksum"
        except OSError as error:
            return f"{path} cannot be read ({error.strerror})"
    return None


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
