"""The spatiogram (Birchfield and Rangarajan, 2005): a colour histogram with the moments of each bin's pixels."""

import torch
from torch import Tensor, nn

from lerobot_like.policies.networks.fourier import fourier_features

_LEVELS = 4  # In each of red, green and blue.
_N_BINS, _N_MOMENTS = _LEVELS**3, 9
_N_BANDS = 3
_FULL_AREA = 0.01  # Of the image. Rarer colours fade out: most are blends along edges, whose moments jump about.
_MIN_VARIANCE = 0.05**2
_SIZE_GAIN, _SKEW_GAIN = 3.0, 2.0  # So that these vary about as much as the positions do.


class SpatiogramBackbone(nn.Module):
    """Fixed moments, a learned projection of them, and its Fourier features.

    The moments give the pose of an object of one colour to a fraction of a pixel, and take no training.
    """

    def __init__(self, n_keypoints: int) -> None:
        super().__init__()
        self.projection = nn.Linear(_N_BINS * _N_MOMENTS, 2 * n_keypoints)
        self.num_features = 2 * n_keypoints * (1 + 2 * _N_BANDS)

    def forward(self, images: Tensor) -> Tensor:
        """Map (B, 3, H, W), from 0 to 1, to a feature map with one cell, (B, num_features, 1, 1)."""
        values = self.projection(spatiogram(images).flatten(1))
        return torch.cat([values, fourier_features(values, _N_BANDS)], dim=-1)[:, :, None, None]


def spatiogram(images: Tensor) -> Tensor:
    """Describe each colour's pixels, (B, bins, 9): size, centroid, two numbers for the main axis and four for skew.

    Coordinates run from -1 to 1. Skew tells a shape's two ends apart, which its axis cannot. There is no matrix
    product here, because mixed precision would round it.
    """
    height, width = images.shape[2:]
    red, green, blue = (images.float() * _LEVELS).floor_().clamp_(0, _LEVELS - 1).unbind(1)
    bins = blue.add(green, alpha=_LEVELS).add_(red, alpha=_LEVELS**2).long()
    xs = torch.linspace(-1, 1, width, device=images.device).expand_as(bins)
    ys = torch.linspace(-1, 1, height, device=images.device)[:, None]

    def row_sums(values: Tensor) -> Tensor:  # From (B, H, W) to (B, H, bins).
        return values.new_zeros(values.shape[0], height, _N_BINS).scatter_add_(2, bins, values)

    counts, x_sums = row_sums(xs.new_ones(()).expand_as(bins)), row_sums(xs)
    count = counts.sum(1)

    def mean(sums: Tensor) -> Tensor:
        return sums.sum(1) / count.clamp(min=1)

    # Centring comes before the powers. The other way round, float32 would lose a small shape's skew.
    x, y = mean(x_sums), mean(counts * ys)
    dx, dy = xs - x.gather(1, bins.flatten(1)).view_as(bins), ys - y[:, None]
    dx_squared = dx * dx
    x_dy, xx_sums, dy_dy = (x_sums - counts * x[:, None]) * dy, row_sums(dx_squared), counts * dy * dy
    xx, xy, yy = mean(xx_sums), mean(x_dy), mean(dy_dy)
    third = mean(row_sums(dx_squared * dx)), mean(xx_sums * dy), mean(x_dy * dy), mean(dy_dy * dy)

    area, variance = count / (height * width), xx + yy + _MIN_VARIANCE
    axis = (xx - yy) / variance, 2 * xy / variance
    skew = (_SKEW_GAIN * moment / variance**1.5 for moment in third)
    presence = (area / _FULL_AREA).clamp(max=1).square()
    return presence[..., None] * torch.stack([_SIZE_GAIN * area.sqrt(), x, y, *axis, *skew], dim=-1)
