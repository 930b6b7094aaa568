"""A picture as a few points in it: the spatial softmax of Levine et al. (2016)."""

import torch
from torch import Tensor, nn

from lerobot_like.policies.backbones import make_backbone
from lerobot_like.policies.diffusion.config import DiffusionConfig


class KeypointEncoder(nn.Module):
    def __init__(self, config: DiffusionConfig) -> None:
        super().__init__()
        n_points = config.spatial_softmax_num_keypoints
        self.backbone, channels = make_backbone(
            config.vision_backbone, norm="group" if config.use_group_norm else "batch"
        )
        self.heatmaps = nn.Conv2d(channels, n_points, kernel_size=1)
        self.heatmaps.to(memory_format=torch.channels_last)  # As its gradient will be.
        self.out = nn.Linear(2 * n_points, 2 * n_points)

    def forward(self, pictures: Tensor) -> Tensor:
        """(batch, 2 * keypoints)"""
        heat = self.heatmaps(self.backbone(pictures))
        points = heat.flatten(2).float().softmax(-1) @ cell_places(heat.shape[2], heat.shape[3], heat.device)
        return self.out(points.flatten(1)).relu()


def cell_places(height: int, width: int, device: torch.device | None = None) -> Tensor:
    """(height * width, 2): each cell's x and y, from -1 to 1."""
    xs, ys = (torch.linspace(-1, 1, size, device=device) for size in (width, height))
    return torch.stack([xs.repeat(height), ys[:, None].expand(height, width).flatten()], dim=1)
