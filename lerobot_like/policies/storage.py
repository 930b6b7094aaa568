"""A policy's `pretrained_model` folder: a JSON config and safetensors weights, and never a pickle."""

import os
from pathlib import Path

import safetensors
import safetensors.torch
import torch

from lerobot_like.errors import InputError, first_line
from lerobot_like.features import Batch
from lerobot_like.files import write_json
from lerobot_like.policies.config import PolicyConfig
from lerobot_like.policies.locate import CONFIG_FILE, FORMAT_VERSION, WEIGHTS_FILE, find_policy, read_policy_settings
from lerobot_like.policies.policy import Policy
from lerobot_like.settings import build, to_dict


def save_policy(folder: Path, config: PolicyConfig, weights: Batch) -> None:
    folder.mkdir(parents=True)
    settings = {key: value for key, value in to_dict(config).items() if key not in ("path", "device")}
    write_json(folder / CONFIG_FILE, {"format_version": FORMAT_VERSION, **settings})
    write_tensors(folder / WEIGHTS_FILE, weights)


def load_policy(path: str | os.PathLike, device: str | torch.device = "cpu") -> Policy:
    """A policy that is ready to act, from a run, a checkpoint or a `pretrained_model` folder."""
    folder = find_policy(path)
    config = build(PolicyConfig, read_policy_settings(folder), "policy.")  # type: ignore[type-abstract]
    return restore_policy(config, folder).to(device)


def restore_policy(config: PolicyConfig, folder: Path) -> Policy:
    """The weights in `folder`, under a config that may differ from theirs in all but the tensors' shapes."""
    with torch.random.fork_rng(devices=[]):  # Loading must not disturb the caller's random numbers.
        policy = config.make()
    weights, expected = read_tensors(folder / WEIGHTS_FILE), policy.state_dict()
    for name in sorted(weights.keys() | expected.keys()):
        saved, wanted = (tuple(side[name].shape) if name in side else "absent" for side in (weights, expected))
        if saved != wanted:
            raise InputError(
                f"the weights in {folder} do not fit the policy's settings: {name} is {saved} there, but "
                f"should be {wanted}. Drop the --policy.* flags that change the architecture."
            )
    policy.load_state_dict(weights)
    return policy.eval()


def write_tensors(path: Path, tensors: Batch) -> None:
    safetensors.torch.save_file(tensors, path)
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors would keep it from the rest of a team.


def read_tensors(path: Path) -> Batch:
    try:
        return safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot read {path}: {first_line(error)}. Restore it, or use another checkpoint.") from error
