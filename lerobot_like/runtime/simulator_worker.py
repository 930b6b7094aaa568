"""The program of one simulator worker. `simulator_pool` starts it, and sends it a job and then calls."""

import faulthandler
import gc
import os
import pickle
import queue
import signal
import socket
import sys
import threading
import time
import warnings
from contextlib import suppress
from typing import Any

from lerobot_like.runtime import launcher, messages, watchdog
from lerobot_like.utils import console, heartbeat
from lerobot_like.utils.heartbeat import Liveness


def serve(connection: socket.socket, timeout_s: float, activity: str) -> None:
    """Reply to each call with its result or its exception, until the rank closes the connection."""
    outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_keep_sending, args=[connection, outbox, timeout_s], daemon=True).start()
    job: Any = None
    with suppress(EOFError, ConnectionError):
        pickled_job = messages.receive_pickled(connection)
        while True:
            with heartbeat.activity("waiting for work", Liveness.ALWAYS):
                call = messages.receive(connection)
            try:
                with heartbeat.activity(activity, Liveness.WORK):
                    if job is None:
                        with warnings.catch_warnings(action="ignore"):  # The rank has shown its imports' warnings.
                            job = pickle.loads(pickled_job)
                        pickled_job = memoryview(b"")
                    outbox.put(pickle.dumps(call(job)))
            except Exception as error:
                outbox.put(pickle.dumps(messages.picklable(error, "simulator worker")))
    with suppress(Exception):  # The results are all in, and there may be no job.
        job.close()


def _keep_sending(connection: socket.socket, outbox: queue.SimpleQueue[bytes], timeout_s: float) -> None:
    """Send the replies, so that work goes on while the rank is too busy to read them, and a regular status."""
    tick_s, idle_timer, clock = min(0.5, timeout_s / 40), watchdog.IdleTimer(), time.monotonic()
    with suppress(OSError):
        while True:
            with suppress(queue.Empty):
                messages.send_pickled(connection, outbox.get(timeout=tick_s))
            if (elapsed_s := time.monotonic() - clock) >= tick_s:
                clock += elapsed_s
                name, liveness = heartbeat.current
                has_stalled = idle_timer.tick(min(elapsed_s, 2 * tick_s), liveness) > timeout_s - 6 * tick_s
                stall = f"stalled while {name}, in {watchdog.main_thread_location()[0]}" if has_stalled else ""
                messages.send(connection, messages.Status(stall))


def main(descriptor: str, crash_log: str, rank_pid: str, timeout_s: str, activity: str) -> None:
    launcher.exit_with_parent(int(rank_pid))
    for number in launcher.STOP_SIGNALS:  # A scheduler signals every process, and the rank decides what follows.
        signal.signal(number, lambda *_: None)  # Unlike SIG_IGN, this is not passed on to a simulator's own children.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, launcher.STOP_SIGNALS)
    faulthandler.enable(file=int(crash_log), all_threads=False)
    gc.set_threshold(10_000, 10, 100)  # Imports are much of a worker's time, and make no garbage.
    os.set_inheritable(int(descriptor), False)
    with console.muted():
        serve(socket.socket(fileno=int(descriptor)), float(timeout_s), activity)
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError):
            stream.flush()
    os._exit(0)  # The rank is waiting, and an interpreter with torch takes a second to shut down.


if __name__ == "__main__":
    main(*sys.argv[1:])
