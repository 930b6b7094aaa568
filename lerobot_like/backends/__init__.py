"""Devices and collectives (DeviceEnv) and the optimizer step (Updater), for any `nn.Module`. `__all__` is public."""

import importlib
from typing import TYPE_CHECKING, Any

from lerobot_like.backends.config import BackendConfig, OptimizerConfig

if TYPE_CHECKING:
    from lerobot_like.backends.device_env import DeviceEnv
    from lerobot_like.backends.factory import make_updater, open_devices
    from lerobot_like.backends.updater import Updater, UpdateRule

__all__ = ["BackendConfig", "DeviceEnv", "OptimizerConfig", "UpdateRule", "Updater", "make_updater", "open_devices"]


def __getattr__(name: str) -> Any:
    """Import the names that need torch on first use, so that `--help` stays fast."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = {"DeviceEnv": "device_env", "Updater": "updater", "UpdateRule": "updater"}.get(name, "factory")
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
