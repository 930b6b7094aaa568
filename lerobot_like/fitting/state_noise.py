"""Noise on the state is a share of each dimension's deviation in the training data, which the policy remembers."""

import math

from torch import Tensor

from lerobot_like.datasets.config import NOISE_FIELDS, DatasetConfig
from lerobot_like.errors import InputError
from lerobot_like.features import Batch
from lerobot_like.policies.policy import Policy
from lerobot_like.utils.console import log


def training_noise_std(config: DatasetConfig, policy: Policy) -> Batch:
    """Return the noise's standard deviations in raw units, for each of the policy's inputs that gets any."""
    return {
        key: share * deviation(policy, key, f"--dataset.{NOISE_FIELDS[key]}")
        for key, share in config.noise_shares.items()
        if key in policy.config.input_features
    }


def deviation(policy: Policy, key: str, flag: str) -> Tensor:
    """Return it on the CPU. A checkpoint of LeRobot's brings only the statistics that it normalizes with."""
    stats, mode = policy.normalizer.stats(key), policy.normalizer.modes[key]
    is_unset = bool((stats["std"].cpu() == 1).all() and (stats["mean"].cpu() == 0).all())
    if mode == "MEAN_STD" or not is_unset:
        return stats["std"].cpu()
    if mode == "IDENTITY":
        raise InputError(f"the policy has no statistics of {key} for {flag} to be a share of. Drop it.")
    log.warning(f"the policy has only the range of {key}, so {flag} takes it as uniform in that range.")
    return policy.normalizer.offset_and_scale(key)[1].cpu() / math.sqrt(3)
