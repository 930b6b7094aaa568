"""The training step: forward and backward passes, gradient clipping, the optimizer step and the EMA."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lerobot_like.backends import optimizers
from lerobot_like.backends.config import OptimizerConfig, Precision
from lerobot_like.backends.device_env import DeviceEnv, check_precision
from lerobot_like.backends.split import BatchSizes, MicroBatch, plan_micro_batches
from lerobot_like.errors import InputError
from lerobot_like.utils import process_state, seeding
from lerobot_like.utils.console import log

Tensors = dict[str, Tensor]

PER_RANK_PREFIX = "ranks/"  # Marks the tensors in a `state()` that only local SGD at the same world size can use.

_AUTOCAST_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class UpdateRule:
    """The settings of a training step."""

    optimizer: OptimizerConfig
    # A parameter whose name starts with a key has that multiple of the learning rate. A multiplier of 0 freezes it.
    lr_multipliers: Mapping[str, float] = field(default_factory=dict)
    precision: Precision = "fp32"
    micro_batch_size: int | None = None
    compile: bool = False
    seed: int = 0  # Seeds dropout.
    ema_decay: float | None = None
    cuda_graphs: bool = False  # Needs `compile`, and no accumulation: a replay overwrites the previous gradient.
    restores_generators: bool = True  # After a step, torch's global generators continue as if it had not run.


class Updater:
    """Owns the model and its optimizer on one device. The other backends override the private methods.

    `model(batch)` returns a dict of scalars that includes "loss", each a mean over the batch. If the model has an
    `update()` method, it is called after each optimizer step. Every rank must start from the same model and call every
    method. To resume, load the saved `weights()` into the model and pass the `state()` that was saved with them.
    """

    _communicates_in_every_pass = False  # If so, all ranks must run the same number of micro-batches.

    def __init__(self, model: nn.Module, devices: DeviceEnv, rule: UpdateRule, state: Tensors | None = None) -> None:
        check_precision(rule.precision, devices.device)
        devices.config.check_supports(rule.precision, rule.compile)
        if rule.cuda_graphs and devices.gpu is None:
            raise InputError(f"--cuda_graphs needs a CUDA GPU, but the device is {devices.device}. Drop it.")
        state = state or {}
        self._devices = devices
        self._rule = rule
        self._steps_taken = int(state.get("steps_taken", 0))
        self._batch_sizes = BatchSizes(devices)

        optimizers.freeze(model, rule.lr_multipliers)
        # On a resume with an EMA, the model holds the EMA and `state` holds the weights that are being trained.
        ema = {}
        if rule.ema_decay:
            ema = {name: _copy_to_cpu(p) for name, p in model.named_parameters() if p.requires_grad}
        model.load_state_dict(select_prefix("weights/", state), strict=False)
        if any(name.startswith(PER_RANK_PREFIX) for name in state):
            log.info("the checkpoint has an optimizer state for each rank of local SGD; resuming from their mean")

        self._model = self._place(model).train()
        self._parameters = {name: p for name, p in self._model.named_parameters() if p.requires_grad}
        self._optimizer = optimizers.make_optimizer(self._parameters, rule.optimizer, rule.lr_multipliers, self._adamw)
        self.base_lr = self._optimizer.defaults["lr"]
        self._group_lrs = [group["lr"] for group in self._optimizer.param_groups]
        self._scaler = torch.amp.GradScaler(devices.device.type, enabled=rule.precision == "fp16")
        self._wrapped = self._wrap(self._model)
        mode = "reduce-overhead" if rule.cuda_graphs else None
        self._forward = torch.compile(self._wrapped, dynamic=False, mode=mode) if rule.compile else self._wrapped
        self._ema = {name: self._shard_like(self._parameters[name], full) for name, full in ema.items()}
        self._init_optimizer_state()
        if state:
            self._load_state(state)

    def step(self, batch: Tensors, lr_scale: float = 1.0, batch_sizes: Sequence[int] | None = None) -> Tensors:
        """Take one optimizer step, given this rank's part of the global batch.

        `batch_sizes` has every rank's number of samples. Without it, the ranks exchange them at the first step only.

        Return the model's scalars for this part, weighted so that their mean over ranks is the global batch's, and the
        global "grad_norm" before clipping. They stay on the device, so the step does not synchronize with it.
        """
        if not self._rule.restores_generators:
            return self._step(batch, lr_scale, batch_sizes)
        with process_state.generators_restored(self._devices.device):
            return self._step(batch, lr_scale, batch_sizes)

    def _step(self, batch: Tensors, lr_scale: float, batch_sizes: Sequence[int] | None) -> Tensors:
        plan = self._plan_micro_batches(batch, batch_sizes)
        self._steps_taken += 1
        for group, lr in zip(self._optimizer.param_groups, self._group_lrs, strict=True):
            group["lr"] = lr * lr_scale
        if self._rule.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        metrics = self._accumulate_gradients(batch, plan)
        metrics["grad_norm"] = self._optimizer_step()
        has_update = hasattr(self._model, "update")
        # Only these must know whether fp16 overflowed and skipped the step, which takes a read from the device.
        if (has_update or self._ema) and (not self._scaler.is_enabled() or metrics["grad_norm"].isfinite()):
            with torch.no_grad():
                if has_update:
                    self._call_model_update()
                self._update_ema()
        return metrics

    def weights(self, keep: bool = True) -> Tensors:
        """Return the unwrapped model's `state_dict` as full CPU tensors. With an EMA, it holds the EMA's weights.

        Shards are gathered one tensor at a time. A rank with `keep=False` takes part and gets an empty dict.
        """
        weights = self._to_cpu(self._full_weights(use_ema=True), keep)
        batch_norm_stats = {
            f"{prefix}.{name}": _copy_to_cpu(buffer)
            for prefix, module in self._model.named_modules()
            if isinstance(module, nn.modules.batchnorm._BatchNorm)
            for name, buffer in module.named_buffers()
        }
        if batch_norm_stats:  # Each rank has its own running statistics, and the main one's are used.
            batch_norm_stats = self._devices.broadcast(batch_norm_stats)
        return weights | batch_norm_stats if keep else {}

    def state(self, keep: bool = True) -> Tensors:
        """Return everything else that the next step depends on, as full CPU tensors that any backend can load."""
        return self._to_cpu(self._full_state(), keep)

    def state_bytes(self) -> int:
        """Return the bytes of parameters, optimizer state and EMA that this rank holds."""
        tensors = [self._local_shard(parameter) for parameter in self._model.parameters()]
        tensors += [tensor for state in self._optimizer.state.values() for tensor in state.values()]
        tensors += self._ema.values()
        return sum(self._local_bytes(tensor) for tensor in tensors)

    # Setup

    def _place(self, model: nn.Module) -> nn.Module:
        """Move or shard the model, before the optimizer is created."""
        return self._devices.place(model)

    def _adamw(self, *args: Any, **kwargs: Any) -> torch.optim.AdamW:
        return torch.optim.AdamW(*args, fused=True, **kwargs)

    def _wrap(self, model: nn.Module) -> nn.Module:
        """Return the module that runs the forward pass, after the optimizer is created."""
        return model

    def _init_optimizer_state(self) -> None:
        for parameter in self._parameters.values():
            self._optimizer.state[parameter] = optimizers.initial_state(self._rule.optimizer, parameter)

    def _load_state(self, state: Tensors) -> None:
        for name, parameter in self._parameters.items():
            for key in self._optimizer_state_keys():
                full = state.get(f"optimizer/{name}/{key}")
                if full is None:
                    raise InputError(f"the saved state has no {key} for {name}. Resume with the same optimizer.")
                self._set_optimizer_state(parameter, key, full)
        if self._scaler.is_enabled() and "scaler/scale" in state:
            scaler = {"scale": float(state["scaler/scale"]), "_growth_tracker": int(state["scaler/good_steps"])}
            self._scaler.load_state_dict(self._scaler.state_dict() | scaler)

    # The step

    def _plan_micro_batches(self, batch: Tensors, batch_sizes: Sequence[int] | None) -> list[MicroBatch]:
        own_size = len(next(iter(batch.values())))
        batch_sizes = self._batch_sizes.resolve(own_size, batch_sizes)
        max_size = self._rule.micro_batch_size and self._rule.micro_batch_size * self._devices.devices_per_process
        return plan_micro_batches(own_size, batch_sizes, max_size, pad=self._communicates_in_every_pass)

    def _accumulate_gradients(self, batch: Tensors, plan: list[MicroBatch]) -> Tensors:
        """Add up the micro-batches' weighted gradients, and return their metrics, weighted and added likewise."""
        self._seed_dropout()
        metrics: Tensors = {}
        for number, (samples, weight) in enumerate(plan, 1):
            micro_batch = self._devices.send({key: values[samples] for key, values in batch.items()})
            with self._no_sync() if number < len(plan) else nullcontext():
                outputs = self._forward_backward(micro_batch, weight)
            for name, value in outputs.items():
                metrics[name] = value.detach().float() * weight + metrics.get(name, 0.0)
        return metrics

    def _seed_dropout(self) -> None:
        """Reseed at every step, so that a checkpoint needs no generator state."""
        seed = seeding.derived_seed(self._rule.seed, seeding.Stream.DROPOUT, self._steps_taken, self._devices.rank)
        torch.default_generator.manual_seed(seed)
        if self._devices.device.type != "cpu":
            torch.get_device_module(self._devices.device).manual_seed(seed)

    def _forward_backward(self, micro_batch: Tensors, weight: float) -> Tensors:
        with self._autocast():
            outputs = self._forward(micro_batch)
        self._scaler.scale(outputs["loss"] * weight).backward()
        return outputs

    def _no_sync(self) -> AbstractContextManager:
        """Return a context that skips the gradient all-reduce, for every micro-batch but the last."""
        return nullcontext()

    def _autocast(self) -> AbstractContextManager:
        dtype = _AUTOCAST_DTYPES.get(self._rule.precision)
        return torch.autocast(self._devices.device.type, dtype) if dtype else nullcontext()

    def _optimizer_step(self) -> Tensor:
        """Clip and apply the gradient, and return its norm before clipping."""
        self._scaler.unscale_(self._optimizer)
        norm = self._grad_norm([p.grad for p in self._parameters.values() if p.grad is not None])
        if max_norm := self._rule.optimizer.grad_clip_norm:
            nn.utils.clip_grads_with_norm_(self._parameters.values(), max_norm, norm)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        return norm

    def _grad_norm(self, gradients: list[Tensor]) -> Tensor:
        return nn.utils.get_total_norm(gradients)

    def _call_model_update(self) -> None:
        self._model.update()  # type: ignore[operator]

    def _update_ema(self) -> None:
        if decay := self._rule.ema_decay:
            shards = [self._local_shard(parameter) for parameter in self._parameters.values()]
            torch._foreach_lerp_(list(self._ema.values()), shards, 1 - decay)

    # Shards and full tensors. On an unsharded backend they are the same.

    def _local_shard(self, parameter: Tensor) -> Tensor:
        """Return the part of a parameter that this rank holds."""
        return parameter

    def _shard_like(self, parameter: Tensor, full: Tensor) -> Tensor:
        """Return a copy of this rank's shard of `full`, sharded and placed as `parameter` is."""
        return torch.empty_like(parameter, requires_grad=False).copy_(full)

    def _full_tensor(self, parameter: Tensor, shard: Tensor) -> Tensor:
        """Gather a tensor that is sharded as `parameter` is."""
        return shard

    def _local_bytes(self, shard: Tensor) -> int:
        return shard.numel() * shard.element_size()

    def _optimizer_state_keys(self) -> list[str]:
        return list(optimizers.initial_state(self._rule.optimizer, torch.empty(0)))

    def _get_optimizer_state(self, parameter: Tensor, key: str) -> Tensor:
        local = self._optimizer.state[parameter][key]
        return local if key == "step" else self._full_tensor(parameter, local)

    def _set_optimizer_state(self, parameter: Tensor, key: str, full: Tensor) -> None:
        local = full.to(parameter.device, copy=True) if key == "step" else self._shard_like(parameter, full)
        self._optimizer.state[parameter][key] = local

    def _full_weights(self, use_ema: bool) -> Iterator[tuple[str, Tensor]]:
        ema_by_id = {id(self._parameters[name]): shard for name, shard in self._ema.items()} if use_ema else {}
        for name, tensor in self._model.state_dict(keep_vars=True).items():
            if isinstance(tensor, nn.Parameter):
                tensor = self._full_tensor(tensor, ema_by_id.get(id(tensor), self._local_shard(tensor)))
            yield name, tensor

    def _full_state(self) -> Iterator[tuple[str, Tensor]]:
        yield "steps_taken", torch.tensor(self._steps_taken)
        for name, parameter in self._parameters.items():
            if self._ema:  # `weights()` then returns the EMA, so the trained weights are saved here.
                yield f"weights/{name}", self._full_tensor(parameter, self._local_shard(parameter))
            for key in self._optimizer_state_keys():
                yield f"optimizer/{name}/{key}", self._get_optimizer_state(parameter, key)
        if self._scaler.is_enabled():
            scaler = self._scaler.state_dict()
            yield "scaler/scale", torch.tensor(scaler["scale"])
            yield "scaler/good_steps", torch.tensor(scaler["_growth_tracker"])

    @torch.no_grad()
    def _to_cpu(self, tensors: Iterable[tuple[str, Tensor]], keep: bool) -> Tensors:
        """Exhaust `tensors` even if nothing is kept, since producing each may be a collective."""
        if self._devices.is_in_lockstep:  # So may copying it, if XLA's compiler has sharded it.
            copies = ((name, _copy_to_cpu(tensor)) for name, tensor in tensors)
            return {name: copy for name, copy in copies if keep}
        return {name: _copy_to_cpu(tensor) for name, tensor in tensors if keep}


def select_prefix(prefix: str, tensors: Tensors) -> Tensors:
    """Return the tensors whose names start with `prefix`, with the prefix removed."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _copy_to_cpu(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True).contiguous()
