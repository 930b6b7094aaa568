"""DeepSpeed's ZeRO. Stage 1 shards the optimizer state, stage 2 also the gradients, and stage 3 also the weights.

The weights stay in fp32 and mixed precision is autocast, so `--precision` means the same as on the other backends.
"""

import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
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
    def _init_process_group(self, timeout: timedelta) -> None:
        super()._init_process_group(timeout)
        os.environ["DS_ACCELERATOR"] = self.device.type
        logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)
        warnings.filterwarnings("ignore", "`torch.distributed.*` is deprecated", FutureWarning)  # DeepSpeed's calls.
        import deepspeed

        if deepspeed.get_accelerator().device_name() != self.device.type:
            raise InputError(f"DeepSpeed was imported for another device. Set DS_ACCELERATOR={self.device.type}.")
        # On a CPU, DeepSpeed would build its own all-reduce op on first use, which takes a minute and a compiler.
        # Nothing else reads this table, and filling it would probe every op.
        deepspeed.ops.__compatible_ops__ = {}
        deepspeed.init_distributed(dist.get_backend(), timeout=timeout, verbose=False)
        deepspeed.utils.groups._WORLD_GROUP = None  # It may remember that of devices which have been closed since.


class _LossModule(nn.Module):
    """Returns only the loss, under autocast: the engine disables an outer autocast and hooks every returned tensor."""

    def __init__(self, model: nn.Module, autocast: Callable[[], AbstractContextManager]) -> None:
        super().__init__()
        self.model = model
        self._autocast = autocast

    def forward(self, batch: Tensors) -> Tensor:
        with self._autocast():
            outputs = self.model(batch)
        self.outputs = {name: value.detach() for name, value in outputs.items()}
        return outputs["loss"]


class ZeroUpdater(Updater):
    """Stages 1 and 2. The engine gives the optimizer one flat partition of each parameter group."""

    _wrapped: Any  # The DeepSpeed engine.
    _communicates_in_every_pass = True

    def _place(self, model: nn.Module) -> nn.Module:
        return model.to(memory_format=torch.contiguous_format)

    def _wrap(self, model: nn.Module) -> nn.Module:
        import deepspeed

        config = deepspeed_config.derive(self._devices.config, self._rule.optimizer.grad_clip_norm)
        # By default each bucket takes 2 GB, whatever the model's size.
        bucket_size = min(50_000_000, 2 * sum(parameter.numel() for parameter in self._parameters.values()) + 1024)
        for name in "reduce_bucket_size", "allgather_bucket_size":
            config["zero_optimization"].setdefault(name, bucket_size)
        config.setdefault("timers", {"throughput": {"enabled": False}})  # It would wait for the device twice a step.
        try:
            deepspeed.DeepSpeedConfig(config)
        except (ValueError, TypeError, AssertionError, deepspeed.DeepSpeedConfigError) as error:
            problem = " ".join(str(error).split()[:30]) or first_line(error)
            raise InputError(f"DeepSpeed refuses its config: {problem}. Check --backend.deepspeed_config.") from error
        return self._make_engine(_LossModule(model, self._autocast), config)

    def _make_engine(self, loss_module: nn.Module, config: dict[str, Any]) -> nn.Module:
        import deepspeed

        engine, *_ = deepspeed.initialize(model=loss_module, optimizer=self._optimizer, config=config)
        return engine

    def _init_optimizer_state(self) -> None:
        for partition in self._flat_partitions():
            self._optimizer.state[partition] = optimizers.initial_state(self._rule.optimizer, partition)
        self._link_optimizer_state()

    def _flat_partitions(self) -> list[Tensor]:
        return self._wrapped.optimizer.single_partition_of_fp32_groups

    def _link_optimizer_state(self) -> None:
        """Link parameters to their state again. DeepSpeed does it once, when only the first group has any state."""
        self._wrapped.optimizer._hp_optimizer_states_linked = False
        self._wrapped.optimizer._lazy_init_hp_params_optimizer_state()

    def _forward_backward(self, micro_batch: Tensors, weight: float) -> Tensors:
        self._wrapped.backward(self._wrapped(micro_batch) * weight)
        return self._wrapped.module.outputs

    def _optimizer_step(self) -> Tensor:
        self._wrapped.step()
        norm = self._wrapped.get_global_grad_norm() if self._wrapped.was_step_applied() else torch.inf
        return torch.as_tensor(norm).to(self._devices.device, torch.float32, copy=True).reshape(())

    def _call_model_update(self) -> None:
        super()._call_model_update()
        self._wrapped.optimizer.refresh_fp32_params()  # Otherwise the next step undoes a change to a trained weight.

    def _get_optimizer_state(self, parameter: Tensor, key: str) -> Tensor:
        from deepspeed.utils import safe_get_full_optimizer_state

        if key == "step":
            return self._optimizer.state[self._flat_partitions()[0]][key]
        return safe_get_full_optimizer_state(parameter, key)

    def _set_optimizer_state(self, parameter: Tensor, key: str, full: Tensor) -> None:
        if key == "step":  # A partition has one step count, which becomes the largest of those saved.
            for partition in self._flat_partitions():
                self._optimizer.state[partition][key].clamp_(min=full.item())
        else:
            self._set_partitioned_state(parameter, key, full)

    def _set_partitioned_state(self, parameter: Tensor, key: str, full: Tensor) -> None:
        from deepspeed.utils import safe_set_full_optimizer_state

        safe_set_full_optimizer_state(parameter, full, key)


class Zero3Updater(ZeroUpdater):
    """Stage 3. Each parameter is flattened, padded at the end and split into one equal shard for each rank."""

    def _make_engine(self, loss_module: nn.Module, config: dict[str, Any]) -> nn.Module:
        import deepspeed

        # DeepSpeed replaces F.linear in the whole process. Its version rounds differently, which would change the
        # scores of evaluations, so it is kept for the training passes.
        with _using_linear(F.linear):
            # This shards one parameter at a time. The engine would first move the whole model to the device.
            deepspeed.zero.Init(module=loss_module, config_dict_or_path=config)
            self._devices.place(loss_module)  # Only its buffers are still on the CPU.
            engine = super()._make_engine(loss_module, config)
            self._zero_linear = F.linear
        return engine

    def _forward_backward(self, micro_batch: Tensors, weight: float) -> Tensors:
        with _using_linear(self._zero_linear):
            return super()._forward_backward(micro_batch, weight)

    def _flat_partitions(self) -> list[Tensor]:
        return self._wrapped.optimizer.fp32_partitioned_groups_flat

    def _link_optimizer_state(self) -> None:
        """Stage 3 keeps no such links."""

    def _call_model_update(self) -> None:
        import deepspeed

        with deepspeed.zero.GatheredParameters(list(self._model.parameters()), modifier_rank=0):
            self._model.update()  # type: ignore[operator]
        self._wrapped.optimizer.refresh_fp32_params()

    def _local_shard(self, parameter: Any) -> Tensor:
        return parameter.ds_tensor

    def _shard_like(self, parameter: Any, full: Tensor) -> Tensor:
        shard_size = parameter.ds_tensor.numel()
        world_size = self._devices.world_size
        padded = F.pad(full.flatten(), (0, shard_size * world_size - full.numel()))
        return padded.view(world_size, shard_size)[self._devices.rank].to(parameter.ds_tensor.device, copy=True)

    def _full_tensor(self, parameter: Any, shard: Tensor) -> Tensor:
        shard = shard.to(self._devices.device)
        shards = shard.new_empty(self._devices.world_size, shard.numel())
        dist.all_gather(list(shards), shard)
        return shards.flatten()[: parameter.ds_numel].view(parameter.ds_shape)

    def _set_partitioned_state(self, parameter: Tensor, key: str, full: Tensor) -> None:
        from deepspeed.utils import safe_set_local_optimizer_state

        # DeepSpeed's setter for full tensors fails if the size is not divisible by the world size.
        safe_set_local_optimizer_state(parameter, self._shard_like(parameter, full), key)


@contextmanager
def _using_linear(linear: Callable[..., Tensor]) -> Iterator[None]:
    original, F.linear = F.linear, linear
    try:
        yield
    finally:
        F.linear = original
