"""Policies. They know nothing about ranks, files of data or simulators."""

from lerobot_like.policies.act.config import ACTConfig
from lerobot_like.policies.config import PolicyConfig

__all__ = ["ACTConfig", "PolicyConfig"]
