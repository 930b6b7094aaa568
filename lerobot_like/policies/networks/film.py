"""Two small denoisers, whose residual blocks are conditioned by FiLM (Perez et al., 2018) on their normalized input.

Both map noisy actions (B, T, A), timesteps (B,) and an encoded condition (B, cond_dim) to (B, T, A).
"""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lerobot_like.policies.networks.attention import MultiheadAttention
from lerobot_like.policies.networks.unet import Stage, timestep_embedding


class FilmSizes(NamedTuple):
    horizon: int
    action_dim: int
    dim: int
    n_layers: int
    cond_dim: int
    timestep_embed_dim: int
    dropout: float
    gradient_checkpointing: bool


def mlp(*dims: int) -> nn.Sequential:
    """Return linear layers of these sizes, with SiLU between them."""
    layers = [layer for sizes in itertools.pairwise(dims) for layer in (nn.Linear(*sizes), nn.SiLU())]
    return nn.Sequential(*layers[:-1])


class FilmNorm(nn.Module):
    """LayerNorm whose scale and shift come from the condition."""

    def __init__(self, dim: int, cond_dim: int) -> None:
        super().__init__()
        self.film = nn.Linear(cond_dim, 2 * dim)

    def forward(self, x: Tensor, cond: Tensor) -> Tensor:
        scale, shift = self.film(cond).chunk(2, dim=-1)
        return F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift


class FeedForwardBlock(nn.Module):
    def __init__(self, sizes: FilmSizes, expansion: int) -> None:
        super().__init__()
        self.norm = FilmNorm(sizes.dim, sizes.cond_dim)
        self.mlp = mlp(sizes.dim, expansion * sizes.dim, sizes.dim)
        self.dropout = nn.Dropout(sizes.dropout)

    def forward(self, x: Tensor, cond: Tensor) -> Tensor:
        return x + self.dropout(self.mlp(self.norm(x, cond)))


class TransformerBlock(nn.Module):
    def __init__(self, sizes: FilmSizes, n_heads: int) -> None:
        super().__init__()
        self.norm = FilmNorm(sizes.dim, sizes.cond_dim)
        self.attention = MultiheadAttention(sizes.dim, n_heads, dropout=0.0)
        self.dropout = nn.Dropout(sizes.dropout)
        self.feed_forward = FeedForwardBlock(sizes, expansion=4)

    def forward(self, x: Tensor, cond: Tensor) -> Tensor:
        tokens = self.norm(x, cond)
        return self.feed_forward(x + self.dropout(self.attention(tokens, tokens, tokens)), cond)


class _FilmDenoiser(nn.Module):
    def __init__(self, sizes: FilmSizes, token_dim: int, blocks: Iterable[nn.Module]) -> None:
        super().__init__()
        self.timestep_embed_dim = sizes.timestep_embed_dim
        self.timestep_mlp = mlp(sizes.timestep_embed_dim, sizes.cond_dim, sizes.cond_dim)
        self.input_proj = nn.Linear(token_dim, sizes.dim)
        self.trunk = Stage(list(blocks), sizes.gradient_checkpointing)
        self.output_proj = nn.Linear(sizes.dim, token_dim)

    def with_timesteps(self, cond: Tensor, timesteps: Tensor) -> Tensor:
        return F.silu(cond + self.timestep_mlp(timestep_embedding(timesteps, self.timestep_embed_dim)))


class FilmMLP(_FilmDenoiser):
    """Treats the whole chunk as one vector."""

    def __init__(self, sizes: FilmSizes) -> None:
        blocks = (FeedForwardBlock(sizes, expansion=1) for _ in range(sizes.n_layers))
        super().__init__(sizes, sizes.horizon * sizes.action_dim, blocks)
        # The target holds the noise, which cannot pass through the blocks if the chunk is wider than they are.
        self.skip_gain = nn.Linear(sizes.cond_dim, sizes.horizon * sizes.action_dim)

    def forward(self, sample: Tensor, timesteps: Tensor, cond: Tensor) -> Tensor:
        cond = self.with_timesteps(cond, timesteps)
        flat = sample.flatten(1)
        output = self.output_proj(self.trunk(self.input_proj(flat), cond)) + self.skip_gain(cond) * flat
        return output.unflatten(1, sample.shape[1:]).float()


class FilmTransformer(_FilmDenoiser):
    """Has one token for each step of the chunk, as DiT (Peebles and Xie, 2023) has for each patch."""

    def __init__(self, sizes: FilmSizes, n_heads: int) -> None:
        super().__init__(sizes, sizes.action_dim, (TransformerBlock(sizes, n_heads) for _ in range(sizes.n_layers)))
        self.pos_embed = nn.Parameter(torch.empty(sizes.horizon, sizes.dim))
        nn.init.normal_(self.pos_embed, std=0.5)  # About the scale of a projected action.

    def forward(self, sample: Tensor, timesteps: Tensor, cond: Tensor) -> Tensor:
        cond = self.with_timesteps(cond, timesteps)[:, None]
        return self.output_proj(self.trunk(self.input_proj(sample) + self.pos_embed, cond)).float()
