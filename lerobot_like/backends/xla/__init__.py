"""torch_xla's SPMD mode, for TPUs: one program for all devices, which the compiler partitions by sharding annotations.

One process drives all of its host's devices. Operations are only traced until `torch_xla.sync()` runs them, and each
new graph is compiled, so no code in this package may branch on a tensor's value or on the step number.
"""

from lerobot_like.backends.xla.device_env import open_xla
from lerobot_like.backends.xla.updater import XlaUpdater

__all__ = ["XlaUpdater", "open_xla"]
