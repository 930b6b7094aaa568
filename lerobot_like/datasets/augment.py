"""Colour and crop augmentation. A sample's moments all get the same, or it would look like motion."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lerobot_like.datasets.config import ImageTransformsConfig

N_DRAWS = 7

# Luminance, and two axes of colour at right angles to it.
_TO_YIQ = torch.tensor([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]], dtype=torch.float64)


def augment(pictures: Tensor, draws: np.ndarray, config: ImageTransformsConfig) -> Tensor:
    """`pictures` are (batch, ..., 3, height, width) uint8, and `draws` (batch, N_DRAWS) are uniform in [-1, 1]."""
    varied = torch.empty_like(pictures)
    for index, sample in enumerate(pictures):  # One by one, so that none depends on its batch, and each stays in cache.
        brightness, contrast, saturation, hue, zoom, *shift = draws[index].tolist()
        frames = sample.reshape(-1, *sample.shape[-3:]).float()
        if config.crop:
            kept = 1 - config.crop * (zoom + 1) / 2
            view = torch.tensor([[kept, 0, shift[0] * (1 - kept)], [0, kept, shift[1] * (1 - kept)]])
            grid = F.affine_grid(view.expand(len(frames), 2, 3), list(frames.shape), align_corners=False)
            frames = F.grid_sample(frames, grid, padding_mode="border", align_corners=False)
        gain, spread = 1 + config.brightness * brightness, 1 + config.contrast * contrast
        turn = (1 + config.saturation * saturation) * np.exp(2j * math.pi * config.hue * hue)
        in_yiq = torch.tensor([[1, 0, 0], [0, turn.real, -turn.imag], [0, turn.imag, turn.real]], dtype=torch.float64)
        mixing = (gain * spread * _TO_YIQ.inverse() @ in_yiq @ _TO_YIQ).float()
        grey = frames[0].mean((1, 2)) @ _TO_YIQ[0].float()
        frames = torch.einsum("oc,nchw->nohw", mixing, frames) + gain * (1 - spread) * grey
        varied[index] = frames.round_().clamp_(0, 255).view(sample.shape)
    return varied
