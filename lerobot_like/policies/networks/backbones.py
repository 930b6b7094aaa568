"""Vision backbones, which map images (B, 3, H, W) to feature maps (B, channels, H / stride, W / stride)."""

import itertools
from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lerobot_like.errors import InputError, first_line
from lerobot_like.policies.networks.constants import CachedFunction
from lerobot_like.policies.networks.spatial_softmax import SpatialSoftmaxBackbone
from lerobot_like.policies.networks.spatiogram import SpatiogramBackbone
from lerobot_like.policies.timm_backbone.backbone import TimmBackbone
from lerobot_like.policies.timm_backbone.config import SMALL_BACKBONES, TimmModel
from lerobot_like.policies.timm_backbone.registry import resolved_name
from lerobot_like.utils import hub

Norm = Literal["frozen", "group", "batch"]

# The ResNets whose tensors have the same names in timm and in torchvision, so that LeRobot's weights load.
RESNETS = (
    "resnet18",
    "resnet34",
    "resnet50",
    "resnet101",
    "resnet152",
    "resnext50_32x4d",
    "resnext101_32x8d",
    "resnext101_64x4d",
    "wide_resnet50_2",
    "wide_resnet101_2",
)
_TIMM_TAGS = {"IMAGENET1K_V1": "tv_in1k", "IMAGENET1K_V2": "tv2_in1k"}


class FrozenBatchNorm(nn.Module):
    """BatchNorm with fixed statistics and affine parameters, so that features do not depend on the batch's split.

    It only holds the tensors. The FoldedConv before it applies them.
    """

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int, **factory_kwargs: Any) -> None:
        super().__init__()
        for name, value in {"weight": 1.0, "bias": 0.0, "running_mean": 0.0, "running_var": 1.0}.items():
            self.register_buffer(name, torch.full((channels,), value, **factory_kwargs))

    def forward(self, features: Tensor) -> Tensor:
        return features


class FoldedConv(nn.Module):
    """A convolution with its FrozenBatchNorm folded into the kernel, which saves a pass over the features."""

    def __init__(self, conv: nn.Conv2d, norm: FrozenBatchNorm) -> None:
        super().__init__()
        self.weight = conv.weight
        self._conv_args: Any = conv.stride, conv.padding, conv.dilation, conv.groups
        self._norm = (norm,)  # The tuple keeps it from being registered twice, under a second name.
        self._scale_and_shift = CachedFunction(_scale_and_shift)

    def forward(self, features: Tensor) -> Tensor:
        (norm,) = self._norm
        scale, shift = self._scale_and_shift(norm.weight, norm.bias, norm.running_mean, norm.running_var)
        return F.conv2d(features, self.weight * scale, shift, *self._conv_args)


def _scale_and_shift(weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """Return BatchNorm as a factor for the kernel, (channels, 1, 1, 1), and a bias, (channels,)."""
    scale = weight * (variance + 1e-5).rsqrt()
    return scale[:, None, None, None], bias - mean * scale


class LightBackbone(nn.Module):
    """Three strided convolutions with a total stride of 16, small enough to train on a CPU.

    It adds a position embedding, because its receptive field is too small to infer positions from the image.
    """

    num_features = 64

    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, 32, kernel_size=4, stride=4)  # At full resolution even a thin layer is slow.
        self.conv1 = nn.Conv2d(32, 64, kernel_size=3, stride=2, padding=1)
        self.conv2 = nn.Conv2d(64, self.num_features, kernel_size=3, stride=2, padding=1)
        self.place = nn.Linear(2, 64, bias=False)  # The position embedding. Checkpoints fix the name.
        for layer in self.children():
            nn.init.kaiming_normal_(layer.get_parameter("weight"), nonlinearity="relu")

    def forward(self, images: Tensor) -> Tensor:
        features = self.conv1(self.patches(images).relu_())
        axes = [torch.linspace(-1, 1, size, device=features.device) for size in features.shape[-2:]]
        coordinates = torch.stack(torch.meshgrid(axes, indexing="ij"), dim=-1)
        pos_embed = self.place(coordinates).permute(2, 0, 1)
        return self.conv2(features.add_(pos_embed).relu_()).relu_()


def make_backbone(
    name: str | TimmModel, dilate_last_stage: bool = False, norm: Norm = "frozen", n_keypoints: int = 16
) -> tuple[nn.Module, int]:
    """Return a backbone with random weights, and its number of output channels."""
    backbone: Any
    if isinstance(name, TimmModel):
        backbone = TimmBackbone(name)
        return backbone, backbone.num_features
    if name == "light":
        backbone = LightBackbone()
    elif name == "spatial_softmax":
        backbone = SpatialSoftmaxBackbone(n_keypoints)
    elif name == "spatiogram":
        backbone = SpatiogramBackbone(n_keypoints)
    elif name in RESNETS:
        backbone = _make_resnet(name, dilate_last_stage, norm)
    else:
        known = ", ".join((*SMALL_BACKBONES, *RESNETS, "timm/NAME"))
        raise InputError(f"--policy.vision_backbone={name} is unknown. Use one of: {known}.")
    return backbone.to(memory_format=torch.channels_last), backbone.num_features


def _make_resnet(name: str, dilate_last_stage: bool, norm: Norm) -> nn.Module:
    import timm

    resnet = timm.create_model(
        name,
        num_classes=0,
        global_pool="",
        output_stride=16 if dilate_last_stage else 32,
        norm_layer={"frozen": FrozenBatchNorm, "group": _group_norm, "batch": nn.BatchNorm2d}[norm],
        zero_init_last=False,  # A frozen scale of zero would disable its block permanently.
    )
    for module in list(resnet.modules()):
        for (attribute, layer), (_, next_layer) in itertools.pairwise(list(module.named_children())):
            if isinstance(next_layer, FrozenBatchNorm):
                setattr(module, attribute, FoldedConv(layer, next_layer))  # type: ignore[arg-type]
    # ReLU and max pooling commute, and pooling first leaves a quarter as many elements for the ReLU.
    resnet.act1, resnet.maxpool = resnet.maxpool, nn.ReLU()
    return resnet


def _group_norm(channels: int, **factory_kwargs: Any) -> nn.Module:
    return nn.GroupNorm(channels // 16, channels, **factory_kwargs)


def initialize(backbones: Sequence[nn.Module], name: str | TimmModel, weights: str | None) -> None:
    """Give a new run's backbones the weights that they start from."""
    if isinstance(name, TimmModel):
        resolved_name(name)  # A wrong name is an error with no camera too.
    for backbone in backbones:
        if isinstance(backbone, TimmBackbone):
            backbone.initialize()
        elif weights:
            load_pretrained(backbone, timm_name(str(name), weights))


def timm_name(backbone: str, weights: str) -> str:
    """Return timm's name for `weights`, which is either torchvision's name (as in LeRobot's configs) or a timm tag."""
    family, _, tag = weights.rpartition(".")
    if family and family.lower().removesuffix("_weights") != backbone:
        raise InputError(
            f"--policy.pretrained_backbone_weights={weights} is not for --policy.vision_backbone={backbone}. "
            "Name that backbone's weights, or null for random ones."
        )
    return backbone if tag.lower() == "default" and not family else f"{backbone}.{_TIMM_TAGS.get(tag, tag)}"


def load_pretrained(backbone: nn.Module, name: str) -> None:
    """Load the weights that timm calls `name`, from the Hugging Face hub or its local cache."""
    import timm

    try:
        with hub.transferring():
            pretrained = timm.create_model(name, pretrained=True).state_dict()
    except Exception as error:  # The hub's client raises many types, which differ between its versions.
        raise InputError(
            f"cannot get the backbone weights timm/{name}: {first_line(error)}. Check the name and the "
            "connection, or start from random weights with --policy.pretrained_backbone_weights=null."
        ) from error
    backbone.load_state_dict({key: pretrained[key] for key in backbone.state_dict()})
