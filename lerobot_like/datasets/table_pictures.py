"""Pictures that a table holds: encoded, as nested or flat arrays, or by their files' names."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from lerobot_like.datasets import pixels
from lerobot_like.datasets.store import Store
from lerobot_like.datasets.tables import Table, as_array, item_type
from lerobot_like.errors import InputError, first_line

_PICTURES_AT_ONCE = 32


class TablePictures:
    def __init__(
        self, store: Store, declared: dict[str, Any], filmed: set[str], note: Callable[[str, str], None]
    ) -> None:
        self._store, self._declared, self._filmed, self._note = store, declared, filmed, note
        self._whites: dict[str, int] = {}
        self.folders: dict[str, str] = {}  # Of the cameras whose cells name files.

    def is_camera(self, table: Table, key: str) -> bool:
        """By what the column holds, whatever it is declared to be."""
        if key not in self._whites:
            self._whites[key] = self._white_of(table, key)
        return self._whites[key] > 0

    def _white_of(self, table: Table, key: str) -> int:
        """0 for what is no camera."""
        (kind, depth), entry = item_type(table.schema.field(key).type), self._declared.get(key, {})
        is_declared = entry.get("dtype") in ("image", "video")
        is_encoded = pa.types.is_struct(kind) and {"bytes", "path"} & {field.name for field in kind}
        parts = np.array_split(np.arange(table.n_rows), -(-table.n_rows // _PICTURES_AT_ONCE) or 1)
        with self._store.reading(table.file):
            if not depth and (is_encoded or (is_declared and not pa.types.is_primitive(kind))):
                if key in self._filmed or self._holds_colour(table, key):
                    return 255
            elif depth == 3 or (depth == 1 and pixels.is_picture_shape(tuple(entry.get("shape") or ()))):
                sample = self._arrays(table, key, parts[0][:1])
                is_meant = is_declared or sample.dtype == np.uint8 or "image" in key
                if is_meant and pixels.is_picture_shape(sample.shape[1:]):
                    return pixels.full_scale(self._arrays(table, key, rows) for rows in parts)
        if is_declared and key not in self._filmed:
            self._note(f"depth {key}", f"{key} in {self._store.name} is empty or not in colour, so it is left out.")
        return 0

    def _holds_colour(self, table: Table, key: str) -> bool:
        first = _content(table.read([key], np.arange(1))[key][0])
        if isinstance(first, str):
            self.folders[key] = first.partition("/")[0] if "/" in first else ""
        if first is None:
            return any(map(_content, table.read([key])[key]))
        with suppress(OSError, InputError):  # A bad picture is reported if this camera is read.
            return not pixels.is_depth_map(self._encoded(first))
        return True

    def read(self, table: Table, key: str, rows: np.ndarray, episode: int) -> Iterator[np.ndarray]:
        for start in range(0, len(rows), _PICTURES_AT_ONCE):
            some = rows[start : start + _PICTURES_AT_ONCE]
            try:
                if item_type(table.schema.field(key).type)[1]:
                    yield from pixels.as_levels(self._arrays(table, key, some), self._whites[key])
                else:
                    yield from [
                        pixels.decode_picture(self._encoded(_content(cell))) for cell in table.read([key], some)[key]
                    ]
            except (OSError, KeyError, TypeError, ValueError, SyntaxError) as error:
                raise InputError(
                    f"{self._store.where(table.file)} holds no readable picture for {key} in episode {episode}: "
                    f"{first_line(error)}. Restore it, or leave the episode out with --dataset.episodes."
                ) from error

    def _arrays(self, table: Table, key: str, rows: np.ndarray) -> np.ndarray:
        arrays = as_array(table.read([key], rows)[key])
        return arrays.reshape(len(rows), *self._declared[key]["shape"]) if arrays.ndim == 2 else arrays

    def _encoded(self, content: Any) -> bytes:
        if not isinstance(content, str):
            return content
        with self._store.open(content) as file:
            return file.read()


def _content(cell: pa.Scalar) -> bytes | str | None:
    """An encoded picture, or the name of its file."""
    content = cell.as_py()
    return content.get("bytes") or content.get("path") if isinstance(content, dict) else content
