"""One process's simulators, and how a worker comes to make the same ones. Imports no torch."""

import dataclasses
import hashlib
import itertools
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator

from lerobot_like.envs import EnvConfig, opengl
from lerobot_like.envs.simulator import Outcome, Simulator, UnstableSimulation
from lerobot_like.utils import heartbeat

_FINGERPRINT_STEPS = 3


class Simulators:
    """Makes simulators as they are needed, and reuses them. A pickled copy has none yet.

    A task is an index into `env.each_task()`. Tasks are run in turn, so only the latest one's simulators are kept.
    """

    def __init__(self, env: EnvConfig) -> None:
        self.env, self.tasks = env, env.each_task()
        self.first_make_s = 0.0  # With the imports that it needed.
        self._free: list[tuple[int, Simulator]] = []

    def take(self, task: int = 0) -> Simulator:
        for index in reversed(range(len(self._free))):
            if self._free[index][0] == task:
                return self._free.pop(index)[1]
        self.close()
        started = time.perf_counter()
        with warnings.catch_warnings(action="ignore") if self.first_make_s else nullcontext():  # They would repeat.
            simulator = self.tasks[task].make()
        self.first_make_s = self.first_make_s or time.perf_counter() - started
        return simulator

    def give_back(self, simulator: Simulator, task: int = 0) -> None:
        self._free.append((task, simulator))

    @contextmanager
    def borrowed(self, task: int = 0) -> Iterator[Simulator]:
        simulator = self.take(task)
        try:
            yield simulator
        finally:
            self.give_back(simulator, task)

    def reserve(self, count: int, task: int = 0) -> None:
        """Make sure that `count` simulators are free."""
        for simulator in [self.take(task) for _ in range(count)]:
            self.give_back(simulator, task)

    def fingerprint(self, seed: int, uses_expert: bool = False) -> str:
        """Return a hash of an episode's first steps, by which a worker shows that it simulates the same thing."""
        digest = hashlib.sha256()
        with self.borrowed() as simulator, suppress(UnstableSimulation):
            simulator.start(seed)
            space: Any = simulator.action_space
            neutral = np.zeros(space.shape).clip(space.low, space.high).astype(np.float32)
            actions = simulator.expert() if uses_expert else itertools.repeat(neutral)
            for action in itertools.islice(actions, min(_FINGERPRINT_STEPS, self.tasks[0].time_limit)):
                for values in action, *simulator.observe().values():
                    digest.update(np.asarray(values).tobytes())
                outcome = advance(simulator, action)
                digest.update(repr(outcome).encode())
                if outcome.terminated or outcome.truncated:
                    break
        return digest.hexdigest()

    def close(self) -> None:
        while self._free:
            self._free.pop()[1].close()

    def __getstate__(self) -> tuple[dict[str, Any], opengl.OpenGL | None, list[EnvSpec]]:
        return vars(self) | {"_free": []}, opengl.found(), _gymnasium_specs(self.env.task_names())

    def __setstate__(self, state: tuple[dict[str, Any], opengl.OpenGL | None, list[EnvSpec]]) -> None:
        attributes, found, specs = state
        vars(self).update(attributes)
        opengl.adopt(found)
        gymnasium.registry.update({spec.id: spec for spec in specs})


def advance(simulator: Simulator, action: np.ndarray) -> Outcome:
    """Take one step, in which the watchdog does not count a busy core as progress."""
    with heartbeat.activity("stepping the simulator", heartbeat.Liveness.BEATS):
        return simulator.advance(action)


def _gymnasium_specs(tasks: list[str]) -> list[EnvSpec]:
    """Return the tasks' entries in Gymnasium's registry. They may be from the user's script, which no worker runs."""
    specs = []
    for spec in gymnasium.registry.values():
        if spec.id in tasks or spec.id.rpartition("-v")[0] in tasks:
            if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
                creator: Any = load_env_creator(spec.entry_point)
                spec = dataclasses.replace(spec, entry_point=creator)
            specs.append(spec)
    return specs
