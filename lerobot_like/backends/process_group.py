"""A torch.distributed process group: NCCL between GPUs, gloo between CPUs."""

import dataclasses
import os
import sys
from contextlib import AbstractContextManager, suppress
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from lerobot_like.backends.config import BackendConfig
from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.errors import InputError
from lerobot_like.runtime import launcher, nccl
from lerobot_like.runtime.launcher import World
from lerobot_like.runtime.rendezvous import NO_TIMEOUT, Rendezvous
from lerobot_like.runtime.watchdog import Watchdog
from lerobot_like.utils import heartbeat

T = TypeVar("T")


class GroupEnv(DeviceEnv):
    """One rank of a process group. Its `config` is a copy in which FSDP's `hybrid` is resolved."""

    def __init__(self, device: torch.device, world: World, config: BackendConfig) -> None:
        super().__init__(device, world, config)
        self._owns_group = not dist.is_initialized()  # The user's script may have initialized it already.
        self._rendezvous: Rendezvous | None = None
        self._init_process_group(timedelta(seconds=config.timeout_s))
        if config.type == "fsdp" and config.hybrid is None:
            hosts_are_equal = len(set(self.gather(self.local_world_size))) == 1
            hybrid = hosts_are_equal and 1 < self.local_world_size <= self.world_size // 2
            self.config = dataclasses.replace(config, hybrid=hybrid)

    def hand_timeout_to(self, watchdog: Watchdog) -> None:
        if self.world_size > 1 and self._rendezvous:
            watchdog.connect(self._rendezvous.connect_to_store())
            # Older versions of torch have only the private name, and newer ones may drop it.
            (getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout)(NO_TIMEOUT)
        elif self.world_size > 1:
            watchdog.excuse_waits()

    def mean(self, values: torch.Tensor) -> torch.Tensor:
        return self._all_reduce(values, dist.ReduceOp.SUM) / self.world_size

    def max(self, values: torch.Tensor) -> torch.Tensor:
        return self._all_reduce(values, dist.ReduceOp.MAX)

    def gather(self, value: T) -> list[T]:
        values = [value] * self.world_size
        with _waiting_for_ranks():
            dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: T) -> T:
        objects = [value]
        with _waiting_for_ranks():
            dist.broadcast_object_list(objects, src=0)
        return objects[0]

    def barrier(self) -> None:
        with _waiting_for_ranks():
            dist.barrier(device_ids=None if self.gpu is None else [self.gpu])

    def close(self) -> None:
        if self._owns_group and dist.is_initialized():
            dist.destroy_process_group()
        super().close()

    def _init_process_group(self, timeout: timedelta) -> None:
        if self.device.type == "mps":
            raise InputError(f"{self.backend} cannot run on an Apple GPU. Use --backend.type=single or the CPU.")
        if self.gpu not in (None, self.local_rank):
            raise InputError(f"{self.backend} cannot be moved to {self.device}. Use CUDA_VISIBLE_DEVICES instead.")
        if launcher.launched_world() is None:  # A single process still forms a real process group.
            os.environ.update(launcher.rank_variables(1)[0])
        os.environ.setdefault("LOCAL_RANK", str(self.local_rank))
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, launcher.usable_cores() // self.local_world_size)))
        if self.gpu is None:
            if os.environ["OMP_NUM_THREADS"].isdecimal():
                torch.set_num_threads(max(1, int(os.environ["OMP_NUM_THREADS"])))
            if self.world_size > 1:
                _use_batch_scheduling()
        elif nccl.needs_p2p_disabled(torch.cuda.get_device_name(self.device)):
            nccl.disable_p2p()
        if self._owns_group:
            self._rendezvous = Rendezvous(World(self.rank, self.world_size), self.device)
            with heartbeat.activity("joining the other ranks", heartbeat.Liveness.ALWAYS):
                self._rendezvous.init_process_group(timeout.total_seconds(), self.config.connect_timeout_s)

    def _all_reduce(self, values: torch.Tensor, operation: dist.ReduceOp.RedOpType) -> torch.Tensor:
        values = values.to("cpu" if self.gpu is None else self.device, copy=True)
        dist.all_reduce(values, operation)
        return values


def _waiting_for_ranks() -> AbstractContextManager:
    return heartbeat.activity("waiting for the other ranks", heartbeat.Liveness.SHARED)


def _use_batch_scheduling() -> None:
    """Stop gloo's threads from preempting each other, which triples an all-reduce's time when every core is busy."""
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with suppress(OSError):  # Some sandboxes forbid this, which costs only speed.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
