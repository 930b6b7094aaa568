"""Diffusion Policy's observation encoder (Chi et al., 2023): image keypoints, concatenated with the state."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from lerobot_like.errors import InputError
from lerobot_like.features import ENV_STATE, STATE, Batch
from lerobot_like.policies.networks.backbones import Norm, make_backbone
from lerobot_like.policies.networks.spatial_softmax import SpatialSoftmaxBackbone, coordinate_grid
from lerobot_like.policies.timm_backbone.backbone import TimmBackbone
from lerobot_like.policies.timm_backbone.config import TimmModel
from lerobot_like.utils.images import crop, resize

Size = tuple[int, ...]  # Height and width.


class KeypointEncoder(nn.Module):
    """A backbone followed by a spatial softmax (Levine et al., 2016)."""

    def __init__(self, backbone: str | TimmModel, norm: Norm, n_keypoints: int) -> None:
        super().__init__()
        self.backbone, channels = make_backbone(backbone, norm=norm, n_keypoints=n_keypoints)
        if isinstance(self.backbone, TimmBackbone) and max(self.backbone.grid) == 1:
            raise InputError(
                "the backbone gives one vector for an image, and a spatial softmax needs a map to find keypoints in. "
                "Raise --policy.backbone_input_size, or use another --policy.vision_backbone."
            )
        self.heatmaps: nn.Module | None = None
        if not isinstance(self.backbone, SpatialSoftmaxBackbone):  # That one ends in keypoints itself.
            self.heatmaps = nn.Conv2d(channels, n_keypoints, kernel_size=1)
            self.heatmaps.to(memory_format=torch.channels_last)  # To match the layout of its gradient.
        self.output_dim = 2 * n_keypoints
        self.out = nn.Linear(self.output_dim, self.output_dim)

    def forward(self, images: Tensor) -> Tensor:
        """Map (B, C, H, W) to (B, 2 * n_keypoints)."""
        if self.heatmaps is None:
            return self.out(self.backbone(images).flatten(1)).relu()
        logits = self.heatmaps(self.backbone(images))
        grid = coordinate_grid(logits.shape[2], logits.shape[3], logits.device)
        keypoints = logits.flatten(2).float().softmax(-1) @ grid
        return self.out(keypoints.flatten(1)).relu()


class SpatiogramEncoder(nn.Module):
    """That backbone ends in a vector of features itself."""

    def __init__(self, n_keypoints: int) -> None:
        super().__init__()
        self.backbone, self.output_dim = make_backbone("spatiogram", n_keypoints=n_keypoints)

    def forward(self, images: Tensor) -> Tensor:
        return self.backbone(images).flatten(1)


class ObservationEncoder(nn.ModuleList):
    """Encodes a history of observations as one vector.

    It is the list of its image encoders, because checkpoints name their tensors by index, as in `encoders.0.out`.
    """

    def __init__(
        self,
        state_dim: int,
        image_sizes: Mapping[str, tuple[Size, Size]],
        backbone: str | TimmModel,
        norm: Norm,
        n_keypoints: int,
        encoder_per_camera: bool,
        camera_history: bool = True,
    ) -> None:
        """`state_dim` counts both state vectors. `image_sizes` has each camera's size before and after the crop."""
        n_encoders = len(image_sizes) if encoder_per_camera else min(len(image_sizes), 1)
        encoders: list[KeypointEncoder | SpatiogramEncoder] = [
            SpatiogramEncoder(n_keypoints) if backbone == "spatiogram" else KeypointEncoder(backbone, norm, n_keypoints)
            for _ in range(n_encoders)
        ]
        super().__init__(encoders)
        self.image_sizes = dict(image_sizes)
        self._state_dim, self._image_dim = state_dim, encoders[0].output_dim * len(image_sizes) if encoders else 0
        self._camera_history = camera_history or not image_sizes  # With no camera, it must not reorder the states.

    def output_dim(self, n_steps: int) -> int:
        return n_steps * self._state_dim + (n_steps if self._camera_history else 1) * self._image_dim

    def forward(self, history: Batch, crop_corners: Tensor | None = None) -> Tensor:
        """Map normalized observations, (B, T, ...) for each key, to (B, output_dim(T)).

        `crop_corners`, (B, cameras, 2), is the top left corner of each crop in training. Other crops are centered.
        """
        features = {key: history[key] for key in (STATE, *self.image_sizes, ENV_STATE) if key in history}
        for index, (key, (size, crop_size)) in enumerate(self.image_sizes.items()):
            frames = history[key] if self._camera_history else history[key][:, -1:]
            batch_size, n_steps = frames.shape[:2]
            images = resize(frames.flatten(0, 1), size)
            if crop_corners is None or crop_size == size or not self.training:
                images = _center_crop(images, size, crop_size)
            else:  # All steps of a sample get the same crop. Different crops would look like motion.
                images = crop(images, crop_corners[:, index].repeat(1, n_steps).view(-1, 2), crop_size)
            features[key] = self[index % len(self)](images).unflatten(0, (batch_size, n_steps))
        if not self._camera_history:
            return torch.cat([values.flatten(1) for values in features.values()], dim=-1)
        return torch.cat(list(features.values()), dim=-1).flatten(1)


def _center_crop(images: Tensor, size: Size, crop_size: Size) -> Tensor:
    top = round((size[0] - crop_size[0]) / 2)
    left = round((size[1] - crop_size[1]) / 2)
    return images[..., top : top + crop_size[0], left : left + crop_size[1]]
