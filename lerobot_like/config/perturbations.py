"""Where each perturbation makes sense, in evaluation and in training. Imports no torch."""

from lerobot_like.config.train import EvalConfig
from lerobot_like.datasets.config import NOISE_FIELDS, DatasetConfig
from lerobot_like.datasets.mirror import check_mirror
from lerobot_like.envs import EnvConfig
from lerobot_like.errors import InputError
from lerobot_like.features import camera_keys
from lerobot_like.policies import PolicyConfig
from lerobot_like.utils.console import log
from lerobot_like.utils.text import plural


def check_perturbations(config: EvalConfig, policy: PolicyConfig, env: EnvConfig, has_ladder: bool = False) -> None:
    for name in config.perturbed_fields:
        if has_ladder:
            raise InputError(f"--ladder tries each perturbation alone, so it takes no --eval.{name}. Drop one of them.")
        if reason := why_not(name, config, policy, env):
            raise InputError(f"--eval.{name}={getattr(config, name)} does not apply: {reason}. Drop it.")
    if not (delay := config.inference_delay):
        if not config.real_time_chunking:
            log.warning("--eval.real_time_chunking is unused without --eval.inference_delay.")
    elif (period := steps_between_chunks(policy, delay)) != policy.steps_per_plan():
        reason = "each takes that long" if period > policy.steps_per_plan() else "the last one would run out"
        log.info(f"a chunk is computed every {plural(period, 'step')}, not {policy.steps_per_plan()}, since {reason}")


def steps_between_chunks(policy: PolicyConfig, delay: int) -> int:
    """Return `n_action_steps`, or as near as a computer gets that predicts one chunk at a time, each `delay` late."""
    length = policy.chunk_length()
    assert length is not None
    return min(max(policy.steps_per_plan(), delay), length - delay)


def why_not(name: str, config: EvalConfig, policy: PolicyConfig, env: EnvConfig) -> str | None:
    """Return why the perturbation `name` would show nothing about this policy, or None if it would."""
    inputs, cameras = policy.input_features, camera_keys(policy.input_features)
    if name in ("image_shift", "brightness") and not cameras:
        return f"the policy reads no camera, only {', '.join(inputs)}"
    if name == "state_noise" and len(cameras) == len(inputs):
        return f"the policy reads no state, only {', '.join(inputs)}"
    if name.endswith("_delay") and config.action_delay + config.inference_delay >= (n_steps := config.max_steps(env)):
        return f"no action would arrive within an episode's {plural(n_steps, 'step')}"
    return _why_not_late(policy, config.inference_delay) if name == "inference_delay" else None


def _why_not_late(policy: PolicyConfig, delay: int) -> str | None:
    if (length := policy.chunk_length()) is None:
        return "only ACT, Diffusion and flow predict chunks that can arrive late. --eval.action_delay suits any policy"
    if getattr(policy, "temporal_ensemble_coeff", None) is not None:
        return (
            "temporal ensembling needs a new chunk at every step. It would apply with "
            "--policy.temporal_ensemble_coeff=null"
        )
    if 2 * delay > length:
        return (
            f"chunks of {plural(length, 'action')} cover a delay of at most {length // 2}, since each must last "
            "through its own delay and the next one's"
        )
    return None


def check_augmentation(config: DatasetConfig, policy: PolicyConfig) -> None:
    """What would go unused is only warned of, so that a preset still runs with other inputs."""
    check_mirror(config.mirror, policy.features)
    inputs, transforms = policy.input_features, config.image_transforms
    for key in config.noise_shares:
        if key not in inputs:
            log.warning(f"--dataset.{NOISE_FIELDS[key]} is unused: the policy reads only {', '.join(inputs)}.")
    if not transforms.shift:
        return
    flag = f"--dataset.image_transforms.shift={transforms.shift}"
    if not transforms.enable:
        log.warning(f"{flag} is unused without --dataset.image_transforms.enable=true.")
    elif not camera_keys(inputs):
        log.warning(f"{flag} is unused: the policy reads no camera, only {', '.join(inputs)}.")
    for key in camera_keys(inputs):
        if transforms.enable and transforms.shift >= min(inputs[key].shape[1:]):
            raise InputError(
                f"{flag} could move all of {key} out of view, as it is {inputs[key].size_text} pixels. Lower it."
            )
