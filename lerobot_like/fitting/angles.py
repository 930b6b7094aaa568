"""Telling a policy which of the state's dimensions are angles that can turn without limit."""

import dataclasses

from lerobot_like.envs import EnvConfig
from lerobot_like.errors import InputError
from lerobot_like.features import STATE
from lerobot_like.policies import PolicyConfig, TDMPCConfig
from lerobot_like.utils.columns import is_unchanged
from lerobot_like.utils.console import log


def with_angle_dims(policy: PolicyConfig, env: EnvConfig | None) -> PolicyConfig:
    """Return the policy's config with the environment's angles, if it asks for them and has none yet."""
    if not isinstance(policy, TDMPCConfig) or not policy.find_angle_dims or policy.angle_dims is not None:
        return policy
    data = policy.trained_on
    is_built = data and STATE in data.parts and not is_unchanged(STATE, data.parts[STATE], data.recorded)
    if env is None or is_built or STATE not in policy.input_features or policy.raw_key(STATE) != STATE:
        raise InputError(
            f"--policy.find_angle_dims needs a policy that reads an environment's {STATE} as it is. List the angles "
            "yourself, as in --policy.angle_dims=[0], or [] for none."
        )
    dims = sorted(set.intersection(*(set(each.first_task().angle_dims()) for each in env.each_task())))
    if dims:
        log.info(f"{STATE}{dims} can turn without limit, so the policy reads its sine and cosine")
    return dataclasses.replace(policy, angle_dims=dims)
