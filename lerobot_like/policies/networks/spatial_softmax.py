"""The spatial softmax (Levine et al., 2016, Section 5.1): each heatmap's expected position is one keypoint."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lerobot_like.errors import InputError

_PATCH = 4
_MIN_CHANNELS = 16
# Brightness varies far more than colour. Without this whitening, the heatmaps often settle on large, bright things
# such as an arm, and never find a small object.
_LUMINANCE_GAIN, _CHROMA_GAIN = 0.25, 3.0
_KEYPOINT_GAIN = 5.0  # An object moves over a small part of the image, and the policy's other inputs vary by about 1.
_MIN_LOGIT = -30.0  # Below the peak. Far smaller weights are denormal numbers, which some CPUs are very slow with.


class SpatialSoftmaxBackbone(nn.Module):
    """Two convolutions and a spatial softmax at stride 4, small enough to train on a CPU.

    A shifted image gives shifted keypoints, so a policy can learn to ignore the shift. The second kernel spans
    neighbouring cells, which lets a keypoint move by less than a pixel.
    """

    def __init__(self, n_keypoints: int) -> None:
        super().__init__()
        self.num_features = 2 * n_keypoints
        channels = max(_MIN_CHANNELS, n_keypoints)
        self.patches = nn.Conv2d(3, channels, kernel_size=_PATCH, stride=_PATCH)
        self.heatmaps = nn.Conv2d(channels, n_keypoints, kernel_size=3, padding=1, bias=False)
        for layer in self.patches, self.heatmaps:
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")

    def forward(self, images: Tensor) -> Tensor:
        """Map (B, 3, H, W) to a feature map with one cell, (B, 2 * n_keypoints, 1, 1)."""
        if min(images.shape[2:]) < _PATCH:
            raise InputError(
                f"the spatial_softmax backbone needs images of at least {_PATCH}x{_PATCH} pixels, but got "
                f"{images.shape[2]}x{images.shape[3]}. Use a larger image or crop."
            )
        kernel = self.patches.weight  # Whitening the kernel is the same as whitening the images, and costs less.
        kernel = _CHROMA_GAIN * kernel + (_LUMINANCE_GAIN - _CHROMA_GAIN) * kernel.mean(1, keepdim=True)
        heatmaps = self.heatmaps(F.conv2d(images, kernel, self.patches.bias, self.patches.stride).relu_())
        logits = heatmaps.movedim(1, -1).flatten(1, 2).float()  # (B, cells, n_keypoints), as it lies in memory.
        weights = (logits - logits.detach().amax(1, keepdim=True)).clamp(min=_MIN_LOGIT).softmax(1)
        grid = coordinate_grid(heatmaps.shape[2], heatmaps.shape[3], heatmaps.device)
        return (_KEYPOINT_GAIN * grid.T @ weights).flatten(1)[:, :, None, None]


def coordinate_grid(height: int, width: int, device: torch.device | None = None) -> Tensor:
    """Return each cell's x and y in [-1, 1], shape (height * width, 2)."""
    xs = torch.linspace(-1, 1, width, device=device)
    ys = torch.linspace(-1, 1, height, device=device)
    return torch.stack([xs.repeat(height), ys[:, None].expand(height, width).flatten()], dim=1)
