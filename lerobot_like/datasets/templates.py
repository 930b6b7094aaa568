"""LeRobot's path templates, matched against the files that are really there."""

import re
from collections.abc import Iterable

# Either version's names mean the same here.
_ROLES = {
    **dict.fromkeys(("episode_chunk", "chunk_index"), "chunk"),
    **dict.fromkeys(("episode_index", "file_index"), "file"),
    "video_key": "key",
}
_PLACEHOLDER = re.compile(r"\{(\w+)(?::0?(\d?)d?)?\}")

Place = tuple[str, int, int]  # A camera's key, or "" for a table; the chunk; the file.


def placeholders(template: str) -> set[str]:
    return {match[1] for match in _PLACEHOLDER.finditer(template)}


def find(template: str, files: Iterable[str]) -> dict[Place, str]:
    """The files that fit. A template with an unknown placeholder fits none."""
    pattern, roles = "", set()
    parts = _PLACEHOLDER.split(template)
    for text, name in zip(parts[::3], [*parts[1::3], None], strict=True):
        pattern += re.escape(text)
        if name is not None:
            role = _ROLES.get(name, "unknown")
            pattern += f"(?P={role})" if role in roles else f"(?P<{role}>{'[^/]+' if role == 'key' else '[0-9]+'})"
            roles.add(role)
    if "unknown" in roles:
        return {}
    compiled = re.compile(pattern)
    matches = [(match.groupdict(), file) for file in files if (match := compiled.fullmatch(file))]
    return {(each.get("key", ""), int(each.get("chunk", 0)), int(each.get("file", 0))): file for each, file in matches}


def fill(template: str, place: Place) -> str:
    values = dict(zip(("key", "chunk", "file"), map(str, place), strict=True))
    return _PLACEHOLDER.sub(lambda m: values.get(_ROLES.get(m[1], ""), m[0]).zfill(int(m[2] or 0)), template)
