"""Policies. They know nothing about ranks, files of data or simulators."""

from lerobot_like.policies.act.config import ACTConfig
from lerobot_like.policies.config import PolicyConfig
from lerobot_like.policies.diffusion.config import DiffusionConfig
from lerobot_like.policies.tdmpc.config import TDMPCConfig

__all__ = ["ACTConfig", "DiffusionConfig", "PolicyConfig", "TDMPCConfig"]
