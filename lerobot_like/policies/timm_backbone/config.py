"""The flags of a timm backbone. Imports no torch."""

from dataclasses import dataclass
from typing import Any

from lerobot_like.errors import InputError
from lerobot_like.policies.config import PolicyConfig
from lerobot_like.utils.settings import sparse_setting

SMALL_BACKBONES = ("light", "spatial_softmax", "spatiogram")

_PREFIX = "timm/"
_MAX_SIDE = 2048
# These ask for a model's own weights. The last is ACT's default, which is there whatever the backbone.
_OWN_WEIGHTS = ("default", "true", "resnet18_weights.imagenet1k_v1")


@dataclass(frozen=True)
class TimmModel:
    name: str  # ARCHITECTURE or ARCHITECTURE.TAG
    is_pretrained: bool = False
    input_size: tuple[int, int] | None = None
    freeze_batch_norm: bool = True


@dataclass(kw_only=True)
class BackboneConfig(PolicyConfig):
    """The base of the policies that have the fields `vision_backbone` and `pretrained_backbone_weights`."""

    backbone_input_size: tuple[int, int] | None = sparse_setting(
        None,
        "Resize images to [HEIGHT,WIDTH] for a timm/ backbone. By default its own size.",
        at_least=1,
        at_most=_MAX_SIDE,
    )
    freeze_batch_norm: bool = sparse_setting(
        True, "Freeze a timm/ backbone's BatchNorm. Otherwise the run depends on how the batch is split."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.backbone, TimmModel) and (self.backbone_input_size or not self.freeze_batch_norm):
            name = "backbone_input_size" if self.backbone_input_size else "freeze_batch_norm"
            raise InputError(f"--policy.{name} is only for --policy.vision_backbone=timm/NAME. Drop it.")
        if self.backbone == "spatiogram" and (mode := vars(self)["normalization_mapping"]["VISUAL"]) != "IDENTITY":
            raise InputError(
                f"--policy.vision_backbone=spatiogram sorts pixels by their own colours, which {mode} would change. "
                "Set --policy.normalization_mapping.VISUAL=IDENTITY."
            )

    @property
    def backbone(self) -> str | TimmModel:
        """A built-in backbone's name, or a timm model."""
        asked, weights = vars(self)["vision_backbone"], vars(self)["pretrained_backbone_weights"]
        if (name := timm_name(asked)) is None:
            return asked
        architecture, _, own_tag = name.partition(".")
        if weights and (tag := weights.strip().lower()) not in _OWN_WEIGHTS:
            tag = tag.removeprefix(_PREFIX).removeprefix(f"{architecture}.")
            if own_tag and own_tag != tag:
                raise InputError(
                    f"--policy.vision_backbone={asked} and --policy.pretrained_backbone_weights={weights} name "
                    "different weights. Set the second to default, or to null for random ones."
                )
            name = f"{architecture}.{tag}"
        return TimmModel(name, bool(weights), self.backbone_input_size, self.freeze_batch_norm)


def timm_name(backbone: Any) -> str | None:
    """Return the NAME of timm/NAME, or None for any other backbone."""
    text = str(backbone).strip().lower()
    return text.removeprefix(_PREFIX) if text.startswith(_PREFIX) else None


def implied_weights(policy: dict[str, Any]) -> dict[str, Any]:
    """Return the default that a policy's settings imply: timm/NAME.TAG names weights, and a small backbone has none."""
    if policy.get("vision_backbone") in SMALL_BACKBONES:
        return {"pretrained_backbone_weights": None}
    names_weights = "." in (timm_name(policy.get("vision_backbone")) or "")
    return {"pretrained_backbone_weights": "default"} if names_weights else {}
