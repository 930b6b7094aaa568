"""From a backend's name to its DeviceEnv and Updater. A new backend is added here."""

import dataclasses
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from lerobot_like.backends.config import BackendConfig
from lerobot_like.backends.ddp import DdpEnv, DdpUpdater
from lerobot_like.backends.device_env import DeviceEnv, choose_device
from lerobot_like.backends.local_sgd import LocalSgdUpdater
from lerobot_like.backends.process_group import GroupEnv
from lerobot_like.backends.updater import Tensors, Updater, UpdateRule
from lerobot_like.backends.xla import XlaUpdater, open_xla
from lerobot_like.backends.zero import Zero3Updater, ZeroEnv, ZeroUpdater
from lerobot_like.runtime import launcher, srun
from lerobot_like.runtime.stop import StopRequest
from lerobot_like.runtime.watchdog import Watchdog
from lerobot_like.utils import cuda, process_state

_ENVS = {"single": DeviceEnv, "ddp": DdpEnv, "fsdp": GroupEnv, "deepspeed": ZeroEnv, "local_sgd": GroupEnv}
_UPDATERS = {
    "single": Updater,
    "ddp": DdpUpdater,
    "deepspeed": ZeroUpdater,
    "xla": XlaUpdater,
    "local_sgd": LocalSgdUpdater,
}


def open_devices(config: BackendConfig | None = None, device: str | None = None) -> DeviceEnv:
    """Join the launcher's world, if there is one. Closing the result undoes what that sets in the process."""
    with ExitStack() as stack:
        with process_state.undone_by(stack):
            devices = _open_devices(config, device)
        devices.cleanup.push(stack.pop_all())
    return devices


def _open_devices(config: BackendConfig | None, device: str | None) -> DeviceEnv:
    """Join the launcher's world, if there is one. Use the result as a context manager."""
    srun.join_tasks()
    config, world = config or BackendConfig(), launcher.launched_world() or launcher.World()
    backend: Any = config.resolve(world.size)
    config = dataclasses.replace(config, type=backend)
    if backend == "xla":
        return open_xla(config, device)
    chosen = choose_device(device, world)
    if chosen.type == "cuda":
        torch.cuda.set_device(chosen)
        cuda.protect_forks()
    return _ENVS[backend](chosen, world, config)


@contextmanager
def watched_devices(config: BackendConfig, device: str | None, stop: StopRequest) -> Iterator[DeviceEnv]:
    """Open the devices under a watchdog, which ends the process if its heartbeat stalls."""
    with Watchdog(config.timeout_s, stop) as watchdog, open_devices(config, device) as devices:
        devices.hand_timeout_to(watchdog)
        srun.check_same_command(devices.gather)
        yield devices
        devices.barrier()
        watchdog.stop()  # From here on a silent rank is one that has finished.


def make_updater(model: nn.Module, devices: DeviceEnv, rule: UpdateRule, state: Tensors | None = None) -> Updater:
    """Return the Updater of `devices`' backend. With a `state`, it resumes from there."""
    with process_state.undone_by(devices.cleanup):
        if devices.backend == "fsdp":
            from lerobot_like.backends.fsdp import FsdpUpdater  # Its imports take a second.

            return FsdpUpdater(model, devices, rule, state)
        is_zero3 = devices.backend == "deepspeed" and devices.config.zero_stage == 3
        return (Zero3Updater if is_zero3 else _UPDATERS[devices.backend])(model, devices, rule, state)
