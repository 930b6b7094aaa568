"""Simulator workers: processes that each hold a copy of one job, and run calls on it in the order that they come.

They are new interpreters. A fork would inherit OpenGL and CUDA contexts that do not work in it, and multiprocessing's
other start methods run the user's script again. Imports no torch.
"""

import os
import pickle
import re
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Self

from lerobot_like.errors import RunError
from lerobot_like.runtime import launcher, messages, simulator_worker
from lerobot_like.utils import heartbeat

Call = Callable[[Any], Any]  # It takes the worker's job. Both it and its result are pickled.

_TICK_S = 0.1
_CLOSING_S = 5  # For idle workers to close their simulators.
_MAX_SOCKET_TIMEOUT_S = 10**6
_MAX_AHEAD = 4  # Results for each worker that `map` may hold while it waits for an earlier one.
_N_CRASH_FRAMES = 3
_MEMORY_HINT = "A smaller --num_sim_workers needs less"


class Pool:
    """Use it as a context manager, in the main thread. A worker that dies or stalls makes `wait` raise RunError.

    `activity` names the work in messages. `check_stop` is called during every wait, and may raise to end it.
    """

    def __init__(self, job: object, activity: str, timeout_s: float, check_stop: Callable[[], None]) -> None:
        self.workers: list[Worker] = []
        self._pickled_job = _pickle_with_code(job)
        self._activity, self._timeout_s, self._check_stop = activity, timeout_s, check_stop
        self._selector = selectors.DefaultSelector()
        self._checked_at = time.monotonic()

    def add_workers(self, count: int, variables: dict[str, str], first_call: Call) -> list[Future]:
        """Start workers with more environment variables. Each one's future fails if it cannot load the job."""
        added = []
        for _ in range(count):
            added.append(worker := Worker(len(self.workers), self._activity, self._timeout_s, variables))
            self.workers.append(worker)
            self._selector.register(worker.socket, selectors.EVENT_READ, worker)
        for worker in added:  # Sending waits for a worker to start, so all are started first.
            worker.send(self._pickled_job)
        return [worker.submit(first_call) for worker in added]

    def wait(self) -> None:
        """Take in the replies that have come. If there are none, wait briefly for one."""
        self._check_stop()
        heartbeat.beat()  # This process is not stuck while it waits, and each worker has a timeout of its own.
        for key, _ in self._selector.select(_TICK_S):
            key.data.receive()
        if (elapsed_s := time.monotonic() - self._checked_at) >= _TICK_S:
            self._checked_at += elapsed_s
            for worker in self.workers:
                worker.check(min(elapsed_s, 5 * _TICK_S))  # Time that the job spent suspended does not count.

    def result(self, future: Future) -> Any:
        while not future.done():
            self.wait()
        return future.result()

    def map(self, calls: Iterable[Call], n_wanted: Callable[[], int] | None = None) -> Iterator[Any]:
        """Yield the calls' results in order. `n_wanted` says how many more the caller is sure to take."""
        calls, futures = iter(calls), deque[Future]()
        while True:
            limit = min(n_wanted(), _MAX_AHEAD * len(self.workers)) if n_wanted else sys.maxsize
            for worker in self.workers:
                if worker.is_idle and len(futures) < max(1, limit) and (call := next(calls, None)):
                    futures.append(worker.submit(call))
            if not futures:
                return
            if futures[0].done():
                yield futures.popleft().result()
            else:
                self.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exc_type: type[BaseException] | None, *details: object) -> None:
        try:
            for worker in self.workers:
                worker.socket.close()
            deadline = time.monotonic() + _CLOSING_S
            for worker in self.workers:
                if worker.is_idle and exc_type in (None, GeneratorExit):
                    with suppress(subprocess.TimeoutExpired):
                        worker.process.wait(deadline - time.monotonic())
        finally:
            for worker in self.workers:
                with suppress(OSError):  # The group has what its simulators have started, too.
                    os.killpg(worker.process.pid, signal.SIGKILL)
            for worker in self.workers:
                worker.process.wait()
                worker.crash_log.close()
            self._selector.close()


class Worker:
    """A rank's handle on one worker process."""

    def __init__(self, index: int, activity: str, timeout_s: float, variables: dict[str, str]) -> None:
        self._name, self._timeout_s = f"simulator worker {index}", timeout_s
        self._futures: deque[Future] = deque()
        self._silent_s = 0.0
        self.socket, worker_end = socket.socketpair()
        self.socket.settimeout(min(timeout_s, _MAX_SOCKET_TIMEOUT_S))
        # On the shared stderr, the stacks of workers that crash together would be mixed up.
        self.crash_log = tempfile.TemporaryFile()  # noqa: SIM115
        descriptors = [worker_end.fileno(), self.crash_log.fileno()]
        arguments = [*map(str, (*descriptors, os.getpid(), timeout_s)), activity]
        # The worker inherits the blocked signals, so a scheduler's cannot end it before it has set its handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, launcher.STOP_SIGNALS)
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", simulator_worker.__name__, *arguments],
                env=os.environ | variables | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                process_group=0,
            )
        finally:
            worker_end.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    @property
    def is_idle(self) -> bool:
        return not self._futures

    def submit(self, call: Call) -> Future:
        self._futures.append(future := Future[Any]())
        self.send(pickle.dumps(call))
        return future

    def send(self, pickled: bytes) -> None:
        try:
            messages.send_pickled(self.socket, pickled)
        except (ConnectionError, TimeoutError):
            raise self._lost() from None

    def receive(self) -> None:
        try:
            message = messages.receive(self.socket)
        except (EOFError, ConnectionError, TimeoutError):
            raise self._lost() from None
        self._silent_s = 0.0
        if isinstance(message, messages.Status):
            if message.stall:
                raise self._timed_out(message.stall)
        elif isinstance(message, Exception):
            self._futures.popleft().set_exception(message)
        else:
            self._futures.popleft().set_result(message)

    def check(self, elapsed_s: float) -> None:
        """Its socket stays open after its death if a simulator has forked, so the process is polled as well."""
        self._silent_s += elapsed_s
        if self.process.poll() is not None or self._silent_s > self._timeout_s:
            raise self._lost()

    def _lost(self) -> RunError:
        try:
            cause = launcher.describe_exit(self.process.wait(1), _MEMORY_HINT)
        except subprocess.TimeoutExpired:
            return self._timed_out("stopped answering")
        self.crash_log.seek(0)
        frames = re.findall(r'([^/"]+)", line (\d+) in (\S+)', self.crash_log.read().decode(errors="replace"))
        stack = ", called from ".join(f"{name} ({file}:{line})" for file, line, name in frames[:_N_CRASH_FRAMES])
        return RunError(f"{self._name} {cause}, in {stack}." if stack else f"{self._name} {cause}.")

    def _timed_out(self, finding: str) -> RunError:
        return RunError(
            f"{self._name} {finding}. The job was ended after --backend.timeout_s={self._timeout_s:g}; raise that if "
            "it is only slow."
        )


def _pickle_with_code(job: object) -> bytes:
    """cloudpickle includes the classes and functions that a worker could not import, such as a script's own."""
    try:
        import cloudpickle
    except ImportError:  # An offline install without dependencies. All that is importable still works.
        return pickle.dumps(job)
    return cloudpickle.dumps(job)
