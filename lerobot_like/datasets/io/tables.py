"""Reading a parquet file one row group at a time."""

import functools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lerobot_like.datasets.io import limits
from lerobot_like.datasets.io.lru_cache import LRUCache
from lerobot_like.datasets.io.store import Store

_MAX_CACHED_COLUMN_SETS = 8
_MAX_CACHED_EPISODES = 64
_INDEX_VALUES_PER_ROW = 8  # What indexing a table by episode and frame allocates.


class Table:
    def __init__(self, store: Store, file: str) -> None:
        self._store = store
        self.file = file
        opened = store.open(file)
        group_sizes = []
        with store.reading(file):
            self._parquet = pq.ParquetFile(opened)
            self.schema = self._parquet.schema_arrow
            for index in range(self._parquet.num_row_groups):
                group = self._parquet.metadata.row_group(index)
                n_values = sum(group.column(column).num_values for column in range(group.num_columns))
                limits.check_elements([max(group.num_rows, n_values)], store.where(file))
                group_sizes.append(group.num_rows)
        limits.check_elements([sum(group_sizes), _INDEX_VALUES_PER_ROW], store.where(file))
        self._group_starts = np.cumsum([0, *group_sizes])
        self.n_rows = int(self._group_starts[-1])
        self._last_reads = LRUCache(_MAX_CACHED_COLUMN_SETS)  # For each set of columns, the row groups read last.
        self._episode_rows = LRUCache(_MAX_CACHED_EPISODES)

    def read(self, keys: Sequence[str], rows: np.ndarray | None = None) -> pa.Table:
        """Return the columns `keys` at `rows`, or at all rows."""
        with self._store.reading(self.file):
            if rows is None:
                return self._parquet.read(list(keys), use_threads=False)
            first, last = np.searchsorted(self._group_starts, [rows.min(), rows.max()], side="right") - 1
            groups = range(first, last + 1)
            last_read = self._last_reads.get(tuple(keys), lambda: LRUCache(1))
            table = last_read.get(groups, lambda: self._parquet.read_row_groups(groups, list(keys), use_threads=False))
            rows = rows - self._group_starts[first]
            is_contiguous = (np.diff(rows) == 1).all()
            return table.slice(rows[0], len(rows)) if is_contiguous else table.take(rows)

    def rows_of(self, episode: int | None) -> np.ndarray:
        """Return an episode's rows, or all rows for None, sorted by `frame_index` if that has no duplicates."""
        return self._episode_rows.get(episode, lambda: self._find_rows(episode))

    @functools.cached_property
    def episodes(self) -> frozenset[int]:
        """The values of `episode_index`, or none if there is no such column."""
        if "episode_index" not in self.schema.names:
            return frozenset()
        _, episodes = self._sorted_by_episode
        return frozenset(np.unique(episodes).tolist())

    def _find_rows(self, episode: int | None) -> np.ndarray:
        if episode is None:
            rows = np.arange(self.n_rows)
        else:
            order, episodes = self._sorted_by_episode
            rows = order[np.searchsorted(episodes, episode) : np.searchsorted(episodes, episode, side="right")]
        frames = self._frame_indices
        if frames is not None and len(np.unique(frames[rows])) == len(rows):
            return rows[frames[rows].argsort()]
        return rows

    @functools.cached_property
    def _sorted_by_episode(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows in order of `episode_index`, and the `episode_index` of each."""
        episodes = self._read_integers("episode_index")
        order = episodes.argsort(kind="stable")
        return order, episodes[order]

    @functools.cached_property
    def _frame_indices(self) -> np.ndarray | None:
        return self._read_integers("frame_index") if "frame_index" in self.schema.names else None

    def _read_integers(self, key: str) -> np.ndarray:
        column = self.read([key])[key]
        with self._store.reading(self.file):
            return as_array(column).reshape(self.n_rows).astype(np.int64)


def element_type(data_type: pa.DataType) -> tuple[pa.DataType, int]:
    """Return the type inside any nested lists, and the depth of the nesting."""
    data_type = getattr(data_type, "storage_type", data_type)
    depth = 0
    while hasattr(data_type, "value_field"):
        data_type = data_type.value_type
        depth += 1
    return data_type, depth


def as_array(column: pa.ChunkedArray) -> np.ndarray:
    """Convert a column to numpy. Nested lists become axes, and nulls become NaN. Raise ValueError if it is ragged."""
    values = column.combine_chunks()
    shape = [len(column)]
    if isinstance(values, pa.ExtensionArray):
        values = values.storage
    while hasattr(values, "value_lengths"):
        widths = values.value_lengths().unique().to_pylist()
        if len(widths) != 1 or widths[0] is None:
            raise ValueError("its rows differ in size, or are empty")
        values = values.flatten()
        shape.append(widths[0])
    array = values.to_numpy(zero_copy_only=False).reshape(shape)
    return array.astype(np.float64) if array.dtype == object else array
