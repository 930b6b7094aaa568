"""A fork-safe LRU cache for open files and what was read from them."""

import os
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")


class LRUCache:
    """Keeps the `size` most recently used values.

    It is empty after a fork or pickling, because processes cannot share a file's offset.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._pid = os.getpid()
        self._values: OrderedDict[Hashable, Any] = OrderedDict()
        self._inherited: list[Any] = []

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return LRUCache, (self._size,)

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return the value for `key`, calling `make` on a miss."""
        if self._pid != os.getpid():
            # Keep the parent's values alive. Closing them here could disturb the parent, or wait on its threads.
            self._inherited.append(self._values)
            self._values = OrderedDict()
            self._pid = os.getpid()
        if key not in self._values:
            self._values[key] = make()
            if len(self._values) > self._size:
                self._values.popitem(last=False)
        self._values.move_to_end(key)
        return self._values[key]
