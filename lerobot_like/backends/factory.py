"""From a backend's name to its DeviceEnv and Updater. A new backend is added here."""

import torch
from torch import nn

from lerobot_like.backends import launch
from lerobot_like.backends.config import BackendConfig
from lerobot_like.backends.ddp import DdpEnv, DdpUpdater
from lerobot_like.backends.device_env import DeviceEnv, choose_device
from lerobot_like.backends.updater import Updater, UpdateRule


def open_devices(config: BackendConfig, device_name: str | None = None) -> DeviceEnv:
    """Join the launcher's world, if there is one. Use the result as a context manager."""
    world = launch.launched_world() or launch.World()
    backend = config.resolve(world.size)
    device = choose_device(device_name, world)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return DdpEnv(device, world, config.timeout_s) if backend == "ddp" else DeviceEnv(device)


def make_updater(model: nn.Module, devices: DeviceEnv, rule: UpdateRule) -> Updater:
    return {"single": Updater, "ddp": DdpUpdater}[devices.backend](model, devices, rule)
