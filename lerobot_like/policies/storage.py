"""Saving and loading a `pretrained_model` folder: a JSON config and safetensors weights, never a pickle."""

import os
from pathlib import Path

import torch

from lerobot_like.errors import InputError
from lerobot_like.features import ACTION, Batch
from lerobot_like.policies.common.normalizer import is_negligible
from lerobot_like.policies.config import CONFIG_FILE, TRANSIENT_FIELDS, WEIGHTS_FILE, PolicyConfig
from lerobot_like.policies.lerobot.weights import convert_weights
from lerobot_like.policies.locate import (
    FORMAT_VERSION,
    check_weights,
    find_policy,
    is_lerobot_checkpoint,
    read_policy_settings,
)
from lerobot_like.policies.policy import Policy
from lerobot_like.policies.relative.policy import check_same_origins
from lerobot_like.policies.size import limit_parameters
from lerobot_like.utils import process_state
from lerobot_like.utils.console import log
from lerobot_like.utils.files import write_json
from lerobot_like.utils.settings import build, to_dict
from lerobot_like.utils.tensors import read_tensors, write_tensors

_FIX = "Drop the --policy.* flags that change the architecture."


def save_policy(folder: Path, config: PolicyConfig, weights: Batch) -> None:
    folder.mkdir(parents=True)
    settings = {key: value for key, value in to_dict(config).items() if key not in TRANSIENT_FIELDS}
    write_json(folder / CONFIG_FILE, {"format_version": FORMAT_VERSION, **settings})
    write_tensors(folder / WEIGHTS_FILE, weights)


@process_state.settings_restored()
def load_policy(path: str | os.PathLike, device: str | torch.device = "cpu") -> Policy:
    """Load our policy or LeRobot's, in eval mode, from a run, a checkpoint, a `pretrained_model` folder or a hub id."""
    folder = find_policy(path)
    config = build(PolicyConfig, read_policy_settings(folder), "policy.")  # type: ignore[type-abstract]
    return restore_policy(config, folder).to(device)


def restore_policy(config: PolicyConfig, folder: Path, needs_stats: bool = True) -> Policy:
    """Build `config` and load the weights in `folder`, whose own config may differ in all but the tensors' shapes."""
    weights = read_weights(folder)
    # The limit is generous, so that a smaller mismatch is reported below with the tensor's name.
    limit = 2 * sum(tensor.numel() for tensor in weights.values()) + 10**7
    message = f"the weights in {folder} do not fit the policy's settings, which describe a far larger network. {_FIX}"
    # Loading must not advance the caller's random number generator.
    with torch.random.fork_rng(devices=[]), limit_parameters(limit, message):
        policy = config.make()
    weights, expected = as_state_dict(policy, weights, folder, needs_stats), policy.state_dict()
    for name in sorted(weights.keys() | expected.keys()):
        if _shape(weights, name) != _shape(expected, name):
            raise InputError(
                f"the weights in {folder} do not fit the policy's settings: {name} is {_shape(weights, name)} there, "
                f"but should be {_shape(expected, name)}. {_FIX}"
            )
    policy.load_state_dict(weights)
    _warn_of_frozen_actions(policy, folder)
    return policy.eval()


def read_weights(folder: Path) -> Batch:
    check_weights(folder)
    return read_tensors(folder / WEIGHTS_FILE)


def as_state_dict(policy: Policy, weights: Batch, folder: Path, needs_stats: bool) -> Batch:
    """Return the `weights` of `folder` under the names that `policy` has for them. Their shapes are not checked."""
    expected = policy.state_dict()
    if is_lerobot_checkpoint(folder):
        weights = convert_weights(policy, weights, folder, needs_stats)
    if not needs_stats:  # The caller will set new statistics, perhaps for other modes.
        weights = {name: tensor for name, tensor in weights.items() if not name.startswith("normalizer.")}
        weights |= {name: tensor for name, tensor in expected.items() if name.startswith("normalizer.")}
    check_same_origins(weights, expected, folder)
    return weights


def _warn_of_frozen_actions(policy: Policy, folder: Path) -> None:
    """A run gives a rare action its full range, but one from before `trained_on` kept its equal quantiles."""
    normalizer = policy.normalizer
    if normalizer.modes.get(ACTION, "").startswith("QUANTILE") and policy.config.normalization_eps is None:
        low, high = (normalizer.stats(ACTION)[name] for name in ("min", "max"))
        is_frozen = normalizer.is_constant(ACTION) & ~is_negligible((high - low) / 2, (high + low) / 2)
        if is_frozen.any():
            log.warning(
                f"the policy in {folder} never moves action{is_frozen.nonzero().flatten().tolist()}, which changed so "
                "rarely that its quantiles are equal. It acts as it always has; a new run from it corrects that."
            )


def _shape(tensors: Batch, name: str) -> tuple[int, ...] | str:
    return tuple(tensors[name].shape) if name in tensors else "absent"
