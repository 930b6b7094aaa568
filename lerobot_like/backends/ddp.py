"""DistributedDataParallel through accelerate: each rank has a replica, and gradients are all-reduced at every step."""

import os
import warnings
from contextlib import AbstractContextManager
from datetime import timedelta

from torch import nn

from lerobot_like.backends.process_group import GroupEnv
from lerobot_like.backends.split import MicroBatch
from lerobot_like.backends.updater import Tensors, Updater
from lerobot_like.errors import InputError
from lerobot_like.runtime import nccl


class DdpEnv(GroupEnv):
    def close(self) -> None:
        from accelerate.state import AcceleratorState

        super().close()
        AcceleratorState._reset_state(reset_partial_state=True)

    def _init_process_group(self, timeout: timedelta) -> None:
        os.environ["ACCELERATE_TORCH_DEVICE"] = str(self.device)
        os.environ["USE_TORCH_XLA"] = "0"  # Otherwise accelerate uses torch_xla whenever it is installed.
        from accelerate import Accelerator, DistributedDataParallelKwargs
        from accelerate.utils import check_cuda_p2p_ib_support

        if self.gpu is not None and not check_cuda_p2p_ib_support():  # accelerate requires this on some GPUs.
            nccl.disable_p2p()
        super()._init_process_group(timeout)
        self.accelerator = Accelerator(
            cpu=self.gpu is None,  # Without it, every CPU process assumes that it is rank 0.
            mixed_precision="no",  # The Updater applies autocast, so that bf16 is the same on every backend.
            kwargs_handlers=[DistributedDataParallelKwargs(broadcast_buffers=False, gradient_as_bucket_view=True)],
        )
        if self.accelerator.num_processes != self.world_size:
            raise InputError(
                f"accelerate has a world size of {self.accelerator.num_processes}, but the launcher's is "
                f"{self.world_size}. Check the launcher's settings."
            )


class DdpUpdater(Updater):
    _devices: DdpEnv
    _buckets_are_final = False

    def _wrap(self, model: nn.Module) -> nn.Module:
        with warnings.catch_warnings():  # accelerate does not know the newer name of this argument.
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
            return self._devices.accelerator.prepare_model(model)

    def _no_sync(self) -> AbstractContextManager:
        return self._devices.accelerator.no_sync(self._wrapped)

    def _accumulate_gradients(self, batch: Tensors, plan: list[MicroBatch]) -> Tensors:
        # DDP rebuilds its gradient buckets after the first backward pass. With more than two ranks that changes the
        # order of summation, so a resumed run's first step would round differently. A discarded pass prevents it.
        if not self._buckets_are_final and self._devices.world_size > 2:
            saved_buffers = [buffer.clone() for buffer in self._model.buffers()]
            super()._accumulate_gradients(batch, plan)
            self._optimizer.zero_grad()
            for buffer, saved in zip(self._model.buffers(), saved_buffers, strict=True):
                buffer.copy_(saved)
            self._buckets_are_final = True
        return super()._accumulate_gradients(batch, plan)
