"""From a backend's name to its DeviceEnv and Updater. A new backend is added here."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from lerobot_like.backends import launch
from lerobot_like.backends.config import BackendConfig
from lerobot_like.backends.ddp import DdpEnv, DdpUpdater
from lerobot_like.backends.device_env import DeviceEnv, choose_device
from lerobot_like.backends.local_sgd import LocalSgdUpdater
from lerobot_like.backends.process_group import GroupEnv
from lerobot_like.backends.updater import Tensors, Updater, UpdateRule
from lerobot_like.backends.watchdog import Watchdog
from lerobot_like.backends.xla import XlaUpdater, open_xla
from lerobot_like.backends.zero import Zero3Updater, ZeroEnv, ZeroUpdater

_ENVS = {"single": DeviceEnv, "ddp": DdpEnv, "fsdp": GroupEnv, "deepspeed": ZeroEnv, "local_sgd": GroupEnv}
_UPDATERS = {
    "single": Updater,
    "ddp": DdpUpdater,
    "deepspeed": ZeroUpdater,
    "xla": XlaUpdater,
    "local_sgd": LocalSgdUpdater,
}


def open_devices(config: BackendConfig | None = None, device: str | None = None) -> DeviceEnv:
    """Join the launcher's world, if there is one. Use the result as a context manager."""
    config, world = config or BackendConfig(), launch.launched_world() or launch.World()
    backend: Any = config.resolve(world.size)
    config = dataclasses.replace(config, type=backend)
    if backend == "xla":
        return open_xla(config, device)
    chosen = choose_device(device, world)
    if chosen.type == "cuda":
        torch.cuda.set_device(chosen)
    return _ENVS[backend](chosen, world, config)


@contextmanager
def watched_devices(config: BackendConfig, device: str | None) -> Iterator[DeviceEnv]:
    """For the commands, whose work gives signs of life. A stall ends the process."""
    with Watchdog(config.timeout_s) as watchdog, open_devices(config, device) as devices:
        devices.hand_time_out_to(watchdog)
        yield devices
        devices.barrier()
        watchdog.stop()  # From here on a silent rank is one that has finished.


def make_updater(model: nn.Module, devices: DeviceEnv, rule: UpdateRule, state: Tensors | None = None) -> Updater:
    """The Updater of `devices`' backend. With a `state`, it goes on from there."""
    if devices.backend == "fsdp":
        from lerobot_like.backends.fsdp import FsdpUpdater  # Its imports take a second.

        return FsdpUpdater(model, devices, rule, state)
    is_zero3 = devices.backend == "deepspeed" and devices.config.zero_stage == 3
    return (Zero3Updater if is_zero3 else _UPDATERS[devices.backend])(model, devices, rule, state)
