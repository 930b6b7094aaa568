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

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)

SAVE_MEMORY = "A smaller --micro_batch_size needs less, and gives the same run"
_LAUNCHER = "LEROBOT_LIKE_LAUNCHER"
_PR_SET_PDEATHSIG = 1
_GRACE_S = 10  # For the other ranks to finish, after one has stopped in good order.

_floor: int | None = None


class BadWorld(InputError):
    """The launcher's variables cannot be read."""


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
        raise BadWorld(f"RANK, WORLD_SIZE and their LOCAL_ forms must be numbers ({error}). Unset them.") from error


def launcher_wants_cpu() -> bool:
    return os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def spare_cores(n_local_processes: int) -> int:
    """Of each one's share, beyond the one that it runs on."""
    return max(0, usable_cores() // n_local_processes - 1)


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
    floor, other_end = os.pipe()  # It holds one byte, and whoever takes that says why the job has failed.
    os.write(other_end, b"1")
    os.close(other_end)
    ranks: list[subprocess.Popen] = []

    def pass_on(number: int, frame: FrameType | None) -> None:
        for rank in ranks:
            rank.send_signal(number)

    handlers = {}
    try:
        for variables in rank_variables(n_processes):
            environment = {**threads, **os.environ, **variables, _LAUNCHER: f"{os.getpid()} {floor}"}
            ranks.append(subprocess.Popen([sys.executable, *arguments], env=environment, pass_fds=[floor]))
        handlers = {number: signal.signal(number, pass_on) for number in STOP_SIGNALS}
        return _wait(ranks, floor)
    finally:
        for rank in ranks:
            rank.kill()
        for rank in ranks:
            rank.wait()
        for number, handler in handlers.items():
            signal.signal(number, handler)
        os.close(floor)


def is_own_rank() -> bool:
    """Whether `run_ranks` started this process."""
    return _floor is not None


def exit_with_launcher() -> None:
    """In a rank: end when the launcher does, even if it is killed outright."""
    global _floor
    if told := os.environ.pop(_LAUNCHER, None):
        launcher, _floor = map(int, told.split())
        exit_with_parent(launcher)
    elif "TORCHELASTIC_RUN_ID" in os.environ:
        _poll_parent(os.getppid())


def exit_with_parent(parent: int) -> None:
    """On Linux the kernel sees to it, even if this process is frozen. The parent's main thread must have started it."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    _poll_parent(parent)


def report_once(message: str, place_in_line: int = 0) -> None:
    """Print an error that other ranks on this host may have too. The first one's exit ends the rest unheard."""
    time.sleep(place_in_line and 1 + place_in_line / 4)
    if _floor is None or os.read(_floor, 1):
        with suppress(OSError):  # Its reader may have gone, or its disk be full.
            print(f"error: {message}", file=sys.stderr, flush=True)
    else:
        time.sleep(_GRACE_S)  # Or the launcher would take this rank's status, and end the other in mid-sentence.


def leave(status: int) -> int:
    """A rank that ends early does so at once: its libraries' clean-up could wait for the others for ever."""
    if (
        "torch.distributed" in sys.modules
        and sys.modules["torch.distributed"].is_initialized()
        and _is_one_of_several()
    ):
        os._exit(status)
    return status


def _is_one_of_several() -> bool:
    return os.environ.get("WORLD_SIZE", "1") != "1"


def _poll_parent(parent: int) -> None:
    def poll() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=poll, daemon=True).start()


def _wait(ranks: list[subprocess.Popen], floor: int) -> int:
    while not any(statuses := [rank.poll() for rank in ranks]):
        if None not in statuses:
            return 0
        time.sleep(0.05)
    status = next(status for status in statuses if status)
    is_unexplained = os.read(floor, 1)
    if -status in STOP_SIGNALS or status in map(stop_status, STOP_SIGNALS):
        for rank in ranks:  # Before the first step they do not stop together.
            rank.terminate()
        deadline = time.monotonic() + _GRACE_S
        while time.monotonic() < deadline and any(rank.poll() is None for rank in ranks):
            time.sleep(0.05)
        return stop_status(-status) if status < 0 else status
    if is_unexplained:
        print(f"error: rank {statuses.index(status)} {ending(status, SAVE_MEMORY)}.", file=sys.stderr)
    return 2 if status == 2 and not is_unexplained else 1


def ending(status: int, how_to_save_memory: str) -> str:
    """What a process's exit status says of it."""
    if status >= 0:
        return f"exited with status {status}"
    name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
    return f"was killed by {name}" + f", as happens when memory runs out. {how_to_save_memory}" * (name == "SIGKILL")
