"""Messages between a rank and its worker processes, over a socket. Imports no torch."""

import pickle
import socket
import traceback
from typing import Any, NamedTuple

from lerobot_like import errors

_SIZE_BYTES = 8


class Status(NamedTuple):
    """A simulator worker's regular sign of life."""

    stall: str  # Where it is stuck, if it is.


def send(connection: socket.socket, message: object) -> None:
    send_pickled(connection, pickle.dumps(message))


def send_pickled(connection: socket.socket, pickled: bytes) -> None:
    connection.sendall(len(pickled).to_bytes(_SIZE_BYTES) + pickled)


def receive(connection: socket.socket) -> Any:
    return pickle.loads(receive_pickled(connection))


def receive_pickled(connection: socket.socket) -> memoryview:
    size = int.from_bytes(fill(connection, memoryview(bytearray(_SIZE_BYTES))))
    return fill(connection, memoryview(bytearray(size)))


def fill(connection: socket.socket, memory: memoryview) -> memoryview:
    """Read until `memory` is full. Raise EOFError if the other end closes first."""
    rest = memory
    while rest:
        if not (n_bytes := connection.recv_into(rest, 0, socket.MSG_WAITALL)):  # One call, so one wait for the GIL.
            raise EOFError
        rest = rest[n_bytes:]
    return memory


def picklable(error: Exception, worker: str) -> Exception:
    """Return a copy of `error` with its traceback as a note, since a traceback cannot be pickled."""
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note(f"In a {worker}:\n" + "".join(traceback.format_exception(error)))
    vars(copy)[errors.ORIGIN] = errors.origin(error)
    return copy
