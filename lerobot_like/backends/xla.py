"""torch_xla's SPMD, for TPUs: one program over all devices, which the compiler splits as its tensors are marked.

A process drives all of its host's devices. Operations are only recorded until `torch_xla.sync()` runs them, and
each new sequence of them is compiled, so nothing here may depend on a value or on the step's number.
"""

import itertools
import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lerobot_like import seeding
from lerobot_like.backends.config import BackendConfig
from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.backends.launch import World
from lerobot_like.backends.process_group import GroupEnv
from lerobot_like.backends.updater import Tensors, Updater
from lerobot_like.errors import InputError, first_line

T = TypeVar("T")
M = TypeVar("M", bound=nn.Module)

_AXIS = "fsdp"
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def open_xla(config: BackendConfig, device_name: str | None) -> DeviceEnv:
    if device_name not in (None, "cpu", "xla"):
        raise InputError(f"--backend.type=xla cannot run on --policy.device={device_name}. Drop one of the two.")
    if device_name == "cpu" and os.environ.setdefault("PJRT_DEVICE", "CPU") != "CPU":
        raise InputError(f"--policy.device=cpu, but PJRT_DEVICE={os.environ['PJRT_DEVICE']}. Drop one of the two.")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # Its compiler has notes for its own makers at every compile.
    os.environ.setdefault("XLA_NO_SPECIAL_SCALARS", "1")  # Or a factor that reaches 0 or 1 would mean a new program.
    was_chosen = "PJRT_DEVICE" in os.environ
    try:
        import torch_xla
        import torch_xla.runtime as xr
    except ImportError as error:
        raise InputError(f"torch_xla cannot be imported: {first_line(error)}. It needs torch 2.9.") from error
    if xr.device_type() == "CPU" and not was_chosen:
        del os.environ["PJRT_DEVICE"]
        raise InputError("XLA finds no TPU. To run on its CPU devices, set PJRT_DEVICE=CPU CPU_NUM_DEVICES=4.")
    if not xr.is_spmd():
        xr.use_spmd()
    torch_xla._XLAC._xla_set_mat_mul_precision("highest")  # A TPU would multiply fp32 in bf16.
    world = World(rank=xr.process_index(), size=xr.process_count())
    return (XlaEnv if world.size == 1 else PodEnv)(torch_xla.device(), world, config)


class XlaEnv(DeviceEnv):
    def __init__(self, device: torch.device, world: World, config: BackendConfig) -> None:
        import torch_xla.distributed.spmd as xs
        import torch_xla.runtime as xr

        super().__init__(device, world, config)
        self.devices_per_process = xr.addressable_runtime_device_count()
        self._n_devices = xr.global_runtime_device_count()
        self._mesh = xs.Mesh(np.arange(self._n_devices), (self._n_devices,), (_AXIS,))

    def describe(self) -> list[str]:
        import torch_xla

        return [f"xla ({name})" for name in torch_xla._XLAC._xla_get_runtime_devices()]

    def place(self, model: M) -> M:
        model.to(memory_format=torch.contiguous_format).to(self.device)
        for parameter in model.parameters():  # Nothing reaches a device before it is marked or used.
            self.shard(parameter)
        return model

    def shard(self, tensor: Tensor) -> Tensor:
        """With `--backend.shard`, along its first axis that divides evenly. Otherwise each device has all of it."""
        import torch_xla.distributed.spmd as xs

        axis = next((axis for axis, size in enumerate(tensor.shape) if size % self._n_devices == 0), None)
        if self.config.shard and axis is not None:
            xs.mark_sharding(tensor, self._mesh, tuple(_AXIS if each == axis else None for each in range(tensor.ndim)))
        return tensor

    def split_by_batch(self, activations: Tensor) -> None:
        import torch_xla.distributed.spmd as xs

        first = _AXIS if len(activations) % self._n_devices == 0 else None
        xs.mark_sharding(activations, self._mesh, (first, *[None] * (activations.ndim - 1)))

    def send(self, batch: Tensors) -> Tensors:
        import torch_xla.core.xla_model as xm
        import torch_xla.distributed.spmd as xs

        sent = {}
        for key, values in batch.items():
            if len(values) % self.devices_per_process:
                raise InputError(f"a batch of {len(values)} cannot be split over {self.devices_per_process} devices.")
            spec = xs.ShardingSpec(self._mesh, (_AXIS, *[None] * (values.ndim - 1)), minibatch=self.world_size > 1)
            (sent[key],) = xm.send_cpu_data_to_device([values.contiguous()], self.device, spec)
        return sent

    def to_host(self, tensors: Sequence[Tensor]) -> Tensor:
        import torch_xla

        torch_xla.sync()  # Or whatever led to each tensor would be run again for it.
        return torch.stack([tensor.cpu() for tensor in tensors])


class PodEnv(XlaEnv, GroupEnv):
    """Several hosts. XLA moves the tensors; gloo carries the little that the hosts tell each other."""

    is_in_lockstep = True

    def deal(self, items: Sequence[T]) -> Sequence[T]:
        return items  # Every host must run the same programs, so each plays every episode.

    def collect(self, results: list[T]) -> list[T]:
        return self.broadcast(results)

    def _join(self, timeout: timedelta) -> None:
        import torch_xla.distributed.xla_backend  # noqa: F401  (It registers xla://.)

        if self._joined_here:
            dist.init_process_group("gloo", init_method="xla://", timeout=timeout)


class XlaUpdater(Updater):
    _devices: XlaEnv
    _IS_TRACED = True

    def step(self, batch: Tensors, lr_scale: float = 1.0) -> Tensors:
        import torch_xla

        metrics = super().step(batch, lr_scale)
        torch_xla.sync()
        return metrics

    def _make_slots(self) -> None:
        super()._make_slots()
        for parameter, slots in self._optimizer.state.items():
            for slot, tensor in list(slots.items()):  # Data, not recorded operations, as in every later step.
                self._set_slot(parameter, slot, torch.zeros(tensor.shape))

    def _seed_dropout(self) -> None:
        import torch_xla

        # Not by rank: all hosts run one program, with one generator.
        torch_xla.manual_seed(seeding.derived_seed(self._rule.seed, seeding.Stream.DROPOUT, self._steps_taken) % 2**31)

    def _backward(self, inputs: Tensors, share: float) -> Tensors:
        import torch_xla

        if any(parameter.grad is not None for parameter in self._parameters.values()):
            torch_xla.sync()  # Or all micro-batches would form one program, and be in memory together.
        outputs = super()._backward(inputs, share)
        for parameter in self._parameters.values():
            if parameter.grad is not None:
                self._devices.shard(parameter.grad)
        return outputs

    @contextmanager
    def _autocast(self) -> Iterator[None]:
        by_batch = _ByBatch(self._devices) if self._devices.config.shard else nullcontext()
        with super()._autocast(), _SoundElu(), by_batch:
            yield

    def _split(self, parameter: Tensor, whole: Tensor) -> Tensor:
        return self._devices.shard(whole.to(self._devices.device))

    def _join(self, parameter: Tensor, piece: Tensor) -> Tensor:
        """On the host. `.cpu()` would compile a program for each tensor, to gather it on the devices first."""
        import torch_xla.distributed.spmd as xs

        if _n_shards(piece) == 1:
            return piece
        shards = [(shard.indices, shard.data) for shard in xs.XLAShardedTensor(piece).local_shards]
        whole = torch.empty(piece.shape, dtype=piece.dtype)
        for place, values in itertools.chain(*self._devices.gather(shards)):
            whole[tuple(place)] = values[tuple(slice(axis.stop - axis.start) for axis in place)]
        return whole

    def _held_bytes(self, piece: Tensor) -> int:
        return super()._held_bytes(piece) // _n_shards(piece)  # On one device.


class _ByBatch(TorchFunctionMode):
    """Keeps each layer's output split by sample. The compiler would split it as the layer's weights are."""

    def __init__(self, devices: XlaEnv) -> None:
        super().__init__()
        self._devices = devices

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function in (F.linear, F.conv1d, F.conv2d, F.conv_transpose1d, F.layer_norm, F.group_norm):
            self._devices.split_by_batch(result)
        return result


class _SoundElu(TorchFunctionMode):
    """torch_xla 2.9's gradient of ELU takes the input for the output, and is wrong below zero. So it is spelt out."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function not in (F.elu, F.celu, F.selu) or kwargs.get("inplace"):  # In place, the output is all it has.
            return function(*args, **kwargs)
        values, alpha = args[0], kwargs.get("alpha", _SELU_ALPHA)
        below = alpha * (values.clamp(max=0) / (alpha if function is F.celu else 1)).expm1()
        return torch.where(values > 0, values, below) * (_SELU_SCALE if function is F.selu else 1)


def _n_shards(tensor: Tensor) -> int:
    import torch_xla

    tiles = re.match(r"{devices=\[([\d,]+)\]", torch_xla._XLAC._get_xla_sharding_spec(tensor))
    return math.prod(map(int, tiles[1].split(",")[: tensor.ndim])) if tiles else 1
