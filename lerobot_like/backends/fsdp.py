"""FSDP 2 (`fully_shard`): weights, gradients and optimizer state are sharded, and a block is all-gathered to run."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils.checkpoint import checkpoint

from lerobot_like.backends.blocks import find_blocks
from lerobot_like.backends.updater import Updater
from lerobot_like.errors import InputError


class FsdpUpdater(Updater):
    _communicates_in_every_pass = True

    def _place(self, model: nn.Module) -> nn.Module:
        """Shard the model from the CPU one block at a time, so that no device ever holds all of it."""
        model.to(memory_format=torch.contiguous_format)
        mesh = self._make_mesh()
        for block in find_blocks(model):
            if self._devices.config.activation_checkpointing:
                block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
            block.register_forward_hook(_clone_if_view)
            fully_shard(block, mesh=mesh)
        fully_shard(model, mesh=mesh, reshard_after_forward=False)  # The backward pass needs the root's weights first.
        return model

    def _make_mesh(self) -> DeviceMesh:
        devices = self._devices
        if not devices.config.hybrid:
            return init_device_mesh(devices.device.type, (devices.world_size,))
        if len(set(devices.gather(devices.local_world_size))) > 1:
            raise InputError("--backend.hybrid needs the same number of processes on each host. Set it to false.")
        shape = (devices.world_size // devices.local_world_size, devices.local_world_size)
        return init_device_mesh(devices.device.type, shape, mesh_dim_names=("replicate", "shard"))

    def _grad_norm(self, gradients: list[Tensor]) -> Tensor:
        norm: Any = super()._grad_norm(gradients)
        return norm.full_tensor()

    def _call_model_update(self) -> None:
        """Swap full tensors in for the call, since a DTensor cannot be mixed with a buffer or set through `.data`."""
        uses = [
            (module, name, shard)
            for module in self._model.modules()
            for name, shard in module.named_parameters(recurse=False, remove_duplicate=False)
        ]
        shards: dict[int, Any] = {id(shard): shard for _, _, shard in uses}  # A tied parameter is gathered once.
        full = {key: nn.Parameter(shard.full_tensor(), shard.requires_grad) for key, shard in shards.items()}
        for module, name, shard in uses:
            module._parameters[name] = full[id(shard)]
        super()._call_model_update()
        for module, name, shard in uses:
            module._parameters[name] = shard
        for key, shard in shards.items():
            shard.copy_(self._shard_like(shard, full[key].detach()))

    def _shard_like(self, parameter: Any, full: Tensor) -> Tensor:
        full = full.to(self._devices.device)
        # Every rank has the full tensor, so nothing is sent. The clone frees all but this rank's shard.
        return distribute_tensor(full, parameter.device_mesh, parameter.placements, src_data_rank=None).clone()

    def _full_tensor(self, parameter: Tensor, shard: Any) -> Tensor:
        return shard.full_tensor()

    def _local_bytes(self, shard: Tensor) -> int:
        return super()._local_bytes(shard.to_local() if isinstance(shard, DTensor) else shard)


def _clone_if_view(block: nn.Module, inputs: Any, output: Any) -> Any:
    """FSDP registers a backward hook on a block's output, which an in-place operation on a view silently drops."""
    return output.clone() if isinstance(output, Tensor) and output._is_view() else output
