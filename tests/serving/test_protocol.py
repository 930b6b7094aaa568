import sys

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra import numpy as arrays

from lerobot_like import InputError
from lerobot_like.serving import protocol
from tests.helpers import run_apart
from tests.serving.servers import openpi

NUMBERS = (
    arrays.boolean_dtypes() | arrays.integer_dtypes() | arrays.unsigned_integer_dtypes() | arrays.floating_dtypes()
)


@settings(max_examples=40)
@given(arrays.arrays(NUMBERS, arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3)))
def test_arrays_cross_to_and_from_openpis_code(array):
    theirs, message = openpi("msgpack_numpy"), {"a": array.T}
    for received in protocol.unpack(theirs.packb(message)), theirs.unpackb(protocol.pack(message)):
        np.testing.assert_array_equal(received["a"], array.T)
        assert (received["a"].shape, received["a"].dtype.name) == (array.T.shape, array.dtype.name)


def test_large_arrays_are_read_in_place_and_what_follows_them_too():
    sent = {"a": np.arange(20_000.0), "b": np.arange(70_000).astype(np.uint8), "prompt": "x" * protocol.MAX_TEXT_BYTES}
    message = openpi("msgpack_numpy").packb(sent)
    received = protocol.unpack(message)
    np.testing.assert_equal(received, sent)
    assert np.shares_memory(received["b"], np.frombuffer(message, np.uint8))
    with pytest.raises(InputError, match=r"a\.data is cut short"):
        protocol.unpack(message[:100_000])


def test_numpys_scalars_and_texts_arrive_as_plain_values():
    sent = {"seed": np.int64(3), "reset": np.True_, "prompt": np.array("säg"), "other": np.array([b"hi"])}
    received = protocol.unpack(openpi("msgpack_numpy").packb(sent))
    assert received == {"seed": 3, "reset": True, "prompt": "säg", "other": "hi"}


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        ({b"__ndarray__": True, b"data": bytes(8), b"dtype": "|O", b"shape": [1]}, "object arrays"),
        ({b"__npgeneric__": True, b"data": 1, b"dtype": "|O"}, "object arrays"),
        ({b"__ndarray__": True, b"data": bytes(8), b"dtype": "<f4", b"shape": [10**9]}, "has 8 bytes"),
        ([[[[[[[0]]]]]]], "nested more than 8"),
        ([0] * protocol.MAX_VALUES, "limit of 16384 values"),
        (msgpack.ExtType(1, b"x"), "extension"),
    ],
)
def test_a_refusal_names_the_key(value, problem):
    with pytest.raises(InputError, match=rf"^images\.top .*{problem}"):
        protocol.unpack(msgpack.packb({"images": {"top": value}}))


def test_an_object_array_is_not_sent():
    with pytest.raises(InputError, match="arrays of numbers"):
        protocol.pack({"a": np.array([object()])})


@pytest.mark.slow
def test_the_decoder_survives_a_short_fuzz_under_its_caps():
    printed = run_apart([sys.executable, "-m", "benchmarks.serving.fuzz", "--messages=3000"]).stdout.split()
    assert int(printed[0]) > 2000 and int(printed[2]) > 50  # Refused, and still valid.
