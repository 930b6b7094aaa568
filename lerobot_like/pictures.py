"""Geometry on batches of pictures, (batch, channels, height, width)."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def resize(pictures: Tensor, size: Sequence[int]) -> Tensor:
    """For floats. The filter is torchvision's, so that LeRobot resizes an exported policy's frames alike."""
    if pictures.shape[-2:] == tuple(size):
        return pictures
    return F.interpolate(pictures, tuple(size), mode="bilinear", antialias=True)


def resize_levels(picture: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """The same for one (height, width, 3) uint8 picture."""
    if picture.shape[:2] == tuple(size):
        return picture
    resized = resize(torch.from_numpy(picture.astype(np.float32))[None].movedim(-1, 1), size)
    return resized[0].movedim(0, -1).round_().to(torch.uint8).contiguous().numpy()


def cut_out(pictures: Tensor, corners: Tensor, size: Sequence[int]) -> Tensor:
    """From each picture, the window whose top left is at its row of `corners`. Beyond an edge, the edge repeats."""
    rows, columns = (
        (corners[:, axis, None] + torch.arange(size[axis], device=corners.device)).clamp(0, limit - 1)
        for axis, limit in enumerate(pictures.shape[-2:])
    )
    samples = torch.arange(len(pictures), device=corners.device)
    return pictures.movedim(1, -1)[samples[:, None, None], rows[:, :, None], columns[:, None]].movedim(-1, 1)
