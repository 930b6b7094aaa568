"""DETR's transformer (Carion et al., 2020), as ACT uses it.

Every layer adds the position embeddings to its queries and keys, but not to its values. Tokens are
(B, tokens, dim_model) throughout. Attribute names are the tensor names in LeRobot's checkpoints.
"""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from lerobot_like.policies.act.config import ACTConfig
from lerobot_like.policies.networks.attention import MultiheadAttention
from lerobot_like.policies.networks.constants import can_reuse_constants


class _Layer(nn.Module):
    def __init__(self, config: ACTConfig) -> None:
        super().__init__()
        self.self_attn = MultiheadAttention(config.dim_model, config.n_heads, config.dropout)
        self.linear1 = nn.Linear(config.dim_model, config.dim_feedforward)
        self.linear2 = nn.Linear(config.dim_feedforward, config.dim_model)
        self.norm1 = nn.LayerNorm(config.dim_model)
        self.norm2 = nn.LayerNorm(config.dim_model)
        self.activation = nn.ReLU() if config.feedforward_activation == "relu" else nn.GELU()
        self.dropout = nn.Dropout(config.dropout)
        self.pre_norm = config.pre_norm

    def residual(self, x: Tensor, norm: nn.Module, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        if self.pre_norm:
            return x + self.dropout(sublayer(norm(x)))
        return norm(x + self.dropout(sublayer(x)))

    def self_attention_block(self, x: Tensor, pos_embed: Tensor, key_padding_mask: Tensor | None = None) -> Tensor:
        def attend(value: Tensor) -> Tensor:
            query = key = value + pos_embed
            return self.self_attn(query, key, value, key_padding_mask)

        return self.residual(x, self.norm1, attend)

    def feed_forward(self, x: Tensor) -> Tensor:
        return self.linear2(self.dropout(self.activation(self.linear1(x))))


class EncoderLayer(_Layer):
    def forward(self, x: Tensor, pos_embed: Tensor, key_padding_mask: Tensor | None) -> Tensor:
        x = self.self_attention_block(x, pos_embed, key_padding_mask)
        return self.residual(x, self.norm2, self.feed_forward)


class DecoderLayer(_Layer):
    def __init__(self, config: ACTConfig) -> None:
        super().__init__(config)
        self.multihead_attn = MultiheadAttention(config.dim_model, config.n_heads, config.dropout)
        self.norm3 = nn.LayerNorm(config.dim_model)

    def forward(self, x: Tensor, query_embed: Tensor, memory: Tensor, memory_keys: Tensor) -> Tensor:
        x = self.self_attention_block(x, query_embed)
        x = self.residual(x, self.norm2, lambda query: self.multihead_attn(query + query_embed, memory_keys, memory))
        return self.residual(x, self.norm3, self.feed_forward)


class Encoder(nn.Module):
    def __init__(self, config: ACTConfig, n_layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(EncoderLayer(config) for _ in range(n_layers))
        self.norm = nn.LayerNorm(config.dim_model) if config.pre_norm else nn.Identity()

    def forward(self, x: Tensor, pos_embed: Tensor, key_padding_mask: Tensor | None = None) -> Tensor:
        for layer in self.layers:
            x = layer(x, pos_embed, key_padding_mask)
        return self.norm(x)


class Decoder(nn.Module):
    def __init__(self, config: ACTConfig) -> None:
        super().__init__()
        self.layers = nn.ModuleList(DecoderLayer(config) for _ in range(config.n_decoder_layers))
        self.norm = nn.LayerNorm(config.dim_model)
        self.has_dropout = config.dropout > 0

    def forward(self, query_embed: Tensor, memory: Tensor, memory_pos_embed: Tensor) -> Tensor:
        """Return one token for each row of `query_embed`, (chunk_size, dim_model)."""
        # The tokens start as zeros, and before the first cross-attention only dropout makes samples differ.
        # Without dropout, that part is computed once and broadcast over the batch.
        batch_size = len(memory) if self.training and self.has_dropout else 1
        x = memory.new_zeros(batch_size, *query_embed.shape)
        memory_keys = memory + memory_pos_embed
        for layer in self.layers:
            x = layer(x, query_embed, memory, memory_keys)
        return self.norm(x)


def sinusoidal_embedding(positions: Tensor, dim: int) -> Tensor:
    """Return (len(positions), dim), with sines and cosines interleaved (Vaswani et al., 2017, Section 3.5)."""
    frequencies = 10_000 ** -(torch.arange(0, dim, 2, dtype=positions.dtype, device=positions.device) / dim)
    angles = positions[:, None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)


def sinusoidal_embedding_2d(height: int, width: int, dim: int, device: torch.device) -> Tensor:
    """Return (height * width, dim). Half encodes the row and half the column, each scaled to (0, 2 pi]."""
    embed = _cached_embed_grid if can_reuse_constants(device) else _embed_grid
    return embed(height, width, dim, device)


def _embed_grid(height: int, width: int, dim: int, device: torch.device) -> Tensor:
    def embed_axis(size: int) -> Tensor:
        positions = torch.arange(1.0, size + 1, device=device) / (size + 1e-6) * 2 * math.pi
        return sinusoidal_embedding(positions, dim // 2)

    return torch.cat([embed_axis(height).repeat_interleave(width, dim=0), embed_axis(width).repeat(height, 1)], dim=1)


_cached_embed_grid = functools.lru_cache(maxsize=16)(_embed_grid)
