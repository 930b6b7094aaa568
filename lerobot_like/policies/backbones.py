"""Convolutional networks that turn a picture into a grid of features."""

import itertools
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lerobot_like import hub
from lerobot_like.errors import InputError, first_line

# The ResNets that timm and torchvision share, name for name, so that LeRobot's weights fit.
RESNETS = (
    *(f"resnet{depth}" for depth in (18, 34, 50, 101, 152)),
    *("resnext50_32x4d", "resnext101_32x8d", "resnext101_64x4d", "wide_resnet50_2", "wide_resnet101_2"),
)


class FrozenBatchNorm(nn.Module):
    """Fixed statistics and scale, so a sample's features do not depend on its batch, or on how that is split.

    It only holds the numbers. The convolution before it applies them: see FoldedConv.
    """

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int, **placement: Any) -> None:
        super().__init__()
        for name, neutral in {"weight": 1.0, "bias": 0.0, "running_mean": 0.0, "running_var": 1.0}.items():
            self.register_buffer(name, torch.full((channels,), neutral, **placement))

    def forward(self, features: Tensor) -> Tensor:
        return features


class FoldedConv(nn.Module):
    """A convolution and its FrozenBatchNorm in one. Scaling the kernel spares a pass over the features, and a copy."""

    def __init__(self, conv: nn.Conv2d, norm: FrozenBatchNorm) -> None:
        super().__init__()
        self.weight = conv.weight
        self._geometry: Any = conv.stride, conv.padding, conv.dilation, conv.groups
        self._norm = (norm,)  # In a tuple, so that its tensors keep their one name.

    def forward(self, features: Tensor) -> Tensor:
        (norm,) = self._norm
        scale = norm.weight * (norm.running_var + 1e-5).rsqrt()
        shift = norm.bias - norm.running_mean * scale
        return F.conv2d(features, self.weight * scale[:, None, None, None], shift, *self._geometry)


class LightBackbone(nn.Module):
    """Three strided convolutions, small enough to train on a CPU. One feature per 16x16 pixels.

    Each feature is told where it lies. A deep network can work that out from the picture; this one sees too little.
    """

    num_features = 64

    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, 32, kernel_size=4, stride=4)  # At full size, even a thin layer is slow.
        self.conv1 = nn.Conv2d(32, 64, kernel_size=3, stride=2, padding=1)
        self.conv2 = nn.Conv2d(64, self.num_features, kernel_size=3, stride=2, padding=1)
        self.place = nn.Linear(2, 64, bias=False)
        for layer in self.children():
            nn.init.kaiming_normal_(layer.get_parameter("weight"), nonlinearity="relu")

    def forward(self, pictures: Tensor) -> Tensor:
        features = self.conv1(self.patches(pictures).relu_())
        axes = [torch.linspace(-1, 1, size, device=features.device) for size in features.shape[-2:]]
        places = self.place(torch.stack(torch.meshgrid(axes, indexing="ij"), dim=-1)).permute(2, 0, 1)
        return self.conv2(features.add_(places).relu_()).relu_()


def _group_norm(channels: int, **placement: Any) -> nn.Module:
    return nn.GroupNorm(channels // 16, channels, **placement)


def make_backbone(
    name: str, dilate_last_stage: bool = False, norm: Literal["frozen", "group", "batch"] = "frozen"
) -> tuple[nn.Module, int]:
    """A backbone with random weights, and its number of output channels."""
    backbone: Any
    if name == "light":
        backbone = LightBackbone()
    else:
        if name not in RESNETS:
            raise InputError(f"--policy.vision_backbone={name} is unknown. Use one of: light, {', '.join(RESNETS)}.")
        import timm

        backbone = timm.create_model(
            name,
            num_classes=0,
            global_pool="",
            output_stride=16 if dilate_last_stage else 32,
            norm_layer={"frozen": FrozenBatchNorm, "group": _group_norm, "batch": nn.BatchNorm2d}[norm],
            zero_init_last=False,  # A frozen scale of zero would switch its block off for good.
        )
        for module in list(backbone.modules()):
            for (place, layer), (_, following) in itertools.pairwise(list(module.named_children())):
                if isinstance(following, FrozenBatchNorm):
                    setattr(module, place, FoldedConv(layer, following))
        # The two commute, and after the pooling there is a quarter as much to rectify.
        backbone.act1, backbone.maxpool = backbone.maxpool, nn.ReLU()
    return backbone.to(memory_format=torch.channels_last), backbone.num_features


def timm_name(backbone: str, weights: str) -> str:
    """timm's name for `weights`, which may be torchvision's name (as in LeRobot's configs) or timm's tag."""
    family, _, tag = weights.rpartition(".")
    if family and family.lower().removesuffix("_weights") != backbone:
        raise InputError(
            f"--policy.pretrained_backbone_weights={weights} is not for --policy.vision_backbone={backbone}. "
            "Name that backbone's weights, or null for random ones."
        )
    return f"{backbone}." + {"IMAGENET1K_V1": "tv_in1k", "IMAGENET1K_V2": "tv2_in1k"}.get(tag, tag)


def load_pretrained(backbone: nn.Module, name: str) -> None:
    """Fill `backbone` from the Hugging Face hub or its local cache. `name` is timm's."""
    import timm

    try:
        with hub.transferring():
            published = timm.create_model(name, pretrained=True).state_dict()
    except Exception as error:  # The hub's client raises many kinds, which differ between its versions.
        raise InputError(
            f"cannot get the backbone weights timm/{name}: {first_line(error)}. Check the name and the "
            "connection, or start from random weights with --policy.pretrained_backbone_weights=null."
        ) from error
    backbone.load_state_dict({key: published[key] for key in backbone.state_dict()})
