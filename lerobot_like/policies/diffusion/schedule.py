"""The noise schedule, from diffusers, and its reverse process as plain numbers.

diffusers' own `step` draws its noise and branches on tensors, so it can be neither traced nor given the noise. The
numbers here round as its do.
"""

from typing import Any, NamedTuple

import torch
from diffusers.schedulers.scheduling_ddim import DDIMScheduler
from diffusers.schedulers.scheduling_ddpm import DDPMScheduler

from lerobot_like.policies.diffusion.config import DiffusionConfig


class ReverseStep(NamedTuple):
    """x_t is `signal_scale * x_0 + noise_scale * epsilon`. The other numbers give the next, less noisy sample."""

    timestep: int
    signal_scale: float
    noise_scale: float
    x_0_weight: float
    rest_weight: float  # Of x_t for DDPM, and of epsilon for DDIM.
    std: float  # Of the fresh noise.


def make_noise_scheduler(config: DiffusionConfig) -> Any:
    scheduler_class: Any = DDPMScheduler if config.noise_scheduler_type == "DDPM" else DDIMScheduler
    scheduler = scheduler_class(
        num_train_timesteps=config.num_train_timesteps,
        beta_schedule=config.beta_schedule,
        beta_start=config.beta_start,
        beta_end=config.beta_end,
        prediction_type=config.prediction_type,
        clip_sample=config.clip_sample,
        clip_sample_range=config.clip_sample_range,
    )
    scheduler.set_timesteps(config.n_denoising_steps)
    return scheduler


def reverse_steps(scheduler: Any) -> list[ReverseStep]:
    alpha_bar = scheduler.alphas_cumprod[scheduler.timesteps]
    next_alpha_bar = torch.cat([alpha_bar[1:], torch.ones(1)])
    if isinstance(scheduler, DDPMScheduler):  # The posterior's mean and variance (DDPM, Eq. 7).
        alpha = alpha_bar / next_alpha_bar
        x_0_weight = next_alpha_bar**0.5 * (1 - alpha) / (1 - alpha_bar)
        rest_weight = alpha**0.5 * (1 - next_alpha_bar) / (1 - alpha_bar)
        std = ((1 - next_alpha_bar) / (1 - alpha_bar) * (1 - alpha)).clamp(min=1e-20) ** 0.5
    else:
        x_0_weight, rest_weight, std = next_alpha_bar**0.5, (1 - next_alpha_bar) ** 0.5, torch.zeros_like(alpha_bar)
    columns = scheduler.timesteps, alpha_bar**0.5, (1 - alpha_bar) ** 0.5, x_0_weight, rest_weight, std
    return [ReverseStep(*row) for row in zip(*(column.tolist() for column in columns), strict=True)]
