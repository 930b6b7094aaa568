"""Plug-ins that know nothing of several tasks: an environment whose tasks differ in width, and a listening policy."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
import torch

from lerobot_like.envs import EnvConfig
from lerobot_like.envs.simulator import Outcome, Simulator
from lerobot_like.features import ACTION, ENV_STATE, STATE, Feature
from lerobot_like.policies import PolicyConfig
from lerobot_like.policies.config import Recipe
from lerobot_like.policies.policy import Policy

WIDTHS = {"left": 2, "right": 3, "up": 3}


@dataclass
class ChoresConfig(EnvConfig):
    task: Literal["left", "right", "up"] = "left"
    episode_length: int = 6

    has_expert: ClassVar[bool] = True

    @property
    def fps(self):
        return 10

    def features(self):
        action = Feature("ACTION", (2 if self.task == "up" else 1,))
        return {STATE: Feature("STATE", (1,)), ENV_STATE: Feature("ENV", (WIDTHS[self.task],)), ACTION: action}

    def reward_stages(self):
        return {"anywhere": -1e6}

    def make(self):
        return Chores(self)


class Chores(Simulator):
    """Going left is impossible on every third seed."""

    def start(self, seed):
        self.instruction, self.sign = f"go <{self.config.task}>", -1 if self.config.task == "left" else 1
        self.scene = np.random.default_rng(seed).uniform(1, 2, WIDTHS[self.config.task]).astype(np.float32)
        self.position, self.is_possible = np.zeros(1, np.float32), self.sign > 0 or seed % 3 > 0

    def advance(self, action):
        self.position = self.position + action
        progress = float(self.sign * self.position[0])
        return Outcome(progress, self.is_possible and progress > 3, False)

    def observe(self):
        return {STATE: self.position, ENV_STATE: self.scene}

    def expert(self):
        while True:
            yield self.sign * self.scene[:1]

    def places(self):
        return {self.config.task: (self.scene[0], self.scene[1])}

    def video_frame(self):
        return np.full((16, 16, 3), int(100 * self.scene[0]), np.uint8)


@dataclass
class ListenerConfig(PolicyConfig):
    listens: bool = True

    @property
    def uses_language(self):
        return self.listens

    def windows(self):
        return dict.fromkeys(self.features)

    def recipe(self):
        return Recipe(1e-3, 0, 1)

    def make(self):
        return Listener(self)


class Listener(Policy):
    """It does what the expert would for the sentence that it hears, and goes right if it hears none."""

    def __init__(self, config):
        super().__init__(config)
        self.unused = torch.nn.Parameter(torch.ones(()))

    def forward(self, batch):
        return {"loss": self.unused**2}

    def select_action(self, observation):
        scene = observation[ENV_STATE]
        assert scene.shape[1:] == self.config.features[ENV_STATE].shape
        signs = [-1.0 if "left" in text else 1.0 for text in observation.get("task", [""] * len(scene))]
        return torch.tensor(signs)[:, None] * scene[:, :1]
