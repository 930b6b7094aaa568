"""Running a policy on one batch of episodes, to score it or to learn from them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from lerobot_like import pulse, seeding
from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.envs.simulator import Outcome, Simulator, UnstableSimulation
from lerobot_like.features import ACTION, REWARD, TERMINAL, Arrays, Batch, renamed
from lerobot_like.pictures import resize_levels
from lerobot_like.policies import PolicyConfig
from lerobot_like.policies.policy import Policy
from lerobot_like.video import VideoEncoder

_VIDEO_FPS = 25  # At most. Videos play in real time, and faster simulators skip frames.


class CutShort(Exception):
    """The run has been asked to stop, and has to save before it is killed."""


@dataclass
class EpisodeResult:
    seed: int
    success: bool = False
    max_reward: float = 0.0
    sum_reward: float = 0.0
    length: int = 0  # Steps until the simulator ended the episode.
    held: bool | None = None  # Whether the goal is met at the time limit, where the simulator can tell.
    unstable: bool = False  # The physics diverged, as it does on absurd actions.
    has_goal: bool = False  # Whether the simulator says what success is.
    start: dict[str, list[float]] = field(default_factory=dict)  # The simulator's `places` at the first step.
    video: bytes | None = None


class _Episode:
    def __init__(self, simulator: Simulator, seed: int, filmed: bool = False) -> None:
        simulator.start(seed)
        self.result = EpisodeResult(seed, held=False if simulator.can_hold_goal else None)
        self.result.start = {name: [float(each) for each in place] for name, place in simulator.places().items()}
        self.is_running = True
        self._simulator, self._has_ended = simulator, False
        self._observation: Arrays | None = None
        self._stride = max(1, simulator.config.fps // _VIDEO_FPS)
        self._encoder = VideoEncoder.for_watching(simulator.config.fps // self._stride) if filmed else None

    def observe(self) -> Arrays:
        """An episode that has ended keeps its place in the batch, with its last observation."""
        if self._observation is None:
            self._observation = self._simulator.observe()
        return self._observation

    def advance(self, step: int, action: np.ndarray) -> Outcome | None:
        result = self.result
        if self._encoder and step % self._stride == 0:
            self._encoder.add(self._simulator.video_frame())
        try:
            with pulse.doing("stepping the simulator", pulse.Life.BEATS):
                outcome = self._simulator.advance(action)
        except UnstableSimulation:
            result.unstable, result.held, self.is_running = True, result.held and False, False
            self._observation = {key: np.zeros(box.shape, box.dtype) for key, box in self._boxes.items()}
            return None
        self._observation, outcome = None, outcome._replace(reward=float(outcome.reward))
        if not self._has_ended:
            result.max_reward = max(result.max_reward, outcome.reward) if result.length else outcome.reward
            result.sum_reward += outcome.reward
            result.success |= bool(outcome.success)
            result.has_goal |= outcome.success is not None
            result.length += 1
            self._has_ended = outcome.terminated or outcome.truncated
        if self._simulator.can_hold_goal:
            result.held = bool(outcome.success)
        else:
            self.is_running = not self._has_ended
        return outcome

    def finish(self) -> EpisodeResult:
        self.result.video = self._encoder.finish() if self._encoder else None
        return self.result

    @property
    def _boxes(self) -> Any:
        return self._simulator.observation_space


class _KeptEpisode(_Episode):
    """Notes every step, under the policy's keys and at its picture sizes."""

    def __init__(self, simulator: Simulator, seed: int, policy: PolicyConfig) -> None:
        super().__init__(simulator, seed)
        self.generator = seeding.generator(seed, seeding.Stream.EXPLORATION)
        self._policy = policy
        self._rows = [self._new_row()]

    def advance(self, step: int, action: np.ndarray) -> Outcome | None:
        outcome = super().advance(step, action)
        if outcome is not None:
            is_terminal = outcome.terminated and self._simulator.ending_is_terminal
            self._rows[-1] |= {ACTION: action, REWARD: np.float32(outcome.reward), TERMINAL: np.bool_(is_terminal)}
            self._rows.append(self._new_row())
        return outcome

    def columns(self) -> Arrays:
        return {key: np.stack([row[key] for row in self._rows]) for key in self._rows[0]}

    def _new_row(self) -> dict[str, Any]:
        seen = renamed(self.observe(), self._policy.rename_map)
        row = {
            key: resize_levels(seen[key], feature.shape[1:]) if feature.type == "VISUAL" else seen[key]
            for key, feature in self._policy.input_features.items()
        }
        no_action = np.zeros(self._policy.features[ACTION].shape, np.float32)
        return row | {ACTION: no_action, REWARD: np.float32(0), TERMINAL: np.False_}


def roll_out(
    policy: Policy, devices: DeviceEnv, simulators: list[Simulator], seeds: range, filmed: range, n_steps: int
) -> list[EpisodeResult]:
    episodes = [_Episode(simulator, seed, seed in filmed) for simulator, seed in zip(simulators, seeds, strict=False)]
    policy.reset(seeds)
    for step in range(n_steps):
        if pulse.stop_signal and not devices.is_in_lockstep:
            raise CutShort
        if not _advance(episodes, step, _choose(policy, devices, episodes)):
            break
    return [episode.finish() for episode in episodes]


def play(
    policy: Policy | None,
    devices: DeviceEnv,
    config: PolicyConfig,
    simulators: list[Simulator],
    seeds: Sequence[int],
    noise: float,
) -> list[Arrays]:
    """Episodes for a replay buffer. With no policy, actions are uniform. `noise` is in normalised units."""
    episodes = [_KeptEpisode(simulator, seed, config) for simulator, seed in zip(simulators, seeds, strict=False)]
    box: Any = simulators[0].action_space
    if policy:
        policy.reset(seeds)
        deviation = noise * policy.normalizer.centre_and_spread(ACTION)[1].cpu().numpy()
    for step in range(simulators[0].config.time_limit):
        if policy:
            actions = _choose(policy, devices, episodes) + [
                episode.generator.normal(0, deviation) for episode in episodes
            ]
        else:
            actions = np.stack([episode.generator.uniform(box.low, box.high) for episode in episodes])
        if not _advance(episodes, step, actions.clip(box.low, box.high).astype(np.float32)):
            break
    return [episode.columns() for episode in episodes]


def _choose(policy: Policy, devices: DeviceEnv, episodes: Sequence[_Episode]) -> np.ndarray:
    observation = _as_batch([episode.observe() for episode in episodes]) if policy.needs_observation else {}
    return devices.to_host([policy.select_action(observation)])[0].numpy()


def _advance(episodes: Sequence[_Episode], step: int, actions: np.ndarray) -> bool:
    """Whether any episode goes on."""
    for episode, action in zip(episodes, actions, strict=True):
        if episode.is_running:
            episode.advance(step, action)
    return any(episode.is_running for episode in episodes)


def _as_batch(observations: list[Arrays]) -> Batch:
    batch = {key: torch.from_numpy(np.stack([each[key] for each in observations])) for key in observations[0]}
    return {key: values.movedim(-1, 1) if values.ndim == 4 else values for key, values in batch.items()}
