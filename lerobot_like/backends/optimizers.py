"""The optimizer, its parameter groups and its state."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lerobot_like.backends.config import OptimizerConfig
from lerobot_like.errors import InputError


def freeze(model: nn.Module, lr_multipliers: Mapping[str, float]) -> None:
    for name, parameter in model.named_parameters():
        if _multiplier(name, lr_multipliers) == 0:
            parameter.requires_grad_(False)


def make_optimizer(
    parameters: Mapping[str, Tensor], config: OptimizerConfig, lr_multipliers: Mapping[str, float], **adam_options: Any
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
    return torch.optim.AdamW(groups, config.lr, config.betas or (0.9, 0.999), config.eps or 1e-8, decay, **adam_options)


def new_slots(config: OptimizerConfig, parameter: Tensor) -> dict[str, Tensor]:
    """What the optimizer would create at its first step. Made before it, they can be sharded and filled."""
    if config.type == "sgd":
        return {"momentum_buffer": torch.zeros_like(parameter)} if config.momentum else {}
    step = torch.zeros((), dtype=torch.float32, device=parameter.device)
    return {"step": step, "exp_avg": torch.zeros_like(parameter), "exp_avg_sq": torch.zeros_like(parameter)}


def _multiplier(name: str, lr_multipliers: Mapping[str, float]) -> float:
    return next((multiplier for prefix, multiplier in lr_multipliers.items() if name.startswith(prefix)), 1.0)
