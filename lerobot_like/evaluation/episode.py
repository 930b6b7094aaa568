"""The simulator's side of an episode, in a rank or in a worker. Imports no torch."""

import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from lerobot_like.envs.simulator import Outcome, Simulator, UnstableSimulation
from lerobot_like.evaluation.metrics import EpisodeKey, EpisodeResult, Trace
from lerobot_like.evaluation.perturbations import Perturbations, Perturber
from lerobot_like.features import Arrays
from lerobot_like.simulation.simulators import Simulators, advance
from lerobot_like.utils import seeding
from lerobot_like.utils.video import VideoEncoder

_MAX_VIDEO_FPS = 25  # Videos play in real time, and faster simulators skip frames.


class Episode:
    def __init__(
        self, simulator: Simulator, seed: int, records_video: bool = False, perturbations: Perturbations | None = None
    ) -> None:
        simulator.start(seed)
        self._perturber = Perturber(perturbations, seed, simulator) if perturbations else None
        self.result = EpisodeResult(seed, held=False if simulator.can_hold_goal else None)
        self.result.start = {name: [float(value) for value in place] for name, place in simulator.places().items()}
        self.is_running = True  # It may run on after it has ended, to see whether the goal stays met.
        self.simulator = simulator
        self._has_ended = False
        self._n_steps = 0
        self._observation: Arrays | None = None
        self._video_stride = max(1, simulator.config.fps // _MAX_VIDEO_FPS)
        self._encoder = VideoEncoder.for_watching(simulator.config.fps // self._video_stride) if records_video else None

    def observe(self) -> Arrays:
        """An episode that has ended keeps its place in the batch, with its last observation."""
        if self._observation is None:
            self._observation = self.simulator.observe()
            if self._perturber:
                self._observation = self._perturber.observed(self._observation, self._n_steps)
        return self._observation

    def advance(self, action: np.ndarray) -> Outcome | None:
        """Return None if the physics has diverged, or if the action is not finite. No simulator gets such a one."""
        if self._encoder and self._n_steps % self._video_stride == 0:
            self._encoder.add(self.simulator.video_frame())
        self._n_steps += 1
        action = self._perturber.delayed(action) if self._perturber else action
        try:
            if not np.isfinite(action).all():
                raise UnstableSimulation
            outcome = advance(self.simulator, action)
        except UnstableSimulation:
            self._abandon()
            return None
        self._observation = None
        outcome = outcome._replace(reward=float(outcome.reward))
        if not self._has_ended:
            self._add_to_result(outcome)
            self._has_ended = outcome.terminated or outcome.truncated
        if self.simulator.can_hold_goal:
            self.result.held = bool(outcome.success)
        else:
            self.is_running = not self._has_ended
        return outcome

    def finish(self) -> EpisodeResult:
        self.result.video = self._encoder.finish() if self._encoder else None
        return self.result

    def _add_to_result(self, outcome: Outcome) -> None:
        result = self.result
        result.max_reward = max(result.max_reward, outcome.reward) if result.length else outcome.reward
        result.sum_reward += outcome.reward
        result.success |= bool(outcome.success)
        result.has_goal |= outcome.success is not None
        result.length += 1

    def _abandon(self) -> None:
        self.is_running = False
        self.result.unstable = True
        if self.simulator.can_hold_goal:
            self.result.held = False
        spaces: Any = self.simulator.observation_space
        self._observation = {key: np.zeros(space.shape, space.dtype) for key, space in spaces.items()}


class Sighting(NamedTuple):
    """What a policy's rank learns of an episode after each call."""

    is_running: bool
    observation: Arrays | None  # If it was asked for.
    instruction: str


class Episodes:
    """The episodes that one process is running. It is the job of workers that only simulate.

    `first_batch` is a sample of the work. `check_stop` is called before each step, and may raise to end it.
    """

    def __init__(
        self, simulators: Simulators, first_batch: Sequence[int], check_stop: Callable[[], None] | None = None
    ) -> None:
        self.simulators, self.first_batch = simulators, first_batch
        self._check_stop = check_stop
        self._running: dict[EpisodeKey, tuple[Episode, _GlobalGenerators]] = {}

    def start(
        self,
        key: EpisodeKey,
        records_video: bool,
        observes: bool,
        perturbations: Perturbations | None = None,
        keeps_trace: bool = False,
    ) -> Sighting:
        simulator, generators = self.simulators.take(key.task), _GlobalGenerators()
        with generators.seeded(key.seed):
            episode = Episode(simulator, key.seed, records_video, perturbations)
            episode.result.task = key.task
            episode.result.trace = Trace(perturbations, observes) if keeps_trace else None
            self._running[key] = episode, generators
            return _sighting(episode, observes)

    def advance(self, key: EpisodeKey, actions: np.ndarray, observes: bool) -> Sighting:
        """Take a step for each of `actions`, or fewer if the episode ends."""
        episode, generators = self._running[key]
        if trace := episode.result.trace:
            trace.moves.append((actions.copy(), observes))  # A simulator may clip them in place.
        with generators.resumed():
            for action in actions:
                if self._check_stop:
                    self._check_stop()
                if episode.is_running:
                    episode.advance(action)
            return _sighting(episode, observes)

    def finish(self, key: EpisodeKey) -> EpisodeResult:
        episode, _ = self._running.pop(key)
        self.simulators.give_back(episode.simulator, key.task)
        return episode.finish()

    def drop_all(self) -> None:
        while self._running:
            key, (episode, _) = self._running.popitem()
            self.simulators.give_back(episode.simulator, key.task)

    def fingerprint(self) -> str:
        self.simulators.reserve(len(self.first_batch))
        return self.simulators.fingerprint(self.first_batch[0])

    def close(self) -> None:
        self.simulators.close()


def _sighting(episode: Episode, observes: bool) -> Sighting:
    observation = episode.observe() if observes else None
    if observation and (trace := episode.result.trace):
        arrays = map(np.asarray, observation.values())
        trace.last_state = b"".join(values.tobytes() for values in arrays if values.ndim < 3)
    return Sighting(episode.is_running, observation, episode.simulator.instruction)


class _GlobalGenerators:
    """One episode's states of NumPy's and Python's global generators, if its simulator uses those when it starts.

    Sharing them would make its result depend on which other episodes run in the same process.
    """

    def __init__(self) -> None:
        self._kept: tuple[Any, Any] | None = None

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        outer, own_seed = self._states(), seeding.derived_seed(seed, seeding.Stream.SIMULATOR)
        np.random.seed(own_seed % 2**32)
        random.seed(own_seed)
        unused = pickle.dumps(self._states())
        yield
        if pickle.dumps(self._states()) != unused:
            self._kept = self._states()
        self._restore(outer)

    @contextmanager
    def resumed(self) -> Iterator[None]:
        if self._kept:
            self._restore(self._kept)
        yield
        if self._kept:
            self._kept = self._states()

    @staticmethod
    def _states() -> tuple[Any, Any]:
        return np.random.get_state(), random.getstate()

    @staticmethod
    def _restore(states: tuple[Any, Any]) -> None:
        np.random.set_state(states[0])
        random.setstate(states[1])
