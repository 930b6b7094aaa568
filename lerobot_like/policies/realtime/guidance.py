"""Real-time chunking (Black et al., 2025): guiding a denoiser, so that its chunk is inpainted around a known start.

The paper corrects flow matching's velocity (Eq. 2 to 4). Here the same correction is made to the estimate of the
clean chunk, in a form that holds for any noise schedule, and so for Diffusion too.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

Denoiser = Callable[[Tensor, Tensor, Tensor], Tensor]  # Of the noisy chunk, the timesteps and the condition.

_MAX_GUIDANCE_WEIGHT = 5.0  # The paper's beta.


class NoiseLevel(NamedTuple):
    """x_t is `signal * x_0 + noise * epsilon`, and x_0 is estimated as `of_x_t * x_t + of_prediction * prediction`."""

    signal: Tensor
    noise: Tensor
    of_x_t: Tensor | float
    of_prediction: Tensor | float
    bound: float = math.inf  # The sampler clips x_0 to this.


def guided(denoiser: Denoiser, level_at: Callable[[Tensor], NoiseLevel], target: Tensor, mask: Tensor) -> Denoiser:
    """Return a denoiser whose x_0 moves towards `target`, (B, horizon, A), at each step by its `mask`, (horizon, 1)."""

    def guided_denoiser(x_t: Tensor, timesteps: Tensor, cond: Tensor) -> Tensor:
        with torch.inference_mode(False), torch.enable_grad():
            # Autograd takes no tensor that was made in inference mode, but takes its copy.
            x_t, timesteps, cond = x_t.clone().requires_grad_(), timesteps.clone(), cond.clone()
            level = level_at(timesteps[:, None, None])
            prediction = denoiser(x_t, timesteps, cond)
            x_0 = (level.of_x_t * x_t + level.of_prediction * prediction).clamp(-level.bound, level.bound)
            (gradient,) = torch.autograd.grad(x_0, x_t, mask * (target - x_0.detach()))
        # At pure noise the paper's weight is infinite, and only the limit holds.
        unlimited = (level.signal**2 + level.noise**2) / level.signal.abs()
        weight = torch.minimum(unlimited, _MAX_GUIDANCE_WEIGHT * level.noise)
        correction = (x_0 + weight * gradient).clamp(-level.bound, level.bound) - x_0
        return (prediction + correction / level.of_prediction).detach()

    return guided_denoiser
