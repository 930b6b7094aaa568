"""How strongly to perturb: the flags in the simulator's units, and the standard ladder."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lerobot_like.config.perturbations import why_not
from lerobot_like.config.train import EvalConfig
from lerobot_like.envs import EnvConfig
from lerobot_like.errors import InputError
from lerobot_like.evaluation.perturbations import Perturbations
from lerobot_like.features import Arrays
from lerobot_like.fitting.state_noise import deviation
from lerobot_like.policies.policy import Policy
from lerobot_like.utils.column_tensors import unbuild_inputs
from lerobot_like.utils.console import log

_LADDER = {
    "image_shift": (1, 3, 8),
    "brightness": (0.1, 0.25, 0.5),
    "state_noise": (0.03, 0.1, 0.3),
    "action_delay": (1, 3, 8),
}
_OBJECT_RANGES = (1.25, 1.5, 2.0)


class Rung(NamedTuple):
    flag: str
    unperturbed: float  # The flag's value in the plain evaluation.
    strength: float
    env: EnvConfig
    perturbations: Perturbations | None


def perturbations_of(config: EvalConfig, policy: Policy, env: EnvConfig) -> Perturbations | None:
    if not config.perturbed_fields:
        return None
    deviations = _deviations(policy, env) if config.state_noise else {}
    noise_std = {key: np.float32(config.state_noise) * std for key, std in deviations.items()}
    delays = config.action_delay, config.inference_delay, config.real_time_chunking
    return Perturbations(config.image_shift, config.brightness, noise_std, *delays)


def ladder(config: EvalConfig, policy: Policy, env: EnvConfig) -> Iterator[Rung]:
    """Yield each perturbation that applies, alone and at rising strengths."""
    for name, strengths in _LADDER.items():
        for strength in strengths:
            rung = dataclasses.replace(config, **{name: strength})  # type: ignore[arg-type]
            try:
                if reason := why_not(name, rung, policy.config, env):
                    raise InputError(reason)
                perturbations = perturbations_of(rung, policy, env)
            except InputError as error:
                which = "" if strength == strengths[0] else f" from {strength} up"
                log.info(f"the ladder leaves out --eval.{name}{which}: {error}")
                break
            yield Rung(f"eval.{name}", 0, strength, env, perturbations)
    if (own := vars(env.first_task()).get("object_range")) is not None:
        for scale in [scale for scale in _OBJECT_RANGES if scale > own]:
            yield Rung("env.object_range", own, scale, env.with_settings(object_range=scale), None)


def _deviations(policy: Policy, env: EnvConfig) -> Arrays:
    """Return the training data's standard deviations of the vectors that the policy reads, by the simulator's keys."""
    vectors = [key for key, feature in policy.config.input_features.items() if feature.type != "VISUAL"]
    own = {key: deviation(policy, key, "--eval.state_noise")[None] for key in vectors}
    # With --dataset.columns, a simulator may give a key itself, or the parts that it is built from.
    seen, rename_map = own | unbuild_inputs(own, policy.config.trained_on), policy.config.rename_map
    raw = {key: seen[name] for key in env.features() if (name := rename_map.get(key, key)) in seen}
    shapes = {key: feature.shape for key, feature in env.features().items() if key in raw}
    return {
        key: raw[key].numpy().reshape(shape) for key, shape in shapes.items() if raw[key].numel() == math.prod(shape)
    }
