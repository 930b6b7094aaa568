from dataclasses import dataclass
from typing import TYPE_CHECKING

from lerobot_like.errors import InputError
from lerobot_like.features import ACTION, REWARD, TERMINAL, Arrays, FeatureType, Windows, camera_keys
from lerobot_like.policies.config import (
    MOST_LAYERS,
    MOST_UNITS,
    NORMALIZATION_HELP,
    Normalization,
    PolicyConfig,
    Recipe,
)
from lerobot_like.settings import setting

if TYPE_CHECKING:
    import numpy as np

    from lerobot_like.policies.policy import Policy

Q_PAIRS = "noise.q_pairs"  # (batch, 2, 2): two heads for the value's target, and two for the advantage.
SHIFTS = "noise.shift"  # (batch, moment, camera, down and right)

_MODES: dict[FeatureType, Normalization] = {
    "VISUAL": "IDENTITY",
    "STATE": "IDENTITY",
    "ENV": "IDENTITY",
    "ACTION": "MIN_MAX",
}


@PolicyConfig.register_subclass("tdmpc")
@dataclass
class TDMPCConfig(PolicyConfig):
    """The defaults are LeRobot's, which follow FOWM."""

    normalization_mapping: dict[FeatureType, Normalization] = setting(_MODES, NORMALIZATION_HELP)
    n_obs_steps: int = setting(1, "TD-MPC sees one moment only.", at_least=1, at_most=1)
    horizon: int = setting(5, "Steps that the model is unrolled, to learn and to plan.", at_least=1, at_most=MOST_UNITS)
    n_action_steps: int = setting(1, "How many steps of a plan are taken.", at_least=1, at_most=MOST_UNITS)
    n_action_repeats: int = setting(2, "How often a plan's first action is taken.", at_least=1, at_most=MOST_UNITS)

    image_encoder_hidden_dim: int = setting(32, "Channels of a camera's encoder.", at_least=1, at_most=MOST_UNITS)
    state_encoder_hidden_dim: int = setting(256, "The width of a vector's encoder.", at_least=1, at_most=MOST_UNITS)
    latent_dim: int = setting(50, "The latent state's size.", at_least=1, at_most=MOST_UNITS)
    mlp_dim: int = setting(512, "The width of the dynamics and of every head.", at_least=1, at_most=MOST_UNITS)
    q_ensemble_size: int = setting(5, "Q heads.", at_least=1, at_most=MOST_LAYERS)
    discount: float = setting(0.9, "Of future rewards.", at_least=0, at_most=1)

    use_mpc: bool = setting(True, "Plan with MPPI. Otherwise the policy head acts alone.")
    cem_iterations: int = setting(6, "Rounds of refining a plan.", at_least=1, at_most=MOST_LAYERS)
    n_gaussian_samples: int = setting(
        512, "Candidate plans drawn around the mean, in each round.", at_least=1, at_most=MOST_UNITS
    )
    n_pi_samples: int = setting(51, "Candidates from the policy head.", at_least=0, at_most=MOST_UNITS)
    n_elites: int = setting(50, "The best candidates, which move the mean.", at_least=1, at_most=MOST_UNITS)
    elite_weighting_temperature: float = setting(0.5, "How much the better elites are favoured.", at_least=0)
    gaussian_mean_momentum: float = setting(0.1, "The share of the old mean that stays.", at_least=0, at_most=1)
    max_std: float = setting(2.0, "The candidates' first and largest spread.", at_least=0)
    min_std: float = setting(0.05, "Their smallest, and the policy head's noise.", at_least=0)
    uncertainty_regularizer_coeff: float = setting(1.0, "A plan's cost where the Q heads disagree.", at_least=0)

    max_random_shift_ratio: float = setting(0.0476, "Training shifts pictures by up to this share.", at_least=0)
    consistency_coeff: float = setting(20.0, "The weight of the latent's prediction.", at_least=0)
    reward_coeff: float = setting(0.5, "The weight of the reward's.", at_least=0)
    value_coeff: float = setting(0.1, "The weight of Q's and V's.", at_least=0)
    pi_coeff: float = setting(0.5, "The weight of the policy head's.", at_least=0)
    expectile_weight: float = setting(0.9, "V learns this expectile of Q.", above=0, below=1)
    advantage_scaling: float = setting(3.0, "How much the policy head prefers better actions.", at_least=0)
    temporal_decay_coeff: float = setting(0.5, "Each later step's weight in the loss.", at_least=0, at_most=1)
    target_model_momentum: float = setting(0.995, "What the target network keeps at a step.", at_least=0, at_most=1)
    optimizer_lr: float = setting(3e-4, "The learning rate.", above=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.normalization_mapping["ACTION"] != "MIN_MAX":
            raise InputError("TD-MPC plans between -1 and 1. Keep ACTION: MIN_MAX in --policy.normalization_mapping.")
        if self.n_action_steps > 1 and (
            self.n_action_repeats > 1 or not self.use_mpc or self.n_action_steps > self.horizon
        ):
            raise InputError(
                f"--policy.n_action_steps={self.n_action_steps} takes several steps of a plan. It needs "
                "--policy.n_action_repeats=1, --policy.use_mpc=true and a --policy.horizon at least as long."
            )
        if self.use_mpc and self.n_elites > (candidates := self.n_gaussian_samples + self.n_pi_samples):
            raise InputError(f"--policy.n_elites={self.n_elites} is more than the {candidates} candidates. Lower it.")
        if self.min_std > self.max_std:
            raise InputError(f"--policy.min_std={self.min_std} is above --policy.max_std={self.max_std}. Lower it.")

    def steps_per_plan(self) -> int:
        return self.n_action_steps

    def windows(self) -> Windows:
        transitions = dict.fromkeys((ACTION, REWARD, TERMINAL), range(self.horizon))
        return dict.fromkeys(self.input_features, range(self.horizon + 1)) | transitions

    def draw_noise(self, generator: "np.random.Generator", batch_size: int) -> Arrays:
        pairs = generator.integers(self.q_ensemble_size, size=(1, 2, 2))  # The step's, so the same in every row.
        noise = {Q_PAIRS: pairs.repeat(batch_size, axis=0)}
        sizes = [self.input_features[key].shape[1:] for key in camera_keys(self.input_features)]
        if sizes and self.max_random_shift_ratio:
            reach = [[round(self.max_random_shift_ratio * side) for side in size] for size in sizes]
            spans = [[2 * pixels for pixels in camera] for camera in reach]
            shape = batch_size, self.horizon + 1, len(sizes), 2
            noise[SHIFTS] = generator.integers(spans, size=shape, endpoint=True) - reach
        return noise

    def recipe(self) -> Recipe:
        return Recipe(self.optimizer_lr, weight_decay=0.0, grad_clip_norm=10.0)

    def make(self) -> "Policy":
        from lerobot_like.policies.tdmpc.policy import TDMPCPolicy

        return TDMPCPolicy(self)
