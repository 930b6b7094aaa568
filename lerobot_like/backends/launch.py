"""Starting local processes, and reading what a launcher told this one. Imports no torch."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from types import FrameType

from lerobot_like.errors import InputError

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

_LIFELINE = "LEROBOT_LIKE_LIFELINE_FD"
_GRACE_S = 10  # For the other ranks to finish, after one has stopped in good order.


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1


def launched_world() -> World | None:
    """This process's place, if torchrun, `accelerate launch` or `run_ranks` started it."""
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        return None
    try:
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        return World(rank, size, local_rank, int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1)))
    except ValueError as error:
        raise InputError(f"RANK, WORLD_SIZE and their LOCAL_ forms must be numbers ({error}). Unset them.") from error


def launcher_wants_cpu() -> bool:
    return os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def rank_variables(n_processes: int) -> list[dict[str, str]]:
    """The environment that torchrun would give each process of a world on this host."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(n_processes))
    return [shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) for rank in range(n_processes)]


def run_ranks(arguments: list[str], n_processes: int) -> int:
    """Run `python ARGUMENTS` as each rank, pass stop signals on, and return the job's exit status."""
    threads = {"OMP_NUM_THREADS": str(max(1, usable_cores() // n_processes))}
    lifeline, held_end = os.pipe()
    ranks = [
        subprocess.Popen(
            [sys.executable, *arguments],
            env={**threads, **os.environ, **variables, _LIFELINE: str(lifeline)},
            pass_fds=[lifeline],
        )
        for variables in rank_variables(n_processes)
    ]

    def pass_on(number: int, frame: FrameType | None) -> None:
        for rank in ranks:
            rank.send_signal(number)

    handlers = {number: signal.signal(number, pass_on) for number in STOP_SIGNALS}
    try:
        return _wait(ranks)
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
        for number, handler in handlers.items():
            signal.signal(number, handler)
        os.close(lifeline)
        os.close(held_end)


def exit_with_launcher() -> None:
    """In a rank that `run_ranks` started: end when the launcher does, even if it is killed outright."""

    def watch(lifeline: int) -> None:
        os.read(lifeline, 1)  # Returns when the launcher's end closes.
        os._exit(1)

    if descriptor := os.environ.pop(_LIFELINE, None):
        threading.Thread(target=watch, args=[int(descriptor)], daemon=True).start()


def _wait(ranks: list[subprocess.Popen]) -> int:
    while not any(statuses := [rank.poll() for rank in ranks]):
        if None not in statuses:
            return 0
        time.sleep(0.05)
    # Ranks that only lost their connection to the one at fault end with 1, so any other status comes first.
    status = min((status for status in statuses if status), key=lambda status: (status == 1, status))
    if -status in STOP_SIGNALS:
        return 128 - status
    if status < 0:
        print(f"error: rank {statuses.index(status)} was killed by {signal.Signals(-status).name}.", file=sys.stderr)
        return 1
    if status - 128 in STOP_SIGNALS:
        deadline = time.monotonic() + _GRACE_S
        while time.monotonic() < deadline and any(rank.poll() is None for rank in ranks):
            time.sleep(0.05)
    return status
