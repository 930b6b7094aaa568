"""The two ways to evaluate with workers. Both give a policy the same batches as `run_batch` does."""

import copy
import hashlib
import math
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from operator import methodcaller
from typing import Any

import numpy as np
import torch

from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.errors import first_line
from lerobot_like.evaluation.episode import Episodes
from lerobot_like.evaluation.metrics import EpisodeResult
from lerobot_like.evaluation.rollout import Rollout, deterministic_kernels, rounds_of, run_batch, select_actions
from lerobot_like.policies.policy import Policy
from lerobot_like.runtime.simulator_pool import Pool, Worker
from lerobot_like.simulation.simulators import Simulators
from lerobot_like.utils.console import log

_EPISODES_PER_WORKER = 2  # So that it has one to simulate while the policy works on the other's batch.
_VIDEO_LOAD = 4  # In episodes without a video.
_TRIAL_STEPS = 3


class WholeBatches:
    """The job of workers that each run whole batches, with their own copy of a policy on the CPU."""

    def __init__(self, policy: Policy, simulators: Simulators, first: Rollout) -> None:
        self._policy, self._episodes, self._first = policy, Episodes(simulators, first.seeds), first

    def run(self, rollout: Rollout) -> list[EpisodeResult]:
        with deterministic_kernels():
            return run_batch(rollout, self._policy, DeviceEnv(torch.device("cpu")), self._episodes)

    def fingerprint(self) -> str:
        observations = _first_observations(self._episodes.simulators, self._first)
        self._policy.reset(self._first.seeds)
        with deterministic_kernels():
            actions = select_actions(self._policy, DeviceEnv(torch.device("cpu")), observations)
        return self._episodes.fingerprint() + hashlib.sha256(actions.tobytes()).hexdigest()

    def close(self) -> None:
        self._episodes.close()


def run_whole_batches(rollouts: Sequence[Rollout], pool: Pool) -> Iterator[list[EpisodeResult]]:
    return pool.map(methodcaller("run", rollout) for rollout in rollouts)


def run_interleaved(
    rollouts: Sequence[Rollout], policies: Sequence[Policy], devices: DeviceEnv, pool: Pool
) -> Iterator[list[EpisodeResult]]:
    """Run the policy here and the simulators in the workers, with one batch in flight for each of `policies`."""
    waiting, free, loads = deque(rollouts), list(policies), dict.fromkeys(pool.workers, 0)
    in_flight: list[_BatchInFlight] = []
    while waiting or in_flight:
        while waiting and free:
            in_flight.append(_BatchInFlight(waiting.popleft(), free.pop(), devices, loads))
        pool.wait()
        for batch in [batch for batch in in_flight if batch.is_answered]:
            if results := batch.resume():
                in_flight.remove(batch)
                free.append(batch.policy)
                yield results


def count_in_flight(rollouts: Sequence[Rollout], n_workers: int) -> int:
    """Return how many batches keep the workers busy."""
    enough = max(2, math.ceil(_EPISODES_PER_WORKER * n_workers / len(rollouts[0].seeds)))
    return min(enough, n_workers, len(rollouts))


def policies_for(
    rollouts: Sequence[Rollout], policy: Policy, devices: DeviceEnv, simulators: Simulators
) -> list[Policy]:
    """Return a policy for each of `rollouts`, with shared parameters and separate states, or else `policy` alone."""
    if len(rollouts) == 1:
        return [policy]
    if not (problem := why_not_copied(policy)):
        policy.reset(rollouts[0].seeds)
        try:
            copies = [copy.deepcopy(policy, {id(each): each for each in policy.parameters()}) for _ in rollouts[1:]]
        except Exception as error:  # A plug-in may hold anything.
            problem = f"it cannot be copied ({first_line(error)})"
        else:
            if _are_independent(policy, copies[0], rollouts, devices, simulators):
                return [policy, *copies]
            problem = "its copies share some state, or it does not follow from its seeds"
    log.info(f"the policy runs one batch at a time, since {problem}. A larger --eval.batch_size uses more cores.")
    return [policy]


def why_not_copied(policy: Policy) -> str | None:
    """A copy of a compiled module runs eagerly, and so rounds differently. So would a server that batches copies."""
    if any(module._compiled_call_impl or hasattr(module, "_orig_mod") for module in policy.modules()):
        return "it is compiled"
    return "a server runs it" if getattr(policy, "is_served", False) else None


class _BatchInFlight:
    """Each episode stays with the worker that had the least load at its start. `loads` is shared by all batches."""

    def __init__(self, rollout: Rollout, policy: Policy, devices: DeviceEnv, loads: dict[Worker, int]) -> None:
        self.policy, self._loads = policy, loads
        self._placed: dict[int, tuple[Worker, int]] = {}
        for seed in rollout.seeds:
            worker, load = min(loads, key=loads.__getitem__), _VIDEO_LOAD if seed in rollout.video_seeds else 1
            self._placed[seed] = worker, load
            loads[worker] += load
        self._rounds = rounds_of(rollout, policy, devices)
        self._futures = self._submit(next(self._rounds).calls)

    @property
    def is_answered(self) -> bool:
        return all(future.done() for future in self._futures.values())

    def resume(self) -> list[EpisodeResult] | None:
        """Run the policy and hand out the next round. Return the results if there is none."""
        answers = {seed: future.result() for seed, future in self._futures.items()}
        try:
            self._futures = self._submit(self._rounds.send(answers).calls)
        except StopIteration as end:
            for worker, load in self._placed.values():
                self._loads[worker] -= load
            return end.value
        return None

    def _submit(self, calls: dict[int, methodcaller]) -> dict[int, Future[Any]]:
        return {seed: self._placed[seed][0].submit(call) for seed, call in calls.items()}


def _are_independent(
    policy: Policy, other: Policy, rollouts: Sequence[Rollout], devices: DeviceEnv, simulators: Simulators
) -> bool:
    """Try whether taking turns changes their actions, as state in a class, a closure or a global generator would."""
    policies, batches = (policy, other), [rollout.seeds for rollout in rollouts[:2]]
    observations = [_first_observations(simulators, rollout) for rollout in rollouts[:2]]

    def act(index: int, actor: Policy) -> np.ndarray:
        return select_actions(actor, devices, observations[index])

    alone = []
    for index, seeds in enumerate(batches):
        policy.reset(seeds)
        alone.append([act(index, policy) for _ in range(_TRIAL_STEPS)])
    for actor, seeds in zip(policies, batches, strict=True):
        actor.reset(seeds)
    return all(
        act(index, actor).tobytes() == alone[index][step].tobytes()
        for step in range(_TRIAL_STEPS)
        for index, actor in enumerate(policies)
    )


def _first_observations(simulators: Simulators, rollout: Rollout) -> list[dict[str, Any]]:
    """Return a batch of the rollout's size, in which the first episode's observation stands in for all."""
    with simulators.borrowed(rollout.task) as simulator:
        simulator.start(rollout.seeds[0])
        return [rollout.told(copy.deepcopy(simulator.observe()), simulator.instruction)] * len(rollout.seeds)
