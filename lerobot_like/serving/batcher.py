"""Putting the requests that wait at the same time through the policy together."""

import queue
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from lerobot_like.errors import InputError, RunError, first_line, origin
from lerobot_like.serving.predictor import Predictor, Request


class Closed(Exception):
    """The server is stopping, and takes no more requests."""


class Prediction(NamedTuple):
    actions: np.ndarray
    seconds: float  # That the policy took for the whole batch.
    batch_size: int


class _Job(NamedTuple):
    request: Request
    future: Future[Prediction]


class Batcher:
    """No request waits for others to arrive: a batch is those that came while the policy was busy.

    Any thread may submit, and one runs the batches. A connection has one request here at most, which bounds the queue.
    """

    def __init__(self, predictor: Predictor, max_size: int, max_bytes: int) -> None:
        self._predictor, self._max_size, self._max_bytes = predictor, max_size, max_bytes
        self._arrivals: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._waiting: list[_Job] = []
        self._lock, self._is_closed = threading.Lock(), False

    def submit(self, request: Request) -> Future[Prediction]:
        job = _Job(request, Future())
        job.future.set_running_or_notify_cancel()  # So that it cannot be cancelled under the thread that answers it.
        with self._lock:
            if self._is_closed:
                raise Closed
            self._arrivals.put(job)
        return job.future

    def run_next(self, wait_s: float) -> bool:
        """Answer the oldest request and those that can share its batch. Return False if none came in `wait_s`."""
        with suppress(queue.Empty):
            while True:
                self._waiting.append(self._arrivals.get(block=not self._waiting, timeout=wait_s))
        if batch := self._take_batch():
            self._answer(batch)
        return bool(batch)

    def close(self) -> None:
        """Take no more requests, and answer those that are here."""
        with self._lock:
            self._is_closed = True
        while self.run_next(0):
            pass

    def _take_batch(self) -> list[_Job]:
        if not self._waiting:
            return []
        oldest = self._waiting[0].request
        size = min(self._max_size, self._max_bytes // oldest.n_bytes) if self._predictor.can_batch else 1
        batch = [job for job in self._waiting if job.request.batch_key == oldest.batch_key][: max(1, size)]
        self._waiting = [job for job in self._waiting if not any(job is taken for taken in batch)]
        return batch

    def _answer(self, batch: list[_Job]) -> None:
        started = time.perf_counter()
        try:
            chunks = self._predictor.predict([job.request for job in batch])
        except Exception as error:  # A plug-in may raise anything.
            if len(batch) == 1:
                batch[0].future.set_exception(without_frames(error))
                return
        else:
            seconds = time.perf_counter() - started
            for job, actions in zip(batch, chunks, strict=True):
                job.future.set_result(Prediction(actions, seconds, len(batch)))
            return
        for job in batch:  # One of them may be at fault, or the batch too large for the device.
            self._answer([job])


def without_frames(error: Exception) -> InputError | RunError:
    """Return what a client is told. The traceback would keep its batch alive, in a reference cycle."""
    if isinstance(error, InputError):
        return InputError(str(error))
    if isinstance(error, RunError):
        return RunError(str(error))
    return RunError(f"{type(error).__name__}: {first_line(error)}, in {origin(error)}.")
