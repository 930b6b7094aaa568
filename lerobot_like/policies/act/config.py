from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from lerobot_like.errors import InputError
from lerobot_like.features import ACTION, Arrays, Windows
from lerobot_like.policies.config import (
    MOST_LAYERS,
    MOST_UNITS,
    PolicyConfig,
    Recipe,
)
from lerobot_like.settings import setting

if TYPE_CHECKING:
    import numpy as np

    from lerobot_like.policies.policy import Policy

LATENT_NOISE = "noise.latent"


@PolicyConfig.register_subclass("act")
@dataclass
class ACTConfig(PolicyConfig):
    """The defaults are the published recipe for two-armed aloha."""

    n_obs_steps: int = setting(1, "ACT sees one moment only.", at_least=1, at_most=1)
    chunk_size: int = setting(100, "How many actions are predicted at once.", at_least=1, at_most=MOST_UNITS)
    n_action_steps: int = setting(
        100, "How many of them are taken before looking again.", at_least=1, at_most=MOST_UNITS
    )
    temporal_ensemble_coeff: float | None = setting(
        None,
        "Average overlapping chunks, favouring older ones if positive. The paper uses 0.01.",
        at_least=-1000,
        at_most=1000,
    )

    vision_backbone: str = setting("resnet18", "A ResNet such as resnet50, or light for CPUs.")
    pretrained_backbone_weights: str | None = setting(
        "ResNet18_Weights.IMAGENET1K_V1", "torchvision's name or timm's tag. null is random weights."
    )
    replace_final_stride_with_dilation: bool = setting(False, "Double the ResNet's output resolution.")

    pre_norm: bool = setting(False, "Normalise before each sublayer, not after.")
    dim_model: int = setting(512, "The transformer's width.", at_least=4, at_most=MOST_UNITS)
    n_heads: int = setting(8, "Attention heads.", at_least=1, at_most=MOST_UNITS)
    dim_feedforward: int = setting(3200, "The width of its feed-forward layers.", at_least=1, at_most=MOST_UNITS)
    feedforward_activation: Literal["relu", "gelu"] = setting("relu", "Their activation.")
    n_encoder_layers: int = setting(4, "Layers over the observation.", at_least=1, at_most=MOST_LAYERS)
    n_decoder_layers: int = setting(
        1, "The paper builds 7, but its code reads only the first.", at_least=1, at_most=MOST_LAYERS
    )
    dropout: float = setting(0.1, "In the transformer's layers.", at_least=0, below=1)

    use_vae: bool = setting(True, "Train as a conditional VAE, with a latent for the demonstration's style.")
    latent_dim: int = setting(32, "The latent's size.", at_least=1, at_most=MOST_UNITS)
    n_vae_encoder_layers: int = setting(4, "Layers that infer the latent.", at_least=1, at_most=MOST_LAYERS)
    kl_weight: float = setting(10.0, "The weight of the KL term.", at_least=0)

    optimizer_lr: float = setting(1e-5, "The learning rate.", above=0)
    optimizer_lr_backbone: float = setting(1e-5, "The backbone's. 0 freezes it.", at_least=0)
    optimizer_weight_decay: float = setting(1e-4, "The weight decay.", at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.n_action_steps > self.chunk_size:
            raise InputError(
                f"--policy.n_action_steps={self.n_action_steps} is more than --policy.chunk_size={self.chunk_size}. "
                f"Set --policy.n_action_steps={self.chunk_size} or less."
            )
        if self.temporal_ensemble_coeff is not None and self.n_action_steps != 1:
            raise InputError("temporal ensembling predicts a chunk at every step. Set --policy.n_action_steps=1.")
        if self.dim_model % self.n_heads or self.dim_model % 4:
            raise InputError(
                f"--policy.dim_model={self.dim_model} must be a multiple of 4 and of --policy.n_heads={self.n_heads}."
            )
        if self.vision_backbone == "light" and self.replace_final_stride_with_dilation:
            raise InputError("--policy.replace_final_stride_with_dilation is for ResNets only. Set it to false.")

    def steps_per_plan(self) -> int:
        return self.n_action_steps

    def windows(self) -> Windows:
        return {**dict.fromkeys(self.input_features), ACTION: range(self.chunk_size)}

    def draw_noise(self, generator: "np.random.Generator", batch_size: int) -> Arrays:
        if not self.use_vae:
            return {}
        return {LATENT_NOISE: generator.standard_normal((batch_size, self.latent_dim), dtype="float32")}

    def recipe(self) -> Recipe:
        backbone = {"model.backbone.": self.optimizer_lr_backbone / self.optimizer_lr}
        return Recipe(self.optimizer_lr, self.optimizer_weight_decay, grad_clip_norm=10.0, lr_multipliers=backbone)

    def make(self) -> "Policy":
        from lerobot_like.policies.act.policy import ACTPolicy

        return ACTPolicy(self)
