"""openpi's wire format: a msgpack map, in which a NumPy array is a map of its bytes, dtype and shape.

The other side may be anyone, so decoding builds only plain values and arrays of numbers, and only so many of them.
"""

import io
import math
import os
import re
from collections.abc import Mapping
from typing import Any

import msgpack
import numpy as np

from lerobot_like.errors import InputError, first_line
from lerobot_like.features import TASK, TASK_EMBEDDING

SERVER_NAME = "lerobot_like"  # In the metadata, it says that the server takes more than openpi's does.
FORMAT_VERSION = 1
KEY_VARIABLE = "LEROBOT_LIKE_API_KEY"
SERVER_ERROR = "server error: "  # The start of an error that is not the request's fault.

PROMPT = "prompt"
TASK_KEYS = (PROMPT, TASK, TASK_EMBEDDING)  # openpi's name for the task, and Python's two.
SEED = "seed"
RESET = "reset"
COMMITTED_ACTIONS = "committed_actions"
PLANNED_ACTIONS = "planned_actions"
PREVIOUS_ACTION = "previous_action"

MAX_DEPTH = 8  # Of maps and lists, and of an array's axes.
MAX_VALUES = 16_384  # In one message. An array's data is one value.
MAX_TEXT_BYTES = 65_536
MAX_KEY_LENGTH = 256

_MAP_HEADERS = {*range(0x80, 0x90), 0xDE, 0xDF}
_LIST_HEADERS = {*range(0x90, 0xA0), 0xDC, 0xDD}
_LONG_BYTES_HEADER = 0xC6  # Four bytes of length follow.
_READ_SIZE = 4096
_NUMBER_DTYPE = re.compile(r"[<>|=]?(b1|[iu][1248]|f[248])")
_TEXT_DTYPE = re.compile(r"(<U|\|S)[0-9]{1,9}")
_MAX_QUOTED = 100


def pack(message: Mapping[str, Any]) -> bytes:
    return msgpack.packb(message, default=_encode_array)


def unpack(message: bytes | str) -> dict[str, Any]:
    """Return a message's map, with text as keys and read-only arrays, or raise an InputError that names the key."""
    if isinstance(message, str):
        raise InputError("the message is text. Send a binary frame that holds a msgpack map.")
    if not message or message[0] not in _MAP_HEADERS:
        raise InputError("the message is not a msgpack map. Send one, as openpi's client does.")
    reader = _Reader(message)
    values = reader.read(())
    if not isinstance(values, dict):
        raise InputError("the message is a bare array. Send a map from keys to arrays.")
    if reader.position != len(message):
        raise InputError("the message goes on after its map. Send one map in each message.")
    return values


def flattened(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Join the keys of nested maps with dots: many of openpi's robots send {"images": {"top": ...}}."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def api_key(given: str | None = None) -> str | None:
    """Return the key that is `given`, or else the one in the environment, if any."""
    key = (os.environ.get(KEY_VARIABLE, "") if given is None else given).strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"the API key ({KEY_VARIABLE}) travels in an HTTP header. Use only printable ASCII in it.")
    return key or None


def quoted(text: object, limit: int = _MAX_QUOTED) -> str:
    """Return what the other side sent as one short line, which is safe to show in a terminal."""
    text = str(text)
    return repr(text[:limit])[1:-1] + ("..." if len(text) > limit else "")


class _Reader:
    """Walks the maps and lists itself. msgpack limits each one's length, but not their total, and names no key."""

    def __init__(self, message: bytes) -> None:
        self._message = message
        self._n_values = 0
        self._go_to(0)

    @property
    def position(self) -> int:
        return self._start + self._unpacker.tell()

    def read(self, path: tuple[str | None, ...]) -> Any:
        """`path` has the key of each map around the value, and None for each list."""
        try:
            header = self._message[self.position]
            if header == _LONG_BYTES_HEADER:
                return self._view_bytes()
            if header in _LIST_HEADERS:
                return [self.read((*path, None)) for _ in self._admit(self._unpacker.read_array_header(), path)]
            if header in _MAP_HEADERS:
                return self._read_map(path)
            value = self._unpacker.unpack()
        except (IndexError, msgpack.OutOfData):
            raise _refusal(path, "is cut short") from None
        except (ValueError, OverflowError, msgpack.UnpackException) as error:
            raise _refusal(path, f"is not valid msgpack, or too long: {quoted(first_line(error))}") from None
        if isinstance(value, msgpack.ExtType | msgpack.Timestamp):
            raise _refusal(path, "is a msgpack extension type. Send numbers, text and arrays")
        return value

    def _go_to(self, start: int) -> None:
        stream = io.BytesIO(self._message)
        self._start = stream.seek(start)
        limits = {"max_buffer_size": 2 * MAX_TEXT_BYTES, "max_str_len": MAX_TEXT_BYTES}
        self._unpacker = msgpack.Unpacker(stream, read_size=_READ_SIZE, **limits)

    def _view_bytes(self) -> memoryview:
        """msgpack would copy an image twice."""
        start = self.position + 5
        end = start + int.from_bytes(self._message[start - 4 : start])
        if end > len(self._message):
            raise msgpack.OutOfData
        self._go_to(end)
        return memoryview(self._message)[start:end]

    def _read_map(self, path: tuple[str | None, ...]) -> Any:
        values = {}
        for _ in self._admit(self._unpacker.read_map_header(), path):
            key = self.read((*path, None))
            if not isinstance(key, str | bytes) or len(key) > MAX_KEY_LENGTH:
                raise _refusal(path, f"has a key that is not a text of at most {MAX_KEY_LENGTH} characters")
            key = key.decode() if isinstance(key, bytes) else key
            values[key] = self.read((*path, key))
        if "__ndarray__" in values:
            return _decode_array(values, path)
        if "__npgeneric__" in values:  # A NumPy scalar, whose data is a plain value already.
            _check_dtype(values.get("dtype"), path)
            return values.get("data")
        return values

    def _admit(self, n_items: int, path: tuple[str | None, ...]) -> range:
        self._n_values += n_items
        if len(path) >= MAX_DEPTH:
            raise _refusal(path, f"is nested more than {MAX_DEPTH} deep")
        if self._n_values > MAX_VALUES:
            raise _refusal(path, f"passes the limit of {MAX_VALUES} values in a message. Send arrays, not lists")
        return range(n_items)


def _decode_array(values: dict[str, Any], path: tuple[str | None, ...]) -> np.ndarray | str:
    data, shape, dtype = values.get("data"), values.get("shape"), _check_dtype(values.get("dtype"), path)
    if not isinstance(data, bytes | memoryview):
        raise _refusal(path, "is an array whose data is not bytes")
    if not (isinstance(shape, list) and len(shape) <= MAX_DEPTH and all(type(n) is int and n >= 0 for n in shape)):
        raise _refusal(path, f"is an array whose shape is not a list of at most {MAX_DEPTH} sizes")
    if math.prod(shape) * dtype.itemsize != len(data):
        raise _refusal(path, f"has {len(data)} bytes, which is not an array of {dtype} with shape {tuple(shape)}")
    if dtype.kind not in "US":
        return np.frombuffer(data, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)
    if math.prod(shape) != 1 or len(data) > MAX_TEXT_BYTES:
        raise _refusal(path, f"must hold one text of at most {MAX_TEXT_BYTES} bytes")
    return bytes(data).decode("utf-32-le" if dtype.kind == "U" else "utf-8").rstrip("\0")


def _check_dtype(name: Any, path: tuple[str | None, ...]) -> np.dtype:
    is_text = isinstance(name, str) and _TEXT_DTYPE.fullmatch(name) and int(name[2:]) <= MAX_TEXT_BYTES
    if not (is_text or (isinstance(name, str) and _NUMBER_DTYPE.fullmatch(name))):
        found = f"the dtype {quoted(name)}" if isinstance(name, str) else "no dtype"
        raise _refusal(path, f"has {found}. Send numbers, such as <f4 or |u1; object arrays are never read")
    return np.dtype(name)


def _refusal(path: tuple[str | None, ...], problem: str) -> InputError:
    return InputError(f"{'.'.join(quoted(key) for key in path if key is not None) or 'the message'} {problem}.")


def _encode_array(value: Any) -> Any:
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        return value.item()
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
        raise InputError(f"a message holds numbers, text and arrays of numbers, but not {quoted(repr(value))}.")
    data = np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
    return {b"__ndarray__": True, b"data": data, b"dtype": value.dtype.str, b"shape": value.shape}
