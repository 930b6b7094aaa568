"""Making batches ahead in other processes, any of which may be killed at any moment.

torch's DataLoader does not end cleanly then: it raises from a signal handler, wherever the trainer happens to be, and
its workers share locks that a dead one keeps. Here each worker has a socket to itself, which closes when it dies.
"""

import multiprocessing
import os
import pickle
import queue
import signal
import socket
import threading
import traceback
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import Any

import torch

from lerobot_like import pulse
from lerobot_like.backends import launch
from lerobot_like.errors import RunError
from lerobot_like.features import Batch

_SIZE_BYTES = 8
_SAVE_MEMORY = "A smaller --num_workers needs less"


def made_ahead(
    make: Callable[[int], Batch], steps: range, n_workers: int, n_ahead_each: int, device: torch.device
) -> Generator[Batch, None, None]:
    """`make(step)` for each step in order. The workers take the steps in turn. Close it after use."""
    workers: list[_Worker] = []
    try:
        for index in range(n_workers):
            workers.append(_Worker(index, make, device))
        for worker in workers:  # After the last fork, which would copy any lock that a listener held.
            worker.listen()
        n_ahead = n_workers * n_ahead_each
        for place, step in enumerate(steps[:n_ahead]):
            workers[place % n_workers].ask(step)
        for place in range(len(steps)):
            worker = workers[place % n_workers]
            batch = worker.take()
            if place + n_ahead < len(steps):
                worker.ask(steps[place + n_ahead])
            yield batch
    finally:
        for worker in workers:  # They have nothing to save, and may be stuck.
            worker.kill()
        for worker in workers:
            worker.close()
        pulse.fault = ""


class _Worker:
    """The trainer's end of one."""

    def __init__(self, index: int, make: Callable[[int], Batch], device: torch.device) -> None:
        self._index, self._device, self._is_closing = index, device, False
        self._made: queue.SimpleQueue[Batch | Exception] = queue.SimpleQueue()
        self._listener = threading.Thread(target=self._keep_receiving, daemon=True)
        self._link, far_end = socket.socketpair()
        with far_end:
            self._process = multiprocessing.Process(target=_serve, args=[far_end, make, os.getpid()], daemon=True)
            self._process.start()

    def listen(self) -> None:
        self._listener.start()

    def ask(self, step: int) -> None:
        with suppress(ConnectionError):  # The listener will say why.
            _send(self._link, step)

    def take(self) -> Batch:
        made = RunError(pulse.fault) if pulse.fault else self._made.get()
        if isinstance(made, Exception):
            raise made
        return made

    def kill(self) -> None:
        self._is_closing = True
        self._process.kill()

    def close(self) -> None:
        if self._listener.is_alive():
            self._listener.join()
        self._process.join()
        self._link.close()

    def _keep_receiving(self) -> None:
        try:
            if is_for_gpu := self._device.type == "cuda":
                torch.cuda.set_device(self._device)  # Or pinning would open the first GPU too.
            while True:
                self._made.put(_receive_batch(self._link, pin=is_for_gpu))
        except (EOFError, ConnectionError):
            self._process.join()
            if not self._is_closing:
                pulse.fault = f"loader worker {self._index} {launch.ending(self._process.exitcode or 0, _SAVE_MEMORY)}."
                self._made.put(RunError(pulse.fault))
        except Exception as error:
            self._made.put(error)


def _serve(link: socket.socket, make: Callable[[int], Batch], trainer: int) -> None:
    # Ctrl-C and job schedulers signal every process, and the trainer needs a few more batches before it can save.
    for number in launch.STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    launch.exit_with_parent(trainer)
    torch.set_num_threads(1)
    with suppress(EOFError, ConnectionError):  # The trainer has gone.
        while True:
            step = _receive(link)
            try:
                batch = make(step)
            except Exception as error:
                _send(link, _portable(error))
            else:
                _send_batch(link, batch)


def _portable(error: Exception) -> Exception:
    """With its traceback as a note, since that cannot be sent."""
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note("In a loader worker:\n" + "".join(traceback.format_exception(error)))
    return copy


def _send_batch(link: socket.socket, batch: Batch) -> None:
    """Each tensor keeps its strides, as they choose the kernels that a step runs, and so how it rounds."""
    memory = {key: _bytes_of(values.untyped_storage()) for key, values in batch.items()}
    layouts = {key: (each.dtype, each.storage_offset(), each.shape, each.stride()) for key, each in batch.items()}
    _send(link, [(key, len(memory[key]), layouts[key]) for key in batch])
    for key in batch:
        link.sendall(memory[key])


def _receive_batch(link: socket.socket, pin: bool) -> Batch | Exception:
    if isinstance(contents := _receive(link), Exception):
        return contents
    batch = {}
    for key, n_bytes, (dtype, *layout) in contents:
        storage = torch.empty(n_bytes, dtype=torch.uint8, pin_memory=pin).untyped_storage()
        _fill(link, _bytes_of(storage))
        batch[key] = torch.empty(0, dtype=dtype).set_(storage, *layout)
    return batch


def _bytes_of(storage: torch.UntypedStorage) -> memoryview:
    return torch.empty(0, dtype=torch.uint8).set_(storage).numpy().data


def _send(link: socket.socket, message: object) -> None:
    pickled = pickle.dumps(message)
    link.sendall(len(pickled).to_bytes(_SIZE_BYTES) + pickled)


def _receive(link: socket.socket) -> Any:
    size = int.from_bytes(_fill(link, memoryview(bytearray(_SIZE_BYTES))))
    return pickle.loads(_fill(link, memoryview(bytearray(size))))


def _fill(link: socket.socket, memory: memoryview) -> memoryview:
    rest = memory
    while rest:
        if not (n_bytes := link.recv_into(rest, 0, socket.MSG_WAITALL)):  # One call, so one wait for Python's lock.
            raise EOFError
        rest = rest[n_bytes:]
    return memory
