import pkgutil
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from lerobot_like.errors import InputError
from lerobot_like.features import ACTION, Arrays, Windows
from lerobot_like.policies.config import MAX_LAYERS, MAX_UNITS, PolicyConfig, Recipe
from lerobot_like.policies.language.config import LanguagePolicyConfig
from lerobot_like.policies.relative.config import RelativeActionsConfig
from lerobot_like.policies.timm_backbone.config import SMALL_BACKBONES, BackboneConfig, TimmModel
from lerobot_like.utils.settings import setting

if TYPE_CHECKING:
    import numpy as np

LATENT_NOISE = "noise.latent"  # (B, latent_dim), for the reparameterization trick.


@PolicyConfig.register_subclass("act")
@dataclass
class ACTConfig(RelativeActionsConfig, LanguagePolicyConfig, BackboneConfig):
    """The defaults are the published recipe for bimanual aloha."""

    n_obs_steps: int = setting(1, "Observation steps. ACT reads only the current one.", at_least=1, at_most=1)
    chunk_size: int = setting(100, "The number of actions predicted at once.", at_least=1, at_most=MAX_UNITS)
    n_action_steps: int = setting(100, "The number of actions executed from each chunk.", at_least=1, at_most=MAX_UNITS)
    temporal_ensemble_coeff: float | None = setting(
        None,
        "Temporal ensembling: average overlapping chunks, weighting older ones more if positive. The paper uses 0.01.",
        at_least=-1000,
        at_most=1000,
    )

    vision_backbone: str = setting(
        "resnet18", "A ResNet such as resnet50, any timm model as timm/NAME, or spatial_softmax, spatiogram or light."
    )
    pretrained_backbone_weights: str | None = setting(
        "ResNet18_Weights.IMAGENET1K_V1", "torchvision's name, timm's tag, or default. null means random weights."
    )
    replace_final_stride_with_dilation: bool = setting(False, "Double the ResNet's output resolution.")

    pre_norm: bool = setting(False, "Apply LayerNorm before each sublayer instead of after it.")
    dim_model: int = setting(512, "The transformer's hidden size.", at_least=4, at_most=MAX_UNITS)
    n_heads: int = setting(8, "The number of attention heads.", at_least=1, at_most=MAX_UNITS)
    dim_feedforward: int = setting(3200, "The feed-forward layers' hidden size.", at_least=1, at_most=MAX_UNITS)
    feedforward_activation: Literal["relu", "gelu"] = setting("relu", "The feed-forward layers' activation.")
    n_encoder_layers: int = setting(4, "The number of encoder layers.", at_least=1, at_most=MAX_LAYERS)
    n_decoder_layers: int = setting(
        1, "Decoder layers. The paper has 7, but its code uses only the first.", at_least=1, at_most=MAX_LAYERS
    )
    dropout: float = setting(0.1, "The transformer's dropout probability.", at_least=0, below=1)

    use_vae: bool = setting(True, "Train as a conditional VAE, whose latent captures how demonstrations vary.")
    latent_dim: int = setting(32, "The size of the VAE's latent.", at_least=1, at_most=MAX_UNITS)
    n_vae_encoder_layers: int = setting(4, "The number of VAE encoder layers.", at_least=1, at_most=MAX_LAYERS)
    kl_weight: float = setting(10.0, "The weight of the KL term, beta in the paper.", at_least=0)

    optimizer_lr: float = setting(1e-5, "The learning rate.", above=0)
    optimizer_lr_backbone: float = setting(1e-5, "The backbone's learning rate. 0 freezes it.", at_least=0)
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
        has_fixed_strides = self.backbone in SMALL_BACKBONES or isinstance(self.backbone, TimmModel)
        if has_fixed_strides and self.replace_final_stride_with_dilation:
            raise InputError("--policy.replace_final_stride_with_dilation is for ResNets only, without timm/. Drop it.")

    def steps_per_plan(self) -> int:
        return self.n_action_steps

    def chunk_length(self) -> int:
        return self.chunk_size

    def windows(self) -> Windows:
        return {**dict.fromkeys(self.input_features), ACTION: range(self.chunk_size), **self.task_window()}

    def draw_noise(self, generator: "np.random.Generator", batch_size: int) -> Arrays:
        if not self.use_vae:
            return {}
        return {LATENT_NOISE: generator.standard_normal((batch_size, self.latent_dim), dtype="float32")}

    def recipe(self) -> Recipe:
        backbone = {"model.backbone.": self.optimizer_lr_backbone / self.optimizer_lr}
        return Recipe(self.optimizer_lr, self.optimizer_weight_decay, grad_clip_norm=10.0, lr_multipliers=backbone)

    def make(self) -> Any:
        return pkgutil.resolve_name("lerobot_like.policies.act.policy:ACTPolicy")(self)
