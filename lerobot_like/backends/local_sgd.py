"""Local SGD (Stich, 2019): ranks step alone, and average their weights now and then. For slow links."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.backends.updater import PER_RANK, Tensors, Updater, UpdateRule, under

_HIGH_HALF = -(2**12)  # A mask for a float32's sign, exponent and leading 12 bits.


class LocalSgdUpdater(Updater):
    """`weights()` and `state()` give the mean over ranks at any step, and leave the ranks as they are."""

    def __init__(self, model: nn.Module, devices: DeviceEnv, rule: UpdateRule, state: Tensors | None = None) -> None:
        saved_ranks = {name.split("/")[0] for name in under(PER_RANK, state or {})}
        if state and len(saved_ranks) == devices.world_size:
            state = under(f"{PER_RANK}{devices.rank}/", state)
            model.load_state_dict(under("average/", state), strict=False)
        super().__init__(model, devices, rule, state)
        # NCCL would bring every rank's state onto the first GPU.
        timeout = timedelta(seconds=devices.config.timeout_s)
        self._between_hosts: Any = None if devices.gpu is None else dist.new_group(backend="gloo", timeout=timeout)

    def weights(self, keep: bool = True) -> Tensors:
        weights = {name: tensor.detach().clone() for name, tensor in self._whole_weights(averaged=True)}
        self._take_means([], list(weights.values()))
        return self._kept(iter(weights.items()), keep)

    def state(self, keep: bool = True) -> Tensors:
        """Beside the mean, which any layout can go on from, each rank's own."""
        own = super().state() | self._kept(self._own_weights(), keep=True)
        ranks = [own] * self._devices.world_size
        dist.gather_object(own, ranks if self._devices.is_main else None, dst=0, group=self._between_hosts)
        if not (keep and self._devices.is_main):
            return {}
        state = {}
        for name, _ in self._whole_state():
            state[name] = torch.stack([each[name] for each in ranks]).double().mean(0).to(own[name].dtype)
        return state | {f"{PER_RANK}{rank}/{name}": t for rank, each in enumerate(ranks) for name, t in each.items()}

    def _own_weights(self) -> Iterator[tuple[str, Tensor]]:
        yield from ((f"weights/{name}", tensor) for name, tensor in self._whole_weights(averaged=False))
        yield from ((f"average/{name}", tensor) for name, tensor in self._average.items())

    @torch.no_grad()
    def _descend(self) -> Tensor:
        norm = super()._descend()
        if self._steps_taken % self._devices.config.sync_every == 0:
            others = [tensor for tensor in self._model.state_dict(keep_vars=True).values() if not tensor.requires_grad]
            self._take_means(list(self._parameters.values()), others)
            if self._devices.config.sync_every == 1:
                return self._shared_norm
        return norm

    def _norm(self, gradients: list[Tensor]) -> Tensor:
        """Each rank clips by its own. Only ranks that always agree on the weights have a global gradient to report."""
        if self._devices.config.sync_every == 1:
            self._shared_norm = self._devices.mean(torch.cat([each.flatten() for each in gradients])).norm()
        return super()._norm(gradients)

    @torch.no_grad()
    def _take_means(self, trained: list[Tensor], others: list[Tensor]) -> None:
        """In place, and in one message, since on a slow link each one costs several round trips.

        Of `others`, what all ranks agree on stays exactly as it is, so what is frozen stays so. For that each number
        travels as two halves of 12 bits, whose sums in float32 are exact.
        """
        others = [tensor for tensor in others if tensor.is_floating_point()]
        plain, exact = (
            torch.cat([torch.empty(0, device=self._devices.device), *(each.flatten().float() for each in tensors)])
            for tensors in (trained, others)
        )
        high = (exact.view(torch.int32) & _HIGH_HALF).view(torch.float32)
        dist.all_reduce(sums := torch.cat([plain, high, exact - high]))
        plain, high, low = sums.split([len(plain), len(exact), len(exact)])
        for tensors, total in (trained, plain), (others, high.double() + low):
            means = (total / self._devices.world_size).split([tensor.numel() for tensor in tensors])
            for tensor, mean in zip(tensors, means, strict=False):
                tensor.copy_(mean.view(tensor.shape))
