"""Simulators and their scripted experts. They do not depend on policies."""

from typing import TYPE_CHECKING, Any

from lerobot_like.envs.aloha.config import AlohaConfig
from lerobot_like.envs.config import EnvConfig
from lerobot_like.envs.dm_control.config import DMControlConfig
from lerobot_like.envs.gym.config import GymConfig
from lerobot_like.envs.metaworld.config import MetaworldConfig
from lerobot_like.envs.pusht.config import PushTConfig
from lerobot_like.utils import process_state
from lerobot_like.utils.settings import build

if TYPE_CHECKING:
    from lerobot_like.envs.simulator import Simulator

__all__ = ["AlohaConfig", "DMControlConfig", "EnvConfig", "GymConfig", "MetaworldConfig", "PushTConfig", "make_env"]


@process_state.settings_restored()
def make_env(type: str, **settings: Any) -> "Simulator":
    """Return a Gymnasium environment. The arguments are the `--env.*` flags."""
    config = build(EnvConfig, {"type": type, **settings}, "env.")  # type: ignore[type-abstract]
    config.check_machine()
    return config.make()
