from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from lerobot_like.errors import InputError
from lerobot_like.features import ACTION, Arrays, FeatureType, Windows, camera_keys
from lerobot_like.policies.config import (
    MOST_LAYERS,
    MOST_UNITS,
    NORMALIZATION_HELP,
    Decay,
    Normalization,
    PolicyConfig,
    Recipe,
)
from lerobot_like.settings import setting

if TYPE_CHECKING:
    import numpy as np

    from lerobot_like.policies.policy import Policy

ACTION_NOISE = "noise.action"
NOISE_LEVEL = "noise.level"
CROP_CORNERS = "noise.crop"  # (batch, camera, top and left)
HEAD_GROUPS = 8  # The U-Net's last GroupNorm ignores n_groups, in the paper's code and in LeRobot's.

_MODES: dict[FeatureType, Normalization] = {
    "VISUAL": "MEAN_STD",
    "STATE": "MIN_MAX",
    "ENV": "MIN_MAX",
    "ACTION": "MIN_MAX",
}
# diffusers' names. At their defaults, the restarts never happen and the polynomial is a line.
_DECAYS: dict[str, Decay] = {
    **dict.fromkeys(("cosine", "cosine_with_restarts"), "cosine"),
    **dict.fromkeys(("linear", "polynomial"), "linear"),
    **dict.fromkeys(("constant", "constant_with_warmup"), "constant"),
}


@PolicyConfig.register_subclass("diffusion")
@dataclass
class DiffusionConfig(PolicyConfig):
    """The defaults are the published recipe for PushT."""

    normalization_mapping: dict[FeatureType, Normalization] = setting(_MODES, NORMALIZATION_HELP)
    n_obs_steps: int = setting(2, "How many moments it sees, ending with the present.", at_least=1, at_most=MOST_LAYERS)
    horizon: int = setting(
        16, "How many actions are denoised, counted from the first moment seen.", at_least=1, at_most=MOST_UNITS
    )
    n_action_steps: int = setting(
        8, "How many of them are taken before planning again.", at_least=1, at_most=MOST_UNITS
    )
    drop_n_last_frames: int = setting(
        7, "An episode's last frames, mostly padding, start no sample.", at_least=0, at_most=MOST_UNITS
    )

    vision_backbone: str = setting("resnet18", "A ResNet such as resnet50, or light for CPUs.")
    pretrained_backbone_weights: str | None = setting(None, "torchvision's name or timm's tag. null is random.")
    use_group_norm: bool = setting(True, "In place of BatchNorm, whose statistics depend on the batch's split.")
    resize_shape: tuple[int, int] | None = setting(
        None, "Resize to [HEIGHT,WIDTH] before cropping.", at_least=1, at_most=MOST_UNITS
    )
    crop_ratio: float = setting(1.0, "With resize_shape, the crop's share of each side.", above=0, at_most=1)
    crop_shape: tuple[int, int] | None = setting(
        (84, 84), "Without resize_shape, the crop. null is none.", at_least=1, at_most=MOST_UNITS
    )
    crop_is_random: bool = setting(True, "In training. Acting always crops the centre.")
    spatial_softmax_num_keypoints: int = setting(32, "Points that stand for a picture.", at_least=1, at_most=MOST_UNITS)
    use_separate_rgb_encoder_per_camera: bool = setting(False, "Otherwise the cameras share one.")

    down_dims: tuple[int, ...] = setting(
        (512, 1024, 2048), "The U-Net's width at each level.", at_least=1, at_most=MOST_UNITS
    )
    kernel_size: int = setting(5, "Of its convolutions. An odd number.", at_least=1, at_most=MOST_LAYERS)
    n_groups: int = setting(8, "Of its GroupNorms.", at_least=1, at_most=MOST_UNITS)
    diffusion_step_embed_dim: int = setting(
        128, "The size of the noise level's code. An even number.", at_least=4, at_most=MOST_UNITS
    )
    use_film_scale_modulation: bool = setting(True, "The condition scales features, as well as shifting them.")
    gradient_checkpointing: bool = setting(False, "Recompute the U-Net's activations, to save memory.")
    compile_model: bool = setting(False, "Run the U-Net through torch.compile, also when acting.")
    compile_mode: Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"] = setting(
        "reduce-overhead", "For compile_model."
    )

    noise_scheduler_type: Literal["DDPM", "DDIM"] = setting("DDPM", "The sampler.")
    num_train_timesteps: int = setting(100, "Noise levels.", at_least=1, at_most=MOST_UNITS)
    num_inference_steps: int | None = setting(
        None, "Denoising steps. By default one for each level.", at_least=1, at_most=MOST_UNITS
    )
    beta_schedule: Literal["squaredcos_cap_v2", "linear", "scaled_linear", "sigmoid"] = setting(
        "squaredcos_cap_v2", "How the noise grows."
    )
    beta_start: float = setting(
        1e-4, "The first level's variance, unless the schedule is squaredcos.", above=0, below=1
    )
    beta_end: float = setting(0.02, "The last level's.", above=0, below=1)
    prediction_type: Literal["epsilon", "sample"] = setting("epsilon", "Predict the noise, or the clean actions.")
    clip_sample: bool = setting(True, "Clip the estimate of the clean actions at each step.")
    clip_sample_range: float = setting(1.0, "To this size, in normalised units.", above=0)
    do_mask_loss_for_padding: bool = setting(False, "Leave actions beyond the episode out of the loss.")

    optimizer_lr: float = setting(1e-4, "The learning rate.", above=0)
    optimizer_betas: tuple[float, float] = setting((0.95, 0.999), "AdamW's decay rates.", at_least=0, below=1)
    optimizer_eps: float = setting(1e-8, "AdamW's epsilon.", above=0)
    optimizer_weight_decay: float = setting(1e-6, "The weight decay.", at_least=0)
    scheduler_name: Literal[
        "cosine", "cosine_with_restarts", "linear", "polynomial", "constant", "constant_with_warmup"
    ] = setting("cosine", "The learning rate's schedule.")
    scheduler_warmup_steps: int = setting(500, "Its warm-up.", at_least=0, at_most=MOST_UNITS)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_network()
        self._check_pictures()
        if (most := self.horizon - self.n_obs_steps + 1) < self.n_action_steps:
            raise InputError(
                f"--policy.horizon={self.horizon} holds {most} actions from the present on, fewer than "
                f"--policy.n_action_steps={self.n_action_steps}. Raise the first or lower the second."
            )
        if (self.num_inference_steps or 0) > self.num_train_timesteps:
            raise InputError(f"--policy.num_inference_steps can be at most {self.num_train_timesteps}, the levels.")
        if (self.beta_schedule, self.noise_scheduler_type) == ("sigmoid", "DDIM"):
            raise InputError("DDIM has no sigmoid schedule. Use --policy.noise_scheduler_type=DDPM.")

    def picture_sizes(self, key: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """A camera's height and width before and after the crop."""
        if self.resize_shape:
            return self.resize_shape, tuple(int(side * self.crop_ratio) for side in self.resize_shape)
        size = self.input_features[key].shape[1:]
        return size, self.crop_shape or size

    def steps_per_plan(self) -> int:
        return self.n_action_steps

    def clashes_with(self, backend: str, is_training: bool) -> list[str]:
        refuses_compiling = backend == "xla" or (backend == "deepspeed" and is_training)
        clashes = {
            "compile_model": self.compile_model and refuses_compiling,
            "gradient_checkpointing": self.gradient_checkpointing and backend == "xla" and is_training,
        }
        return [name for name, clash in clashes.items() if clash]

    def windows(self) -> Windows:
        first = 1 - self.n_obs_steps
        return {**dict.fromkeys(self.input_features, range(first, 1)), ACTION: range(first, first + self.horizon)}

    def skipped_last_rows(self) -> int:
        return self.drop_n_last_frames

    def draw_noise(self, generator: "np.random.Generator", batch_size: int) -> Arrays:
        shape = batch_size, self.horizon, *self.features[ACTION].shape
        noise: Arrays = {
            ACTION_NOISE: generator.standard_normal(shape, dtype="float32"),
            NOISE_LEVEL: generator.integers(self.num_train_timesteps, size=batch_size),
        }
        if self.crop_is_random and (cameras := camera_keys(self.input_features)):
            slack = [[whole - part for whole, part in zip(*self.picture_sizes(key), strict=True)] for key in cameras]
            noise[CROP_CORNERS] = generator.integers(slack, size=(batch_size, len(cameras), 2), endpoint=True)
        return noise

    def recipe(self) -> Recipe:
        return Recipe(
            self.optimizer_lr,
            self.optimizer_weight_decay,
            grad_clip_norm=10.0,
            betas=self.optimizer_betas,
            eps=self.optimizer_eps,
            decay=_DECAYS[self.scheduler_name],
            num_warmup_steps=0 if self.scheduler_name == "constant" else self.scheduler_warmup_steps,
        )

    def make(self) -> "Policy":
        from lerobot_like.policies.diffusion.policy import DiffusionPolicy

        return DiffusionPolicy(self)

    def _check_network(self) -> None:
        if not self.down_dims or any(width % self.n_groups for width in self.down_dims):
            raise InputError(f"--policy.down_dims must list widths that --policy.n_groups={self.n_groups} divides.")
        if self.down_dims[0] % HEAD_GROUPS:
            raise InputError(f"the first of --policy.down_dims must be a multiple of {HEAD_GROUPS}.")
        if self.horizon % (shrinkage := 2 ** (len(self.down_dims) - 1)):
            raise InputError(
                f"--policy.horizon={self.horizon} cannot be halved at each level of --policy.down_dims. "
                f"Use a multiple of {shrinkage}."
            )
        if self.kernel_size % 2 == 0 or self.diffusion_step_embed_dim % 2:
            raise InputError("--policy.kernel_size must be odd, and --policy.diffusion_step_embed_dim even.")

    def _check_pictures(self) -> None:
        for key in camera_keys(self.input_features):
            whole, part = self.picture_sizes(key)
            if not (0 < part[0] <= whole[0] and 0 < part[1] <= whole[1]):
                flag = "crop_ratio" if self.resize_shape else "crop_shape"
                raise InputError(
                    f"a crop of {part[0]}x{part[1]} does not fit {key} at {whole[0]}x{whole[1]}. "
                    f"Change --policy.{flag}; --policy.crop_shape=null is no crop."
                )
            if self.use_group_norm and self.pretrained_backbone_weights:
                raise InputError(
                    "pretrained backbones need their BatchNorm. Set --policy.use_group_norm=false, or "
                    "--policy.pretrained_backbone_weights=null."
                )
