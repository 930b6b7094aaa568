"""One optimizer step, from a batch to new weights."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from lerobot_like import seeding
from lerobot_like.backends.config import OptimizerConfig, Precision
from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.errors import InputError

Tensors = dict[str, Tensor]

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


class Updater:
    """Owns the model and its optimizer on one device. Other backends override the hooks at the end.

    `model(batch)` returns named scalars, each a mean over the batch's samples, with "loss" among them.
    """

    def __init__(self, model: nn.Module, devices: DeviceEnv, rule: UpdateRule) -> None:
        check_precision(rule.precision, devices.device)
        self._devices, self._rule = devices, rule
        self._model = model.to(devices.device).train()
        self._optimizer = _make_optimizer(self._model, rule)
        self._parameters = {name: p for name, p in self._model.named_parameters() if p.requires_grad}
        self.base_lr = self._optimizer.defaults["lr"]
        self._base_rates = [group["lr"] for group in self._optimizer.param_groups]
        self._scaler = torch.amp.GradScaler(devices.device.type, enabled=rule.precision == "fp16")
        self._wrapped = self._wrap(self._model)
        self._forward = torch.compile(self._wrapped) if rule.compile else self._wrapped
        self._steps_taken = 0
        self._average = {name: p.detach().clone() for name, p in self._parameters.items()} if rule.ema_decay else {}

    def step(self, batch: Tensors, lr_scale: float = 1.0) -> Tensors:
        """Learn from this rank's share of the global batch.

        Returns the model's scalars for that share, and the global "grad_norm" before clipping. They stay on
        the device, so nothing waits for it.
        """
        self._steps_taken += 1
        overlap = self._devices.device.type == "cuda"  # MPS could read the source after it has been freed.
        batch = {key: values.to(self._devices.device, non_blocking=overlap) for key, values in batch.items()}
        metrics = self._backward(batch)
        self._scaler.unscale_(self._optimizer)
        gradients = [p.grad for p in self._parameters.values() if p.grad is not None]
        metrics["grad_norm"] = nn.utils.get_total_norm(gradients)
        if limit := self._rule.optimizer.grad_clip_norm:
            nn.utils.clip_grads_with_norm_(self._parameters.values(), limit, metrics["grad_norm"])
        for group, rate in zip(self._optimizer.param_groups, self._base_rates, strict=True):
            group["lr"] = rate * lr_scale
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        if not self._scaler.is_enabled() or metrics["grad_norm"].isfinite():
            self._follow_weights()
        return metrics

    @torch.no_grad()
    def _follow_weights(self) -> None:
        if update := getattr(self._model, "update", None):
            update()
        if decay := self._rule.ema_decay:
            torch._foreach_lerp_(list(self._average.values()), list(self._parameters.values()), 1 - decay)

    def weights(self) -> Tensors:
        """Whole tensors on the CPU, under the unwrapped model's names. Call it on every rank."""
        return {name: _copy_to_cpu(tensor) for name, tensor in (self._model.state_dict() | self._average).items()}

    def state(self) -> Tensors:
        """All else that the next step depends on, likewise. No name or shape depends on the backend."""
        state = {"steps_taken": torch.tensor(self._steps_taken)}
        state |= {f"weights/{name}": _copy_to_cpu(self._parameters[name]) for name in self._average}
        for name, parameter in self._parameters.items():
            for slot, tensor in self._optimizer.state.get(parameter, {}).items():
                state[f"optimizer/{name}/{slot}"] = _copy_to_cpu(tensor)
        if self._scaler.is_enabled():
            scaler = self._scaler.state_dict()
            state["scaler/scale"] = torch.tensor(scaler["scale"])
            state["scaler/good_steps"] = torch.tensor(scaler["_growth_tracker"])
        return state

    def restore(self, state: Tensors) -> None:
        """Go on from a `state()`. The model must have come with the weights of that moment."""
        self._steps_taken = int(state["steps_taken"])
        for name in self._average:
            self._parameters[name].detach().copy_(state[f"weights/{name}"])
        in_order = [id(p) for group in self._optimizer.param_groups for p in group["params"]]
        slots: dict[int, Tensors] = {}
        for key, tensor in state.items():
            if key.startswith("optimizer/"):
                name, slot = key.removeprefix("optimizer/").rsplit("/", 1)
                parameter = self._parameters[name]
                if tensor.shape == parameter.shape:  # Fused optimizers assume the parameter's memory layout.
                    tensor = torch.empty_like(parameter, requires_grad=False).copy_(tensor)
                slots.setdefault(in_order.index(id(parameter)), {})[slot] = tensor
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": slots})
        if self._scaler.is_enabled() and "scaler/scale" in state:
            scaler = {"scale": float(state["scaler/scale"]), "_growth_tracker": int(state["scaler/good_steps"])}
            self._scaler.load_state_dict(self._scaler.state_dict() | scaler)

    def state_bytes(self) -> int:
        """The size of the parameter and optimizer tensors that this rank holds now."""
        slots = [tensor for state in self._optimizer.state.values() for tensor in state.values()]
        return sum(tensor.nbytes for tensor in (*self._model.parameters(), *slots))

    def _backward(self, batch: Tensors) -> Tensors:
        """Accumulate the gradient of the batch's mean loss."""
        self._seed_dropout()
        size = len(next(iter(batch.values())))
        piece = self._rule.micro_batch_size or size
        metrics: Tensors = {}
        for start in range(0, size, piece):
            share = min(piece, size - start) / size
            with self._keep_gradients_local() if start + piece < size else nullcontext():
                with self._autocast():
                    outputs = self._forward({key: values[start : start + piece] for key, values in batch.items()})
                self._scaler.scale(outputs["loss"] * share).backward()
            for name, value in outputs.items():
                metrics[name] = value.detach().float() * share + metrics.get(name, 0.0)
        return metrics

    def _autocast(self) -> AbstractContextManager:
        dtype = _AUTOCAST.get(self._rule.precision)
        return torch.autocast(self._devices.device.type, dtype) if dtype else nullcontext()

    def _seed_dropout(self) -> None:
        """Afresh at each step, so that a resumed run needs no generator state."""
        seed = seeding.derived_seed(self._rule.seed, seeding.Stream.DROPOUT, self._steps_taken, self._devices.rank)
        torch.default_generator.manual_seed(seed)
        if self._devices.device.type != "cpu":
            torch.get_device_module(self._devices.device).manual_seed(seed)

    def _wrap(self, model: nn.Module) -> nn.Module:
        return model

    def _keep_gradients_local(self) -> AbstractContextManager:
        """Entered for every micro-batch but the last."""
        return nullcontext()


def check_precision(precision: Precision, device: torch.device) -> None:
    is_cuda = device.type == "cuda"
    has_ampere = is_cuda and torch.cuda.get_device_capability(device) >= (8, 0)
    if precision == "tf32" and not has_ampere:
        raise InputError(f"--precision=tf32 needs an Ampere or newer NVIDIA GPU, which {device} is not. Use fp32.")
    if precision == "bf16" and is_cuda and not has_ampere:
        raise InputError(f"--precision=bf16 needs an Ampere or newer GPU, which {device} is not. Use fp16.")


def _make_optimizer(model: nn.Module, rule: UpdateRule) -> torch.optim.Optimizer:
    config = rule.optimizer
    if config.lr is None:
        raise InputError("the optimizer has no learning rate. Set --optimizer.lr.")
    by_multiplier: dict[float, list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        multiplier = next((m for prefix, m in rule.lr_multipliers.items() if name.startswith(prefix)), 1.0)
        if multiplier == 0:
            parameter.requires_grad_(False)
        if parameter.requires_grad:
            by_multiplier.setdefault(multiplier, []).append(parameter)
    groups = [{"params": members, "lr": config.lr * multiplier} for multiplier, members in by_multiplier.items()]
    decay = config.weight_decay or 0.0
    if config.type == "sgd":
        return torch.optim.SGD(groups, config.lr, momentum=config.momentum, weight_decay=decay)
    return torch.optim.AdamW(groups, config.lr, config.betas or (0.9, 0.999), config.eps or 1e-8, decay, fused=True)


def _copy_to_cpu(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
