"""The parts of TD-MPC2 (Hansen et al., 2024) that the world model can use."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_MIN_LOG_STD, _MAX_LOG_STD = -5.0, 1.0


class SimNorm(nn.Module):
    """Simplicial normalization (Eq. 5): a softmax within each group of `dim` units."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, x: Tensor) -> Tensor:
        # A group's units lie apart, because a softmax over a short last axis is slow on a CPU.
        return x.unflatten(-1, (self.dim, -1)).softmax(-2).flatten(-2)


class ScalarRegression(nn.Module):
    """A head predicts its value directly, and has a squared error. Outputs are (..., n_outputs)."""

    n_outputs = 1

    def value(self, outputs: Tensor) -> Tensor:
        return outputs[..., 0]

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        return (outputs[..., 0] - target).square()


class TwoHotRegression(ScalarRegression):
    """A head classifies its value's symlog into even bins, so its gradient does not grow with the rewards (Sec 3.1)."""

    bins: Tensor

    def __init__(self, n_bins: int, low: float, high: float) -> None:
        super().__init__()
        self.n_outputs = n_bins
        self._low, self._high, self._bin_width = low, high, (high - low) / (n_bins - 1)
        self.register_buffer("bins", torch.linspace(low, high, n_bins), persistent=False)

    def value(self, outputs: Tensor) -> Tensor:
        return symexp((outputs.softmax(-1) * self.bins).sum(-1))

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        position = symlog(target).clamp(self._low, self._high)[..., None]
        return -(self._histogram(position - self.bins) * outputs.log_softmax(-1)).sum(-1)

    def _histogram(self, offsets: Tensor) -> Tensor:
        """Return each bin's share of a target that lies `offsets`, (..., n_bins), from the bins' centres."""
        return (1 - offsets.abs() / self._bin_width).clamp(min=0)


class GaussianHistogramRegression(TwoHotRegression):
    """The target is a Gaussian over the bins, as in HL-Gauss (Farebrother et al., 2024). `std` is in bin widths.

    A two-hot target on a bin's centre is one-hot. Its saturated softmax holds a bootstrapped value on that bin.
    """

    def __init__(self, n_bins: int, low: float, high: float, std: float) -> None:
        super().__init__(n_bins, low, high)
        self._std = std * self._bin_width

    def _histogram(self, offsets: Tensor) -> Tensor:
        return (-0.5 * (offsets / self._std).square()).softmax(-1)


def symlog(x: Tensor) -> Tensor:
    """sign(x) log(1 + |x|). Written with sign and abs, its slope at 0 would be 0 instead of 1."""
    sign = torch.where(x < 0, -1.0, 1.0)
    return sign * (sign * x).log1p()


def symexp(x: Tensor) -> Tensor:
    sign = torch.where(x < 0, -1.0, 1.0)
    return sign * ((sign * x).exp() - 1)


def sample_squashed_gaussian(outputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Return an action, (..., A), and its log density, from a head's means and deviations, (..., 2A).

    The tanh's part of the density is that of SAC (Haarnoja et al., 2018, Appendix C), in a form that cannot overflow.
    """
    mean, unbounded_log_std = outputs.chunk(2, dim=-1)
    log_std = _MIN_LOG_STD + (_MAX_LOG_STD - _MIN_LOG_STD) * unbounded_log_std.sigmoid()
    sample = mean + log_std.exp() * noise
    log_gaussian = -0.5 * (noise.square() + math.log(2 * math.pi)) - log_std
    log_slope = 2 * (math.log(2) - sample - F.softplus(-2 * sample))
    return sample.tanh(), (log_gaussian - log_slope).sum(-1)
