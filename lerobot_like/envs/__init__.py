"""Simulators and their scripted experts. They know nothing about policies."""

from typing import TYPE_CHECKING, Any

from lerobot_like.envs.aloha.config import AlohaConfig
from lerobot_like.envs.config import EnvConfig
from lerobot_like.envs.gym.config import GymConfig
from lerobot_like.envs.pusht.config import PushTConfig
from lerobot_like.settings import build

if TYPE_CHECKING:
    from lerobot_like.envs.simulator import Simulator

__all__ = ["AlohaConfig", "EnvConfig", "GymConfig", "PushTConfig", "make_env"]


def make_env(type: str, **settings: Any) -> "Simulator":
    """A Gymnasium environment. The arguments are the `--env.*` flags."""
    config = build(EnvConfig, {"type": type, **settings}, "env.")  # type: ignore[type-abstract]
    config.check_machine()
    return config.make()
