import io
import uuid

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lerobot_like.datasets.io import remote_file
from lerobot_like.datasets.io.remote_file import RemoteFile

CONTENT = np.random.default_rng(0).bytes(2**22)
POSITIONS = st.integers(0, 220)


def counted(content):
    """Return a remote file, and the list of the ranges that it requests."""
    requests = []

    def fetch(start, stop):
        requests.append((start, stop))
        return content[start:stop]

    return RemoteFile(uuid.uuid4(), len(content), fetch), requests


@given(st.integers(0, 200), st.lists(st.tuples(st.booleans(), POSITIONS, st.integers(-1, 220)), max_size=8))
def test_any_reads_give_the_files_bytes_from_a_cache_of_bounded_size(size, reads):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"BLOCK_BYTES": 7, "MAX_CACHED_BLOCKS": 6, "MAX_READ_AHEAD": 4, "MAX_PREFETCH": 5}.items():
            patch.setattr(remote_file, f"_{name}", value)
        (remote, requests), local = counted(CONTENT[:size]), io.BytesIO(CONTENT[:size])
        for prefetches, start, length in reads:
            if prefetches:
                remote.prefetch(start, start + length)
            assert remote.seek(start) == local.seek(start)
            assert (remote.read(length), remote.tell()) == (local.read(length), local.tell())
        assert all(0 <= start < stop <= size for start, stop in requests)
        assert not requests or len(remote_file._cached_blocks()) <= 6


def test_small_sequential_reads_take_few_requests_and_repeating_them_takes_none():
    remote, requests = counted(CONTENT)
    for _ in range(2):
        remote.seek(0)
        assert b"".join(iter(lambda: remote.read(2**15), b"")) == CONTENT
        assert len(requests) == 6


def test_a_server_that_ignores_the_range_is_an_error():
    with pytest.raises(OSError, match="gave 4194304 bytes for a range of 131072"):
        RemoteFile(uuid.uuid4(), len(CONTENT), lambda start, stop: CONTENT).read(1)
