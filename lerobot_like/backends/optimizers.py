"""The optimizer, its parameter groups and its initial state."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from lerobot_like.backends.config import OptimizerConfig
from lerobot_like.errors import InputError


def freeze(model: nn.Module, lr_multipliers: Mapping[str, float]) -> None:
    """Freeze the parameters whose learning rate multiplier is 0."""
    for name, parameter in model.named_parameters():
        if _lr_multiplier(name, lr_multipliers) == 0:
            parameter.requires_grad_(False)


def make_optimizer(
    parameters: Mapping[str, Tensor],
    config: OptimizerConfig,
    lr_multipliers: Mapping[str, float],
    adamw: Callable[..., torch.optim.AdamW],
) -> torch.optim.Optimizer:
    """Return an optimizer with one parameter group for each multiplier. `adamw` is the AdamW implementation to use."""
    if config.lr is None:
        raise InputError("the optimizer has no learning rate. Set --optimizer.lr.")
    by_multiplier: dict[float, list[Tensor]] = {}
    for name, parameter in parameters.items():
        by_multiplier.setdefault(_lr_multiplier(name, lr_multipliers), []).append(parameter)
    groups = [{"params": members, "lr": config.lr * multiplier} for multiplier, members in by_multiplier.items()]
    weight_decay = config.weight_decay or 0.0
    if config.type == "sgd":
        return torch.optim.SGD(groups, config.lr, momentum=config.momentum, weight_decay=weight_decay)
    betas = config.betas or (0.9, 0.999)
    return adamw(groups, config.lr, betas=betas, eps=config.eps or 1e-8, weight_decay=weight_decay)


def initial_state(config: OptimizerConfig, parameter: Tensor) -> dict[str, Tensor]:
    """Return the state that the optimizer would create at its first step, so that it can be sharded and restored."""
    if config.type == "sgd":
        return {"momentum_buffer": torch.zeros_like(parameter)} if config.momentum else {}
    step = torch.zeros((), dtype=torch.float32, device=parameter.device)
    return {"step": step, "exp_avg": torch.zeros_like(parameter), "exp_avg_sq": torch.zeros_like(parameter)}


def _lr_multiplier(name: str, lr_multipliers: Mapping[str, float]) -> float:
    return next((multiplier for prefix, multiplier in lr_multipliers.items() if name.startswith(prefix)), 1.0)
