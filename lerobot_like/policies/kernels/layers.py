"""Subclasses of the plain layers that call the CPU kernels. They add no state, so a layer can change class."""

import torch
from torch import Tensor, nn

from lerobot_like.policies.kernels import functional
from lerobot_like.policies.kernels.functional import is_eager_on_cpu
from lerobot_like.policies.networks.attention import MultiheadAttention

_MIN_CONV_WIDTH = 256 * 256  # Input x output channels. Below it, a matrix product gains less than its copies cost.


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, self.weight, self.bias)


class Conv1d(nn.Conv1d):
    def forward(self, input: Tensor) -> Tensor:
        if is_eager_on_cpu(input) and self.in_channels * self.out_channels >= _MIN_CONV_WIDTH:
            return functional.conv1d(input, self.weight, self.bias, self.stride[0], int(self.padding[0]))
        return super().forward(input)


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return functional.dropout(input, self.p) if self.training and self.p else input


class Mish(nn.Mish):
    def forward(self, input: Tensor) -> Tensor:
        if is_eager_on_cpu(input) and input.dtype == torch.float32:
            return functional.MishFunction.apply(input)
        return super().forward(input)


class ELU(nn.ELU):
    def forward(self, input: Tensor) -> Tensor:
        if is_eager_on_cpu(input) and input.dtype == torch.float32:
            return functional.EluFunction.apply(input)
        return super().forward(input)


class Attention(MultiheadAttention):
    def project(self, input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return functional.linear(input, weight, bias)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, is_masked: Tensor | None, dropout_p: float) -> Tensor:
        if dropout_p and is_eager_on_cpu(q):  # torch's fused CPU kernel has no dropout.
            return functional.attention_with_dropout(q, k, v, is_masked, dropout_p)
        return super().attend(q, k, v, is_masked, dropout_p)
