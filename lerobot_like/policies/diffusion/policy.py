"""Diffusion Policy's loss and sampler, following DDPM (Ho et al., 2020) and DDIM (Song et al., 2021)."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lerobot_like.policies.denoising.policy import DenoisingPolicy
from lerobot_like.policies.diffusion.config import DiffusionConfig
from lerobot_like.policies.diffusion.schedule import ReverseStep, make_noise_scheduler, reverse_steps
from lerobot_like.policies.realtime.guidance import Denoiser, NoiseLevel


class DiffusionPolicy(DenoisingPolicy):
    config: DiffusionConfig
    alphas_cumprod: Tensor

    def __init__(self, config: DiffusionConfig) -> None:
        super().__init__(config)
        with torch.device("cpu"):  # Its tables are read here, whichever device the policy is built on.
            self._scheduler = make_noise_scheduler(config)
            self._reverse_steps = reverse_steps(self._scheduler)
        # The scheduler's own add_noise would move this table to the device mid-step, which breaks a compiled graph.
        alphas_cumprod = self._scheduler.alphas_cumprod.to(torch.get_default_device(), copy=True)
        self.register_buffer("alphas_cumprod", alphas_cumprod, persistent=False)

    def prediction_and_target(
        self, actions: Tensor, noise: Tensor, timesteps: Tensor, cond: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The terms of DDPM's simplified loss (Eq. 14)."""
        alpha_bar = self.alphas_cumprod[timesteps, None, None]
        noisy_actions = alpha_bar.sqrt() * actions + (1 - alpha_bar).sqrt() * noise  # DDPM, Eq. 4.
        target = noise if self.config.prediction_type == "epsilon" else actions
        if self.config.prediction_type == "v_prediction":  # Salimans and Ho (2022).
            target = alpha_bar.sqrt() * noise - (1 - alpha_bar).sqrt() * actions
        return self.denoiser(noisy_actions, timesteps, cond), target

    def schedule(self) -> Sequence[Sequence[float]]:
        return self._reverse_steps

    def noise_level(self, timesteps: Tensor) -> NoiseLevel:
        alpha_bar, config = self.alphas_cumprod[timesteps], self.config
        signal, noise = alpha_bar.sqrt(), (1 - alpha_bar).sqrt()
        bound = config.clip_sample_range if config.clip_sample else math.inf
        if config.prediction_type == "epsilon":
            return NoiseLevel(signal, noise, of_x_t=1 / signal, of_prediction=-noise / signal, bound=bound)
        if config.prediction_type == "v_prediction":
            return NoiseLevel(signal, noise, of_x_t=signal, of_prediction=-noise, bound=bound)
        return NoiseLevel(signal, noise, of_x_t=0.0, of_prediction=1.0, bound=bound)

    def denoise_step(
        self,
        x_t: Tensor,
        cond: Tensor,
        step: Sequence[Any],
        fresh_noise: Tensor | None,
        denoiser: Denoiser | None = None,
    ) -> Tensor:
        """Take one step of the reverse process (DDPM, Algorithm 2; DDIM, Eq. 12)."""
        config, step = self.config, ReverseStep(*step)
        prediction = (denoiser or self.denoiser)(x_t, (torch.zeros_like(x_t[:, 0, 0]) + step.timestep).long(), cond)
        if config.prediction_type == "epsilon":
            x_0, epsilon = (x_t - step.noise_scale * prediction) / step.signal_scale, prediction
        elif config.prediction_type == "v_prediction":
            x_0 = step.signal_scale * x_t - step.noise_scale * prediction
            epsilon = step.noise_scale * x_t + step.signal_scale * prediction
        else:
            x_0, epsilon = prediction, (x_t - step.signal_scale * prediction) / step.noise_scale
        if config.clip_sample:
            x_0 = x_0.clamp(-config.clip_sample_range, config.clip_sample_range)
        x_t = step.x_0_weight * x_0 + step.rest_weight * (x_t if config.noise_scheduler_type == "DDPM" else epsilon)
        return x_t if fresh_noise is None else x_t + step.std * fresh_noise
