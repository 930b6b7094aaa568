"""Data parallelism through accelerate: a whole model on each rank, and gradients averaged at every step."""

import os
import warnings
from contextlib import AbstractContextManager
from datetime import timedelta

from torch import nn

from lerobot_like.backends.process_group import GroupEnv
from lerobot_like.backends.updater import Tensors, Updater
from lerobot_like.errors import InputError


class DdpEnv(GroupEnv):
    def close(self) -> None:
        from accelerate.state import AcceleratorState

        super().close()
        AcceleratorState._reset_state(reset_partial_state=True)

    def _join(self, timeout: timedelta) -> None:
        super()._join(timeout)
        os.environ["ACCELERATE_TORCH_DEVICE"] = str(self.device)
        os.environ["USE_TORCH_XLA"] = "0"  # An installed torch_xla would take accelerate over.
        from accelerate import Accelerator, DistributedDataParallelKwargs
        from accelerate.utils import check_cuda_p2p_ib_support

        if self.gpu is not None and not check_cuda_p2p_ib_support():  # accelerate insists, for the cards it knows.
            os.environ.setdefault("NCCL_P2P_DISABLE", "1")
            os.environ.setdefault("NCCL_IB_DISABLE", "1")
        self.accelerator = Accelerator(
            cpu=self.gpu is None,  # Without it, every CPU process takes itself for rank 0.
            mixed_precision="no",  # The Updater casts, so that bf16 means the same on every backend.
            kwargs_handlers=[DistributedDataParallelKwargs(broadcast_buffers=False, gradient_as_bucket_view=True)],
        )
        if self.accelerator.num_processes != self.world_size:
            raise InputError(
                f"accelerate joined {self.accelerator.num_processes} processes, but the launcher started "
                f"{self.world_size}. Check the launcher's settings."
            )


class DdpUpdater(Updater):
    _devices: DdpEnv
    _buckets_are_final = False

    def _wrap(self, model: nn.Module) -> nn.Module:
        with warnings.catch_warnings():  # accelerate does not know the newer name of this argument.
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
            return self._devices.accelerator.prepare_model(model)

    def _keep_gradients_local(self) -> AbstractContextManager:
        return self._devices.accelerator.no_sync(self._wrapped)

    def _accumulate(self, batch: Tensors) -> Tensors:
        # DDP regroups its gradient buckets after the first pass. Beyond two ranks that changes the order of
        # the sums, so a resumed run's first step would round differently. A throwaway pass goes first.
        if not self._buckets_are_final and self._devices.world_size > 2:
            buffers = [buffer.clone() for buffer in self._model.buffers()]
            super()._accumulate(batch)
            self._optimizer.zero_grad()
            for buffer, before in zip(self._model.buffers(), buffers, strict=True):
                buffer.copy_(before)
            self._buckets_are_final = True
        return super()._accumulate(batch)
