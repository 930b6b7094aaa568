"""Meta-World's environments and scripted policies, made to start each episode from its seed alone."""

import copy
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from lerobot_like.envs import opengl

with opengl.selected_for_imports():
    import mujoco
    from metaworld.env_dict import ALL_V3_ENVIRONMENTS
    from metaworld.policies import ENV_POLICY_MAP

__all__ = ["EXPERTS", "Task", "mujoco"]

EXPERTS: Mapping[str, Any] = ENV_POLICY_MAP  # Each task's class.

_CAMERA_POSITION = 0.75, 0.075, 0.7  # Nearer to the table than Meta-World has it, and where LeRobot puts it.
CAMERA = "corner2"


@functools.lru_cache(maxsize=2)
def _compiled(path: str) -> Any:
    return mujoco.MjModel.from_xml_path(path)


@functools.cache
def _sharing_its_model(name: str) -> Any:
    """Compiling a scene takes several times as long as copying it. An episode moves its fixtures, so each needs one."""

    def initialize_simulation(self: Any) -> tuple[Any, Any]:
        model = copy.copy(_compiled(self.fullpath))
        model.camera(CAMERA).pos = _CAMERA_POSITION
        return model, mujoco.MjData(model)

    upstream = ALL_V3_ENVIRONMENTS[name]
    return type(upstream.__name__, (upstream,), {"_initialize_simulation": initialize_simulation})


class Task:
    """One of Meta-World's environments, with its goal in the observation as in the MT benchmarks.

    Those offer 50 goals for each task. Here each seed draws its own, from the same distribution.
    """

    def __init__(self, name: str, time_limit: int) -> None:
        self.env = env = _sharing_its_model(name)()
        env.max_path_length = time_limit
        env.seeded_rand_vec, env._set_task_called, env._partially_observable = True, True, False
        del env.sawyer_observation_space  # It was cached with a hidden goal, and observations are clipped to it.
        self._fixtures = env.model.body_pos.copy(), env.model.site_pos.copy()

    def start(self, seed: int) -> np.ndarray:
        """Return the first observation that the benchmark would give for this seed's goal."""
        env = self.env
        env.model.body_pos[:], env.model.site_pos[:] = self._fixtures
        mujoco.mj_resetData(env.model, env.data)
        mujoco.mj_forward(env.model, env.data)
        # Like its own `reset`, build the scene twice: the second time, it reads where the first put the fixtures.
        env.np_random, env._freeze_rand_vec = np.random.default_rng(seed), False
        env._reset_hand = functools.partial(env._reset_hand, steps=0)  # Half of the cost, and only needed once.
        env.reset_model()
        del env._reset_hand
        env._freeze_rand_vec, env.curr_path_length = True, 0
        mujoco.mj_resetData(env.model, env.data)
        observation = env.reset_model()
        env._prev_obs = observation[:18].copy()
        observation[18:36] = env._prev_obs
        return observation

    @property
    def has_diverged(self) -> bool:
        """MuJoCo then restarts the simulation, and Meta-World does not notice."""
        return bool(self.env.data.warning[mujoco.mjtWarning.mjWARN_BADQACC].number)
