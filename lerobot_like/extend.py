"""Everything that a plug-in needs to add a policy, an environment or a dataset format. `__all__` is public."""

from lerobot_like.datasets.formats.reader import Reader
from lerobot_like.datasets.io.store import open_store
from lerobot_like.envs.config import EnvConfig
from lerobot_like.envs.simulator import Outcome, Simulator
from lerobot_like.features import ACTION, ENV_STATE, REWARD, STATE, Feature, pad_key, valid_steps_key
from lerobot_like.policies.config import PolicyConfig, Recipe
from lerobot_like.policies.policy import Policy
from lerobot_like.utils.settings import setting

__all__ = [
    "ACTION",
    "ENV_STATE",
    "REWARD",
    "STATE",
    "EnvConfig",
    "Feature",
    "Outcome",
    "Policy",
    "PolicyConfig",
    "Reader",
    "Recipe",
    "Simulator",
    "open_store",
    "pad_key",
    "setting",
    "valid_steps_key",
]
