"""Fourier features, from which a small network learns fine distinctions in fewer steps."""

import math

import torch
from torch import Tensor


def fourier_features(values: Tensor, n_bands: int) -> Tensor:
    """Return the sines and cosines of 2^k pi x, as in NeRF (Mildenhall et al., 2020, Eq. 4)."""
    angles = torch.cat([values * (math.pi * 2**band) for band in range(n_bands)], dim=-1)
    return torch.cat([angles.sin(), angles.cos()], dim=-1)
