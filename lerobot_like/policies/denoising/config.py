import abc
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from lerobot_like.errors import InputError
from lerobot_like.features import ACTION, Arrays, FeatureType, Windows, camera_keys
from lerobot_like.policies.config import (
    MAX_LAYERS,
    MAX_UNITS,
    NORMALIZATION_HELP,
    Decay,
    Normalization,
    Recipe,
)
from lerobot_like.policies.denoising.options import DenoisingOptions
from lerobot_like.policies.language.config import LanguagePolicyConfig
from lerobot_like.policies.timm_backbone.config import BackboneConfig, TimmModel
from lerobot_like.utils.settings import setting, sparse_setting

if TYPE_CHECKING:
    import numpy as np

ACTION_NOISE = "noise.action"  # (B, horizon, A). With several draws, it and the next have that axis after B.
TIMESTEP = "noise.timestep"  # (B,)
CROP_CORNERS = "noise.crop"  # (B, cameras, 2): top and left.
HEAD_GROUPS = 8  # The U-Net's last GroupNorm ignores n_groups, in the paper's code and in LeRobot's.
FILM_FIELDS = ("hidden_dim", "num_layers", "num_heads", "cond_dim", "dropout")  # Of the MLP and the transformer.

_UNET_FIELDS = ("down_dims", "kernel_size", "n_groups", "use_film_scale_modulation")
_HIDDEN_DIMS = {"mlp": 384, "transformer": 192}
_NORMALIZATION: dict[FeatureType, Normalization] = {
    "VISUAL": "MEAN_STD",
    "STATE": "MIN_MAX",
    "ENV": "MIN_MAX",
    "ACTION": "MIN_MAX",
}
# diffusers' learning rate schedules. With their default arguments, there are no restarts and the polynomial is linear.
_DECAYS: dict[str, Decay] = {
    "cosine": "cosine",
    "cosine_with_restarts": "cosine",
    "linear": "linear",
    "polynomial": "linear",
    "constant": "constant",
    "constant_with_warmup": "constant",
}


@dataclass
class DenoisingConfig(DenoisingOptions, LanguagePolicyConfig, BackboneConfig):
    """The defaults are Diffusion Policy's. The sparse fields are those that LeRobot's has not."""

    normalization_mapping: dict[FeatureType, Normalization] = setting(_NORMALIZATION, NORMALIZATION_HELP)
    n_obs_steps: int = setting(2, "Observation steps, ending with the current one.", at_least=1, at_most=MAX_LAYERS)
    horizon: int = setting(
        16, "The number of actions predicted, counted from the first observation step.", at_least=1, at_most=MAX_UNITS
    )
    n_action_steps: int = setting(8, "The number of actions executed from each chunk.", at_least=1, at_most=MAX_UNITS)
    drop_n_last_frames: int = setting(
        7,
        "Start no sample in this many frames at an episode's end, where actions are mostly padding.",
        at_least=0,
        at_most=MAX_UNITS,
    )

    vision_backbone: str = setting(
        "resnet18", "A ResNet such as resnet50, any timm model as timm/NAME, or spatial_softmax, spatiogram or light."
    )
    pretrained_backbone_weights: str | None = setting(
        None, "torchvision's name, timm's tag, or default. null means random weights."
    )
    use_group_norm: bool = setting(True, "Replace BatchNorm, whose statistics depend on how the batch is split.")
    resize_shape: tuple[int, int] | None = setting(
        None, "Resize images to [HEIGHT,WIDTH] before cropping.", at_least=1, at_most=MAX_UNITS
    )
    crop_ratio: float = setting(1.0, "With resize_shape, the crop's size as a fraction of it.", above=0, at_most=1)
    crop_shape: tuple[int, int] | None = setting(
        (84, 84), "Without resize_shape, the crop's size. null means no crop.", at_least=1, at_most=MAX_UNITS
    )
    crop_is_random: bool = setting(True, "Crop at random in training. Inference always crops the center.")
    spatial_softmax_num_keypoints: int = setting(
        32, "The number of keypoints per image.", at_least=1, at_most=MAX_UNITS
    )
    use_separate_rgb_encoder_per_camera: bool = setting(False, "Give each camera its own image encoder.")

    denoiser: Literal["mlp", "transformer", "unet"] = sparse_setting("unet", "The network that denoises a chunk.")
    hidden_dim: int | None = sparse_setting(
        None, "The MLP's or transformer's width. By default 384 and 192.", at_least=1, at_most=MAX_UNITS
    )
    num_layers: int = sparse_setting(3, "The MLP's or transformer's residual blocks.", at_least=1, at_most=MAX_LAYERS)
    num_heads: int = sparse_setting(4, "The transformer's attention heads.", at_least=1, at_most=MAX_LAYERS)
    cond_dim: int = sparse_setting(
        256, "The width of the MLP that encodes the observations for those two.", at_least=1, at_most=MAX_UNITS
    )
    dropout: float = sparse_setting(0.0, "The MLP's or transformer's dropout probability.", at_least=0, below=1)
    down_dims: tuple[int, ...] = setting(
        (512, 1024, 2048), "The U-Net's channels at each resolution.", at_least=1, at_most=MAX_UNITS
    )
    kernel_size: int = setting(5, "The U-Net's kernel size. It must be odd.", at_least=1, at_most=MAX_LAYERS)
    n_groups: int = setting(8, "The number of groups in the U-Net's GroupNorms.", at_least=1, at_most=MAX_UNITS)
    diffusion_step_embed_dim: int = setting(
        128, "The size of the timestep embedding. It must be even.", at_least=4, at_most=MAX_UNITS
    )
    use_film_scale_modulation: bool = setting(True, "The U-Net's FiLM scales the features as well as shifting them.")
    gradient_checkpointing: bool = setting(False, "Recompute the denoiser's activations, to save memory.")
    compile_model: bool = setting(False, "Run the denoiser through torch.compile, in training and in inference.")
    compile_mode: Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"] = setting(
        "reduce-overhead", "torch.compile's mode, for compile_model. reduce-overhead and max-autotune use CUDA graphs."
    )

    do_mask_loss_for_padding: bool = setting(False, "Leave padded actions, outside the episode, out of the loss.")

    optimizer_lr: float = setting(1e-4, "The learning rate.", above=0)
    optimizer_lr_backbone: float | None = sparse_setting(
        None,
        "The backbone's learning rate. 0 freezes it. By default optimizer_lr, or a tenth for a pretrained timm/ model.",
        at_least=0,
    )
    optimizer_betas: tuple[float, float] = setting((0.95, 0.999), "AdamW's betas.", at_least=0, below=1)
    optimizer_eps: float = setting(1e-8, "AdamW's epsilon.", above=0)
    optimizer_weight_decay: float = setting(1e-6, "The weight decay.", at_least=0)
    scheduler_name: Literal[
        "cosine", "cosine_with_restarts", "linear", "polynomial", "constant", "constant_with_warmup"
    ] = setting("cosine", "The learning rate schedule.")
    scheduler_warmup_steps: int = setting(500, "The number of warm-up steps.", at_least=0, at_most=MAX_UNITS)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_denoiser()
        self._check_cameras()
        if (n_future_actions := self.chunk_length()) < self.n_action_steps:
            stride = f" at --policy.action_stride={self.action_stride}" if self.action_stride > 1 else ""
            raise InputError(
                f"--policy.n_action_steps={self.n_action_steps} is more than the {n_future_actions} that "
                f"--policy.horizon={self.horizon} holds from the current step on{stride}. "
                "Lower the first or raise the second."
            )

    @property
    def chunk_shape(self) -> tuple[int, int]:
        """The shape of one sample's noise: (horizon, A)."""
        return self.horizon, self.features[ACTION].shape[0]

    @property
    def denoiser_dim(self) -> int:
        return self.hidden_dim or _HIDDEN_DIMS[self.denoiser]

    @property
    def n_noisy_steps(self) -> int:
        """The number of denoising steps that add fresh noise."""
        return 0

    def unused_sizes(self) -> list[str]:
        """Return the fields that were changed, but that only another denoiser reads."""
        others = {"mlp": (*_UNET_FIELDS, "num_heads"), "transformer": _UNET_FIELDS, "unet": FILM_FIELDS}[self.denoiser]
        return [name for name in others if getattr(self, name) != getattr(type(self), name)]

    @abc.abstractmethod
    def draw_timesteps(self, generator: "np.random.Generator", batch_size: int) -> "np.ndarray":
        """Draw each training sample's level of noise."""

    def image_sizes(self, key: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return a camera's height and width before the crop, and after it."""
        if self.resize_shape:
            return self.resize_shape, tuple(int(side * self.crop_ratio) for side in self.resize_shape)
        size = self.input_features[key].shape[1:]
        return size, self.crop_shape or size

    def steps_per_plan(self) -> int:
        return self.n_action_steps

    def chunk_length(self) -> int:
        return math.ceil((self.horizon - self.n_obs_steps + 1) / self.action_stride)

    def unsupported_fields(self, backend: str, is_training: bool) -> list[str]:
        fields = []
        if self.compile_model and (backend == "xla" or (backend == "deepspeed" and is_training)):
            fields.append("compile_model")
        if self.gradient_checkpointing and backend == "xla" and is_training:
            fields.append("gradient_checkpointing")
        return fields

    def cuda_graph_fix(self) -> str | None:
        without = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}.get(self.compile_mode)
        return f"--policy.compile_mode={without}" if self.compile_model and without else None

    def windows(self) -> Windows:
        first = 1 - self.n_obs_steps
        inputs = {**dict.fromkeys(self.input_features, range(first, 1)), **self.task_window()}
        if not self.camera_history:
            inputs |= dict.fromkeys(camera_keys(self.input_features), range(1))
        return {**inputs, ACTION: range(first, first + self.horizon)}

    def skipped_last_rows(self) -> int:
        return self.drop_n_last_frames

    def draw_noise(self, generator: "np.random.Generator", batch_size: int) -> Arrays:
        draws = (batch_size, self.n_noise_draws) if self.n_noise_draws > 1 else (batch_size,)
        noise: Arrays = {
            ACTION_NOISE: generator.standard_normal((*draws, *self.chunk_shape), dtype="float32"),
            TIMESTEP: self.draw_timesteps(generator, batch_size * self.n_noise_draws).reshape(draws),
        }
        if self.crop_is_random and (cameras := camera_keys(self.input_features)):
            max_corners = [(size[0] - crop[0], size[1] - crop[1]) for size, crop in map(self.image_sizes, cameras)]
            noise[CROP_CORNERS] = generator.integers(max_corners, size=(batch_size, len(cameras), 2), endpoint=True)
        return noise

    def recipe(self) -> Recipe:
        return Recipe(
            self.optimizer_lr,
            self.optimizer_weight_decay,
            grad_clip_norm=10.0,
            lr_multipliers=self._backbone_lr_multipliers(),
            betas=self.optimizer_betas,
            eps=self.optimizer_eps,
            decay=_DECAYS[self.scheduler_name],
            num_warmup_steps=0 if self.scheduler_name == "constant" else self.scheduler_warmup_steps,
        )

    def _backbone_lr_multipliers(self) -> dict[str, float]:
        multiplier = 0.1 if isinstance(self.backbone, TimmModel) and self.backbone.is_pretrained else 1.0
        if self.optimizer_lr_backbone is not None:
            multiplier = self.optimizer_lr_backbone / self.optimizer_lr
        return {f"encoders.{index}.backbone.": multiplier for index in range(len(camera_keys(self.input_features)))}

    def _check_denoiser(self) -> None:
        if self.diffusion_step_embed_dim % 2:
            raise InputError(f"--policy.diffusion_step_embed_dim={self.diffusion_step_embed_dim} must be even.")
        if self.denoiser == "unet":
            self._check_unet()
        elif self.denoiser == "transformer" and self.denoiser_dim % self.num_heads:
            raise InputError(
                f"--policy.hidden_dim={self.denoiser_dim} must be a multiple of --policy.num_heads={self.num_heads}."
            )

    def _check_unet(self) -> None:
        if not self.down_dims or any(dim % self.n_groups for dim in self.down_dims):
            raise InputError(
                f"--policy.down_dims={list(self.down_dims)} must list multiples of --policy.n_groups={self.n_groups}."
            )
        if self.down_dims[0] % HEAD_GROUPS:
            raise InputError(
                f"the first of --policy.down_dims is {self.down_dims[0]}, but must be a multiple of {HEAD_GROUPS}."
            )
        downsampling = 2 ** (len(self.down_dims) - 1)
        if self.horizon % downsampling:
            raise InputError(
                f"--policy.horizon={self.horizon} cannot be halved between each two of --policy.down_dims. "
                f"Use a multiple of {downsampling}."
            )
        if self.kernel_size % 2 == 0:
            raise InputError(f"--policy.kernel_size={self.kernel_size} must be odd.")

    def _check_cameras(self) -> None:
        for key in camera_keys(self.input_features):
            size, crop = self.image_sizes(key)
            if not (0 < crop[0] <= size[0] and 0 < crop[1] <= size[1]):
                flag = "crop_ratio" if self.resize_shape else "crop_shape"
                raise InputError(
                    f"a crop of {crop[0]}x{crop[1]} does not fit {key} at {size[0]}x{size[1]}. "
                    f"Change --policy.{flag}; --policy.crop_shape=null means no crop."
                )
            if self.use_group_norm and self.pretrained_backbone_weights and not isinstance(self.backbone, TimmModel):
                raise InputError(
                    "pretrained backbones need their BatchNorm. Set --policy.use_group_norm=false, or "
                    "--policy.pretrained_backbone_weights=null."
                )
