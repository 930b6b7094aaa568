"""Prefetching batches in worker processes, any of which may be killed at any moment.

torch's DataLoader does not end cleanly then: it raises from a signal handler, wherever the trainer happens to be, and
its workers share locks that a dead one keeps. Here each worker has a socket to itself, which closes when it dies.
"""

import multiprocessing
import os
import queue
import signal
import socket
import sys
import threading
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import Any

import torch

from lerobot_like.errors import RunError
from lerobot_like.features import Batch
from lerobot_like.runtime import launcher, messages
from lerobot_like.runtime.stop import StopRequest
from lerobot_like.utils import heartbeat

_MEMORY_HINT = "A smaller --num_workers needs less"


def prefetch(
    make: Callable[[int], Batch],
    steps: range,
    n_workers: int,
    prefetch_factor: int,
    device: torch.device,
    stop: StopRequest,
) -> Generator[Batch, None, None]:
    """Yield `make(step)` for each step in order. The workers take the steps in turn. Close it after use.

    Workers are forked, and so share the dataset's memory, unless the start method is spawn, as on macOS. Then `make`
    is pickled. Python 3.14's default, forkserver, would copy the dataset too, and run the user's script again.
    """
    workers: list[_Worker] = []
    spawns = multiprocessing.get_start_method(allow_none=True) == "spawn" or sys.platform == "darwin"
    shared_beat = multiprocessing.RawArray("d", 1) if spawns else None
    heartbeat.share(shared_beat)
    try:
        for index in range(n_workers):
            workers.append(_Worker(index, make, device, stop, shared_beat))
        for worker in workers:  # After the last fork, which would copy any lock that a listener held.
            worker.listen()
        n_ahead = n_workers * prefetch_factor
        for position, step in enumerate(steps[:n_ahead]):
            workers[position % n_workers].request(step)
        for position in range(len(steps)):
            worker = workers[position % n_workers]
            batch = worker.receive()
            if position + n_ahead < len(steps):
                worker.request(steps[position + n_ahead])
            yield batch
    finally:
        for worker in workers:  # They have nothing to save, and may be stuck.
            worker.kill()
        for worker in workers:
            worker.close()
        stop.failure = ""


def init_worker(parent_pid: int, on_stop_signal: signal.Handlers) -> None:
    """Set up a process that has just been started by a rank."""
    for number in launcher.STOP_SIGNALS:
        signal.signal(number, on_stop_signal)
    launcher.exit_with_parent(parent_pid)
    torch.set_num_threads(1)  # The parent's thread pool does not survive the fork.


class _Worker:
    """The trainer's handle on one worker process. Only one that is spawned needs a `shared_beat`."""

    def __init__(
        self, index: int, make: Callable[[int], Batch], device: torch.device, stop: StopRequest, shared_beat: Any
    ) -> None:
        self._index, self._device, self._stop = index, device, stop
        self._is_closing = False
        self._results: queue.SimpleQueue[Batch | Exception] = queue.SimpleQueue()
        self._listener = threading.Thread(target=self._keep_receiving, daemon=True)
        self._socket, worker_end = socket.socketpair()
        context: Any = multiprocessing.get_context("fork" if shared_beat is None else "spawn")
        with worker_end:
            self._process = context.Process(
                target=_serve, args=[worker_end, make, os.getpid(), shared_beat], daemon=True
            )
            self._process.start()

    def listen(self) -> None:
        self._listener.start()

    def request(self, step: int) -> None:
        with suppress(ConnectionError):  # The listener will say why.
            messages.send(self._socket, step)

    def receive(self) -> Batch:
        result = RunError(self._stop.failure) if self._stop.failure else self._results.get()
        if isinstance(result, Exception):
            raise result
        return result

    def kill(self) -> None:
        self._is_closing = True
        self._process.kill()

    def close(self) -> None:
        if self._listener.is_alive():
            self._listener.join()
        self._process.join()
        self._socket.close()

    def _keep_receiving(self) -> None:
        try:
            if is_for_gpu := self._device.type == "cuda":
                torch.cuda.set_device(self._device)  # Or pinning would open the first GPU too.
            while True:
                self._results.put(_receive_batch(self._socket, pin=is_for_gpu))
        except (EOFError, ConnectionError):
            self._process.join()
            if not self._is_closing:
                cause = launcher.describe_exit(self._process.exitcode or 0, _MEMORY_HINT)
                self._stop.failure = f"loader worker {self._index} {cause}."
                self._results.put(RunError(self._stop.failure))
        except Exception as error:
            self._results.put(error)


def _serve(connection: socket.socket, make: Callable[[int], Batch], trainer_pid: int, shared_beat: Any) -> None:
    # Ctrl-C and job schedulers signal every process, and the trainer needs a few more batches before it can save.
    init_worker(trainer_pid, on_stop_signal=signal.SIG_IGN)
    heartbeat.share(shared_beat)
    with suppress(EOFError, ConnectionError):  # The trainer has gone.
        while True:
            step = messages.receive(connection)
            try:
                batch = make(step)
            except Exception as error:
                messages.send(connection, messages.picklable(error, "loader worker"))
            else:
                _send_batch(connection, batch)


def _send_batch(connection: socket.socket, batch: Batch) -> None:
    """Each tensor keeps its strides, as they choose the kernels that a step runs, and so how it rounds."""
    memory = {key: _bytes_of(values.untyped_storage()) for key, values in batch.items()}
    layouts = {key: (each.dtype, each.storage_offset(), each.shape, each.stride()) for key, each in batch.items()}
    messages.send(connection, [(key, len(memory[key]), layouts[key]) for key in batch])
    for key in batch:
        connection.sendall(memory[key])


def _receive_batch(connection: socket.socket, pin: bool) -> Batch | Exception:
    if isinstance(contents := messages.receive(connection), Exception):
        return contents
    batch = {}
    for key, n_bytes, (dtype, *layout) in contents:
        storage = torch.empty(n_bytes, dtype=torch.uint8, pin_memory=pin).untyped_storage()
        messages.fill(connection, _bytes_of(storage))
        batch[key] = torch.empty(0, dtype=dtype).set_(storage, *layout)
    return batch


def _bytes_of(storage: torch.UntypedStorage) -> memoryview:
    return torch.empty(0, dtype=torch.uint8).set_(storage).numpy().data
