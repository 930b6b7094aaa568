"""DeepSpeed's ZeRO. Stage 1 shards the moments, stage 2 the gradients too, and stage 3 the weights too.

Its weights stay in fp32 and autocast does the rest, so a precision means the same as on every other backend.
"""

import logging
import os
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from lerobot_like.backends import deepspeed_config, optimizers
from lerobot_like.backends.process_group import GroupEnv
from lerobot_like.backends.updater import Tensors, Updater
from lerobot_like.errors import InputError, first_line


class ZeroEnv(GroupEnv):
    def _join(self, timeout: timedelta) -> None:
        super()._join(timeout)
        os.environ["DS_ACCELERATOR"] = self.device.type
        logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)
        warnings.filterwarnings("ignore", "`torch.distributed.*` is deprecated", FutureWarning)  # At each of its calls.
        import deepspeed

        if deepspeed.get_accelerator().device_name() != self.device.type:
            raise InputError(f"DeepSpeed was imported for another device. Set DS_ACCELERATOR={self.device.type}.")
        # On a CPU it would compile an all-reduce of its own at each first start, which takes a minute and a compiler.
        # Nothing else reads this table, and filling it would probe every op that it has.
        deepspeed.ops.__compatible_ops__ = {}
        deepspeed.init_distributed(dist.get_backend(), timeout=timeout, verbose=False)


class _LossOf(nn.Module):
    """The engine switches off any autocast around it, and hooks into every tensor that it is handed back."""

    def __init__(self, model: nn.Module, autocast: Callable[[], AbstractContextManager]) -> None:
        super().__init__()
        self.model, self._autocast = model, autocast

    def forward(self, inputs: Tensors) -> Tensor:
        with self._autocast():
            outputs = self.model(inputs)
        self.outputs = {name: value.detach() for name, value in outputs.items()}
        return outputs["loss"]


class ZeroUpdater(Updater):
    """Stages 1 and 2. The engine hands the optimizer one flat slice of each parameter group."""

    _wrapped: Any

    def _place(self, model: nn.Module) -> nn.Module:
        return model.to(memory_format=torch.contiguous_format)

    def _wrap(self, model: nn.Module) -> nn.Module:
        import deepspeed

        config = deepspeed_config.derive(self._devices.config, self._rule.optimizer.grad_clip_norm)
        # Its buffers default to 2 GB each, whatever the model's size.
        bucket = min(50_000_000, 2 * sum(parameter.numel() for parameter in self._parameters.values()) + 1024)
        for name in "reduce_bucket_size", "allgather_bucket_size":
            config["zero_optimization"].setdefault(name, bucket)
        try:
            deepspeed.DeepSpeedConfig(config)
        except (ValueError, TypeError, AssertionError, deepspeed.DeepSpeedConfigError) as error:
            problem = " ".join(str(error).split()[:30]) or first_line(error)
            raise InputError(f"DeepSpeed refuses its config: {problem}. Check --backend.deepspeed_config.") from error
        return deepspeed.initialize(model=_LossOf(model, self._autocast), optimizer=self._optimizer, config=config)[0]

    def _make_slots(self) -> None:
        for flat in self._flat_slices():
            self._optimizer.state[flat] = optimizers.new_slots(self._rule.optimizer, flat)
        self._link_slots()

    def _flat_slices(self) -> list[Tensor]:
        return self._wrapped.optimizer.single_partition_of_fp32_groups

    def _link_slots(self) -> None:
        """Left to itself, it links parameters to their moments once, when only the first group has any."""
        self._wrapped.optimizer._hp_optimizer_states_linked = False
        self._wrapped.optimizer._lazy_init_hp_params_optimizer_state()

    def _backward(self, inputs: Tensors, share: float) -> Tensors:
        self._wrapped.backward(self._wrapped(inputs) * share)
        return self._wrapped.module.outputs

    def _descend(self) -> Tensor:
        self._wrapped.step()
        norm = self._wrapped.get_global_grad_norm() if self._wrapped.was_step_applied() else torch.inf
        return torch.as_tensor(norm).to(self._devices.device, torch.float32, copy=True).reshape(())

    def _call_update(self) -> None:
        super()._call_update()
        self._wrapped.optimizer.refresh_fp32_params()  # Or the next step would undo a change to a trained weight.

    def _slot(self, parameter: Tensor, slot: str) -> Tensor:
        from deepspeed.utils import safe_get_full_optimizer_state

        if slot == "step":
            return self._optimizer.state[self._flat_slices()[0]][slot]
        return safe_get_full_optimizer_state(parameter, slot)

    def _set_slot(self, parameter: Tensor, slot: str, whole: Tensor) -> None:
        if slot != "step":
            self._set_moment(parameter, slot, whole)
            return
        for flat in self._flat_slices():
            self._optimizer.state[flat][slot].clamp_(min=whole.item())

    def _set_moment(self, parameter: Tensor, slot: str, whole: Tensor) -> None:
        from deepspeed.utils import safe_set_full_optimizer_state

        safe_set_full_optimizer_state(parameter, whole, slot)


class Zero3Updater(ZeroUpdater):
    """A rank's piece of a parameter is an equal run of its flattened values, padded at the end."""

    def _flat_slices(self) -> list[Tensor]:
        return self._wrapped.optimizer.fp32_partitioned_groups_flat

    def _link_slots(self) -> None:
        pass

    def _call_update(self) -> None:
        import deepspeed

        with deepspeed.zero.GatheredParameters(list(self._model.parameters()), modifier_rank=0):
            self._model.update()  # type: ignore[operator]
        self._wrapped.optimizer.refresh_fp32_params()

    def _piece(self, parameter: Any) -> Tensor:
        return parameter.ds_tensor

    def _split(self, parameter: Any, whole: Tensor) -> Tensor:
        size, devices = parameter.ds_tensor.numel(), self._devices
        padded = F.pad(whole.flatten(), (0, size * devices.world_size - whole.numel()))
        return padded.view(devices.world_size, size)[devices.rank].to(parameter.ds_tensor.device, copy=True)

    def _join(self, parameter: Any, piece: Tensor) -> Tensor:
        piece = piece.to(self._devices.device)
        pieces = piece.new_empty(self._devices.world_size, piece.numel())
        dist.all_gather(list(pieces), piece)
        return pieces.flatten()[: parameter.ds_numel].view(parameter.ds_shape)

    def _set_moment(self, parameter: Tensor, slot: str, whole: Tensor) -> None:
        from deepspeed.utils import safe_set_local_optimizer_state

        # Its setter for whole tensors fails where the size does not divide by the number of ranks.
        safe_set_local_optimizer_state(parameter, self._split(parameter, whole), slot)
