"""Data parallelism through accelerate: a whole model on each rank, and gradients averaged at every step."""

import os
import sys
import warnings
from contextlib import AbstractContextManager, suppress
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import nn

from lerobot_like.backends import launch
from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.backends.launch import World
from lerobot_like.backends.updater import Tensors, Updater
from lerobot_like.errors import InputError

T = TypeVar("T")


class DdpEnv(DeviceEnv):
    backend = "ddp"

    def __init__(self, device: torch.device, world: World, timeout_s: float) -> None:
        super().__init__(device, world)
        if device.type == "mps":
            raise InputError("ddp cannot run on an Apple GPU. Use --backend.type=single or --policy.device=cpu.")
        if device.type == "cuda" and device.index != world.local_rank:
            raise InputError(f"ddp cannot be moved to {device}. Choose GPUs with CUDA_VISIBLE_DEVICES instead.")
        if launch.launched_world() is None:  # A world of one still forms a real process group.
            os.environ.update(launch.rank_variables(1)[0])
        os.environ.setdefault("LOCAL_RANK", str(world.local_rank))
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, launch.usable_cores() // world.local_size)))
        os.environ["ACCELERATE_TORCH_DEVICE"] = str(device)
        os.environ["USE_TORCH_XLA"] = "0"  # An installed torch_xla would take accelerate over.
        from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
        from accelerate.utils import check_cuda_p2p_ib_support

        on_cpu = device.type == "cpu"
        if not on_cpu and not check_cuda_p2p_ib_support():  # As `accelerate launch` does, for RTX 40 cards.
            os.environ.setdefault("NCCL_P2P_DISABLE", "1")
            os.environ.setdefault("NCCL_IB_DISABLE", "1")
        if on_cpu and os.environ["OMP_NUM_THREADS"].isdecimal():
            torch.set_num_threads(max(1, int(os.environ["OMP_NUM_THREADS"])))
        if on_cpu and world.size > 1:
            _let_threads_finish_their_turn()
        self.accelerator = Accelerator(
            cpu=on_cpu,  # Without it, every CPU process takes itself for rank 0.
            mixed_precision="no",  # The Updater casts, so that bf16 means the same on every backend.
            kwargs_handlers=[
                InitProcessGroupKwargs(backend="gloo" if on_cpu else "nccl", timeout=timedelta(seconds=timeout_s)),
                DistributedDataParallelKwargs(broadcast_buffers=False, gradient_as_bucket_view=True),
            ],
        )
        if self.accelerator.num_processes != world.size:
            raise InputError(
                f"accelerate joined {self.accelerator.num_processes} processes, but the launcher started "
                f"{world.size}. Check the launcher's settings."
            )

    def mean(self, values: torch.Tensor) -> torch.Tensor:
        return self._reduce(values, dist.ReduceOp.SUM) / self.world_size

    def max(self, values: torch.Tensor) -> torch.Tensor:
        return self._reduce(values, dist.ReduceOp.MAX)

    def gather(self, value: T) -> list[T]:
        values = [value] * self.world_size
        dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: T) -> T:
        box = [value]
        dist.broadcast_object_list(box, src=0)
        return box[0]

    def barrier(self) -> None:
        dist.barrier(device_ids=None if self.gpu is None else [self.gpu])

    def close(self) -> None:
        from accelerate.state import AcceleratorState

        if dist.is_initialized():
            dist.destroy_process_group()
        AcceleratorState._reset_state(reset_partial_state=True)

    def _reduce(self, values: torch.Tensor, operation: dist.ReduceOp.RedOpType) -> torch.Tensor:
        values = values.to(self.device, copy=True)
        dist.all_reduce(values, operation)
        return values


class DdpUpdater(Updater):
    _devices: DdpEnv
    _buckets_are_final = False

    def _wrap(self, model: nn.Module) -> nn.Module:
        with warnings.catch_warnings():  # accelerate does not know the newer name of this argument.
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
            return self._devices.accelerator.prepare_model(model)

    def _keep_gradients_local(self) -> AbstractContextManager:
        return self._devices.accelerator.no_sync(self._wrapped)

    def _backward(self, batch: Tensors) -> Tensors:
        # DDP regroups its gradient buckets after the first pass. Beyond two ranks that changes the order of
        # the sums, so a resumed run's first step would round differently. A throwaway pass goes first.
        if not self._buckets_are_final and self._devices.world_size > 2:
            buffers = [buffer.clone() for buffer in self._model.buffers()]
            super()._backward(batch)
            self._optimizer.zero_grad()
            for buffer, before in zip(self._model.buffers(), buffers, strict=True):
                buffer.copy_(before)
            self._buckets_are_final = True
        return super()._backward(batch)


def _let_threads_finish_their_turn() -> None:
    """With every core busy, gloo's threads keep pre-empting each other, which triples an all-reduce's time."""
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with suppress(OSError):  # Some sandboxes forbid it, and then only speed is lost.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
