"""Layers that compute what torch's do, by a quicker way where torch's CPU kernel is slow.

On other devices, and under torch.compile, they are torch's own.
"""

import math
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LEVELS = 2**16  # Of a dropout mask's random numbers.
_WIDE = 256 * 256  # Inputs x outputs. Below it, a matrix product gains less than its copies cost.
_MANY_ROWS, _BLOCK = 32, 8
_LARGE_PRODUCT = 2**24  # Multiplications. Below it, oneDNN's cost per call eats its gain.


def is_eager_on_cpu(values: Tensor) -> bool:
    return values.device.type == "cpu" and not torch.compiler.is_compiling()


def dropout(values: Tensor, share: float) -> Tensor:
    """torch draws a CPU mask number by number, on one thread. Here one 64-bit draw serves four."""
    n_dropped = round(share * _LEVELS)
    if not (is_eager_on_cpu(values) and 0 < n_dropped < _LEVELS):
        return F.dropout(values, share)
    # Seeded from torch's stream, which the Updater sets at each step and activation checkpointing rewinds.
    bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(math.ceil(values.numel() / 4))
    is_kept = torch.from_numpy(bits.view(np.uint16)[: values.numel()] >= n_dropped).view(values.shape)
    return values * is_kept.view(torch.uint8).to(values.dtype).mul_(_LEVELS / (_LEVELS - n_dropped))


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p) if self.training and self.p else input


def attention(queries: Tensor, keys: Tensor, values: Tensor, is_hidden: Tensor | None, dropped: float) -> Tensor:
    """All are (batch, heads, tokens, width), and `is_hidden` broadcasts to (batch, heads, queries, keys)."""
    if not (dropped and is_eager_on_cpu(queries)):  # The fused CPU kernel has no dropout.
        mask = None if is_hidden is None else ~is_hidden
        return F.scaled_dot_product_attention(queries, keys, values, attn_mask=mask, dropout_p=dropped)
    scores = (queries / math.sqrt(queries.shape[-1])) @ keys.mT
    if is_hidden is not None:
        scores = scores.masked_fill(is_hidden, -math.inf)
    return dropout(scores.softmax(-1, dtype=torch.float32), dropped) @ values


@cache
def mkl_is_slow() -> bool:
    """On AMD's processors MKL, which is torch's choice for matrix products, leaves AVX-512 unused. oneDNN uses it."""
    cpu_info = Path("/proc/cpuinfo")
    is_amd = cpu_info.exists() and "AuthenticAMD" in cpu_info.read_text()
    return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()


def linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if is_eager_on_cpu(input) and input.numel() * len(weight) >= _LARGE_PRODUCT and mkl_is_slow():
        is_fp32 = input.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if is_fp32 and min(math.prod(input.shape[:-1]), *weight.shape) > _MANY_ROWS:
            return _OneDnnLinear.apply(input.contiguous(), weight.contiguous(), bias)
    return F.linear(input, weight, bias)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def _onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(input, weight)
        return _onednn_linear(input, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (input, weight), (for_input, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        rows = gradient.flatten(0, -2).contiguous()
        return (
            _onednn_linear(rows, weight.mT).view(input.shape) if for_input else None,
            _onednn_linear(rows.mT, input.flatten(0, -2).mT) if for_weight else None,
            rows.sum(0) if for_bias else None,
        )


class Conv1d(nn.Conv1d):
    """For short, wide sequences, where oneDNN spends longer reordering the weights than multiplying by them."""

    def forward(self, input: Tensor) -> Tensor:
        if not is_eager_on_cpu(input) or self.in_channels * self.out_channels < _WIDE:
            return super().forward(input)
        (size,), (stride,), padding = self.kernel_size, self.stride, int(self.padding[0])
        windows = F.pad(input, (padding, padding)).unfold(2, size, stride).transpose(1, 2).flatten(2)
        rows, weight = windows.flatten(0, 1), self.weight.flatten(1)
        if len(rows) > _MANY_ROWS or len(weight) % _BLOCK or self.bias is None:
            return linear(windows, weight, self.bias).mT.contiguous()
        if len(rows) > _BLOCK:
            product = weight @ rows.mT
        else:  # Reading the weights is then all the work. One large product would first copy them; small ones do not.
            product = torch.bmm(weight.unflatten(0, (-1, _BLOCK)), rows.mT.expand(len(weight) // _BLOCK, -1, -1))
        return product.view(len(weight), len(input), -1).transpose(0, 1) + self.bias[:, None]


class Mish(nn.Mish):
    def forward(self, input: Tensor) -> Tensor:
        return _QuickMish.apply(input) if is_eager_on_cpu(input) and input.dtype == torch.float32 else F.mish(input)


class _QuickMish(torch.autograd.Function):
    """x tanh(softplus(x)) is x - 2x / d, with d = 1 + (1 + exp(x))^2: one transcendental function, not three."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        d = x.exp().add_(1).square_().add_(1)
        return torch.addcdiv(x, x, d, value=-2, out=d)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        x = ctx.saved_tensors[0].clamp(max=20)  # From there on the slope is 1, and further on exp(x)^2 overflows.
        grown = x.exp()
        product = grown.addcmul(grown, grown)
        d = grown.add_(product).add_(2)
        # 1 - 2 / d + 4x exp(x) (1 + exp(x)) / d^2
        return x.mul_(product).div_(d).sub_(0.5).div_(d).mul_(4).add_(1).mul_(gradient)


class ELU(nn.ELU):
    def forward(self, input: Tensor) -> Tensor:
        return _QuickElu.apply(input) if is_eager_on_cpu(input) and input.dtype == torch.float32 else F.elu(input)


class _QuickElu(torch.autograd.Function):
    """exp(x) - 1 is several times quicker than expm1(x), and within 1e-7 of it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        below = x.clamp(max=0).exp_().sub_(1)
        ctx.save_for_backward(result := torch.maximum(x, below, out=below))
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return torch.ops.aten.elu_backward(gradient, 1, 1, 1, True, *ctx.saved_tensors)
