"""LeRobot's path templates, matched against the files that exist."""

import re
from collections.abc import Iterable
from typing import NamedTuple

# Placeholder -> the field of FileId. Some datasets use the other version's names, so both are accepted.
_FIELDS = {
    "video_key": "video_key",
    "chunk_index": "chunk_index",
    "episode_chunk": "chunk_index",
    "file_index": "file_index",
    "episode_index": "file_index",
}
_PLACEHOLDER = re.compile(r"\{(\w+)(?::0?(\d?)d?)?\}")  # Its groups are the name and the width.


class FileId(NamedTuple):
    video_key: str  # Empty for a table.
    chunk_index: int
    file_index: int


def placeholders(template: str) -> set[str]:
    return {match[1] for match in _PLACEHOLDER.finditer(template)}


def find(template: str, files: Iterable[str]) -> dict[FileId, str]:
    """Return the files that match `template`. One with an unknown placeholder matches none."""
    if not placeholders(template) <= _FIELDS.keys():
        return {}
    pattern = _to_regex(template)
    found = {}
    for file in files:
        if match := pattern.fullmatch(file):
            fields = match.groupdict()
            chunk_index = int(fields.get("chunk_index", 0))
            file_index = int(fields.get("file_index", 0))
            found[FileId(fields.get("video_key", ""), chunk_index, file_index)] = file
    return found


def fill(template: str, file_id: FileId) -> str:
    """Format `template`, leaving unknown placeholders as they are. `str.format` is unsafe on untrusted text."""

    def substitute(match: re.Match[str]) -> str:
        name, width = match.groups()
        text = str(getattr(file_id, _FIELDS[name])) if name in _FIELDS else match[0]
        return text.zfill(int(width or 0))

    return _PLACEHOLDER.sub(substitute, template)


def _to_regex(template: str) -> re.Pattern[str]:
    pattern = ""
    end = 0
    seen = set()
    for match in _PLACEHOLDER.finditer(template):
        pattern += re.escape(template[end : match.start()])
        field = _FIELDS[match[1]]
        value = "[^/]+" if field == "video_key" else "[0-9]+"
        pattern += f"(?P={field})" if field in seen else f"(?P<{field}>{value})"
        seen.add(field)
        end = match.end()
    return re.compile(pattern + re.escape(template[end:]))
