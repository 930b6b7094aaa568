"""torch's `fully_shard`: a rank keeps a slice of every weight, gradient and moment, and borrows a block to run it."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils.checkpoint import checkpoint

from lerobot_like.backends.blocks import blocks
from lerobot_like.backends.updater import Updater
from lerobot_like.errors import InputError


class FsdpUpdater(Updater):
    def _place(self, model: nn.Module) -> nn.Module:
        """From the CPU, a block at a time, so the whole model is never on one device."""
        model.to(memory_format=torch.contiguous_format)
        mesh = self._mesh()
        for block in blocks(model):
            if self._devices.config.activation_checkpointing:
                block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
            block.register_forward_hook(_own_memory)
            fully_shard(block, mesh=mesh)
        fully_shard(model, mesh=mesh, reshard_after_forward=False)  # The backward pass needs it at once.
        return model

    def _mesh(self) -> DeviceMesh:
        devices = self._devices
        per_host = devices.gather(devices.local_world_size)
        n_hosts, is_even = devices.world_size // per_host[0], len(set(per_host)) == 1
        if devices.config.hybrid is None:
            devices.config.hybrid = is_even and n_hosts > 1 and per_host[0] > 1
        if not devices.config.hybrid:
            return init_device_mesh(devices.device.type, (devices.world_size,))
        if not is_even:
            raise InputError("--backend.hybrid needs the same number of processes on each host. Set it to false.")
        return init_device_mesh(devices.device.type, (n_hosts, per_host[0]), mesh_dim_names=("hosts", "shards"))

    def _norm(self, gradients: list[Tensor]) -> Tensor:
        norm: Any = super()._norm(gradients)
        return norm.full_tensor()

    def _call_update(self) -> None:
        """On whole tensors, as on other backends: a shard cannot be mixed with a buffer, or set through `.data`."""
        places = [
            (module, name, shard)
            for module in self._model.modules()
            for name, shard in module.named_parameters(recurse=False, remove_duplicate=False)
        ]
        shards: dict[int, Any] = {id(shard): shard for _, _, shard in places}
        wholes = {key: nn.Parameter(shard.full_tensor(), shard.requires_grad) for key, shard in shards.items()}
        for module, name, shard in places:
            module._parameters[name] = wholes[id(shard)]
        super()._call_update()
        for module, name, shard in places:
            module._parameters[name] = shard
        for key, shard in shards.items():
            shard.copy_(self._split(shard, wholes[key].detach()))

    def _split(self, parameter: Any, whole: Tensor) -> Tensor:
        whole = whole.to(self._devices.device)
        # Every rank has `whole`, so none sends. The clone lets go of all but this rank's slice.
        return distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None).clone()

    def _join(self, parameter: Tensor, piece: Any) -> Tensor:
        return piece.full_tensor()

    def _held_bytes(self, piece: Tensor) -> int:
        return super()._held_bytes(piece.to_local() if isinstance(piece, DTensor) else piece)


def _own_memory(block: nn.Module, inputs: Any, output: Any) -> Any:
    """FSDP hooks into a block's output. On a view, an in-place operation would drop the hook without a word."""
    return output.clone() if isinstance(output, Tensor) and output._is_view() else output
