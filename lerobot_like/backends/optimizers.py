"""The optimizer, its parameter groups and its state."""

import math
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn

from lerobot_like.backends.config import OptimizerConfig
from lerobot_like.errors import InputError


class TraceableAdamW(torch.optim.AdamW):
    """For a compiler: the step count stays on the device, and every step is the same operations.

    torch's `capturable` form takes 1 - 0.999**step in fp32, which is 1e-5 off, so its runs drift from the CPU's.
    """

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            rate, (beta1, beta2) = group["lr"], group["betas"]
            for parameter in group["params"]:
                if (gradient := parameter.grad) is None:
                    continue
                slots = self.state[parameter]
                step = slots["step"].add_(1)
                mean = slots["exp_avg"].lerp_(gradient, 1 - beta1)
                square = slots["exp_avg_sq"].mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
                spread = (square / _one_minus_power(beta2, step)).sqrt() + group["eps"]
                parameter.mul_(1 - rate * group["weight_decay"])
                parameter.sub_(mean / spread * (rate / _one_minus_power(beta1, step)))


def _one_minus_power(base: float, exponent: Tensor) -> Tensor:
    return -(exponent * math.log(base)).expm1() if base else torch.ones_like(exponent)


def freeze(model: nn.Module, lr_multipliers: Mapping[str, float]) -> None:
    for name, parameter in model.named_parameters():
        if _multiplier(name, lr_multipliers) == 0:
            parameter.requires_grad_(False)


def make_optimizer(
    parameters: Mapping[str, Tensor], config: OptimizerConfig, lr_multipliers: Mapping[str, float], is_traced: bool
) -> torch.optim.Optimizer:
    if config.lr is None:
        raise InputError("the optimizer has no learning rate. Set --optimizer.lr.")
    by_multiplier: dict[float, list[Tensor]] = {}
    for name, parameter in parameters.items():
        by_multiplier.setdefault(_multiplier(name, lr_multipliers), []).append(parameter)
    groups = [{"params": members, "lr": config.lr * multiplier} for multiplier, members in by_multiplier.items()]
    decay = config.weight_decay or 0.0
    if config.type == "sgd":
        return torch.optim.SGD(groups, config.lr, momentum=config.momentum, weight_decay=decay)
    adamw = TraceableAdamW if is_traced else partial(torch.optim.AdamW, fused=True)
    return adamw(groups, config.lr, config.betas or (0.9, 0.999), config.eps or 1e-8, decay)


def new_slots(config: OptimizerConfig, parameter: Tensor) -> dict[str, Tensor]:
    """What the optimizer would create at its first step. Made before it, they can be sharded and filled."""
    if config.type == "sgd":
        return {"momentum_buffer": torch.zeros_like(parameter)} if config.momentum else {}
    step = torch.zeros((), dtype=torch.float32, device=parameter.device)
    return {"step": step, "exp_avg": torch.zeros_like(parameter), "exp_avg_sq": torch.zeros_like(parameter)}


def _multiplier(name: str, lr_multipliers: Mapping[str, float]) -> float:
    return next((multiplier for prefix, multiplier in lr_multipliers.items() if name.startswith(prefix)), 1.0)
