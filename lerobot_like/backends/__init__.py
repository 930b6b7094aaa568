"""Where a process runs (DeviceEnv) and how it steps (Updater), for any `nn.Module`. `__all__` is public."""

import importlib
from typing import TYPE_CHECKING, Any

from lerobot_like.backends.config import BackendConfig, OptimizerConfig

if TYPE_CHECKING:
    from lerobot_like.backends.device_env import DeviceEnv
    from lerobot_like.backends.factory import make_updater, open_devices
    from lerobot_like.backends.updater import Updater, UpdateRule

__all__ = ["BackendConfig", "DeviceEnv", "OptimizerConfig", "UpdateRule", "Updater", "make_updater", "open_devices"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # On first use, so that `--help` does not wait for torch.
    home = {"DeviceEnv": "device_env", "Updater": "updater", "UpdateRule": "updater"}.get(name, "factory")
    return getattr(importlib.import_module(f"{__name__}.{home}"), name)
