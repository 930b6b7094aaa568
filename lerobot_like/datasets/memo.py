"""A small cache for open files and what was read from them."""

import os
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")


class Memo:
    """Keeps the `size` values used last. A worker starts afresh, since processes cannot share a file's cursor."""

    def __init__(self, size: int) -> None:
        self._size, self._pid = size, os.getpid()
        self._values: OrderedDict[Hashable, Any] = OrderedDict()
        self._inherited: list[Any] = []

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return Memo, (self._size,)

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        if self._pid != os.getpid():
            self._inherited.append(self._values)  # Closing them here could disturb the parent, or wait on its threads.
            self._values, self._pid = OrderedDict(), os.getpid()
        if key not in self._values:
            self._values[key] = make()
            if len(self._values) > self._size:
                self._values.popitem(last=False)
        self._values.move_to_end(key)
        return self._values[key]
