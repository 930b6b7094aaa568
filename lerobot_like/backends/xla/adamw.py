"""AdamW for a tracing compiler."""

import math

import torch
from torch import Tensor


class TraceableAdamW(torch.optim.AdamW):
    """Keeps the step count on the device, so that every step traces to the same graph.

    torch's `capturable` mode computes 1 - 0.999**step in fp32, which is off by 1e-5, so its runs drift from the CPU's.
    """

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            lr = group["lr"]
            beta1, beta2 = group["betas"]
            for parameter in group["params"]:
                grad = parameter.grad
                if grad is None:
                    continue
                state = self.state[parameter]
                step = state["step"].add_(1)
                exp_avg = state["exp_avg"].lerp_(grad, 1 - beta1)
                exp_avg_sq = state["exp_avg_sq"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
                denom = (exp_avg_sq / _bias_correction(beta2, step)).sqrt() + group["eps"]
                parameter.mul_(1 - lr * group["weight_decay"])
                parameter.sub_(exp_avg / denom * (lr / _bias_correction(beta1, step)))


def _bias_correction(beta: float, step: Tensor) -> Tensor:
    """Return 1 - beta**step, without cancellation."""
    return -(step * math.log(beta)).expm1() if beta else torch.ones_like(step)
