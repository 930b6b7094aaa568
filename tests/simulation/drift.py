"""A cheap environment with an expert, for workers to import. Its episodes end at different steps."""

import os
import time
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from lerobot_like.envs import EnvConfig
from lerobot_like.envs.simulator import Outcome, Simulator, UnstableSimulation
from lerobot_like.features import ACTION, STATE, Feature

WIND = 0.1


@dataclass
class DriftConfig(EnvConfig):
    task: str = "Drift-v0"
    episode_length: int = 20
    step_s: float = 0.0

    has_expert: ClassVar[bool] = True

    @property
    def fps(self):
        return 10

    def features(self):
        return {STATE: Feature("STATE", (3,)), ACTION: Feature("ACTION", (2,))}

    def make(self):
        return Drift(self)


class Drift(Simulator):
    def start(self, seed):
        np.random.seed(seed)  # The global generator, as older environments use it.
        self.seed, self.n_steps, self.state = seed, 0, np.random.normal(size=3).astype(np.float32)

    def advance(self, action):
        time.sleep(self.config.step_s)
        self.n_steps += 1
        if self.seed == 4 and self.n_steps == 6:
            raise UnstableSimulation
        self.state[:2] += action / 10 + WIND * np.random.normal(size=2)
        has_ended = self.seed % 2 == 1 and self.n_steps == 2 + self.seed
        return Outcome(float(self.state.sum()), self.seed % 3 > 0, has_ended)

    def observe(self):
        return {STATE: self.state.copy()}

    def expert(self):
        while True:
            yield -self.state[:2]

    def places(self):
        return {"process": (os.getpid(), 0)}

    def video_frame(self):
        return np.full((16, 16, 3), int(100 * self.state[0]) % 256, np.uint8)
