"""The training step as one XLA graph for each micro-batch."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lerobot_like.backends.updater import Tensors, Updater
from lerobot_like.backends.xla.adamw import TraceableAdamW
from lerobot_like.backends.xla.device_env import XlaEnv
from lerobot_like.utils import seeding

_SELU_ALPHA = 1.6732632423543772
_SELU_SCALE = 1.0507009873554805


class XlaUpdater(Updater):
    _devices: XlaEnv

    def _step(self, batch: Tensors, lr_scale: float, batch_sizes: Sequence[int] | None) -> Tensors:
        import torch_xla

        metrics = super()._step(batch, lr_scale, batch_sizes)
        torch_xla.sync()
        return metrics

    def _adamw(self, *args: Any, **kwargs: Any) -> torch.optim.AdamW:
        return TraceableAdamW(*args, **kwargs)

    def _init_optimizer_state(self) -> None:
        super()._init_optimizer_state()
        # Replace the traced zeros with device data, which is what every later step starts from.
        for parameter, state in self._optimizer.state.items():
            for key, tensor in list(state.items()):
                self._set_optimizer_state(parameter, key, torch.zeros(tensor.shape))

    def _seed_dropout(self) -> None:
        import torch_xla

        # The seed does not depend on the rank: all hosts run one program, with one generator.
        torch_xla.manual_seed(seeding.derived_seed(self._rule.seed, seeding.Stream.DROPOUT, self._steps_taken) % 2**31)

    def _forward_backward(self, micro_batch: Tensors, weight: float) -> Tensors:
        import torch_xla

        if any(parameter.grad is not None for parameter in self._parameters.values()):
            torch_xla.sync()  # Otherwise all micro-batches would form one graph and be in memory together.
        outputs = super()._forward_backward(micro_batch, weight)
        for parameter in self._parameters.values():
            if parameter.grad is not None:
                self._devices.shard(parameter.grad)
        return outputs

    @contextmanager
    def _autocast(self) -> Iterator[None]:
        shard_activations = _ShardActivations(self._devices) if self._devices.config.shard else nullcontext()
        with super()._autocast(), _DecomposeElu(), shard_activations:
            yield

    def _shard_like(self, parameter: Tensor, full: Tensor) -> Tensor:
        return self._devices.shard(full.to(self._devices.device))

    def _full_tensor(self, parameter: Tensor, shard: Tensor) -> Tensor:
        """Assemble the shards on the host. `.cpu()` would compile an all-gather for each tensor."""
        import torch_xla.core.xla_model as xm
        import torch_xla.distributed.spmd as xs

        if _n_shards(shard) == 1:
            return shard
        xm.wait_device_ops()  # Unlike `.cpu()`, reading shards fails if the step that writes them is still running.
        local_shards = [(each.indices, each.data) for each in xs.XLAShardedTensor(shard).local_shards]
        full = torch.empty(shard.shape, dtype=shard.dtype)
        for indices, padded in itertools.chain(*self._devices.gather(local_shards)):
            without_padding = tuple(slice(axis.stop - axis.start) for axis in indices)
            full[tuple(indices)] = padded[without_padding]
        return full

    def _local_bytes(self, shard: Tensor) -> int:
        return super()._local_bytes(shard) // _n_shards(shard)  # Per device.


class _ShardActivations(TorchFunctionMode):
    """Shards each layer's output along the batch axis. The compiler would shard it as the layer's weights are."""

    def __init__(self, devices: XlaEnv) -> None:
        super().__init__()
        self._devices = devices

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function in (F.linear, F.conv1d, F.conv2d, F.conv_transpose1d, F.layer_norm, F.group_norm):
            self._devices.shard_batch_axis(result)
        return result


class _DecomposeElu(TorchFunctionMode):
    """Computes ELU from primitives: torch_xla 2.9's backward uses the input as the output, and is wrong below zero."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function not in (F.elu, F.celu, F.selu) or kwargs.get("inplace"):  # In place, the input is the output.
            return function(*args, **kwargs)
        values = args[0]
        alpha = kwargs.get("alpha", _SELU_ALPHA)
        negative_branch = alpha * (values.clamp(max=0) / (alpha if function is F.celu else 1)).expm1()
        return torch.where(values > 0, values, negative_branch) * (_SELU_SCALE if function is F.selu else 1)


def _n_shards(tensor: Tensor) -> int:
    import torch_xla

    tiling = re.match(r"{devices=\[([\d,]+)\]", torch_xla._XLAC._get_xla_sharding_spec(tensor))
    if not tiling:
        return 1
    return math.prod(int(tiles) for tiles in tiling[1].split(",")[: tensor.ndim])
