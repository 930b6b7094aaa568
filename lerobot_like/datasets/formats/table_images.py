"""Images in a parquet table: as encoded bytes, as nested or flat arrays, or as paths to files."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from lerobot_like.datasets.formats.lerobot_meta import is_visual
from lerobot_like.datasets.io import pixels
from lerobot_like.datasets.io.store import Store
from lerobot_like.datasets.io.tables import Table, as_array, element_type
from lerobot_like.errors import InputError, first_line

_IMAGES_PER_READ = 32


class TableImages:
    def __init__(
        self, store: Store, features: dict[str, Any], video_keys: set[str], note: Callable[[str, str], None]
    ) -> None:
        self._store = store
        self._features = features
        self._video_keys = video_keys
        self._note = note
        self._max_values: dict[str, int] = {}
        self.folders: dict[str, str] = {}  # For each camera whose cells are paths, the folder of its files.

    def is_camera(self, table: Table, key: str) -> bool:
        """Decide by the column's contents, whatever the metadata declares."""
        if key not in self._max_values:
            self._max_values[key] = self._infer_max_value(table, key)
        return self._max_values[key] > 0

    def read(self, table: Table, key: str, rows: np.ndarray, episode: int) -> Iterator[np.ndarray]:
        for start in range(0, len(rows), _IMAGES_PER_READ):
            chunk = rows[start : start + _IMAGES_PER_READ]
            try:
                _, depth = element_type(table.schema.field(key).type)
                if depth:
                    yield from pixels.to_uint8(self._read_arrays(table, key, chunk), self._max_values[key])
                else:
                    for cell in table.read([key], chunk)[key]:
                        yield pixels.decode_image(self._read_bytes(_cell_content(cell)))
            except (OSError, KeyError, TypeError, ValueError, SyntaxError) as error:
                raise InputError(
                    f"{self._store.where(table.file)} has an unreadable image for {key} in episode {episode}: "
                    f"{first_line(error)}. Restore it, or leave the episode out with --dataset.exclude_episodes."
                ) from error

    def _infer_max_value(self, table: Table, key: str) -> int:
        """Return the value of white in a column of RGB images, or 0 for any other column."""
        dtype, depth = element_type(table.schema.field(key).type)
        feature = self._features.get(key, {})
        is_declared = is_visual(feature)
        is_image_struct = pa.types.is_struct(dtype) and {"bytes", "path"} & {field.name for field in dtype}
        chunks = np.array_split(np.arange(table.n_rows), max(1, math.ceil(table.n_rows / _IMAGES_PER_READ)))
        with self._store.reading(table.file):
            if not depth and (is_image_struct or (is_declared and not pa.types.is_primitive(dtype))):
                if key in self._video_keys or self._holds_rgb(table, key):
                    return 255
            elif depth == 3 or (depth == 1 and pixels.is_image_shape(tuple(feature.get("shape") or ()))):
                sample = self._read_arrays(table, key, chunks[0][:1])
                is_meant_as_image = is_declared or sample.dtype == np.uint8 or "image" in key
                if is_meant_as_image and pixels.is_image_shape(sample.shape[1:]):
                    return pixels.infer_max_value(self._read_arrays(table, key, rows) for rows in chunks)
        if is_declared and key not in self._video_keys:
            self._note(f"depth {key}", f"{key} in {self._store.name} is empty or not RGB, so it is left out.")
        return 0

    def _holds_rgb(self, table: Table, key: str) -> bool:
        first = _cell_content(table.read([key], np.arange(1))[key][0])
        if isinstance(first, str):
            self.folders[key] = first.partition("/")[0] if "/" in first else ""
        if first is None:
            return any(map(_cell_content, table.read([key])[key]))
        with suppress(OSError, InputError):  # A corrupt image is reported only if this camera is read.
            return not pixels.is_depth_map(self._read_bytes(first))
        return True

    def _read_arrays(self, table: Table, key: str, rows: np.ndarray) -> np.ndarray:
        arrays = as_array(table.read([key], rows)[key])
        return arrays.reshape(len(rows), *self._features[key]["shape"]) if arrays.ndim == 2 else arrays

    def _read_bytes(self, content: Any) -> bytes:
        if not isinstance(content, str):
            return content
        with self._store.open(content) as file:
            return file.read()


def _cell_content(cell: pa.Scalar) -> bytes | str | None:
    """Return a cell's encoded image, or the path of its file."""
    content = cell.as_py()
    if isinstance(content, dict):
        return content.get("bytes") or content.get("path")
    return content
