"""XLA's device mesh, on one host or on a pod."""

import os
from collections.abc import Sequence
from datetime import timedelta
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from lerobot_like.backends.config import BackendConfig
from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.backends.process_group import GroupEnv
from lerobot_like.backends.updater import Tensors
from lerobot_like.errors import InputError, first_line
from lerobot_like.runtime.launcher import World

T = TypeVar("T")
M = TypeVar("M", bound=nn.Module)

_MESH_AXIS = "fsdp"


def open_xla(config: BackendConfig, device_name: str | None) -> DeviceEnv:
    """Start XLA's runtime in SPMD mode. Its CPU devices are used only on request."""
    if device_name not in (None, "cpu", "xla"):
        raise InputError(f"--backend.type=xla cannot run on --policy.device={device_name}. Drop one of the two.")
    if device_name == "cpu" and os.environ.setdefault("PJRT_DEVICE", "CPU") != "CPU":
        raise InputError(f"--policy.device=cpu, but PJRT_DEVICE={os.environ['PJRT_DEVICE']}. Drop one of the two.")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # The compiler logs internal warnings at every compilation.
    os.environ.setdefault("XLA_NO_SPECIAL_SCALARS", "1")  # Otherwise a scalar that reaches 0 or 1 causes a recompile.
    device_was_requested = "PJRT_DEVICE" in os.environ
    try:
        import torch_xla
        import torch_xla.runtime as xr
    except ImportError as error:
        raise InputError(f"torch_xla cannot be imported: {first_line(error)}. It needs torch 2.9.") from error
    if xr.device_type() == "CPU" and not device_was_requested:
        del os.environ["PJRT_DEVICE"]
        raise InputError("XLA finds no TPU. To run on its CPU devices, set PJRT_DEVICE=CPU CPU_NUM_DEVICES=4.")
    if not xr.is_spmd():
        xr.use_spmd()
    torch_xla._XLAC._xla_set_mat_mul_precision("highest")  # By default a TPU multiplies fp32 matrices in bf16.
    world = World(rank=xr.process_index(), size=xr.process_count())
    env_class = XlaEnv if world.size == 1 else PodEnv
    return env_class(torch_xla.device(), world, config)


class XlaEnv(DeviceEnv):
    """One process that drives all of its host's devices, as a one-dimensional mesh."""

    def __init__(self, device: torch.device, world: World, config: BackendConfig) -> None:
        import torch_xla.distributed.spmd as xs
        import torch_xla.runtime as xr

        super().__init__(device, world, config)
        self.devices_per_process = xr.addressable_runtime_device_count()
        self._n_devices = xr.global_runtime_device_count()
        self._mesh = xs.Mesh(np.arange(self._n_devices), (self._n_devices,), (_MESH_AXIS,))

    def describe(self) -> list[str]:
        import torch_xla

        return [f"xla ({name})" for name in torch_xla._XLAC._xla_get_runtime_devices()]

    def place(self, model: M) -> M:
        model.to(memory_format=torch.contiguous_format).to(self.device)
        for parameter in model.parameters():  # A tensor is transferred only once it is annotated or used.
            self.shard(parameter)
        return model

    def shard(self, tensor: Tensor) -> Tensor:
        """With `--backend.shard`, shard a tensor along its first evenly divisible axis. Otherwise it is replicated."""
        import torch_xla.distributed.spmd as xs

        divisible_axes = [axis for axis, size in enumerate(tensor.shape) if size % self._n_devices == 0]
        if self.config.shard and divisible_axes:
            spec = tuple(_MESH_AXIS if axis == divisible_axes[0] else None for axis in range(tensor.ndim))
            xs.mark_sharding(tensor, self._mesh, spec)
        return tensor

    def shard_batch_axis(self, activations: Tensor) -> None:
        import torch_xla.distributed.spmd as xs

        batch_axis = _MESH_AXIS if len(activations) % self._n_devices == 0 else None
        xs.mark_sharding(activations, self._mesh, _partition_spec(batch_axis, activations.ndim))

    def send(self, batch: Tensors) -> Tensors:
        import torch_xla.core.xla_model as xm
        import torch_xla.distributed.spmd as xs

        sent = {}
        for key, values in batch.items():
            if len(values) % self.devices_per_process:
                raise InputError(
                    f"a batch of {len(values)} cannot be split over {self.devices_per_process} devices. "
                    f"Use a multiple of {self.devices_per_process}."
                )
            spec = xs.ShardingSpec(self._mesh, _partition_spec(_MESH_AXIS, values.ndim), minibatch=self.world_size > 1)
            (sent[key],) = xm.send_cpu_data_to_device([values.contiguous()], self.device, spec)
        return sent

    def to_host(self, tensors: Sequence[Tensor]) -> Tensor:
        import torch_xla

        torch_xla.sync()  # Otherwise the pending graph would run once for each tensor.
        return torch.stack([tensor.cpu() for tensor in tensors])


class PodEnv(XlaEnv, GroupEnv):
    """Several hosts. XLA moves the tensors, and gloo carries the few messages between the processes."""

    is_in_lockstep = True

    def deal(self, items: Sequence[T]) -> Sequence[T]:
        return items  # All hosts must run the same programs, so each runs every episode.

    def collect(self, results: list[T]) -> list[T]:
        return self.broadcast(results)

    def _init_process_group(self, timeout: timedelta) -> None:
        import torch_xla.distributed.xla_backend  # noqa: F401  (It registers xla://.)

        if self._owns_group:
            dist.init_process_group("gloo", init_method="xla://", timeout=timeout)


def _partition_spec(first_axis: str | None, ndim: int) -> tuple[str | None, ...]:
    return (first_axis,) + (None,) * (ndim - 1)
