"""Running a policy on one batch of episodes."""

from dataclasses import dataclass

import numpy as np
import torch

from lerobot_like.envs.simulator import Simulator, UnstableSimulation
from lerobot_like.features import Arrays, Batch
from lerobot_like.policies.policy import Policy
from lerobot_like.video import VideoEncoder

_VIDEO_FPS = 25  # At most. Videos play in real time, and faster simulators skip frames.


@dataclass
class EpisodeResult:
    seed: int
    success: bool = False
    max_reward: float = 0.0
    sum_reward: float = 0.0
    length: int = 0  # Steps until the simulator ended the episode.
    held: bool | None = None  # Whether the goal is met at the time limit, where the simulator can tell.
    unstable: bool = False  # The physics diverged, as it does on absurd actions.
    video: bytes | None = None


class _Episode:
    def __init__(self, simulator: Simulator, seed: int, filmed: bool) -> None:
        simulator.start(seed)
        self.result = EpisodeResult(seed, held=False if simulator.can_hold_goal else None)
        self.is_running = True
        self._simulator, self._terminated = simulator, False
        self._observation: Arrays = {}
        self._stride = max(1, simulator.config.fps // _VIDEO_FPS)
        self._encoder = VideoEncoder.for_watching(simulator.config.fps // self._stride) if filmed else None

    def observe(self) -> Arrays:
        """An episode that has ended keeps its place in the batch, with its last observation."""
        if self.is_running:
            self._observation = self._simulator.observe()
        return self._observation

    def advance(self, step: int, action: np.ndarray) -> None:
        result = self.result
        if self._encoder and step % self._stride == 0:
            self._encoder.add(self._simulator.video_frame())
        try:
            outcome = self._simulator.advance(action)
        except UnstableSimulation:
            result.unstable, result.held, self.is_running = True, result.held and False, False
            return
        if not self._terminated:
            result.max_reward = max(result.max_reward, outcome.reward) if result.length else outcome.reward
            result.sum_reward += outcome.reward
            result.success |= outcome.success
            result.length += 1
            self._terminated = outcome.terminated
        if self._simulator.can_hold_goal:
            result.held = outcome.success
        else:
            self.is_running = not self._terminated

    def finish(self) -> EpisodeResult:
        self.result.video = self._encoder.finish() if self._encoder else None
        return self.result


def roll_out(policy: Policy, simulators: list[Simulator], seeds: range, filmed: range) -> list[EpisodeResult]:
    episodes = [_Episode(simulator, seed, seed in filmed) for simulator, seed in zip(simulators, seeds, strict=False)]
    policy.reset()
    for step in range(simulators[0].config.episode_length):
        observation = _as_batch([episode.observe() for episode in episodes]) if policy.needs_observation else {}
        for episode, action in zip(episodes, policy.select_action(observation).cpu().numpy(), strict=True):
            if episode.is_running:
                episode.advance(step, action)
        if not any(episode.is_running for episode in episodes):
            break
    return [episode.finish() for episode in episodes]


def _as_batch(observations: list[Arrays]) -> Batch:
    batch = {key: torch.from_numpy(np.stack([each[key] for each in observations])) for key in observations[0]}
    return {key: values.movedim(-1, 1) if values.ndim == 4 else values for key, values in batch.items()}
