"""An environment that fits the toy dataset, and misbehaves on one rank as it is told."""

import ctypes
import os
import time
from pathlib import Path

import gymnasium
import numpy as np

UNRULY = ["--env.type=gym", "--env.task=tests.unruly:Unruly-v0", "--eval.n_episodes=2", "--eval.n_videos=0"]


class Unruly(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (3,))
    action_space = gymnasium.spaces.Box(-1, 1, (2,))

    def __init__(self, fault=None, rank=0, step_s=0.0, mark=None, fault_after=0):
        self.is_chosen = int(os.environ.get("RANK", 0)) == rank
        self.fault, self.step_s, self.mark = fault, step_s, mark
        self.steps_before_fault = fault_after

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.normal(size=3).astype(np.float32)
        return self.state.copy(), {}

    def step(self, action):
        if self.is_chosen:
            self.misbehave()
        self.state[:2] += action / 10
        return self.state.copy(), -float(np.abs(self.state).sum()), False, False, {}

    def misbehave(self):
        if self.mark:
            Path(self.mark).touch()
        time.sleep(self.step_s)
        if self.steps_before_fault:
            self.steps_before_fault -= 1
            return
        if self.fault == "raise":
            raise ArithmeticError("the gears have jammed")
        if self.fault == "crash":
            ctypes.string_at(0)
        while self.fault == "spin":
            pass


gymnasium.register("Unruly-v0", Unruly, max_episode_steps=10)
