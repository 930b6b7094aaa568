import pkgutil
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from lerobot_like.errors import InputError
from lerobot_like.features import ACTION, REWARD, STATE, TERMINAL, Arrays, FeatureType, Windows, camera_keys
from lerobot_like.policies.config import (
    MAX_LAYERS,
    MAX_UNITS,
    NORMALIZATION_HELP,
    Normalization,
    PolicyConfig,
    Recipe,
)
from lerobot_like.utils.settings import setting, sparse_setting

if TYPE_CHECKING:
    import numpy as np

Q_PAIRS = "noise.q_pairs"  # (B, 2, 2): a pair of Q heads for the value target, and a pair for the advantage.
SHIFTS = "noise.shift"  # (B, horizon + 1, cameras, 2): pixels down and right.
PRIOR_NOISE = "noise.prior"  # (B, horizon, A): standard normal, for the actions that the max-entropy prior samples.
# LeRobot has none of these. They are saved only if they are set.
_BIN_FIELDS = ("num_bins", "vmin", "vmax", "bin_smoothing")
TDMPC2_FIELDS = ("mlp_activation", "simnorm_dim", *_BIN_FIELDS, "use_max_entropy_prior", "entropy_coeff")
ANGLE_FIELDS = ("angle_dims", "find_angle_dims")

_NORMALIZATION: dict[FeatureType, Normalization] = {
    "VISUAL": "IDENTITY",
    "STATE": "IDENTITY",
    "ENV": "IDENTITY",
    "ACTION": "MIN_MAX",
}


@PolicyConfig.register_subclass("tdmpc")
@dataclass
class TDMPCConfig(PolicyConfig):
    """The defaults are LeRobot's, which follow FOWM."""

    normalization_mapping: dict[FeatureType, Normalization] = setting(_NORMALIZATION, NORMALIZATION_HELP)
    n_obs_steps: int = setting(1, "Observation steps. TD-MPC reads only the current one.", at_least=1, at_most=1)
    horizon: int = setting(
        5, "The length of a latent rollout, in training and planning.", at_least=1, at_most=MAX_UNITS
    )
    n_action_steps: int = setting(1, "The number of actions executed from each plan.", at_least=1, at_most=MAX_UNITS)
    n_action_repeats: int = setting(2, "The number of times each action is executed.", at_least=1, at_most=MAX_UNITS)

    image_encoder_hidden_dim: int = setting(32, "The image encoder's channels.", at_least=1, at_most=MAX_UNITS)
    state_encoder_hidden_dim: int = setting(256, "The state encoder's hidden size.", at_least=1, at_most=MAX_UNITS)
    latent_dim: int = setting(50, "The size of the latent state.", at_least=1, at_most=MAX_UNITS)
    mlp_dim: int = setting(512, "The hidden size of the dynamics model and the heads.", at_least=1, at_most=MAX_UNITS)
    q_ensemble_size: int = setting(5, "The number of Q heads.", at_least=1, at_most=MAX_LAYERS)
    discount: float = setting(0.9, "The discount factor, gamma.", at_least=0, at_most=1)

    use_mpc: bool = setting(True, "Plan with MPPI. Otherwise the policy head chooses the action.")
    cem_iterations: int = setting(6, "The number of MPPI iterations.", at_least=1, at_most=MAX_LAYERS)
    n_gaussian_samples: int = setting(
        512, "Trajectories sampled from the Gaussian in each iteration.", at_least=1, at_most=MAX_UNITS
    )
    n_pi_samples: int = setting(51, "Trajectories sampled from the policy head.", at_least=0, at_most=MAX_UNITS)
    n_elites: int = setting(50, "The Gaussian is refitted to this many of the best.", at_least=1, at_most=MAX_UNITS)
    elite_weighting_temperature: float = setting(0.5, "Higher values weight the best elites more.", at_least=0)
    gaussian_mean_momentum: float = setting(0.1, "The momentum of the Gaussian's mean.", at_least=0, at_most=1)
    max_std: float = setting(2.0, "The Gaussian's initial and largest standard deviation.", at_least=0)
    min_std: float = setting(0.05, "Its smallest standard deviation, and the policy head's noise.", at_least=0)
    uncertainty_regularizer_coeff: float = setting(
        1.0, "The weight of the uncertainty penalty, the Q heads' standard deviation, in planning.", at_least=0
    )

    max_random_shift_ratio: float = setting(
        0.0476, "Training shifts images at random, by up to this fraction of their size.", at_least=0
    )
    consistency_coeff: float = setting(20.0, "The weight of the latent consistency loss.", at_least=0)
    reward_coeff: float = setting(0.5, "The weight of the reward loss.", at_least=0)
    value_coeff: float = setting(0.1, "The weight of the Q and V losses.", at_least=0)
    pi_coeff: float = setting(0.5, "The weight of the policy head's loss.", at_least=0)
    expectile_weight: float = setting(0.9, "V is regressed to this expectile of Q.", above=0, below=1)
    advantage_scaling: float = setting(3.0, "The inverse temperature of advantage-weighted regression.", at_least=0)
    temporal_decay_coeff: float = setting(0.5, "Step t's loss is weighted by this to the t.", at_least=0, at_most=1)
    target_model_momentum: float = setting(0.995, "The target network's EMA decay.", at_least=0, at_most=1)
    optimizer_lr: float = setting(3e-4, "The learning rate.", above=0)

    mlp_activation: Literal["mish", "silu"] = sparse_setting("mish", "The MLPs' activation. silu is faster on a CPU.")
    simnorm_dim: int | None = sparse_setting(
        None, "TD-MPC2: the latent is softmaxes over groups of this size, not a sigmoid.", at_least=2, at_most=MAX_UNITS
    )
    num_bins: int | None = sparse_setting(
        None, "TD-MPC2: learn rewards and Q by two-hot regression over this many bins.", at_least=2, at_most=MAX_UNITS
    )
    vmin: float = sparse_setting(
        -10.0, "The first bin, as a symlog. Lower values are clipped to it.", at_least=-20, at_most=20
    )
    vmax: float = sparse_setting(10.0, "The last bin, as a symlog: 10 stands for 22,025.", at_least=-20, at_most=20)
    bin_smoothing: float | None = sparse_setting(
        None, "HL-Gauss: each target is a Gaussian with this deviation, in bins.", at_least=0.5, at_most=10
    )
    use_max_entropy_prior: bool = sparse_setting(
        False, "TD-MPC2, for online training: a Gaussian policy head maximizes Q and entropy, and there is no V."
    )
    entropy_coeff: float = sparse_setting(3e-4, "The weight of that head's entropy, against Q's symlog.", at_least=0)
    angle_dims: list[int] | None = sparse_setting(
        None, "The state's dimensions that are angles in radians. The encoder reads their sines and cosines instead."
    )
    find_angle_dims: bool = sparse_setting(False, "Unless it is set, take angle_dims from the environment.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.normalization_mapping["ACTION"] != "MIN_MAX":
            raise InputError("TD-MPC plans between -1 and 1. Keep ACTION: MIN_MAX in --policy.normalization_mapping.")
        can_follow_plan = self.use_mpc and self.n_action_repeats == 1 and self.n_action_steps <= self.horizon
        if self.n_action_steps > 1 and not can_follow_plan:
            raise InputError(
                f"--policy.n_action_steps={self.n_action_steps} executes several steps of a plan. It needs "
                "--policy.n_action_repeats=1, --policy.use_mpc=true and a --policy.horizon at least as long."
            )
        n_samples = self.n_gaussian_samples + self.n_pi_samples
        if self.use_mpc and self.n_elites > n_samples:
            raise InputError(
                f"--policy.n_elites={self.n_elites} is more than the number of sampled trajectories, {n_samples}. "
                "Lower it."
            )
        if self.min_std > self.max_std:
            raise InputError(f"--policy.min_std={self.min_std} is above --policy.max_std={self.max_std}. Lower it.")
        if self.simnorm_dim and self.latent_dim % self.simnorm_dim:
            raise InputError(
                f"--policy.simnorm_dim={self.simnorm_dim} does not divide --policy.latent_dim={self.latent_dim} into "
                f"groups. Use --policy.latent_dim={self.latent_dim + -self.latent_dim % self.simnorm_dim}."
            )
        if self.vmin >= self.vmax:
            raise InputError(f"--policy.vmin={self.vmin} is not below --policy.vmax={self.vmax}. Lower it.")
        if self.bin_smoothing and not self.num_bins:
            raise InputError(
                "--policy.bin_smoothing needs bins. Set --policy.num_bins, or --policy.bin_smoothing=null."
            )
        if self.angle_dims and self.input_features:
            size = self.input_features[STATE].shape[0] if STATE in self.input_features else 0
            if len(set(self.angle_dims) & set(range(size))) < len(self.angle_dims):
                raise InputError(
                    f"--policy.angle_dims={self.angle_dims} must list different dimensions of {STATE}, counted from "
                    f"0, and the policy reads {size}. Correct it."
                )

    def steps_per_plan(self) -> int:
        return self.n_action_steps

    def windows(self) -> Windows:
        transitions = dict.fromkeys((ACTION, REWARD, TERMINAL), range(self.horizon))
        return dict.fromkeys(self.input_features, range(self.horizon + 1)) | transitions

    def draw_noise(self, generator: "np.random.Generator", batch_size: int) -> Arrays:
        pairs = generator.integers(self.q_ensemble_size, size=(1, 2, 2))  # Drawn once for the whole batch.
        noise: Arrays = {Q_PAIRS: pairs.repeat(batch_size, axis=0)}
        sizes = [self.input_features[key].shape[1:] for key in camera_keys(self.input_features)]
        if sizes and self.max_random_shift_ratio:
            max_shifts = [[round(self.max_random_shift_ratio * side) for side in size] for size in sizes]
            spans = [[2 * pixels for pixels in camera] for camera in max_shifts]
            shape = batch_size, self.horizon + 1, len(sizes), 2
            noise[SHIFTS] = generator.integers(spans, size=shape, endpoint=True) - max_shifts
        if self.use_max_entropy_prior:
            action_dim = self.features[ACTION].shape[0]
            noise[PRIOR_NOISE] = generator.standard_normal((batch_size, self.horizon, action_dim), "float32")
        return noise

    def recipe(self) -> Recipe:
        return Recipe(self.optimizer_lr, weight_decay=0.0, grad_clip_norm=10.0)

    def make(self) -> Any:
        return pkgutil.resolve_name("lerobot_like.policies.tdmpc.policy:TDMPCPolicy")(self)
