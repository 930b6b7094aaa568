"""Colour jitter, crops, shifts and flips. All steps of a sample get the same, or it would look like motion."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lerobot_like.datasets.config import ImageTransformsConfig
from lerobot_like.utils import images as image_ops
from lerobot_like.utils import pixels

N_DRAWS = 7  # Random numbers for each sample.
_MAX_VALUES_PER_CHUNK = 2**24
# YIQ is luminance and two chroma axes. Saturation scales the chroma plane, and hue rotates it.
_RGB_TO_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])


def sample_params(draws: np.ndarray, config: ImageTransformsConfig) -> Tensor:
    """Turn `draws` (batch, N_DRAWS), uniform in [-1, 1], into transform parameters of shape (batch, 6, 3).

    Rows 0 and 1 are the crop's affine matrix, and rows 2 to 4 the colour matrix. Row 5 maps the image's mean colour
    to the offset that the contrast change adds.
    """
    params = []
    for brightness, contrast, saturation, hue, zoom, shift_x, shift_y in draws.tolist():
        scale = 1 - config.crop * (zoom + 1) / 2
        affine = [[scale, 0, shift_x * (1 - scale)], [0, scale, shift_y * (1 - scale)]]
        brightness_factor = 1 + config.brightness * brightness
        contrast_factor = 1 + config.contrast * contrast
        chroma = (1 + config.saturation * saturation) * np.exp(2j * math.pi * config.hue * hue)
        yiq_matrix = [[1, 0, 0], [0, chroma.real, -chroma.imag], [0, chroma.imag, chroma.real]]
        colour_matrix = brightness_factor * contrast_factor * np.linalg.inv(_RGB_TO_YIQ) @ yiq_matrix @ _RGB_TO_YIQ
        offset_weights = brightness_factor * (1 - contrast_factor) * _RGB_TO_YIQ[0]
        params.append([*affine, *colour_matrix, offset_weights])
    return torch.from_numpy(np.array(params, np.float32))


def apply(images: Tensor, params: Tensor, crop: bool) -> Tensor:
    """Augment uint8 `images` (batch, ..., 3, height, width) on any device. The result has their memory format."""
    augmented = torch.empty_like(images)
    chunk_size = _chunk_size(images)
    for start in range(0, len(images), chunk_size):
        chunk = slice(start, start + chunk_size)
        augmented[chunk] = _transform(images[chunk], params[chunk], crop)
    return augmented


def shift(images: Tensor, offsets: Tensor, gains: Tensor | None = None) -> Tensor:
    """Move uint8 `images` (batch, ..., 3, height, width) by `offsets` (batch, 2): whole pixels down and right.

    Edges repeat. `gains` (batch,) also scales their brightness. Every device gives the same values.
    """
    return (_shift_one_by_one if images.is_cpu else _shift_together)(images, offsets, gains)


def flip(images: Tensor, is_flipped: Tensor, reversed_axes: tuple[int, ...], transposes: bool) -> Tensor:
    """Flip the samples of uint8 `images` (batch, ..., 3, height, width) where `is_flipped` (batch,) is true."""
    if not images.is_cpu:
        flipped = images.flip(reversed_axes).mT if transposes else images.flip(reversed_axes)
        return torch.where(~is_flipped.view(-1, *[1] * (images.ndim - 1)), images, flipped)
    frames = images.movedim(-3, -1).numpy()
    result = frames.copy()
    for sample in np.flatnonzero(is_flipped.numpy()):
        for channel in range(3):  # NumPy would otherwise run its innermost loop over a pixel's three values.
            plane = np.flip(frames[sample, ..., channel], reversed_axes)
            result[sample, ..., channel] = plane.swapaxes(-1, -2) if transposes else plane
    return torch.from_numpy(result).movedim(-1, -3)


def _shift_one_by_one(images: Tensor, offsets: Tensor, gains: Tensor | None) -> Tensor:
    """Copying slices and looking values up costs a CPU far less than a gather and a float copy."""
    channels_last = images.movedim(-3, -1)
    frames = channels_last.reshape(len(images), -1, *channels_last.shape[-3:]).numpy()
    moved = np.empty(frames.shape, np.uint8)
    for sample, (down, right) in enumerate(offsets.tolist()):
        table = None if gains is None else pixels.brightness_table(gains.numpy()[sample])
        for step, frame in enumerate(frames[sample]):
            frame = pixels.shifted(frame, down, right)
            moved[sample, step] = frame if table is None else pixels.looked_up(frame, table)
    return torch.from_numpy(moved).view(channels_last.shape).movedim(-1, -3)


def _shift_together(images: Tensor, offsets: Tensor, gains: Tensor | None) -> Tensor:
    frames = images.reshape(-1, *images.shape[-3:])
    corners = -offsets.repeat(1, len(frames) // len(images)).view(-1, 2)
    moved = image_ops.crop(frames, corners, frames.shape[-2:]).unflatten(0, images.shape[:-3])
    if gains is not None:
        gains = gains.view(-1, *[1] * (images.ndim - 1))
        chunk_size = _chunk_size(images)
        for chunk, own_gains in zip(moved.split(chunk_size), gains.split(chunk_size), strict=True):
            chunk.copy_((chunk * own_gains).round_().clamp_(0, 255))
    return moved


def _chunk_size(images: Tensor) -> int:
    """One sample fits in a CPU's cache. An accelerator needs several to stay busy, but a small float copy."""
    return 1 if images.is_cpu else max(1, _MAX_VALUES_PER_CHUNK // images[0].numel())


def _transform(images: Tensor, params: Tensor, crop: bool) -> Tensor:
    frames = images.reshape(len(images), -1, *images.shape[-2:]).float()  # (batch, steps * 3, height, width)
    if crop:
        grid = F.affine_grid(params[:, :2], list(frames.shape), align_corners=False)
        frames = F.grid_sample(frames, grid, padding_mode="border", align_corners=False)
    frames = frames.unflatten(1, (-1, 3))
    offset = (frames[:, 0].mean((2, 3)) * params[:, 5]).sum(1)
    frames = torch.einsum("boc,bmchw->bmohw", params[:, 2:5], frames) + offset[:, None, None, None, None]
    return frames.round_().clamp_(0, 255).reshape(images.shape)
