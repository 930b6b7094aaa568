"""One connection to any server that speaks openpi's protocol. It needs only NumPy, msgpack and websockets."""

import socket
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple, Self

import numpy as np
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.protocol import State
from websockets.sync.client import connect
from websockets.uri import parse_uri

from lerobot_like.errors import InputError, RunError, first_line
from lerobot_like.serving import protocol

_CONNECT_TIMEOUT_S = 10.0
_CLOSE_TIMEOUT_S = 1.0
_MAX_REPLY_BYTES = 2**27
_MAX_ERROR_LENGTH = 1000


class ServerGone(RunError):
    """The server cannot be reached, has closed the connection, or has stopped answering."""


class Reply(NamedTuple):
    actions: np.ndarray  # (steps, dimensions), float32 and finite.
    is_limited: bool  # Whether the server's action limits changed them.


class Connection:
    """Requests are answered in turn, so use it from one thread at a time. Any thread may close it."""

    def __init__(self, url: str, api_key: str | None, timeout_s: float) -> None:
        self.url, self._timeout_s = checked_url(url), timeout_s
        self._deadline: float | None = None  # While an answer is awaited.
        self._has_timed_out, self._is_closed = False, threading.Event()
        self._cleanup = ExitStack()
        key = protocol.api_key(api_key)
        try:
            opening = connect(
                self.url,
                additional_headers={"Authorization": f"Api-Key {key}"} if key else None,
                compression=None,
                proxy=None,  # A proxy that is set for the web must not see the cameras or the key.
                open_timeout=min(timeout_s, _CONNECT_TIMEOUT_S),
                close_timeout=_CLOSE_TIMEOUT_S,
                ping_interval=None,  # openpi's server answers no ping while it computes.
                max_size=_MAX_REPLY_BYTES,
            )
            self._socket = self._cleanup.enter_context(opening)
        except InvalidStatus as error:
            raise self._refusal(error) from None
        except (OSError, EOFError, WebSocketException) as error:
            raise ServerGone(
                f"no policy server answers at {self.url}: {first_line(error)}. Check the address, and that its "
                "/healthz answers."
            ) from None
        with self._cleanup:
            self._cleanup.callback(self._is_closed.set)
            threading.Thread(target=self._watch_deadline, daemon=True).start()
            self.metadata = self._exchange(None)
            self.is_ours = self._check_version()
            self._cleanup = self._cleanup.pop_all()

    def infer(self, request: Mapping[str, Any]) -> Reply:
        reply = self._exchange(protocol.pack(request))
        try:
            with np.errstate(over="ignore"):
                actions = np.atleast_2d(np.array(reply["actions"], np.float32))
        except (KeyError, TypeError, ValueError):
            raise RunError(f"the server at {self.url} sent no array of actions: {protocol.quoted([*reply])}.") from None
        if actions.ndim != 2 or not actions.size:
            raise RunError(f"the server at {self.url} sent actions of shape {actions.shape}, not (steps, dimensions).")
        if not np.isfinite(actions).all():
            raise RunError(f"the server at {self.url} sent actions that are not finite.")
        return Reply(actions, self.is_ours and "limited" in reply)

    def check_open(self) -> None:
        if self._socket.protocol.state is not State.OPEN:
            raise self._gone()

    def close(self) -> None:
        if self._deadline:
            self._cut()
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def _exchange(self, message: bytes | None) -> dict[str, Any]:
        self._deadline = time.monotonic() + self._timeout_s
        try:
            if message is not None:
                self._socket.send(message)
            answer = self._socket.recv()
        except ConnectionClosed:
            raise self._gone() from None
        finally:
            self._deadline = None
        if isinstance(answer, str):  # openpi's server sends a traceback, whose last line has the cause.
            cause = protocol.quoted(answer.strip().rpartition("\n")[2], _MAX_ERROR_LENGTH)
            if cause.startswith(protocol.SERVER_ERROR):
                raise RunError(f"the server at {self.url} failed: {cause.removeprefix(protocol.SERVER_ERROR)}")
            raise InputError(f"the server at {self.url} refused the request: {cause}")
        try:
            return protocol.unpack(answer)
        except InputError as error:
            raise RunError(f"the server at {self.url} does not speak openpi's protocol: {error}") from None

    def _check_version(self) -> bool:
        name, version = self.metadata.get("server"), self.metadata.get("format_version")
        is_ours = isinstance(name, str) and name == protocol.SERVER_NAME
        if is_ours and version != protocol.FORMAT_VERSION:
            raise InputError(
                f"the server at {self.url} has format_version {protocol.quoted(version)}, and this client "
                f"{protocol.FORMAT_VERSION}. Install the same release on both."
            )
        return is_ours

    def _watch_deadline(self) -> None:
        """A timeout on `recv` would not do: `send` blocks too, once a server that hangs has let the buffers fill."""
        wait_s = self._timeout_s
        while not self._is_closed.wait(wait_s):
            wait_s = self._timeout_s if (deadline := self._deadline) is None else deadline - time.monotonic()
            if wait_s <= 0:
                self._has_timed_out = True
                return self._cut()

    def _cut(self) -> None:
        with suppress(OSError):  # It may be closed already.
            self._socket.socket.shutdown(socket.SHUT_RDWR)

    def _gone(self) -> ServerGone:
        if self._has_timed_out:
            return ServerGone(f"the server at {self.url} did not answer within {self._timeout_s:g} s.")
        frame = self._socket.protocol.close_rcvd
        reason = f": {protocol.quoted(frame, _MAX_ERROR_LENGTH)}" if frame else ""
        return ServerGone(f"the connection to the server at {self.url} has ended{reason}.")

    def _refusal(self, error: InvalidStatus) -> Exception:
        status, body = error.response.status_code, bytes(error.response.body or b"").decode(errors="replace")
        if status in (401, 403):
            return InputError(f"the server at {self.url} refused the API key. Set {protocol.KEY_VARIABLE} to its key.")
        cause = protocol.quoted(body.strip(), _MAX_ERROR_LENGTH)
        return ServerGone(f"the server at {self.url} refused the connection (HTTP {status}): {cause}")


def checked_url(url: str) -> str:
    url = url.strip()
    try:
        has_password = parse_uri(url).user_info is not None
    except (ValueError, WebSocketException):
        raise InputError(f"{url!r} is not a server's address. Write it as ws://HOST:PORT or wss://HOST.") from None
    if has_password:  # The address goes into messages and results.
        raise InputError(f"a server's address takes no password. Set {protocol.KEY_VARIABLE} instead.")
    return url
