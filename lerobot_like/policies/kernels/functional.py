"""The CPU kernels."""

import math
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_UINT16_VALUES = 2**16
_FEW_ROWS = 32  # A matrix with no more rows than this counts as thin.
_BLOCK_ROWS = 8
_MIN_ONEDNN_PRODUCT = 2**24  # Multiplications. Below it, oneDNN's overhead per call outweighs its gain.


def is_eager_on_cpu(values: Tensor) -> bool:
    return values.device.type == "cpu" and not torch.compiler.is_compiling()


def dropout(input: Tensor, p: float) -> Tensor:
    """torch draws a CPU mask element by element, on one thread. Here each 64-bit draw serves four elements."""
    threshold = round(p * _UINT16_VALUES)
    if not (is_eager_on_cpu(input) and 0 < threshold < _UINT16_VALUES):
        return F.dropout(input, p)
    # Seeded from torch's generator, which the Updater seeds at each step and activation checkpointing rewinds.
    seed = int(torch.randint(2**62, ()))
    draws = np.random.SFC64(seed).random_raw(math.ceil(input.numel() / 4)).view(np.uint16)[: input.numel()]
    is_kept = torch.from_numpy(draws >= threshold).view(input.shape)
    return input * is_kept.view(torch.uint8).to(input.dtype).mul_(_UINT16_VALUES / (_UINT16_VALUES - threshold))


def attention_with_dropout(q: Tensor, k: Tensor, v: Tensor, is_masked: Tensor | None, dropout_p: float) -> Tensor:
    scores = (q / math.sqrt(q.shape[-1])) @ k.mT
    if is_masked is not None:
        scores = scores.masked_fill(is_masked, -math.inf)
    return dropout(scores.softmax(-1, dtype=torch.float32), dropout_p) @ v


@cache
def mkl_is_slow() -> bool:
    """torch multiplies matrices with MKL, which does not use AVX-512 on AMD's processors. oneDNN does."""
    cpu_info = Path("/proc/cpuinfo")
    is_amd = cpu_info.exists() and "AuthenticAMD" in cpu_info.read_text()
    return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()


def linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Send large float32 products to oneDNN where MKL is slow."""
    if is_eager_on_cpu(input) and input.numel() * len(weight) >= _MIN_ONEDNN_PRODUCT and mkl_is_slow():
        is_fp32 = input.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if is_fp32 and min(math.prod(input.shape[:-1]), *weight.shape) > _FEW_ROWS:
            return _OneDnnLinear.apply(input.contiguous(), weight.contiguous(), bias)
    return F.linear(input, weight, bias)


def _onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(input, weight)
        return _onednn_linear(input, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        needs_input, needs_weight, needs_bias = ctx.needs_input_grad
        rows = grad_output.flatten(0, -2).contiguous()
        return (
            _onednn_linear(rows, weight.mT).view(input.shape) if needs_input else None,
            _onednn_linear(rows.mT, input.flatten(0, -2).mT) if needs_weight else None,
            rows.sum(0) if needs_bias else None,
        )


def conv1d(input: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int) -> Tensor:
    """Convolve by im2col. On short, wide sequences oneDNN spends longer reordering the weights than using them."""
    windows = F.pad(input, (padding, padding)).unfold(2, weight.shape[-1], stride).transpose(1, 2).flatten(2)
    rows = windows.flatten(0, 1)
    weight = weight.flatten(1)
    if len(rows) > _FEW_ROWS or len(weight) % _BLOCK_ROWS or bias is None:
        return linear(windows, weight, bias).mT.contiguous()
    if len(rows) > _BLOCK_ROWS:
        product = weight @ rows.mT
    else:  # Reading the weights is now all the work. One large product would first copy them; small ones do not.
        blocks = weight.unflatten(0, (-1, _BLOCK_ROWS))
        product = torch.bmm(blocks, rows.mT.expand(len(blocks), -1, -1))
    return product.view(len(weight), len(input), -1).transpose(0, 1) + bias[:, None]


class MishFunction(torch.autograd.Function):
    """x tanh(softplus(x)) equals x - 2x / d, with d = 1 + (1 + exp(x))^2: one transcendental function, not three."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        d = x.exp().add_(1).square_().add_(1)
        return torch.addcdiv(x, x, d, value=-2, out=d)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        x = ctx.saved_tensors[0].clamp(max=20)  # Above 20 the slope is 1, and further on exp(x)^2 overflows.
        exp_x = x.exp()
        product = exp_x.addcmul(exp_x, exp_x)
        d = exp_x.add_(product).add_(2)
        # 1 - 2 / d + 4x exp(x) (1 + exp(x)) / d^2
        return x.mul_(product).div_(d).sub_(0.5).div_(d).mul_(4).add_(1).mul_(grad_output)


class EluFunction(torch.autograd.Function):
    """exp(x) - 1 is several times faster than expm1(x), and within 1e-7 of it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        negative_part = x.clamp(max=0).exp_().sub_(1)
        result = torch.maximum(x, negative_part, out=negative_part)
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        return torch.ops.aten.elu_backward(grad_output, 1, 1, 1, True, *ctx.saved_tensors)
