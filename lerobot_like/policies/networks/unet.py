"""The 1D temporal U-Net of Diffusion Policy (Chi et al., 2023). Inside it, sequences are (B, channels, T)."""

import itertools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


def _conv_block(in_channels: int, out_channels: int, kernel_size: int, n_groups: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv1d(in_channels, out_channels, kernel_size, padding=kernel_size // 2),
        nn.GroupNorm(n_groups, out_channels),
        nn.Mish(),
    )


class FilmBlock(nn.Module):
    """A residual block conditioned by FiLM (Perez et al., 2018): a shift per channel, and optionally a scale."""

    def __init__(
        self, in_channels: int, out_channels: int, cond_dim: int, kernel_size: int, n_groups: int, use_scale: bool
    ) -> None:
        super().__init__()
        self.use_scale = use_scale
        self.conv1 = _conv_block(in_channels, out_channels, kernel_size, n_groups)
        self.conv2 = _conv_block(out_channels, out_channels, kernel_size, n_groups)
        self.film = nn.Linear(cond_dim, 2 * out_channels if use_scale else out_channels)
        self.shortcut = nn.Identity() if in_channels == out_channels else nn.Conv1d(in_channels, out_channels, 1)

    def forward(self, x: Tensor, cond: Tensor) -> Tensor:
        hidden = self.conv1(x)
        shift = self.film(cond)[..., None]
        if self.use_scale:
            scale, shift = shift.chunk(2, dim=1)
            hidden = hidden * scale
        return self.conv2(hidden + shift) + self.shortcut(x)


class Stage(nn.Module):
    """Conditioned residual blocks in a row: in the U-Net, those at one temporal resolution."""

    def __init__(self, blocks: Sequence[nn.Module], gradient_checkpointing: bool) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)
        self.gradient_checkpointing = gradient_checkpointing

    def forward(self, x: Tensor, cond: Tensor) -> Tensor:
        for block in self.blocks:
            if self.gradient_checkpointing and self.training:
                x = checkpoint(block, x, cond, use_reentrant=False)
            else:
                x = block(x, cond)
        return x


class UNet(nn.Module):
    """Checkpoints fix three unusual names: `level_mlp` encodes the timestep, `halve` and `stretch` resample."""

    def __init__(
        self,
        action_dim: int,
        global_cond_dim: int,
        *,
        down_dims: Sequence[int],
        timestep_embed_dim: int,
        kernel_size: int,
        n_groups: int,
        n_head_groups: int,
        use_film_scale: bool,
        gradient_checkpointing: bool,
    ) -> None:
        super().__init__()
        self.timestep_embed_dim = timestep_embed_dim
        cond_dim = timestep_embed_dim + global_cond_dim

        def stage(in_channels: int, out_channels: int) -> Stage:
            first = FilmBlock(in_channels, out_channels, cond_dim, kernel_size, n_groups, use_film_scale)
            second = FilmBlock(out_channels, out_channels, cond_dim, kernel_size, n_groups, use_film_scale)
            return Stage([first, second], gradient_checkpointing)

        self.level_mlp = nn.Sequential(
            nn.Linear(timestep_embed_dim, 4 * timestep_embed_dim),
            nn.Mish(),
            nn.Linear(4 * timestep_embed_dim, timestep_embed_dim),
        )
        self.down = nn.ModuleList(stage(*dims) for dims in itertools.pairwise((action_dim, *down_dims)))
        self.halve = nn.ModuleList(nn.Conv1d(dim, dim, 3, stride=2, padding=1) for dim in down_dims[:-1])
        self.bottom = stage(down_dims[-1], down_dims[-1])
        up_dims = list(itertools.pairwise(reversed(down_dims)))
        self.up = nn.ModuleList(stage(2 * in_dim, out_dim) for in_dim, out_dim in up_dims)
        self.stretch = nn.ModuleList(nn.ConvTranspose1d(dim, dim, 4, stride=2, padding=1) for _, dim in up_dims)
        self.head = nn.Sequential(
            _conv_block(down_dims[0], down_dims[0], kernel_size, n_head_groups),
            nn.Conv1d(down_dims[0], action_dim, 1),
        )

    def forward(self, sample: Tensor, timesteps: Tensor, global_cond: Tensor) -> Tensor:
        """Map noisy actions (B, T, A), timesteps (B,) and a condition (B, global_cond_dim) to (B, T, A)."""
        timestep_embed = self.level_mlp(timestep_embedding(timesteps, self.timestep_embed_dim))
        cond = F.mish(torch.cat([timestep_embed, global_cond], dim=-1))
        x = self.down[0](sample.transpose(1, 2), cond)
        skips = []  # As in the paper's code, the finest resolution has no skip connection.
        for index, downsample in enumerate(self.halve, start=1):
            x = self.down[index](downsample(x), cond)
            skips.append(x)
        x = self.bottom(x, cond)
        for stage, upsample in zip(self.up, self.stretch, strict=True):
            x = upsample(stage(torch.cat([x, skips.pop()], dim=1), cond))
        return self.head(x).transpose(1, 2).float()


def timestep_embedding(timesteps: Tensor, dim: int) -> Tensor:
    """Return (B, dim): sines and then cosines, at frequencies that fall from 1 to 1/10,000."""
    half_dim = dim // 2
    frequencies = (torch.arange(half_dim, device=timesteps.device) * (-math.log(10_000) / (half_dim - 1))).exp()
    angles = timesteps[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=-1)
