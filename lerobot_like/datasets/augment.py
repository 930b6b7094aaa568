"""Colour and crop augmentation. A sample's moments all get the same, or it would look like motion."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lerobot_like.datasets.config import ImageTransformsConfig

N_DRAWS = 7
_LEVELS_AT_ONCE = 2**24
# Luminance, and two axes of colour at right angles to it.
_TO_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])


def plan(draws: np.ndarray, config: ImageTransformsConfig) -> Tensor:
    """From `draws` (batch, N_DRAWS), uniform in [-1, 1], each sample's changes as a (6, 3) matrix.

    Two rows give the view, three mix the colours, and the last turns the mean colour into a level that is added.
    """
    plans = []
    for brightness, contrast, saturation, hue, zoom, right, down in draws.tolist():
        kept = 1 - config.crop * (zoom + 1) / 2
        view = [[kept, 0, right * (1 - kept)], [0, kept, down * (1 - kept)]]
        gain, spread = 1 + config.brightness * brightness, 1 + config.contrast * contrast
        turn = (1 + config.saturation * saturation) * np.exp(2j * math.pi * config.hue * hue)
        in_yiq = [[1, 0, 0], [0, turn.real, -turn.imag], [0, turn.imag, turn.real]]
        mixing = gain * spread * np.linalg.inv(_TO_YIQ) @ in_yiq @ _TO_YIQ
        plans.append([*view, *mixing, gain * (1 - spread) * _TO_YIQ[0]])
    return torch.from_numpy(np.array(plans, np.float32))


def apply(pictures: Tensor, plans: Tensor, crops: bool) -> Tensor:
    """`pictures` are (batch, ..., 3, height, width) uint8, on any device. The result is laid out as they are."""
    varied = torch.empty_like(pictures)
    # On a CPU one sample stays in cache. Elsewhere a few keep the device busy, and their floats small.
    size = 1 if pictures.is_cpu else max(1, _LEVELS_AT_ONCE // pictures[0].numel())
    for start in range(0, len(pictures), size):
        varied[start : start + size] = _vary(pictures[start : start + size], plans[start : start + size], crops)
    return varied


def _vary(pictures: Tensor, plans: Tensor, crops: bool) -> Tensor:
    frames = pictures.reshape(len(pictures), -1, *pictures.shape[-2:]).float()  # The moments side by side.
    if crops:
        grid = F.affine_grid(plans[:, :2], list(frames.shape), align_corners=False)
        frames = F.grid_sample(frames, grid, padding_mode="border", align_corners=False)
    frames = frames.unflatten(1, (-1, 3))
    level = (frames[:, 0].mean((2, 3)) * plans[:, 5]).sum(1)
    frames = torch.einsum("boc,bmchw->bmohw", plans[:, 2:5], frames) + level[:, None, None, None, None]
    return frames.round_().clamp_(0, 255).reshape(pictures.shape)
