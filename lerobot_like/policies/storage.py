"""A policy's `pretrained_model` folder: a JSON config and safetensors weights, and never a pickle."""

import os
from pathlib import Path

import torch

from lerobot_like.errors import InputError
from lerobot_like.features import Batch
from lerobot_like.files import write_json
from lerobot_like.policies.config import PASSING_FIELDS, PolicyConfig
from lerobot_like.policies.lerobot.weights import as_our_weights
from lerobot_like.policies.locate import (
    CONFIG_FILE,
    FORMAT_VERSION,
    WEIGHTS_FILE,
    check_weights,
    find_policy,
    is_lerobots,
    read_policy_settings,
)
from lerobot_like.policies.policy import Policy
from lerobot_like.policies.size import at_most_parameters
from lerobot_like.settings import build, to_dict
from lerobot_like.tensors import read_tensors, write_tensors

_FIX = "Drop the --policy.* flags that change the architecture."


def save_policy(folder: Path, config: PolicyConfig, weights: Batch) -> None:
    folder.mkdir(parents=True)
    settings = {key: value for key, value in to_dict(config).items() if key not in PASSING_FIELDS}
    write_json(folder / CONFIG_FILE, {"format_version": FORMAT_VERSION, **settings})
    write_tensors(folder / WEIGHTS_FILE, weights)


def load_policy(path: str | os.PathLike, device: str | torch.device = "cpu") -> Policy:
    """Our policy or LeRobot's, ready to act: a run, a checkpoint, a `pretrained_model` folder or a hub id."""
    folder = find_policy(path)
    config = build(PolicyConfig, read_policy_settings(folder), "policy.")  # type: ignore[type-abstract]
    return restore_policy(config, folder).to(device)


def restore_policy(config: PolicyConfig, folder: Path, needs_stats: bool = True) -> Policy:
    """The weights in `folder`, under a config that may differ from theirs in all but the tensors' shapes."""
    check_weights(folder)
    weights = read_tensors(folder / WEIGHTS_FILE)
    most = 2 * sum(tensor.numel() for tensor in weights.values()) + 10**7  # Any nearer misfit is named below.
    complaint = f"the weights in {folder} do not fit the policy's settings, which describe a far larger network. {_FIX}"
    # Loading must not disturb the caller's random numbers.
    with torch.random.fork_rng(devices=[]), at_most_parameters(most, complaint):
        policy = config.make()
    expected = policy.state_dict()
    if is_lerobots(folder):
        weights = as_our_weights(policy, weights, folder, needs_stats)
    if not needs_stats:  # New ones are coming, perhaps for other modes.
        weights = {name: tensor for name, tensor in weights.items() if not name.startswith("normalizer.")}
        weights |= {name: tensor for name, tensor in expected.items() if name.startswith("normalizer.")}
    for name in sorted(weights.keys() | expected.keys()):
        saved, wanted = (tuple(side[name].shape) if name in side else "absent" for side in (weights, expected))
        if saved != wanted:
            raise InputError(
                f"the weights in {folder} do not fit the policy's settings: {name} is {saved} there, but "
                f"should be {wanted}. {_FIX}"
            )
    policy.load_state_dict(weights)
    return policy.eval()
