"""A remote file as a seekable one, read by range requests through a cache in memory.

A stream comes back to each of a few dozen episodes many times, for a few frames. With the cache, that takes about one
request for each episode, and not one for each visit.
"""

import io
import os
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

from lerobot_like.datasets.io.lru_cache import LRUCache

_BLOCK_BYTES = 2**16
_MAX_CACHED_BLOCKS = 2**12  # 256 MiB for each process.
_MIN_READ_AHEAD, _MAX_READ_AHEAD = 2, 2**7  # In blocks. It doubles while the reads are sequential.
_MAX_PREFETCH = 2**9
_BLOCKS = LRUCache(1)  # Holds one dict, so that a forked worker starts with none of its parent's blocks.


class RemoteFile(io.RawIOBase):
    """`fetch(start, stop)` returns those bytes. `key` names this version of this file."""

    def __init__(self, key: Hashable, size: int, fetch: Callable[[int, int], bytes]) -> None:
        self._key, self._size, self._fetch = key, size, fetch
        self._n_blocks = -(-size // _BLOCK_BYTES)
        self._position = 0
        self._read_ahead = _MIN_READ_AHEAD
        self._fetched_up_to = -1

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        if position < 0:
            raise OSError("it points before its own start")
        self._position = position
        return position

    def readall(self) -> bytes:
        return self.read(max(0, self._size - self._position)) or b""

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        start, stop = self._position, min(self._size, self._position + len(target))
        while self._position < stop:
            index, offset = divmod(self._position, _BLOCK_BYTES)
            piece = self._block(index, -(-stop // _BLOCK_BYTES))[offset : offset + stop - self._position]
            target[self._position - start : self._position - start + len(piece)] = piece
            self._position += len(piece)
        return self._position - start

    def prefetch(self, start: int, stop: int) -> None:
        """Get the bytes that are about to be read in one request, unless they are cached."""
        first = max(0, start) // _BLOCK_BYTES
        self._load(range(first, min(-(-stop // _BLOCK_BYTES), first + _MAX_PREFETCH)))

    def _block(self, index: int, end_of_read: int) -> bytes:
        blocks = _cached_blocks()
        if (self._key, index) not in blocks:
            is_sequential = index == self._fetched_up_to
            self._read_ahead = min(2 * self._read_ahead, _MAX_READ_AHEAD) if is_sequential else _MIN_READ_AHEAD
            self._load(range(index, max(index + self._read_ahead, min(end_of_read, index + _MAX_PREFETCH))))
        blocks.move_to_end((self._key, index))
        return blocks[self._key, index]

    def _load(self, indices: range) -> None:
        """Fetch from the first missing block to the last. A few cached ones in between cost less than a request."""
        blocks = _cached_blocks()
        missing = [index for index in indices if index < self._n_blocks and (self._key, index) not in blocks]
        if not missing:
            return
        self._fetched_up_to = missing[-1] + 1
        start, stop = missing[0] * _BLOCK_BYTES, min(self._size, self._fetched_up_to * _BLOCK_BYTES)
        content = self._fetch(start, stop)
        if len(content) != stop - start:
            raise OSError(f"its server gave {len(content)} bytes for a range of {stop - start}")
        for index, offset in enumerate(range(0, len(content), _BLOCK_BYTES), missing[0]):
            blocks[self._key, index] = content[offset : offset + _BLOCK_BYTES]
        while len(blocks) > _MAX_CACHED_BLOCKS:
            blocks.popitem(last=False)


def _cached_blocks() -> OrderedDict[tuple[Hashable, int], bytes]:
    return _BLOCKS.get("", OrderedDict)
