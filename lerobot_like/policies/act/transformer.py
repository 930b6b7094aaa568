"""DETR's transformer, as ACT uses it: positions are added to queries and keys in every layer, never to values.

Tokens are (batch, tokens, width) throughout. Attribute names are the tensor names in LeRobot's checkpoints.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from lerobot_like.policies.act.config import ACTConfig
from lerobot_like.policies.layers import Dropout, Linear, attention, linear


class Attention(nn.Module):
    """nn.MultiheadAttention's weights, without its copies between layouts, and with batches that broadcast."""

    def __init__(self, config: ACTConfig) -> None:
        super().__init__()
        width = config.dim_model
        self.n_heads, self.dropout = config.n_heads, config.dropout
        self.in_proj_weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(3 * width, width)))
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * width))
        self.out_proj = Linear(width, width)
        nn.init.zeros_(self.out_proj.bias)

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, is_pad: Tensor | None = None) -> Tensor:
        """`is_pad` (batch, keys) hides keys. `queries` may have a batch of 1, if all samples share them."""
        parts = zip((queries, keys, values), self.in_proj_weight.chunk(3), self.in_proj_bias.chunk(3), strict=True)
        q, k, v = (linear(*part).unflatten(-1, (self.n_heads, -1)).transpose(1, 2) for part in parts)
        is_hidden = None if is_pad is None else is_pad[:, None, None]
        mixed = attention(q.expand(len(k), -1, -1, -1), k, v, is_hidden, self.dropout if self.training else 0.0)
        return self.out_proj(mixed.transpose(1, 2).flatten(2))


class _Layer(nn.Module):
    def __init__(self, config: ACTConfig) -> None:
        super().__init__()
        self.self_attn = Attention(config)
        self.linear1 = Linear(config.dim_model, config.dim_feedforward)
        self.linear2 = Linear(config.dim_feedforward, config.dim_model)
        self.norm1, self.norm2 = nn.LayerNorm(config.dim_model), nn.LayerNorm(config.dim_model)
        self.activation = nn.ReLU() if config.feedforward_activation == "relu" else nn.GELU()
        self.dropout = Dropout(config.dropout)
        self.pre_norm = config.pre_norm

    def residual(self, tokens: Tensor, norm: nn.Module, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        if self.pre_norm:
            return tokens + self.dropout(sublayer(norm(tokens)))
        return norm(tokens + self.dropout(sublayer(tokens)))

    def attend_to_self(self, tokens: Tensor, positions: Tensor, is_pad: Tensor | None = None) -> Tensor:
        def attend(x: Tensor) -> Tensor:
            placed = x + positions
            return self.self_attn(placed, placed, x, is_pad)

        return self.residual(tokens, self.norm1, attend)

    def feed_forward(self, tokens: Tensor) -> Tensor:
        return self.linear2(self.dropout(self.activation(self.linear1(tokens))))


class EncoderLayer(_Layer):
    def forward(self, tokens: Tensor, positions: Tensor, is_pad: Tensor | None) -> Tensor:
        return self.residual(self.attend_to_self(tokens, positions, is_pad), self.norm2, self.feed_forward)


class DecoderLayer(_Layer):
    def __init__(self, config: ACTConfig) -> None:
        super().__init__(config)
        self.multihead_attn = Attention(config)
        self.norm3 = nn.LayerNorm(config.dim_model)

    def forward(self, tokens: Tensor, positions: Tensor, memory: Tensor, placed_memory: Tensor) -> Tensor:
        tokens = self.attend_to_self(tokens, positions)
        tokens = self.residual(tokens, self.norm2, lambda x: self.multihead_attn(x + positions, placed_memory, memory))
        return self.residual(tokens, self.norm3, self.feed_forward)


class Encoder(nn.Module):
    def __init__(self, config: ACTConfig, n_layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(EncoderLayer(config) for _ in range(n_layers))
        self.norm = nn.LayerNorm(config.dim_model) if config.pre_norm else nn.Identity()

    def forward(self, tokens: Tensor, positions: Tensor, is_pad: Tensor | None = None) -> Tensor:
        for layer in self.layers:
            tokens = layer(tokens, positions, is_pad)
        return self.norm(tokens)


class Decoder(nn.Module):
    def __init__(self, config: ACTConfig) -> None:
        super().__init__()
        self.layers = nn.ModuleList(DecoderLayer(config) for _ in range(config.n_decoder_layers))
        self.norm = nn.LayerNorm(config.dim_model)
        self.has_dropout = config.dropout > 0

    def forward(self, positions: Tensor, memory: Tensor, memory_positions: Tensor) -> Tensor:
        """One output token for each of `positions` (tokens, width)."""
        # Tokens start as zeros. Until they meet the memory only dropout tells samples apart, so without it
        # that work is done once for the batch.
        copies = len(memory) if self.training and self.has_dropout else 1
        tokens, placed_memory = memory.new_zeros(copies, *positions.shape), memory + memory_positions
        for layer in self.layers:
            tokens = layer(tokens, positions, memory, placed_memory)
        return self.norm(tokens)


def sinusoids(places: Tensor, width: int) -> Tensor:
    """(len(places), width): the sine and the cosine, in turn, of each place at falling frequencies."""
    frequencies = 10_000 ** -(torch.arange(0, width, 2, dtype=places.dtype, device=places.device) / width)
    angles = places[:, None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)


def grid_positions(height: int, width: int, channels: int, device: torch.device) -> Tensor:
    """(height * width, channels): half for the row and half for the column, each spanning one turn."""
    rows, columns = (
        sinusoids(torch.arange(1.0, size + 1, device=device) / (size + 1e-6) * 2 * math.pi, channels // 2)
        for size in (height, width)
    )
    return torch.cat([rows.repeat_interleave(width, dim=0), columns.repeat(height, 1)], dim=1)
