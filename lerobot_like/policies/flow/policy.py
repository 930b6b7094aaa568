"""Flow matching along straight paths. As in openpi and LeRobot, time 1 is noise and time 0 is the actions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lerobot_like.policies.denoising.policy import DenoisingPolicy
from lerobot_like.policies.flow.config import FlowConfig
from lerobot_like.policies.realtime.guidance import Denoiser, NoiseLevel

_TIME_SCALE = 100  # The denoisers' embedding is made for timesteps that count up to about this.


class FlowPolicy(DenoisingPolicy):
    config: FlowConfig

    def prediction_and_target(
        self, actions: Tensor, noise: Tensor, timesteps: Tensor, cond: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The target is the path's velocity (Lipman et al., Eq. 23)."""
        t = timesteps[:, None, None]
        x_t = t * noise + (1 - t) * actions
        return self.denoiser(x_t, timesteps * _TIME_SCALE, cond), noise - actions

    def schedule(self) -> Sequence[Sequence[float]]:
        n_steps = self.config.num_inference_steps
        return [(step / n_steps * _TIME_SCALE,) for step in range(n_steps, 0, -1)]

    def noise_level(self, timesteps: Tensor) -> NoiseLevel:
        t = timesteps / _TIME_SCALE
        return NoiseLevel(signal=1 - t, noise=t, of_x_t=1.0, of_prediction=-t)

    def denoise_step(
        self,
        x_t: Tensor,
        cond: Tensor,
        step: Sequence[Any],
        fresh_noise: Tensor | None,
        denoiser: Denoiser | None = None,
    ) -> Tensor:
        """Follow the velocity towards time 0, by one step of Euler's method."""
        (timestep,) = step
        velocity = (denoiser or self.denoiser)(x_t, torch.zeros_like(x_t[:, 0, 0]) + timestep, cond)
        return x_t - velocity / self.config.num_inference_steps
