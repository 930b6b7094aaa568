"""One optimizer step, from a batch to new weights."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor, nn

from lerobot_like import console, seeding
from lerobot_like.backends import optimizers
from lerobot_like.backends.config import OptimizerConfig, Precision
from lerobot_like.backends.device_env import DeviceEnv, check_precision
from lerobot_like.errors import InputError

Tensors = dict[str, Tensor]

PER_RANK = "ranks/"  # Starts the names in a `state()` that only the same layout can use.

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class UpdateRule:
    optimizer: OptimizerConfig
    # Parameters whose names start with a key learn at that multiple of the rate. At 0 they are frozen.
    lr_multipliers: Mapping[str, float] = field(default_factory=dict)
    precision: Precision = "fp32"
    micro_batch_size: int | None = None
    compile: bool = False
    seed: int = 0  # For dropout.
    ema_decay: float | None = None
    cuda_graphs: bool = False  # With `compile`, and no accumulation: a replay overwrites the gradient before it.


class Updater:
    """Owns the model and its optimizer on one device. Other backends override the methods that start with `_`.

    `model(batch)` returns named scalars, each a mean over the batch's samples, with "loss" among them. If the model
    has an `update()`, it is called after each optimizer step. Every rank must start from the same model: to resume,
    one that holds the `weights()` that go with `state`. Call every method on every rank.
    """

    _IS_TRACED: ClassVar[bool] = False  # Whether a compiler records the optimizer's step.

    def __init__(self, model: nn.Module, devices: DeviceEnv, rule: UpdateRule, state: Tensors | None = None) -> None:
        check_precision(rule.precision, devices.device)
        devices.config.check_supports(rule.precision, rule.compile)
        if rule.cuda_graphs and devices.gpu is None:
            raise InputError(f"--cuda_graphs needs a CUDA GPU, which {devices.device} is not. Drop it.")
        self._devices, self._rule, state = devices, rule, state or {}
        self._steps_taken = int(state.get("steps_taken", 0))
        optimizers.freeze(model, rule.lr_multipliers)
        average = {name: _copy_to_cpu(p) for name, p in model.named_parameters() if rule.ema_decay and p.requires_grad}
        model.load_state_dict(under("weights/", state), strict=False)
        if any(name.startswith(PER_RANK) for name in state):
            console.say("the checkpoint has an optimizer for each rank of local SGD; their mean goes on here")

        self._model = self._place(model).train()
        self._parameters = {name: p for name, p in self._model.named_parameters() if p.requires_grad}
        self._optimizer = optimizers.make_optimizer(
            self._parameters, rule.optimizer, rule.lr_multipliers, self._IS_TRACED
        )
        self.base_lr = self._optimizer.defaults["lr"]
        self._base_rates = [group["lr"] for group in self._optimizer.param_groups]
        self._scaler = torch.amp.GradScaler(devices.device.type, enabled=rule.precision == "fp16")
        self._wrapped = self._wrap(self._model)
        mode = "reduce-overhead" if rule.cuda_graphs else None
        self._forward = torch.compile(self._wrapped, dynamic=False, mode=mode) if rule.compile else self._wrapped
        self._average = {name: self._split(self._parameters[name], whole) for name, whole in average.items()}
        self._make_slots()
        if state:
            self._restore(state)

    def step(self, batch: Tensors, lr_scale: float = 1.0) -> Tensors:
        """Learn from this rank's share of the global batch.

        Returns the model's scalars for that share, and the global "grad_norm" before clipping. They stay on
        the device, so nothing waits for it.
        """
        self._steps_taken += 1
        for group, rate in zip(self._optimizer.param_groups, self._base_rates, strict=True):
            group["lr"] = rate * lr_scale
        if self._rule.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        metrics = self._accumulate(batch)
        metrics["grad_norm"] = self._descend()
        if not self._scaler.is_enabled() or metrics["grad_norm"].isfinite():
            with torch.no_grad():
                if hasattr(self._model, "update"):
                    self._call_update()
                if decay := self._rule.ema_decay:
                    pieces = [self._piece(parameter) for parameter in self._parameters.values()]
                    torch._foreach_lerp_(list(self._average.values()), pieces, 1 - decay)
        return metrics

    def weights(self, keep: bool = True) -> Tensors:
        """The unwrapped model's `state_dict`, whole and on the CPU. With an EMA, that is what it holds.

        Shards are gathered one tensor at a time. A rank that does not `keep` them only helps, and gets nothing.
        """
        weights = self._kept(self._whole_weights(averaged=True), keep)
        live = {
            f"{prefix}.{name}": _copy_to_cpu(buffer)
            for prefix, module in self._model.named_modules()
            if isinstance(module, nn.modules.batchnorm._BatchNorm)
            for name, buffer in module.named_buffers()
        }
        live = self._devices.broadcast(live) if live else {}  # Each rank has gathered statistics of its own.
        return weights | live if keep else {}

    def state(self, keep: bool = True) -> Tensors:
        """All else that the next step depends on, likewise. Any backend can go on from it."""
        return self._kept(self._whole_state(), keep)

    def state_bytes(self) -> int:
        """The size of the parameter and optimizer tensors that this rank holds now."""
        slots = [tensor for state in self._optimizer.state.values() for tensor in state.values()]
        return sum(
            map(self._held_bytes, (*map(self._piece, self._model.parameters()), *slots, *self._average.values()))
        )

    # Setting up

    def _place(self, model: nn.Module) -> nn.Module:
        """Before the optimizer is made."""
        return self._devices.place(model)

    def _wrap(self, model: nn.Module) -> nn.Module:
        """After it."""
        return model

    def _make_slots(self) -> None:
        for parameter in self._parameters.values():
            self._optimizer.state[parameter] = optimizers.new_slots(self._rule.optimizer, parameter)

    def _restore(self, state: Tensors) -> None:
        for name, parameter in self._parameters.items():
            for slot in self._slot_names():
                if (whole := state.get(f"optimizer/{name}/{slot}")) is None:
                    raise InputError(f"the saved state has no {slot} for {name}. Resume with the same optimizer.")
                self._set_slot(parameter, slot, whole)
        if self._scaler.is_enabled() and "scaler/scale" in state:
            scaler = {"scale": float(state["scaler/scale"]), "_growth_tracker": int(state["scaler/good_steps"])}
            self._scaler.load_state_dict(self._scaler.state_dict() | scaler)

    # Stepping

    def _accumulate(self, batch: Tensors) -> Tensors:
        """The gradient of the batch's mean loss, one micro-batch at a time."""
        self._seed_dropout()
        size = len(next(iter(batch.values())))
        piece = (self._rule.micro_batch_size or size) * self._devices.devices_per_process
        metrics: Tensors = {}
        for start in range(0, size, piece):
            share = min(piece, size - start) / size
            inputs = self._devices.send({key: values[start : start + piece] for key, values in batch.items()})
            with self._keep_gradients_local() if start + piece < size else nullcontext():
                outputs = self._backward(inputs, share)
            for name, value in outputs.items():
                metrics[name] = value.detach().float() * share + metrics.get(name, 0.0)
        return metrics

    def _seed_dropout(self) -> None:
        """Afresh at each step, so that a resumed run needs no generator state."""
        seed = seeding.derived_seed(self._rule.seed, seeding.Stream.DROPOUT, self._steps_taken, self._devices.rank)
        torch.default_generator.manual_seed(seed)
        if self._devices.device.type != "cpu":
            torch.get_device_module(self._devices.device).manual_seed(seed)

    def _backward(self, inputs: Tensors, share: float) -> Tensors:
        with self._autocast():
            outputs = self._forward(inputs)
        self._scaler.scale(outputs["loss"] * share).backward()
        return outputs

    def _keep_gradients_local(self) -> AbstractContextManager:
        """Entered for every micro-batch but the last."""
        return nullcontext()

    def _autocast(self) -> AbstractContextManager:
        dtype = _AUTOCAST.get(self._rule.precision)
        return torch.autocast(self._devices.device.type, dtype) if dtype else nullcontext()

    def _descend(self) -> Tensor:
        """Clip and apply the gradient, and return its norm."""
        self._scaler.unscale_(self._optimizer)
        norm = self._norm([p.grad for p in self._parameters.values() if p.grad is not None])
        if limit := self._rule.optimizer.grad_clip_norm:
            nn.utils.clip_grads_with_norm_(self._parameters.values(), limit, norm)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        return norm

    def _norm(self, gradients: list[Tensor]) -> Tensor:
        return nn.utils.get_total_norm(gradients)

    def _call_update(self) -> None:
        self._model.update()  # type: ignore[operator]

    # Between this rank's pieces and whole tensors

    def _piece(self, parameter: Tensor) -> Tensor:
        """What this rank holds of a parameter."""
        return parameter

    def _split(self, parameter: Tensor, whole: Tensor) -> Tensor:
        """A new tensor that is to `whole` as `_piece(parameter)` is to the parameter."""
        return torch.empty_like(parameter, requires_grad=False).copy_(whole)

    def _join(self, parameter: Tensor, piece: Tensor) -> Tensor:
        """The inverse of `_split`."""
        return piece

    def _slot(self, parameter: Tensor, slot: str) -> Tensor:
        held = self._optimizer.state[parameter][slot]
        return held if slot == "step" else self._join(parameter, held)

    def _set_slot(self, parameter: Tensor, slot: str, whole: Tensor) -> None:
        held = whole.to(parameter.device, copy=True) if slot == "step" else self._split(parameter, whole)
        self._optimizer.state[parameter][slot] = held

    def _held_bytes(self, piece: Tensor) -> int:
        return piece.numel() * piece.element_size()

    def _whole_weights(self, averaged: bool) -> Iterator[tuple[str, Tensor]]:
        averages = {id(self._parameters[name]): piece for name, piece in self._average.items() if averaged}
        for name, tensor in self._model.state_dict(keep_vars=True).items():
            if isinstance(tensor, nn.Parameter):
                tensor = self._join(tensor, averages.get(id(tensor), self._piece(tensor)))
            yield name, tensor

    def _whole_state(self) -> Iterator[tuple[str, Tensor]]:
        yield "steps_taken", torch.tensor(self._steps_taken)
        for name, parameter in self._parameters.items():
            if self._average:  # Then `weights()` lacks the ones that are being trained.
                yield f"weights/{name}", self._join(parameter, self._piece(parameter))
            for slot in self._slot_names():
                yield f"optimizer/{name}/{slot}", self._slot(parameter, slot)
        if self._scaler.is_enabled():
            scaler = self._scaler.state_dict()
            yield "scaler/scale", torch.tensor(scaler["scale"])
            yield "scaler/good_steps", torch.tensor(scaler["_growth_tracker"])

    def _slot_names(self) -> list[str]:
        return list(optimizers.new_slots(self._rule.optimizer, torch.empty(0)))

    @torch.no_grad()
    def _kept(self, tensors: Iterator[tuple[str, Tensor]], keep: bool) -> Tensors:
        return {name: _copy_to_cpu(tensor) for name, tensor in tensors if keep}


def under(prefix: str, tensors: Tensors) -> Tensors:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _copy_to_cpu(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True).contiguous()
