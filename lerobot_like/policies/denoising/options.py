"""Options of Diffusion and flow matching that let a small network learn more in less time. All are off by default."""

from dataclasses import dataclass

from lerobot_like.errors import InputError
from lerobot_like.features import ENV_STATE, STATE
from lerobot_like.policies.config import MAX_LAYERS
from lerobot_like.policies.relative.config import RelativeActionsConfig
from lerobot_like.utils.settings import sparse_setting

ACTING_OPTIONS = ("fourier_bands", "use_point_offsets", "camera_history", "noise_scale", "action_stride")
LOSS_OPTIONS = ("loss_decay", "n_noise_draws")
STEP_SCALE = "step_scale"  # Among the action's statistics, (horizon, A): each step's size, as a share of the chunk's.

_MAX_BANDS = 16  # Finer waves would mostly encode float32's rounding.


@dataclass
class DenoisingOptions(RelativeActionsConfig):
    fourier_bands: int = sparse_setting(
        0, "Also read the normalized states as sines and cosines, at this many octaves.", at_least=0, at_most=_MAX_BANDS
    )
    use_point_offsets: bool = sparse_setting(
        False, f"{ENV_STATE} lists points in the space of {STATE}. Also read each one's offset from the state."
    )
    camera_history: bool = sparse_setting(
        True, "Read the cameras at all of n_obs_steps. If false, only the states have a history, which is faster."
    )
    normalize_each_step: bool = sparse_setting(
        False, "Scale each step of a relative chunk by its own size, so that the small, near ones are learned as well."
    )
    loss_decay: float = sparse_setting(
        1.0, "In the loss, each future action weighs this much of the one before it.", above=0, at_most=1
    )
    n_noise_draws: int = sparse_setting(
        1, "Denoise each training sample this many times, but encode it once.", at_least=1, at_most=MAX_LAYERS
    )
    noise_scale: float = sparse_setting(
        1.0, "Scale the noise that inference starts from. Below 1, chunks are more typical.", at_least=0, at_most=10
    )
    action_stride: int = sparse_setting(
        1,
        "Keep every Nth predicted action, to move N times as fast as the demonstrations. For position targets only.",
        at_least=1,
        at_most=MAX_LAYERS,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.normalize_each_step and not self.use_relative_actions:
            raise InputError(
                "--policy.normalize_each_step needs --policy.use_relative_actions=true, since absolute actions are "
                "equally large at every step. Set both, or neither."
            )
        if not self.input_features:  # They are not known yet.
            return
        state, points = self._width(STATE), self._width(ENV_STATE)
        if self.fourier_bands and not state + points:
            raise InputError(
                f"--policy.fourier_bands needs {STATE} or {ENV_STATE}, but the policy reads neither. Set it to 0."
            )
        if self.use_point_offsets and not (state and points and points % state == 0):
            raise InputError(
                f"--policy.use_point_offsets needs {ENV_STATE} to list points as wide as {STATE}, but the policy "
                f"reads {points} and {state} numbers of them. Set it to false, or pick them with --dataset.columns."
            )

    @property
    def n_state_features(self) -> int:
        """The number of features that are computed from the states at one observation step."""
        n_offsets = self._width(ENV_STATE) if self.use_point_offsets else 0
        return n_offsets + 2 * self.fourier_bands * (self._width(STATE) + self._width(ENV_STATE) + n_offsets)

    def _width(self, key: str) -> int:
        return self.input_features[key].shape[0] if key in self.input_features else 0
