"""Feeding recorded observations to a policy, frame by frame, as a robot would."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.evaluation.offline.episodes import EpisodeBatch
from lerobot_like.features import TASK
from lerobot_like.policies.denoising.options import DenoisingOptions
from lerobot_like.policies.policy import ChunkingPolicy, Policy
from lerobot_like.utils import heartbeat


class PositionErrors:
    """Sums of absolute errors, for each position in a chunk and each dimension."""

    def __init__(self, action_dim: int) -> None:
        self.policy = np.zeros((0, action_dim))
        self.held = np.zeros((0, action_dim))  # Of holding the last recorded action before the chunk.
        self.counts = np.zeros((0, 1))

    def add_chunk(self, batch: EpisodeBatch, start: int, chunk: np.ndarray) -> None:
        """`chunk` is (positions, episodes, action), and was predicted at step `start`."""
        recorded = batch.actions[start : start + len(chunk)]
        is_recorded = batch.is_recorded[start : start + len(chunk)]
        weights = is_recorded[:, None].astype(np.float64)
        policy = weights @ np.abs(chunk[: len(recorded)] - recorded)
        held = weights @ np.abs(batch.actions[max(0, start - 1)] - recorded)
        self._add(policy[:, 0], held[:, 0], weights.sum(2))

    def merge(self, other: "PositionErrors") -> None:
        self._add(other.policy, other.held, other.counts)

    def _add(self, policy: np.ndarray, held: np.ndarray, counts: np.ndarray) -> None:
        if len(counts) > len(self.counts):
            padding = (0, len(counts) - len(self.counts)), (0, 0)
            self.policy, self.held, self.counts = (np.pad(sums, padding) for sums in self._sums)
        for sums, added in zip(self._sums, (policy, held, counts), strict=True):
            sums[: len(added)] += added

    @property
    def _sums(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.policy, self.held, self.counts


class Playback(NamedTuple):
    actions: np.ndarray  # (steps, episodes, action): what `select_action` returned.
    chunk_starts: np.ndarray  # For each step, the step at which the policy last predicted a chunk.
    by_position: PositionErrors


@torch.no_grad()
def play(
    policy: Policy, devices: DeviceEnv, batch: EpisodeBatch, seed: int, instruction: str | None = None
) -> Playback:
    """Only the public interface acts, so history, ensembling and a plug-in's own state behave as on the robot."""
    actions = np.empty_like(batch.actions)
    chunk_starts = np.zeros(len(actions), int)
    by_position = PositionErrors(actions.shape[-1])
    policy.reset([seed + episode for episode in batch.episodes])
    chunk = None
    for step in range(len(actions)):
        observation: dict[str, Any] = policy.raw_observation(batch.inputs(step)) if policy.needs_observation else {}
        if observation and policy.config.uses_language and (instruction or batch.tasks[step].any()):
            observation[TASK] = [instruction or text for text in batch.tasks[step]]
        actions[step] = devices.to_host([policy.select_action(observation)])[0].numpy()
        if isinstance(policy, ChunkingPolicy) and policy.latest_chunk is not chunk and policy.latest_chunk:
            chunk, chunk_starts[step:] = policy.latest_chunk, step
            by_position.add_chunk(batch, step, devices.to_host([chunk.actions])[0].numpy().swapaxes(0, 1))
        heartbeat.beat()

    if chunk is None:  # Of any other policy's chunks, only the executed part can be seen.
        size = policy.config.steps_per_plan()
        chunk_starts = np.arange(len(actions)) // size * size
        for start in range(0, len(actions), size):
            by_position.add_chunk(batch, start, actions[start : start + size])
    return Playback(actions, chunk_starts, by_position)


@contextmanager
def at_recorded_pace(policy: Policy) -> Iterator[None]:
    """Drop the policy's stride for a while. With one, its actions run ahead of those that they are compared with."""
    config = policy.config
    if isinstance(config, DenoisingOptions):
        policy.config = dataclasses.replace(config, action_stride=1)
    try:
        yield
    finally:
        policy.config = config
