"""The WebSocket server. The policy runs in the caller's thread, and all connections in one other."""

import asyncio
import gc
import logging
import socket
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from http import HTTPStatus

from websockets.asyncio.server import ServerConnection, serve
from websockets.exceptions import ConnectionClosedError, ConnectionClosedOK
from websockets.frames import CloseCode
from websockets.http11 import Request as HttpRequest
from websockets.http11 import Response

from lerobot_like.errors import InputError
from lerobot_like.features import TASK_EMBEDDING
from lerobot_like.runtime.stop import StopRequest
from lerobot_like.serving import access, protocol
from lerobot_like.serving.batcher import Batcher, Closed, without_frames
from lerobot_like.serving.config import ServeConfig
from lerobot_like.serving.notices import Notices
from lerobot_like.serving.predictor import Predictor, Session
from lerobot_like.serving.replies import ReplyWriter
from lerobot_like.serving.requests import RequestReader
from lerobot_like.serving.warm_up import warm_up_messages
from lerobot_like.serving.wordings import NewWordings
from lerobot_like.utils.sentences import tidied

_STOP_POLL_S = 0.1
_CLOSE_TIMEOUT_S = 2.0
_COLLECT_AFTER_S = 0.1
_READ_BYTES = 2**21  # asyncio reads 256 KB at a time, so an image would take several turns of its loop.
_STOPPING = "the server is stopping"

# The library would log a traceback for each broken handshake, without limit.
_LIBRARY_LOG = logging.getLogger(f"{__name__}.websockets")
_LIBRARY_LOG.setLevel(logging.CRITICAL)


class Server:
    def __init__(self, predictor: Predictor, config: ServeConfig, key: str | None) -> None:
        self._predictor, self._config, self._key = predictor, config, key
        self._max_bytes = config.max_message_mb * 2**20
        self._notices = Notices()
        self._requests = RequestReader(predictor, config, self._notices)
        self._replies = ReplyWriter(predictor, config, self._notices)
        self._wordings = predictor.known_tasks and NewWordings(predictor.known_tasks, self._notices)
        self._metadata = protocol.pack(self._replies.metadata(self._requests.inputs()))
        self._batcher = Batcher(predictor, config.max_batch_size, self._max_bytes)
        self._clients: set[asyncio.Task] = set()
        self._will_collect = False

    def warm_up(self) -> None:
        """Call it in the thread that will call `run`, since torch sets some things up for each thread."""
        for batch in warm_up_messages(self._predictor, self._requests.inputs(), self._config.max_batch_size):
            self._predictor.predict([self._requests.read(message, Session("the warm-up")) for message in batch])
        if self._wordings and self._predictor.uses_torch:  # An export imports none until it needs the encoder.
            self._wordings.load_encoder()
        if self._wordings and self._config.default_prompt:
            self._wordings.embed(tidied(self._config.default_prompt))

    def run(self, listener: socket.socket, stop: StopRequest) -> None:
        """Serve until `stop`, and then answer the requests that have arrived."""
        stopping: Future[None] = Future()
        with ThreadPoolExecutor(1, "connections") as thread:
            connections = thread.submit(asyncio.run, self._serve_until(stopping, listener))
            try:
                while not (stop.signal_number or connections.done()):
                    self._batcher.run_next(_STOP_POLL_S)
                self._batcher.close()
            finally:
                stopping.set_result(None)
        connections.result()

    async def _serve_until(self, stopping: Future[None], listener: socket.socket) -> None:
        server = await serve(
            self._talk,
            sock=listener,
            process_request=self._screen,
            compression=None,
            max_size=self._max_bytes,
            max_queue=1,  # A client that sends ahead then waits, and does not fill the memory.
            close_timeout=_CLOSE_TIMEOUT_S,
            server_header=None,
            logger=_LIBRARY_LOG,
        )
        await asyncio.wrap_future(stopping)
        server.close()
        with suppress(TimeoutError):  # A client that has hung must not hold up the stop.
            await asyncio.wait_for(server.wait_closed(), _CLOSE_TIMEOUT_S)

    def _screen(self, connection: ServerConnection, request: HttpRequest) -> Response | None:
        """Return the answer to an HTTP request, or None to let it become a WebSocket."""

        def refuse(status: HTTPStatus, reason: str) -> Response:
            self._notices.warn(status.name, f"refused a connection from {_name(connection)}: {reason}")
            return connection.respond(status, f"{reason}\n")

        if "Origin" in request.headers:  # Browsers send it, and let any page connect to loopback.
            return refuse(HTTPStatus.FORBIDDEN, "it has an Origin header, and web pages may not use this server.")
        if request.path.partition("?")[0] == "/healthz":
            return connection.respond(HTTPStatus.OK, "OK\n")
        if self._key and not access.is_authorized(request.headers.get_all("Authorization"), self._key):
            return refuse(HTTPStatus.UNAUTHORIZED, "it lacks the key. Send the header `Authorization: Api-Key KEY`.")
        if len(self._clients) >= (limit := self._config.max_connections):
            return refuse(HTTPStatus.SERVICE_UNAVAILABLE, f"the server is full, at --max_connections={limit}.")
        task = asyncio.current_task()  # It lasts from this handshake until the client's last request is done.
        assert task is not None
        self._clients.add(task)
        task.add_done_callback(self._clients.discard)
        return None

    async def _talk(self, connection: ServerConnection) -> None:
        session = Session(_name(connection))
        connection.transport.max_size = _READ_BYTES  # type: ignore[attr-defined]
        try:
            await connection.send(self._metadata)
            while True:
                await connection.send(await self._answer(await connection.recv(), session))
        except Closed:
            await connection.close(CloseCode.GOING_AWAY, _STOPPING)
        except ConnectionClosedOK:
            pass
        except ConnectionClosedError as closed:
            self._collect_soon()
            if closed.sent and closed.sent.code == CloseCode.MESSAGE_TOO_BIG:
                limit = f"--max_message_mb={self._config.max_message_mb}"
                self._notices.warn("size", f"dropped {session.client}, whose message was larger than {limit}.")

    def _collect_soon(self) -> None:
        """A broken connection keeps its last message in a reference cycle. The collector counts objects, not bytes."""

        def collect() -> None:
            self._will_collect = False
            gc.collect()

        if not self._will_collect:
            self._will_collect = True
            asyncio.get_running_loop().call_later(_COLLECT_AFTER_S, collect)

    async def _answer(self, message: bytes | str, session: Session) -> bytes | str:
        """An error is a text frame, and the connection stays open after it."""
        try:
            request = self._requests.read(message, session)
            if self._wordings and request.new_wording:
                request.observation[TASK_EMBEDDING] = await self._wordings.embed_aside(request.new_wording)
            prediction = await asyncio.wrap_future(self._batcher.submit(request))
            return self._replies.write(request, prediction)
        except Closed:
            raise
        except InputError as error:
            self._notices.warn("bad request", f"refused a request from {session.client}: {error}")
            return str(error)
        except Exception as error:
            cause = str(without_frames(error))
            self._notices.warn("failure", f"could not answer {session.client}: {cause}")
            return protocol.SERVER_ERROR + cause


def _name(connection: ServerConnection) -> str:
    return ":".join(map(str, (connection.remote_address or ["a client that has left"])[:2]))
