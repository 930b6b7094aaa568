"""Policies. They know nothing about ranks, datasets or simulators.

In shapes, B is the batch size, T a number of time steps, A the action's size and (C, H, W) an image.
"""

from lerobot_like.policies.act.config import ACTConfig
from lerobot_like.policies.config import PolicyConfig
from lerobot_like.policies.diffusion.config import DiffusionConfig
from lerobot_like.policies.flow.config import FlowConfig
from lerobot_like.policies.tdmpc.config import TDMPCConfig

__all__ = ["ACTConfig", "DiffusionConfig", "FlowConfig", "PolicyConfig", "TDMPCConfig"]
