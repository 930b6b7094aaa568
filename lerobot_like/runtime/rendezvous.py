"""Forming a process group, so that a rank that is missing, frozen or unreachable is named in one line.

torch's own calls block in C++ for the whole of their timeout, and then print a stack. So they run in a thread here,
with a far longer timeout than the one that this module enforces.
"""

import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from lerobot_like.errors import RunError, first_line
from lerobot_like.runtime import elastic
from lerobot_like.runtime.launcher import World
from lerobot_like.utils.console import log

T = TypeVar("T")

NO_TIMEOUT = timedelta(days=20)  # In milliseconds this still fits in 31 bits.
_POLL_S = 0.005
_STORE_ANSWERS_WITHIN_S = 3
_MAX_NAMED_RANKS = 8
_NCCL_HINT = (
    "Run it again with NCCL_DEBUG=INFO. Within a host, try NCCL_P2P_DISABLE=1, and give a container more /dev/shm "
    "(--shm-size=8g). Between hosts, set NCCL_SOCKET_IFNAME to the interface that joins them, or try NCCL_IB_DISABLE=1"
)
_GLOO_HINT = "Set GLOO_SOCKET_IFNAME to the interface that joins the hosts, and check their firewalls"

# Kept until exit, since a rank that is ahead may join a program's next group before this one is freed.
_servers: dict[int, dist.Store] = {}


class Rendezvous:
    """One rank's part in forming one process group."""

    def __init__(self, world: World, device: torch.device) -> None:
        self._world, self._device = world, device
        self._job = elastic.elastic_job()
        # After rank 0's host is lost, torchrun gives the other hosts its old address. Its own store is still there.
        self._host = self._job.host if self._job else os.environ["MASTER_ADDR"]
        self._port = self._job.port if self._job else int(os.environ["MASTER_PORT"])
        self._uses_agent_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        self._prefix = uuid.uuid4().hex if world.rank == 0 else None

    def init_process_group(self, timeout_s: float, connect_timeout_s: float) -> None:
        """Wait `timeout_s` for all ranks to start, and `connect_timeout_s` for their first all-reduce."""
        if self._job and self._uses_agent_store:
            log.warning(
                f"a new host cannot join this elastic job: its torchrun would hang. To allow that, start every "
                f"torchrun with {elastic.SHARED_STORE_VARIABLE}=1."
            )
        connect_timeout_s = min(connect_timeout_s, timeout_s)
        connect_flag = "timeout_s" if connect_timeout_s == timeout_s else "connect_timeout_s"
        # torchrun starts an elastic job's ranks together, so one that is late has been lost, and a restart is quicker.
        join_timeout_s, join_flag = (connect_timeout_s, connect_flag) if self._job else (timeout_s, "timeout_s")
        try:
            store = _within(join_timeout_s, self._meet)
        except (TimeoutError, dist.DistError) as error:
            raise RunError(
                f"{self._missing_ranks('joined')} did not join {_why(error, join_flag, join_timeout_s)}. Check that "
                f"every rank was started, is not frozen, and can reach {self._host}:{self._port}."
            ) from error
        try:
            _within(connect_timeout_s, lambda: self._first_all_reduce(store, timedelta(seconds=timeout_s)))
        except (TimeoutError, RuntimeError) as error:
            library, hint = ("NCCL", _NCCL_HINT) if self._device.type == "cuda" else ("gloo", _GLOO_HINT)
            raise RunError(
                f"{self._missing_ranks('reduced')} did not finish a first all-reduce over {library} "
                f"{_why(error, connect_flag, connect_timeout_s)}. {hint}."
            ) from error

    def connect_to_store(self) -> dist.Store:
        """Open another connection, whose keys belong to this process group alone."""
        return dist.PrefixStore(str(self._prefix), self._client())

    def _client(self) -> dist.Store:
        return dist.TCPStore(self._host, self._port, is_master=False, timeout=NO_TIMEOUT)

    def _meet(self) -> dist.Store:
        """Agree on a new key prefix, and return the store under it once every rank has joined.

        torchrun's store outlives a restart and still holds the dead ranks' addresses. The restart count cannot be the
        prefix, since each host has its own. So rank 0 draws a prefix and posts it in reply to each other rank's nonce.
        """
        rank = self._world.rank
        if rank == 0 and not (self._job or self._uses_agent_store):
            store: dist.Store = dist.TCPStore(
                self._host, self._port, is_master=True, timeout=NO_TIMEOUT, wait_for_workers=False, multi_tenant=True
            )
            if self._world.size > 1:
                _servers[self._port] = store
        else:
            _wait_for_port(self._host, self._port)
            store = self._client()
        mailbox = dist.PrefixStore(f"lerobot_like/{self._job.run_id if self._job else ''}", store)
        if rank > 0:
            nonce = uuid.uuid4().hex
            mailbox.set(f"nonce/{rank}", nonce)
            self._prefix = mailbox.get(f"reply/{nonce}").decode()
        group = dist.PrefixStore(str(self._prefix), store)
        group.set(f"joined/{rank}", socket.gethostname())
        if rank == 0:
            waiting = list(range(1, self._world.size))
            while waiting := [other for other in waiting if not group.check([f"joined/{other}"])]:
                for other in waiting:
                    if mailbox.check([f"nonce/{other}"]):  # It may be a dead rank's, so it is read again each time.
                        mailbox.set(f"reply/{mailbox.get(f'nonce/{other}').decode()}", str(self._prefix))
                time.sleep(_POLL_S)
            group.set("complete", "")
        group.wait(["complete"])
        return group

    def _first_all_reduce(self, store: dist.Store, timeout: timedelta) -> None:
        """NCCL connects only at its first collective, which is where a bad interface or P2P link hangs."""
        world, is_cuda = self._world, self._device.type == "cuda"
        if is_cuda:
            torch.cuda.set_device(self._device)  # The current device is per thread.
        library = "nccl" if is_cuda else "gloo"
        dist.init_process_group(library, store=store, rank=world.rank, world_size=world.size, timeout=timeout)
        total = torch.ones((), device=self._device)
        dist.all_reduce(total)
        if total.item() != world.size:
            raise RuntimeError(f"the sum of {world.size} ones came out as {total.item():g}")
        store.set(f"reduced/{world.rank}", "")

    def _missing_ranks(self, stage: str) -> str:
        """Name the ranks that have not reached `stage`, with their hosts where those are known."""

        def ask_the_store() -> list[str]:
            store = self.connect_to_store()
            missing = [rank for rank in range(self._world.size) if not store.check([f"{stage}/{rank}"])]
            hosts = {rank: store.get(f"joined/{rank}").decode() for rank in missing if store.check([f"joined/{rank}"])}
            return [f"{rank} (on {hosts[rank]})" if rank in hosts else str(rank) for rank in missing]

        try:
            if self._prefix is not None:
                socket.create_connection((self._host, self._port), _STORE_ANSWERS_WITHIN_S).close()
                return _name_ranks(_within(_STORE_ANSWERS_WITHIN_S, ask_the_store) or [str(self._world.rank)])
        except (OSError, dist.DistError):
            pass
        return "rank 0"  # It has not replied, or its store has stopped answering.


def _within(seconds: float, work: Callable[[], T]) -> T:
    """Return `work()`, or raise TimeoutError and leave it behind. An executor would wait for it at exit."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future.result(seconds)


def _wait_for_port(host: str, port: int) -> None:
    """torch's client would retry too, but with long pauses and a stack trace for each."""
    while True:
        try:
            return socket.create_connection((host, port), _STORE_ANSWERS_WITHIN_S).close()
        except OSError:
            time.sleep(0.05)


def _why(error: Exception, flag: str, timeout_s: float) -> str:
    if isinstance(error, TimeoutError):
        return f"within --backend.{flag}={timeout_s:g}"
    return f"({first_line(error)[:200]})"


def _name_ranks(ranks: Iterable[str]) -> str:
    first, *others = ranks
    if not others:
        return f"rank {first}"
    more = f" and {len(others) + 1 - _MAX_NAMED_RANKS} more" if len(others) >= _MAX_NAMED_RANKS else ""
    return f"ranks {', '.join([first, *others][:_MAX_NAMED_RANKS])}{more}"
