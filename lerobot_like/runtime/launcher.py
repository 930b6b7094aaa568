"""Starting local processes, and reading what a launcher told this one. Imports no torch."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType

from lerobot_like.errors import InputError, stop_status
from lerobot_like.runtime import srun

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)

MEMORY_HINT = "A smaller --micro_batch_size needs less, and gives the same run"
_LAUNCHER_VARIABLE = "LEROBOT_LIKE_LAUNCHER"
_PR_SET_PDEATHSIG = 1
_GRACE_S = 10  # For the other ranks to finish, after one has stopped cleanly.

_error_token: int | None = None


class BadWorld(InputError):
    """The launcher's variables cannot be read."""


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1


def launched_world() -> World | None:
    """Return this process's rank and world size, if a launcher or `run_ranks` has given it one."""
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        return None
    try:
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        return World(rank, size, local_rank, int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1)))
    except ValueError as error:
        raise BadWorld(f"RANK, WORLD_SIZE and their LOCAL_ forms must be numbers ({error}). Unset them.") from error


def launcher_wants_cpu() -> bool:
    return os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")


def usable_cores() -> int:
    """Return the cores that this host's ranks have between them."""
    own = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return srun.cores_of_local_tasks(own) or own


def spare_cores(n_local_processes: int) -> int:
    """Return how many cores each local process has besides the one that it runs on."""
    return max(0, usable_cores() // n_local_processes - 1)


def rank_variables(n_processes: int) -> list[dict[str, str]]:
    """Return the environment that torchrun would give each process of a world on this host."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(n_processes))
    return [shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) for rank in range(n_processes)]


def run_ranks(arguments: list[str], n_processes: int) -> int:
    """Run `python ARGUMENTS` as each rank, forward stop signals to them, and return the job's exit status."""
    threads = {"OMP_NUM_THREADS": str(max(1, usable_cores() // n_processes))}
    # A one-byte pipe used as a token: only the first process to read it prints the error.
    error_token, writer = os.pipe()
    os.write(writer, b"1")
    os.close(writer)
    ranks: list[subprocess.Popen] = []

    def forward(number: int, frame: FrameType | None) -> None:
        for rank in ranks:
            rank.send_signal(number)

    handlers = {}
    try:
        for variables in rank_variables(n_processes):
            environment = {**threads, **os.environ, **variables, _LAUNCHER_VARIABLE: f"{os.getpid()} {error_token}"}
            ranks.append(subprocess.Popen([sys.executable, *arguments], env=environment, pass_fds=[error_token]))
        handlers = {number: signal.signal(number, forward) for number in STOP_SIGNALS}
        return _wait(ranks, error_token)
    finally:
        for rank in ranks:
            rank.kill()
        for rank in ranks:
            rank.wait()
        for number, handler in handlers.items():
            signal.signal(number, handler)
        os.close(error_token)


def is_own_rank() -> bool:
    """Whether `run_ranks` started this process."""
    return _error_token is not None


def exit_with_launcher() -> None:
    """Make this rank exit when its launcher does, even if that is killed with SIGKILL."""
    global _error_token
    if value := os.environ.pop(_LAUNCHER_VARIABLE, None):
        launcher_pid, _error_token = map(int, value.split())
        exit_with_parent(launcher_pid)
    elif "TORCHELASTIC_RUN_ID" in os.environ:
        _poll_parent(os.getppid())


def exit_with_parent(parent: int) -> None:
    """On Linux this works even if the process is frozen. The parent's main thread must have started it."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    _poll_parent(parent)


def report_once(message: str, turn: int = 0) -> None:
    """Print an error that other ranks on this host may have too.

    They wait their `turn`, and the first one's exit makes the launcher end the rest before they print.
    """
    if turn:
        time.sleep(1 + turn / 4)
    if _error_token is None or os.read(_error_token, 1):
        with suppress(OSError):  # Its reader may have gone, or its disk may be full.
            print(f"error: {message}", file=sys.stderr, flush=True)
    else:
        time.sleep(_GRACE_S)  # Or the launcher would take this rank's status, and end the other in mid-sentence.


def exit_early(status: int) -> int:
    """Return `status`, or in one of several ranks exit at once: torch's clean-up could wait for the others forever."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_initialized() and os.environ.get("WORLD_SIZE", "1") != "1":
        os._exit(status)
    return status


def _poll_parent(parent: int) -> None:
    def poll() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=poll, daemon=True).start()


def _wait(ranks: list[subprocess.Popen], error_token: int) -> int:
    while not any(statuses := [rank.poll() for rank in ranks]):
        if None not in statuses:
            return 0
        time.sleep(0.05)
    status = next(status for status in statuses if status)
    is_unexplained = os.read(error_token, 1)
    if -status in STOP_SIGNALS or status in map(stop_status, STOP_SIGNALS):
        for rank in ranks:  # Before the first step they do not stop together.
            rank.terminate()
        deadline = time.monotonic() + _GRACE_S
        while time.monotonic() < deadline and any(rank.poll() is None for rank in ranks):
            time.sleep(0.05)
        return stop_status(-status) if status < 0 else status
    if is_unexplained:
        print(f"error: rank {statuses.index(status)} {describe_exit(status, MEMORY_HINT)}.", file=sys.stderr)
    return 2 if status == 2 and not is_unexplained else 1


def describe_exit(status: int, memory_hint: str) -> str:
    """Put a process's exit status into words."""
    if status >= 0:
        return f"exited with status {status}"
    if status == -signal.SIGKILL:
        return f"was killed by SIGKILL, as happens when memory runs out. {memory_hint}"
    name = next((number.name for number in signal.Signals if number == -status), f"signal {-status}")
    return f"was killed by {name}"
