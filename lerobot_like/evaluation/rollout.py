"""Running a policy on one batch of episodes, to evaluate it or to collect transitions."""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np
import torch

from lerobot_like.backends.device_env import DeviceEnv, without_tf32
from lerobot_like.envs.simulator import Outcome, Simulator
from lerobot_like.evaluation.episode import Episode, Episodes, Sighting
from lerobot_like.evaluation.inference_delay import DelayedPlayer, with_inference_delay
from lerobot_like.evaluation.metrics import EpisodeKey, EpisodeResult
from lerobot_like.evaluation.perturbations import Perturbations
from lerobot_like.features import ACTION, REWARD, TASK, TERMINAL, Arrays, renamed
from lerobot_like.policies import PolicyConfig
from lerobot_like.policies.policy import Policy
from lerobot_like.utils import seeding
from lerobot_like.utils.column_tensors import build_row
from lerobot_like.utils.images import resize_uint8
from lerobot_like.utils.observations import passing_non_finite

_MAX_STEPS_PER_ROUND = 100


class Rollout(NamedTuple):
    """One batch of episodes to evaluate."""

    seeds: Sequence[int]
    video_seeds: Sequence[int]  # Those of its seeds that are recorded.
    max_steps: int
    perturbations: Perturbations | None = None
    keeps_traces: bool = False  # So that its failures can be replayed.
    task: int = 0  # An index into `env.each_task()`.
    instruction: str | None = None  # Said to the policy in place of the simulator's own sentence.

    def told(self, observation: Arrays | None, own_instruction: str) -> dict[str, Any]:
        """Return an episode's observation with the sentence that its policy is to hear, if there is one."""
        instruction = self.instruction or own_instruction
        return {**(observation or {}), **({TASK: instruction} if instruction else {})}


class Round(NamedTuple):
    """The calls on `Episodes` that come between two observations, by seed. They may run in any order."""

    calls: dict[int, methodcaller]
    n_steps: int  # Those that are done once these calls are.


Rounds = Generator[Round, dict[int, Any], list[EpisodeResult]]


def rounds_of(rollout: Rollout, policy: Policy, devices: DeviceEnv) -> Rounds:
    """Run the policy's side of a batch. Send it each round's results, wherever the episodes were simulated."""
    seeds, max_steps = rollout.seeds, rollout.max_steps
    keys = {seed: EpisodeKey(rollout.task, seed) for seed in seeds}
    policy.reset(seeds)
    actor = with_inference_delay(policy, seeds, rollout.perturbations)
    observes, step = actor.needs_observation, 0
    calls = {
        seed: methodcaller(
            "start", key, seed in rollout.video_seeds, observes, rollout.perturbations, rollout.keeps_traces
        )
        for seed, key in keys.items()
    }
    sightings: dict[int, Sighting] = yield Round(calls, step)
    while step < max_steps and any(sighting.is_running for sighting in sightings.values()):
        observations = [rollout.told(sightings[seed].observation, sightings[seed].instruction) for seed in seeds]
        actions = [select_actions(actor, devices, observations)]
        while len(actions) < min(_MAX_STEPS_PER_ROUND, max_steps - step) and not actor.needs_observation:
            actions.append(select_actions(actor, devices, []))
        step += len(actions)
        observes = step < max_steps and actor.needs_observation
        calls = {
            seed: methodcaller("advance", keys[seed], own_actions, observes)
            for seed, own_actions in zip(seeds, np.stack(actions, axis=1), strict=True)
            if sightings[seed].is_running or (observes and sightings[seed].observation is None)
        }
        sightings |= yield Round(calls, step)
    results = yield Round({seed: methodcaller("finish", keys[seed]) for seed in seeds}, max_steps)
    return [results[seed] for seed in seeds]


def run_batch(
    rollout: Rollout,
    policy: Policy,
    devices: DeviceEnv,
    episodes: Episodes,
    on_round: Callable[[Round, float], None] | None = None,
) -> list[EpisodeResult]:
    """Run a batch in this process. `on_round` gets each finished round, and the seconds that the policy took for it."""
    rounds, results = rounds_of(rollout, policy, devices), None
    try:
        while True:
            started = time.perf_counter()
            try:
                current = rounds.send(results)  # type: ignore[arg-type]
            except StopIteration as end:
                return end.value
            policy_s = time.perf_counter() - started
            results = {seed: call(episodes) for seed, call in current.calls.items()}
            if on_round:
                on_round(current, policy_s)
    finally:
        episodes.drop_all()


def collect_episodes(
    policy: Policy | None,
    config: PolicyConfig,
    devices: DeviceEnv,
    simulators: Sequence[Simulator],
    seeds: Sequence[int],
    action_noise: float,
) -> list[Arrays]:
    """Return episodes for a replay buffer. With no policy, actions are uniform. The noise is in normalised units."""
    episodes = [_CollectedEpisode(simulator, seed, config) for simulator, seed in zip(simulators, seeds, strict=False)]
    space: Any = simulators[0].action_space
    if policy:
        policy.reset(seeds)
        noise_std = action_noise * policy.normalizer.offset_and_scale(ACTION)[1].cpu().numpy()
    for _ in range(simulators[0].config.time_limit):
        if policy:
            noise = [episode.generator.normal(0, noise_std) for episode in episodes]
            observations = [{**episode.observe(), TASK: episode.simulator.instruction} for episode in episodes]
            actions = select_actions(policy, devices, observations) + noise
        else:
            actions = np.stack([episode.generator.uniform(space.low, space.high) for episode in episodes])
        for episode, action in zip(episodes, actions.clip(space.low, space.high).astype(np.float32), strict=True):
            if episode.is_running:
                episode.advance(action)
        if not any(episode.is_running for episode in episodes):
            break
    return [episode.columns() for episode in episodes]


def select_actions(
    policy: Policy | DelayedPlayer, devices: DeviceEnv, observations: list[dict[str, Any]]
) -> np.ndarray:
    """Return the next action of each episode. The observations are read only if the policy needs them.

    An action may be NaN, as after a NaN observation. `Episode.advance` then ends that episode alone.
    """
    observation = _as_batch(observations, policy) if policy.needs_observation else {}
    with passing_non_finite():
        return devices.to_host([policy.select_action(observation)])[0].numpy()


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    """Rounding depends on the thread count, cuDNN's autotuner and TF32, and contacts magnify it into other scores."""
    cudnn = torch.backends.cudnn
    n_threads, benchmark, deterministic = torch.get_num_threads(), cudnn.benchmark, cudnn.deterministic
    torch.set_num_threads(1)
    cudnn.benchmark, cudnn.deterministic = False, True
    try:
        with without_tf32():
            yield
    finally:
        torch.set_num_threads(n_threads)
        cudnn.benchmark, cudnn.deterministic = benchmark, deterministic


class _CollectedEpisode(Episode):
    """Keeps every transition, under the policy's keys and at its image sizes."""

    def __init__(self, simulator: Simulator, seed: int, policy: PolicyConfig) -> None:
        super().__init__(simulator, seed)
        self.generator = seeding.generator(seed, seeding.Stream.EXPLORATION)
        self._policy = policy
        self._rows = [self._new_row()]

    def advance(self, action: np.ndarray) -> Outcome | None:
        outcome = super().advance(action)
        if outcome is None:
            return None
        row = self._new_row()
        vectors = [values for values in row.values() if np.ndim(values) < 3]
        if not all(np.isfinite(values).all() for values in (outcome.reward, *vectors)):  # It would poison the loss.
            self._abandon()
            return None
        is_terminal = outcome.terminated and self.simulator.ending_is_terminal
        self._rows[-1] |= {ACTION: action, REWARD: np.float32(outcome.reward), TERMINAL: np.bool_(is_terminal)}
        self._rows.append(row)
        return outcome

    def columns(self) -> Arrays:
        return {key: np.stack([row[key] for row in self._rows]) for key in self._rows[0]}

    def _new_row(self) -> dict[str, Any]:
        observation = renamed(self.observe(), self._policy.rename_map)
        observation = build_row(observation, self._policy.input_features, self._policy.trained_on)
        row = {
            key: resize_uint8(observation[key], feature.shape[1:]) if feature.type == "VISUAL" else observation[key]
            for key, feature in self._policy.input_features.items()
        }
        no_action = np.zeros(self._policy.features[ACTION].shape, np.float32)
        return row | {ACTION: no_action, REWARD: np.float32(0), TERMINAL: np.False_}


def _as_batch(observations: list[dict[str, Any]], policy: Policy | DelayedPlayer) -> dict[str, Any]:
    keys = [key for key in observations[0] if key != TASK]
    batch = {key: torch.from_numpy(np.stack([each[key] for each in observations])) for key in keys}
    texts = [each.get(TASK, "") for each in observations]
    told = {TASK: texts} if any(texts) and policy.config.uses_language else {}
    return {key: values.movedim(-1, 1) if values.ndim == 4 else values for key, values in batch.items()} | told
