"""One parquet file, read a row group at a time."""

import functools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lerobot_like.datasets import limits
from lerobot_like.datasets.memo import Memo
from lerobot_like.datasets.store import Store

_COLUMN_SETS_KEPT, _EPISODES_KEPT = 8, 64
_NUMBERS_PER_ROW = 8  # That it takes to index a table.


class Table:
    def __init__(self, store: Store, file: str) -> None:
        self._store, self.file = store, file
        opened = store.open(file)
        with store.reading(file):
            self._parquet = pq.ParquetFile(opened)
            self.schema = self._parquet.schema_arrow
            sizes = [self._parquet.metadata.row_group(n).num_rows for n in range(self._parquet.num_row_groups)]
            for group in map(self._parquet.metadata.row_group, range(len(sizes))):
                counts = [group.column(n).num_values for n in range(group.num_columns)]
                limits.check_numbers([max(group.num_rows, sum(counts))], store.where(file))
        limits.check_numbers([sum(sizes), _NUMBERS_PER_ROW], store.where(file))
        self._group_starts = np.cumsum([0, *sizes])
        self.n_rows = int(self._group_starts[-1])
        self._latest, self._episode_rows = Memo(_COLUMN_SETS_KEPT), Memo(_EPISODES_KEPT)

    def read(self, keys: Sequence[str], rows: np.ndarray | None = None) -> pa.Table:
        with self._store.reading(self.file):
            if rows is None:
                return self._parquet.read(list(keys), use_threads=False)
            first, last = np.searchsorted(self._group_starts, [rows.min(), rows.max()], side="right") - 1
            groups = range(first, last + 1)
            latest = self._latest.get(tuple(keys), lambda: Memo(1))
            table = latest.get(groups, lambda: self._parquet.read_row_groups(groups, list(keys), use_threads=False))
            rows = rows - self._group_starts[first]
            return table.slice(rows[0], len(rows)) if (np.diff(rows) == 1).all() else table.take(rows)

    def rows_of(self, episode: int | None) -> np.ndarray:
        """In the order of their `frame_index`. With None, all rows."""
        return self._episode_rows.get(episode, lambda: self._find_rows(episode))

    def _find_rows(self, episode: int | None) -> np.ndarray:
        if episode is None:
            rows = np.arange(self.n_rows)
        else:
            order, episodes = self._by_episode
            rows = order[np.searchsorted(episodes, episode) : np.searchsorted(episodes, episode, side="right")]
        frames = self._frame_indices
        if frames is not None and len(np.unique(frames[rows])) == len(rows):
            return rows[frames[rows].argsort()]
        return rows

    @functools.cached_property
    def n_episodes(self) -> int:
        return len(np.unique(self._by_episode[1])) if "episode_index" in self.schema.names else 1

    @functools.cached_property
    def _by_episode(self) -> tuple[np.ndarray, np.ndarray]:
        episodes = self._whole_numbers("episode_index")
        order = episodes.argsort(kind="stable")
        return order, episodes[order]

    @functools.cached_property
    def _frame_indices(self) -> np.ndarray | None:
        return self._whole_numbers("frame_index") if "frame_index" in self.schema.names else None

    def _whole_numbers(self, key: str) -> np.ndarray:
        column = self.read([key])[key]
        with self._store.reading(self.file):
            return as_array(column).reshape(self.n_rows).astype(np.int64)


def item_type(kind: pa.DataType) -> tuple[pa.DataType, int]:
    """What lies inside any nested lists, and their depth."""
    kind, depth = getattr(kind, "storage_type", kind), 0
    while hasattr(kind, "value_field"):
        kind, depth = kind.value_type, depth + 1
    return kind, depth


def as_array(column: pa.ChunkedArray) -> np.ndarray:
    """Nested lists become axes, and a null number NaN. Raises ValueError if the rows differ in size."""
    values, shape = column.combine_chunks(), [len(column)]
    if isinstance(values, pa.ExtensionArray):
        values = values.storage
    while hasattr(values, "value_lengths"):
        widths = values.value_lengths().unique().to_pylist()
        if len(widths) != 1 or widths[0] is None:
            raise ValueError("its rows differ in size, or are empty")
        values, shape = values.flatten(), [*shape, widths[0]]
    array = values.to_numpy(zero_copy_only=False).reshape(shape)
    return array.astype(np.float64) if array.dtype == object else array
