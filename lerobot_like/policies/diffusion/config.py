import pkgutil
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from lerobot_like.errors import InputError
from lerobot_like.policies.config import MAX_UNITS, PolicyConfig
from lerobot_like.policies.denoising.config import DenoisingConfig
from lerobot_like.utils.settings import setting

if TYPE_CHECKING:
    import numpy as np


@PolicyConfig.register_subclass("diffusion")
@dataclass
class DiffusionConfig(DenoisingConfig):
    """The defaults are the published recipe for PushT."""

    noise_scheduler_type: Literal["DDPM", "DDIM"] = setting("DDPM", "The sampler.")
    num_train_timesteps: int = setting(100, "The number of diffusion timesteps.", at_least=1, at_most=MAX_UNITS)
    num_inference_steps: int | None = setting(
        None, "The number of denoising steps. By default num_train_timesteps.", at_least=1, at_most=MAX_UNITS
    )
    beta_schedule: Literal["squaredcos_cap_v2", "linear", "scaled_linear", "sigmoid"] = setting(
        "squaredcos_cap_v2", "The noise schedule."
    )
    beta_start: float = setting(1e-4, "The first timestep's beta. The cosine schedule ignores it.", above=0, below=1)
    beta_end: float = setting(0.02, "The last timestep's beta. The cosine schedule ignores it.", above=0, below=1)
    prediction_type: Literal["epsilon", "sample", "v_prediction"] = setting(
        "epsilon", "Predict the noise, the clean actions, or the velocity, which a small network learns sooner."
    )
    clip_sample: bool = setting(True, "Clip the estimate of the clean actions at each denoising step.")
    clip_sample_range: float = setting(1.0, "The bound for clip_sample, in normalized units.", above=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.num_inference_steps or 0) > self.num_train_timesteps:
            raise InputError(
                f"--policy.num_inference_steps={self.num_inference_steps} is more than "
                f"--policy.num_train_timesteps={self.num_train_timesteps}. Lower it."
            )
        if self.normalize_each_step and self.clip_sample:
            raise InputError(
                "--policy.normalize_each_step scales a chunk's small steps far beyond the range that the sampler clips "
                "them to. Set --policy.clip_sample=false."
            )
        if self.noise_scheduler_type == "DDIM" and self.beta_schedule == "sigmoid":
            raise InputError("DDIM has no sigmoid schedule. Use --policy.noise_scheduler_type=DDPM.")

    @property
    def n_denoising_steps(self) -> int:
        return self.num_inference_steps or self.num_train_timesteps

    @property
    def n_noisy_steps(self) -> int:
        return self.n_denoising_steps - 1 if self.noise_scheduler_type == "DDPM" else 0

    def draw_timesteps(self, generator: "np.random.Generator", batch_size: int) -> "np.ndarray":
        return generator.integers(self.num_train_timesteps, size=batch_size)

    def make(self) -> Any:
        return pkgutil.resolve_name("lerobot_like.policies.diffusion.policy:DiffusionPolicy")(self)
