"""Resizing and cropping of images."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def resize(images: Tensor, size: Sequence[int]) -> Tensor:
    """Resize float images (B, C, H, W) to `size`, a (height, width).

    The filter is torchvision's, so that LeRobot resizes the frames of an exported policy in the same way.
    """
    if images.shape[-2:] == tuple(size):
        return images
    return F.interpolate(images, tuple(size), mode="bilinear", antialias=True)


def resize_uint8(image: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Resize one uint8 image (H, W, 3) with the same filter as `resize`."""
    if image.shape[:2] == tuple(size):
        return image
    batch = torch.from_numpy(image.astype(np.float32))[None].movedim(-1, 1)
    resized = resize(batch, size)[0].movedim(0, -1)
    return resized.round_().to(torch.uint8).contiguous().numpy()


def crop(images: Tensor, corners: Tensor, size: Sequence[int]) -> Tensor:
    """Crop each of the images (B, C, H, W) to `size` at its own (top, left) in `corners` (B, 2).

    A crop that reaches outside the image repeats the edge pixels, as replicate padding would.
    """
    height, width = images.shape[-2:]
    device = corners.device
    rows = (corners[:, 0, None] + torch.arange(size[0], device=device)).clamp(0, height - 1)
    columns = (corners[:, 1, None] + torch.arange(size[1], device=device)).clamp(0, width - 1)
    samples = torch.arange(len(images), device=device)
    channels_last = images.movedim(1, -1)
    return channels_last[samples[:, None, None], rows[:, :, None], columns[:, None]].movedim(-1, 1)
