import dataclasses
import pkgutil
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from lerobot_like.policies.config import MAX_LAYERS, PolicyConfig
from lerobot_like.policies.denoising.config import DenoisingConfig
from lerobot_like.utils.settings import setting

if TYPE_CHECKING:
    import numpy as np


def _inherited(name: str, default: Any) -> Any:
    """Declare one of the base's fields again, with its help and range, but another default."""
    metadata = next(field.metadata for field in dataclasses.fields(DenoisingConfig) if field.name == name)
    return setting(default, metadata["help"], **metadata["limits"])


@PolicyConfig.register_subclass("flow")
@dataclass
class FlowConfig(DenoisingConfig):
    """Flow matching. The defaults are a small network, which trains on a CPU."""

    vision_backbone: str = _inherited("vision_backbone", "light")
    crop_shape: tuple[int, int] | None = _inherited("crop_shape", None)
    denoiser: Literal["mlp", "transformer", "unet"] = _inherited("denoiser", "mlp")
    down_dims: tuple[int, ...] = _inherited("down_dims", (64, 128))
    optimizer_lr: float = _inherited("optimizer_lr", 1e-3)
    optimizer_betas: tuple[float, float] = _inherited("optimizer_betas", (0.9, 0.99))
    optimizer_weight_decay: float = _inherited("optimizer_weight_decay", 1e-4)

    num_inference_steps: int = setting(
        10, "The number of Euler steps, each one pass of the denoiser.", at_least=1, at_most=MAX_LAYERS
    )
    time_sampling_beta_alpha: float = setting(
        1.0,
        "Training draws the time, where 1 is noise and 0 the actions, from Beta(alpha, beta). With both at 1 it is "
        "uniform. A larger alpha trains more on noisy chunks, as pi0 does with Beta(1.5, 1).",
        at_least=0.01,
        at_most=100,
    )
    time_sampling_beta_beta: float = setting(
        2.0,
        "That distribution's beta. A larger one trains more on nearly clean chunks. By default the actions' share of "
        "the mixture, 1 - t, is the square root of a uniform number.",
        at_least=0.01,
        at_most=100,
    )

    def draw_timesteps(self, generator: "np.random.Generator", batch_size: int) -> "np.ndarray":
        times = generator.beta(self.time_sampling_beta_alpha, self.time_sampling_beta_beta, size=batch_size)
        return times.astype("float32")

    def make(self) -> Any:
        return pkgutil.resolve_name("lerobot_like.policies.flow.policy:FlowPolicy")(self)
