"""Multi-head attention (Vaswani et al., 2017, Section 3.2)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class MultiheadAttention(nn.Module):
    """Has nn.MultiheadAttention's parameters, but makes no copies between layouts and lets the queries broadcast."""

    def __init__(self, dim: int, n_heads: int, dropout: float) -> None:
        super().__init__()
        self.n_heads = n_heads
        self.dropout = dropout
        self.in_proj_weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(3 * dim, dim)))
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * dim))
        self.out_proj = nn.Linear(dim, dim)
        nn.init.zeros_(self.out_proj.bias)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, key_padding_mask: Tensor | None = None) -> Tensor:
        """Attend from `query`, (B or 1, L, dim), to `key` and `value`, (B, S, dim), and return (B, L, dim).

        `key_padding_mask`, (B, S), is true for the keys to ignore.
        """
        projections = zip((query, key, value), self.in_proj_weight.chunk(3), self.in_proj_bias.chunk(3), strict=True)
        q, k, v = (self._split_heads(self.project(x, weight, bias)) for x, weight, bias in projections)
        is_masked = None if key_padding_mask is None else key_padding_mask[:, None, None]
        heads = self.attend(q.expand(k.shape[0], -1, -1, -1), k, v, is_masked, self.dropout if self.training else 0.0)
        return self.out_proj(heads.transpose(1, 2).flatten(2))

    def project(self, input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.linear(input, weight, bias)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, is_masked: Tensor | None, dropout_p: float) -> Tensor:
        """`q`, `k` and `v` are (B, heads, tokens, dim / heads), and `is_masked` broadcasts to (B, heads, L, S)."""
        attn_mask = None if is_masked is None else ~is_masked
        return F.scaled_dot_product_attention(q, k, v, attn_mask=attn_mask, dropout_p=dropout_p)

    def _split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.n_heads, -1)).transpose(1, 2)
