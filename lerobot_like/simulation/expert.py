"""One attempt of a scripted expert, in a rank or in a worker. Imports no torch."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

import numpy as np

from lerobot_like.datasets.tools.episode import Episode, EpisodeBuilder
from lerobot_like.envs.simulator import Simulator, UnstableSimulation
from lerobot_like.features import ACTION, DONE, REWARD, SUCCESS
from lerobot_like.simulation.simulators import Simulators, advance
from lerobot_like.utils import seeding


class Expert:
    """The job of a recording's workers."""

    def __init__(
        self, simulators: Simulators, first_seed: int, action_noise: float = 0.0, max_steps: int | None = None
    ) -> None:
        self.simulators = simulators
        self._first_seed, self._action_noise, self._max_steps = first_seed, action_noise, max_steps

    def attempt(self, task: int, seed: int, on_step: Callable[[float], None] = lambda share: None) -> Episode | None:
        """Run the expert without rendering, and replay a success with the cameras on. A failure then costs little.

        `on_step` is told the share of the attempt's steps that are done.
        """
        with self.simulators.borrowed(task) as simulator, suppress(UnstableSimulation):
            simulator.start(seed)
            time_limit = min(simulator.config.time_limit, self._max_steps or simulator.config.time_limit)
            actions: Iterable[np.ndarray] = itertools.islice(simulator.expert(), time_limit)
            if simulator.observing_is_free:
                episode = self._record(simulator, seed, actions, lambda step: on_step(step / time_limit))
                return episode if episode and episode.columns[SUCCESS].any() else None
            taken, succeeded = [], False
            for action, executed in self._disturbed(actions, seed):
                taken.append(action)
                succeeded |= bool(advance(simulator, executed).success)
                on_step(len(taken) / time_limit / 2)
            if succeeded:
                simulator.start(seed)
                return self._record(simulator, seed, taken, lambda step: on_step((1 + step / len(taken)) / 2))
        return None

    def _record(
        self, simulator: Simulator, seed: int, actions: Iterable[np.ndarray], on_step: Callable[[int], None]
    ) -> Episode | None:
        instructions: list[str] = []
        builder = EpisodeBuilder(instructions, simulator.config.fps)
        for action, executed in self._disturbed(actions, seed):
            instructions.append(simulator.instruction)
            observation, outcome = simulator.observe(), advance(simulator, executed)
            results = {REWARD: np.array(outcome.reward, np.float32), SUCCESS: np.array(outcome.success)}
            builder.add({**observation, ACTION: action, **results})
            on_step(len(instructions))
        is_last = np.arange(len(instructions)) == len(instructions) - 1
        return builder.finish({DONE: is_last}) if instructions else None

    def _disturbed(self, actions: Iterable[np.ndarray], seed: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each action as it is saved, and as it is executed. Noise shows how to recover (Laskey et al., 2017)."""
        generator = seeding.generator(seed, seeding.Stream.EXPLORATION)
        for action in actions:
            if self._action_noise:
                yield action, action + self._action_noise * generator.standard_normal(action.shape, np.float32)
            else:
                yield action, action

    def fingerprint(self) -> str:
        return self.simulators.fingerprint(self._first_seed, uses_expert=True)

    def close(self) -> None:
        self.simulators.close()
