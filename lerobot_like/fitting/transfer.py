"""Fine-tuning a saved policy whose inputs, actions or language change: every tensor that still fits is kept."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F

from lerobot_like.errors import InputError
from lerobot_like.features import Batch, Feature
from lerobot_like.policies import PolicyConfig
from lerobot_like.policies.language.config import LanguagePolicyConfig
from lerobot_like.policies.locate import read_policy_settings
from lerobot_like.policies.policy import Policy
from lerobot_like.policies.storage import as_state_dict, read_weights
from lerobot_like.utils import console
from lerobot_like.utils.console import log
from lerobot_like.utils.settings import build
from lerobot_like.utils.text import plural

_CONDITIONING = "task_conditioning."


def saved_config(policy: PolicyConfig) -> PolicyConfig:
    """Return the config of the policy that `policy` is fine-tuned from, without this run's flags."""
    assert policy.path is not None
    with console.muted():  # Whatever there is to say of it was said when the flags were read.
        return build(PolicyConfig, read_policy_settings(policy.path), "policy.")  # type: ignore[type-abstract]


def refitted(policy: PolicyConfig, offered: Mapping[str, Feature]) -> PolicyConfig:
    """Return a new run's policy with the features of a new robot, if it reads language and has inherited its own."""
    if not (policy.path and policy.uses_language):
        return policy
    saved = saved_config(policy)
    changes: dict[str, Any] = {}
    for name in "input_features", "output_features":
        if (inherited := getattr(policy, name)) == getattr(saved, name):
            changes[name] = {key: offered[key] for key in inherited} if inherited.keys() <= offered.keys() else {}
    refit = dataclasses.replace(policy, **changes).fitted_to(offered, "the data")
    for key in saved.features | refit.features:
        before, now = (each[key].size_text if key in each else "absent" for each in (saved.features, refit.features))
        if before != now:
            log.warning(f"{key} was {before} in the saved policy, and is now {now}.")
    return refit


def is_needed(config: PolicyConfig) -> bool:
    """Whether the saved policy had other features or another encoder. Otherwise all of its tensors have to fit."""
    saved = saved_config(config)
    return saved.features != config.features or _digest(saved) != _digest(config)


def load_what_fits(policy: Policy, keeps_stats: bool) -> None:
    """Load into a new policy the tensors from its `path` that have the same name and shape, and list the others."""
    folder, initial = policy.config.path, policy.state_dict()
    assert folder is not None
    before, now = saved_config(policy.config), policy.config
    saved = as_state_dict(policy, read_weights(folder), folder, keeps_stats)
    if _digest(before) != _digest(now):  # Another encoder's dimensions mean other things.
        saved = {name: tensor for name, tensor in saved.items() if not name.startswith(_CONDITIONING)}
    widened: Batch = {}
    if policy.task_conditioning and not before.uses_language:
        has_same_inputs = before.input_features == now.input_features
        widened = _widened(saved, initial, policy.task_conditioning.projection.out_features) if has_same_inputs else {}
        if not widened:
            torch.nn.init.zeros_(policy.task_conditioning.projection.weight)
            torch.nn.init.zeros_(policy.task_conditioning.projection.bias)
    kept = {name: tensor for name, tensor in saved.items() if name in initial and tensor.shape == initial[name].shape}
    fresh = [name for name in initial if name not in kept and name not in widened]
    if stats := next((name for name in fresh if name.startswith("normalizer.")), None):
        raise InputError(f"the policy in {folder} has no {stats} that fits this data. Drop --keep_stats.")
    if kept.keys().isdisjoint(dict(policy.named_parameters())):
        raise InputError(f"none of the weights in {folder} fit the policy's settings. Drop --policy.path.")
    if any(".backbone." in name for name in fresh):
        policy.load_pretrained_parts()
    policy.load_state_dict(kept | widened, strict=False)

    n_kept = sum(not name.startswith("normalizer.") for name in kept)
    log.info(f"fine-tuning keeps {plural(n_kept, 'tensor')} of {folder}")
    dropped = [name for name in saved if name not in initial and not name.startswith("normalizer.")]
    for names, fate in (widened, "widened with zeros"), (fresh, "started afresh"), (dropped, "left out"):
        if names:
            log.info(f"  {fate}: {', '.join(names)}")


def _widened(saved: Batch, initial: Batch, n_features: int) -> Batch:
    """Return the matrices that now read the task's features, last. With zeros for those, they compute as before."""
    return {
        name: F.pad(tensor, (0, n_features))
        for name, tensor in saved.items()
        if name in initial and tensor.ndim == 2 and initial[name].shape == (len(tensor), tensor.shape[1] + n_features)
    }


def _digest(config: PolicyConfig) -> str | None:
    return config.language.digest if isinstance(config, LanguagePolicyConfig) and config.language else None
