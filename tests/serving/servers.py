"""Servers for the tests: ours in a thread, and a bare one like openpi's. Each takes a free loopback port."""

import contextlib
import importlib.util
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

from lerobot_like.features import STATE
from lerobot_like.policies.onnx.description import Description
from lerobot_like.runtime.stop import StopRequest
from lerobot_like.serving import access
from lerobot_like.serving.config import ServeConfig
from lerobot_like.serving.predictor import Predictor
from lerobot_like.serving.server import Server
from lerobot_like.utils.observations import Input
from lerobot_like.utils.settings import build

PATIENCE_S = 60
POISON = 666


def openpi(module):
    if not importlib.util.find_spec("openpi_client"):
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("openpi-client is not installed; `make setup` installs it")
    return importlib.import_module(f"openpi_client.{module}")


class Clock(Predictor):
    """Its state is the step. Each action is the step that it was predicted at, and the step that it is meant for."""

    def __init__(self, n_obs_steps=1, chunk_size=8, n_action_steps=4, **settings):
        inputs = {STATE: Input("vector", (2,))}
        sizes = n_obs_steps, {}, ["seen", "meant"], chunk_size, n_action_steps
        self.description, self.remembered = Description("clock", 10, inputs, *sizes, **settings), {}
        self.batches, self.is_open = [], threading.Event()
        self.is_open.set()

    def predict(self, requests):
        self.batches.append(requests)
        assert self.is_open.wait(PATIENCE_S)
        steps = [request.observation[STATE].flatten()[-1] for request in requests]
        if POISON in steps:
            raise ZeroDivisionError("poisoned")
        return np.float32([[[step, step + ahead] for ahead in range(self.description.chunk_size)] for step in steps])


def at(step, **others):
    return {STATE: np.full(2, step, np.float32), **others}


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


class Running:
    """As a context manager it stops the server, and raises what the server did."""

    def __init__(self, predictor, key=None, **flags):
        self.server, self._stop = Server(predictor, build(ServeConfig, flags), key), StopRequest()
        self._listener, self._thread = access.bind("127.0.0.1", 0), ThreadPoolExecutor(1)
        self.url = access.listen(self._listener)
        self._run = self._thread.submit(self.server.run, self._listener, self._stop)

    @property
    def n_queued(self):
        return self.server._batcher._arrivals.qsize()

    def request_stop(self):
        self._stop.request(signal.SIGTERM)

    def __enter__(self):
        return self

    def __exit__(self, *details):
        self.request_stop()
        with self._listener, self._thread:
            self._run.result(PATIENCE_S)


@contextlib.contextmanager
def bare_server(answer, metadata=None):
    """Yield the URL of a server that packs with openpi's own code. `answer` gives a request's reply, or a text."""
    packing = openpi("msgpack_numpy")

    def talk(connection):
        with contextlib.suppress(ConnectionClosed):
            connection.send(packing.packb(metadata or {}))
            for message in connection:
                reply = answer(packing.unpackb(message))
                connection.send(reply if isinstance(reply, str) else packing.packb(reply))

    with serve(talk, "127.0.0.1", 0, compression=None) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"ws://127.0.0.1:{server.socket.getsockname()[1]}"
