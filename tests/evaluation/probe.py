"""A cheap environment that fits the toy dataset. It fails on every third seed, and its videos show its state."""

from dataclasses import dataclass
from typing import ClassVar

import gymnasium
import numpy as np

from lerobot_like.envs import EnvConfig
from lerobot_like.envs.simulator import Outcome, Simulator
from lerobot_like.features import ACTION, STATE, Feature

CAMERA = "observation.images.front"
PROBE = ["--env.type=gym", "--env.task=tests.evaluation.probe:Probe-v0", "--eval.n_episodes=6"]


@dataclass
class ProbeConfig(EnvConfig):
    task: str = "Probe-v0"
    episode_length: int = 12
    follows_seed: bool = True

    received: ClassVar[dict] = {}  # The actions of each seed's latest episode in this process.

    @property
    def fps(self):
        return 10

    def features(self):
        return {CAMERA: Feature("VISUAL", (3, 16, 24)), STATE: Feature("STATE", (3,)), ACTION: Feature("ACTION", (2,))}

    def reward_stages(self):
        return {"near": -1e6, "there": 1e6}

    def make(self):
        return Probe(self)


class Probe(Simulator):
    def start(self, seed):
        self.seed, self.generator = seed, np.random.default_rng(seed if self.config.follows_seed else None)
        self.state = self.generator.normal(size=3).astype(np.float32)
        self.image = self.generator.integers(200, size=(16, 24, 3), dtype=np.uint8)
        self.config.received[seed] = []

    def advance(self, action):
        self.config.received[self.seed].append(action.copy())
        self.state[:2] += action / 10 + self.generator.normal(size=2) / 10
        action[:] = 0  # As a simulator that clips in place does.
        return Outcome(float(self.state.sum()), self.seed % 3 != 2, False)

    def observe(self):
        self.generator.random()  # As a simulator with noisy sensors does.
        return {CAMERA: self.image, STATE: self.state}

    def video_frame(self):
        return np.full((16, 16, 3), int(1000 * self.state[0]) % 256, np.uint8)


class GymProbe(gymnasium.Env):
    metadata: ClassVar[dict] = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, render_mode=None):
        self.render_mode, self.probe = render_mode, ProbeConfig().make()
        spaces = self.probe.observation_space
        self.observation_space = gymnasium.spaces.Dict(front=spaces[CAMERA], state=spaces[STATE])
        self.action_space = gymnasium.spaces.Box(-100, 100, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.probe.start(seed or 0)
        return self._observe(), {}

    def step(self, action):
        outcome = self.probe.advance(action)
        return self._observe(), outcome.reward, False, False, {"is_success": outcome.success}

    def render(self):
        return self.probe.video_frame()

    def _observe(self):
        return {"front": self.probe.image.copy(), "state": self.probe.state.copy()}


gymnasium.register("Probe-v0", GymProbe, max_episode_steps=6)
