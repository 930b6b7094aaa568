"""The denoiser: a U-Net along time. Inside it, sequences are (batch, channels, time)."""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lerobot_like.policies.diffusion.config import HEAD_GROUPS, DiffusionConfig
from lerobot_like.policies.layers import Conv1d, Linear, Mish


def _convolution(config: DiffusionConfig, inputs: int, outputs: int, n_groups: int | None = None) -> nn.Sequential:
    return nn.Sequential(
        Conv1d(inputs, outputs, config.kernel_size, padding=config.kernel_size // 2),
        nn.GroupNorm(n_groups or config.n_groups, outputs),
        Mish(),
    )


class FilmBlock(nn.Module):
    """A residual block whose middle is shifted, and perhaps scaled, by the condition (Perez et al., 2018)."""

    def __init__(self, config: DiffusionConfig, inputs: int, outputs: int, condition_size: int) -> None:
        super().__init__()
        self.scales = config.use_film_scale_modulation
        self.conv1, self.conv2 = _convolution(config, inputs, outputs), _convolution(config, outputs, outputs)
        self.film = Linear(condition_size, outputs * (1 + self.scales))
        self.shortcut = nn.Identity() if inputs == outputs else Conv1d(inputs, outputs, 1)

    def forward(self, sequence: Tensor, condition: Tensor) -> Tensor:
        middle, shift = self.conv1(sequence), self.film(condition)[..., None]
        if self.scales:
            scale, shift = shift.chunk(2, dim=1)
            middle = middle * scale
        return self.conv2(middle + shift) + self.shortcut(sequence)


class Level(nn.Module):
    """Two blocks at one rate."""

    def __init__(self, config: DiffusionConfig, inputs: int, outputs: int, condition_size: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(FilmBlock(config, width, outputs, condition_size) for width in (inputs, outputs))
        self.recomputes = config.gradient_checkpointing

    def forward(self, sequence: Tensor, condition: Tensor) -> Tensor:
        for block in self.blocks:
            if self.recomputes and self.training:
                sequence = checkpoint(block, sequence, condition, use_reentrant=False)
            else:
                sequence = block(sequence, condition)
        return sequence


class UNet(nn.Module):
    def __init__(self, config: DiffusionConfig, action_size: int, context_size: int) -> None:
        super().__init__()
        self.code_size = code = config.diffusion_step_embed_dim
        widths, condition = config.down_dims, code + context_size
        self.level_mlp = nn.Sequential(Linear(code, 4 * code), nn.Mish(), Linear(4 * code, code))
        self.down = nn.ModuleList(
            Level(config, *pair, condition) for pair in itertools.pairwise((action_size, *widths))
        )
        self.halve = nn.ModuleList(Conv1d(width, width, 3, stride=2, padding=1) for width in widths[:-1])
        self.bottom = Level(config, widths[-1], widths[-1], condition)
        narrowing = list(itertools.pairwise(reversed(widths)))
        self.up = nn.ModuleList(Level(config, 2 * wide, narrow, condition) for wide, narrow in narrowing)
        self.stretch = nn.ModuleList(nn.ConvTranspose1d(w, w, 4, stride=2, padding=1) for _, w in narrowing)
        self.head = nn.Sequential(
            _convolution(config, widths[0], widths[0], HEAD_GROUPS), Conv1d(widths[0], action_size, 1)
        )

    def forward(self, actions: Tensor, noise_levels: Tensor, context: Tensor) -> Tensor:
        """From noisy `actions` (batch, time, action), their noise or their clean form, in the same shape."""
        condition = F.mish(torch.cat([self.level_mlp(self._code(noise_levels)), context], dim=-1))
        sequence = self.down[0](actions.transpose(1, 2), condition)
        skipped = []  # As in the paper's code, the finest level has no skip connection.
        for index, halve in enumerate(self.halve, 1):
            sequence = self.down[index](halve(sequence), condition)
            skipped.append(sequence)
        sequence = self.bottom(sequence, condition)
        for level, stretch in zip(self.up, self.stretch, strict=True):
            sequence = stretch(level(torch.cat([sequence, skipped.pop()], dim=1), condition))
        return self.head(sequence).transpose(1, 2).float()

    def _code(self, noise_levels: Tensor) -> Tensor:
        """Sines and then cosines, at frequencies that fall from 1 to 1/10,000."""
        count = self.code_size // 2
        frequencies = (torch.arange(count, device=noise_levels.device) * (-math.log(10_000) / (count - 1))).exp()
        angles = noise_levels[:, None] * frequencies
        return torch.cat([angles.sin(), angles.cos()], dim=-1)
