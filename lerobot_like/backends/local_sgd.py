"""Local SGD (Stich, 2019), for slow links: ranks step independently and average their weights periodically."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.backends.updater import PER_RANK_PREFIX, Tensors, Updater, UpdateRule, select_prefix

_EMA_PREFIX = "average/"
_GATHER_BYTES = 2**27  # The most that the main process's device receives at once, from all ranks together.
_HIGH_BITS_MASK = -(2**12)  # Keeps a float32's sign, exponent and leading 12 significant bits.


class LocalSgdUpdater(Updater):
    """At any step, `weights()` and `state()` return the mean over ranks without changing the ranks' own tensors."""

    def __init__(self, model: nn.Module, devices: DeviceEnv, rule: UpdateRule, state: Tensors | None = None) -> None:
        saved_ranks = {name.split("/")[0] for name in select_prefix(PER_RANK_PREFIX, state or {})}
        if state and len(saved_ranks) == devices.world_size:
            state = select_prefix(f"{PER_RANK_PREFIX}{devices.rank}/", state)
            model.load_state_dict(select_prefix(_EMA_PREFIX, state), strict=False)
        super().__init__(model, devices, rule, state)

    def weights(self, keep: bool = True) -> Tensors:
        weights = {name: tensor.detach().clone() for name, tensor in self._full_weights(use_ema=True)}
        self._all_reduce_mean(plain=[], exact=list(weights.values()))
        return self._to_cpu(weights.items(), keep)

    def state(self, keep: bool = True) -> Tensors:
        """Return the mean state, from which any backend can resume, and each rank's own, for an exact resume."""
        local = super().state() | self._to_cpu(self._local_weights(), keep=True)
        per_rank = self._gather_on_main(local)
        if not (keep and self._devices.is_main):
            return {}
        state = {}
        for name, _ in self._full_state():
            stacked = torch.stack([tensors[name] for tensors in per_rank])
            state[name] = stacked.double().mean(0).to(stacked.dtype)
        for rank, tensors in enumerate(per_rank):
            state |= {f"{PER_RANK_PREFIX}{rank}/{name}": tensor for name, tensor in tensors.items()}
        return state

    def _gather_on_main(self, local: Tensors) -> list[Tensors]:
        """Return every rank's CPU tensors on the main process, and an empty list elsewhere.

        They pass through the devices, a chunk at a time so that they fit. A gloo group would spare the devices, but it
        listens on the address of the host's name, which is often a loopback one where NCCL works.
        """
        devices = self._devices
        flat = torch.cat([tensor.reshape(-1).view(torch.uint8) for tensor in local.values()])
        received = [torch.empty_like(flat) for _ in range(devices.world_size)] if devices.is_main else []
        chunk_size = _GATHER_BYTES // devices.world_size
        for start in range(0, len(flat), chunk_size):
            chunk = flat[start : start + chunk_size].to(devices.device)
            chunks = [torch.empty_like(chunk) for _ in received]
            dist.gather(chunk, chunks or None, dst=0)
            for rank_bytes, rank_chunk in zip(received, chunks, strict=True):
                rank_bytes[start : start + chunk_size] = rank_chunk
        return [_from_bytes(rank_bytes, like=local) for rank_bytes in received]

    def _local_weights(self) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in self._full_weights(use_ema=False):
            yield f"weights/{name}", tensor
        for name, tensor in self._ema.items():
            yield f"{_EMA_PREFIX}{name}", tensor

    @torch.no_grad()
    def _optimizer_step(self) -> Tensor:
        norm = super()._optimizer_step()
        sync_every = self._devices.config.sync_every
        if self._steps_taken % sync_every == 0:
            untrained = [each for each in self._model.state_dict(keep_vars=True).values() if not each.requires_grad]
            self._all_reduce_mean(plain=list(self._parameters.values()), exact=untrained)
        return self._global_grad_norm if sync_every == 1 else norm

    def _grad_norm(self, gradients: list[Tensor]) -> Tensor:
        """Each rank clips by its local norm. A global gradient exists only if the weights are averaged every step."""
        if self._devices.config.sync_every == 1:
            flat = torch.cat([gradient.flatten() for gradient in gradients])
            self._global_grad_norm = self._devices.mean(flat).norm()
        return super()._grad_norm(gradients)

    @torch.no_grad()
    def _all_reduce_mean(self, plain: list[Tensor], exact: list[Tensor]) -> None:
        """Average tensors over ranks in place, in one all-reduce, since each costs several round trips.

        A value in `exact` that is the same on all ranks keeps its bits, so that frozen weights stay frozen. For that
        it is sent as two 12-bit halves, whose sums are exact in float32.
        """
        exact = [tensor for tensor in exact if tensor.is_floating_point()]
        flat_plain = self._flatten(plain)
        flat_exact = self._flatten(exact)
        high_bits = (flat_exact.view(torch.int32) & _HIGH_BITS_MASK).view(torch.float32)
        sums = torch.cat([flat_plain, high_bits, flat_exact - high_bits])
        dist.all_reduce(sums)
        plain_sum, high_sum, low_sum = sums.split([len(flat_plain), len(flat_exact), len(flat_exact)])
        _unflatten_into(plain, plain_sum / self._devices.world_size)
        _unflatten_into(exact, (high_sum.double() + low_sum) / self._devices.world_size)

    def _flatten(self, tensors: list[Tensor]) -> Tensor:
        empty = torch.empty(0, device=self._devices.device)  # torch.cat refuses an empty list.
        return torch.cat([empty, *(tensor.flatten().float() for tensor in tensors)])


def _from_bytes(flat: Tensor, like: Tensors) -> Tensors:
    parts = dict(zip(like, flat.split([tensor.nbytes for tensor in like.values()]), strict=True))
    # The clone aligns the bytes for their dtype.
    return {name: parts[name].clone().view(tensor.dtype).view(tensor.shape) for name, tensor in like.items()}


def _unflatten_into(tensors: list[Tensor], flat: Tensor) -> None:
    for tensor, values in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=False):
        tensor.copy_(values.view(tensor.shape))
