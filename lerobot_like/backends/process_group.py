"""Several processes joined by torch.distributed: NCCL between GPUs, gloo between CPUs."""

import os
import sys
import time
import uuid
from contextlib import AbstractContextManager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lerobot_like import pulse
from lerobot_like.backends import launch
from lerobot_like.backends.config import BackendConfig
from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.backends.launch import World
from lerobot_like.backends.watchdog import Watchdog
from lerobot_like.errors import InputError, RunError, first_line

T = TypeVar("T")

_FOR_EVER = timedelta(days=20)  # In milliseconds it still fits 31 bits.


class GroupEnv(DeviceEnv):
    def __init__(self, device: torch.device, world: World, config: BackendConfig) -> None:
        super().__init__(device, world, config)
        self._joined_here = not dist.is_initialized()  # A user's own script may have joined already.
        self._join(timedelta(seconds=config.timeout_s))

    def hand_time_out_to(self, watchdog: Watchdog) -> None:
        if self.world_size > 1 and self._joined_here and "MASTER_PORT" in os.environ and self.backend != "xla":
            watchdog.connect(_connect(_FOR_EVER), self.broadcast(uuid.uuid4().hex))
            getattr(dist, "set_timeout", dist.distributed_c10d._set_pg_timeout)(_FOR_EVER)  # By torch's version.
        elif self.world_size > 1:
            watchdog.excuse_waits()

    def mean(self, values: torch.Tensor) -> torch.Tensor:
        return self._reduce(values, dist.ReduceOp.SUM) / self.world_size

    def max(self, values: torch.Tensor) -> torch.Tensor:
        return self._reduce(values, dist.ReduceOp.MAX)

    def gather(self, value: T) -> list[T]:
        values = [value] * self.world_size
        with _waiting():
            dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: T) -> T:
        box = [value]
        with _waiting():
            dist.broadcast_object_list(box, src=0)
        return box[0]

    def barrier(self) -> None:
        with _waiting():
            dist.barrier(device_ids=None if self.gpu is None else [self.gpu])

    def close(self) -> None:
        if self._joined_here and dist.is_initialized():
            dist.destroy_process_group()

    def _join(self, timeout: timedelta) -> None:
        if self.device.type == "mps":
            raise InputError(f"{self.backend} cannot run on an Apple GPU. Use --backend.type=single or the CPU.")
        if self.gpu not in (None, self.local_rank):
            raise InputError(f"{self.backend} cannot be moved to {self.device}. Use CUDA_VISIBLE_DEVICES instead.")
        if launch.launched_world() is None:  # A world of one still forms a real process group.
            os.environ.update(launch.rank_variables(1)[0])
        os.environ.setdefault("LOCAL_RANK", str(self.local_rank))
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, launch.usable_cores() // self.local_world_size)))
        if self.gpu is None:
            if os.environ["OMP_NUM_THREADS"].isdecimal():
                torch.set_num_threads(max(1, int(os.environ["OMP_NUM_THREADS"])))
            if self.world_size > 1:
                _let_threads_finish_their_turn()
        elif "RTX 40" in torch.cuda.get_device_name(self.device):  # Between these, NCCL's fast paths hang.
            os.environ.setdefault("NCCL_P2P_DISABLE", "1")
            os.environ.setdefault("NCCL_IB_DISABLE", "1")
        if self._joined_here:
            try:
                with pulse.doing("joining the other ranks", pulse.Life.ALWAYS):
                    library = "gloo" if self.gpu is None else "nccl"
                    dist.init_process_group(library, timeout=timeout, **self._meet(timeout))
            except dist.DistError as error:
                raise RunError(
                    f"the {self.world_size} ranks did not all join within --backend.timeout_s="
                    f"{self.config.timeout_s:g}: {first_line(error)}. Check that each was started, and can reach "
                    "MASTER_ADDR and MASTER_PORT."
                ) from error

    def _meet(self, timeout: timedelta) -> dict[str, Any]:
        """torchrun's store outlasts a restart, and still holds the dead ranks' addresses. So take a new part of it.

        Its restart count would not do for a name, since each host has its own. Rank 0 makes one up, and gives it
        in answer to each other rank's fresh question.
        """
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            return {}
        store, name = _connect(timeout), uuid.uuid4().hex
        if self.is_main:
            deadline = time.monotonic() + timeout.total_seconds()
            for rank in range(1, self.world_size):
                while not store.check([f"{name}/heard/{rank}"]):
                    if time.monotonic() > deadline:
                        raise dist.DistStoreError(f"rank {rank} is missing")
                    store.set(f"answer/{store.get(f'question/{rank}').decode()}", name)
                    time.sleep(0.001)
        else:
            store.set(f"question/{self.rank}", name)
            name = store.get(f"answer/{name}").decode()
            store.set(f"{name}/heard/{self.rank}", "")
        return {"store": dist.PrefixStore(name, store), "rank": self.rank, "world_size": self.world_size}

    def _reduce(self, values: torch.Tensor, operation: dist.ReduceOp.RedOpType) -> torch.Tensor:
        values = values.to("cpu" if self.gpu is None else self.device, copy=True)
        dist.all_reduce(values, operation)
        return values


def _connect(timeout: timedelta) -> dist.Store:
    return dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), is_master=False, timeout=timeout)


def _waiting() -> AbstractContextManager:
    return pulse.doing("waiting for the other ranks", pulse.Life.SHARED)


def _let_threads_finish_their_turn() -> None:
    """With every core busy, gloo's threads keep pre-empting each other, which triples an all-reduce's time."""
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with suppress(OSError):  # Some sandboxes forbid it, and then only speed is lost.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
