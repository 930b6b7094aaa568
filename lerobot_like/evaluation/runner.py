"""Running one rank's batches of episodes: in this process at first, and with workers once they would pay off."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from enum import Enum, auto

from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.evaluation import parallel
from lerobot_like.evaluation.episode import Episodes
from lerobot_like.evaluation.metrics import EpisodeResult
from lerobot_like.evaluation.replay import replay
from lerobot_like.evaluation.rollout import Rollout, Round, run_batch
from lerobot_like.policies.policy import Policy
from lerobot_like.runtime.stop import StopRequest
from lerobot_like.simulation.pace import Cost, Pace, pays_off, time_with_workers
from lerobot_like.simulation.simulators import Simulators
from lerobot_like.simulation.workers import Workers

_POLICY_START_S = 3.0  # For a worker to import torch and a policy's libraries.
_CALL_S = 1e-4  # What this process spends on one call to a worker.


class Interrupted(BaseException):
    """The run has been asked to stop, and has to save before it is killed."""


class Split(Enum):
    """What a worker takes."""

    EPISODES = auto()  # The policy stays in this process, on its device.
    BATCHES = auto()  # With a copy of the policy, which has to be on the CPU.


class _WorkersWouldPayOff(Exception):
    def __init__(self, split: Split) -> None:
        self.split = split


class Runner:
    """Runs any batches of seeds on any `Simulators`. Build it on every rank. `n_workers` is --num_sim_workers."""

    def __init__(self, simulators: Simulators, n_workers: int | None, devices: DeviceEnv, stop: StopRequest) -> None:
        self._simulators, self._devices, self._stop = simulators, devices, stop
        self._workers = Workers(n_workers, simulators.env, devices)

    def run(self, policy: Policy, rollouts: Sequence[Rollout]) -> Generator[list[EpisodeResult], None, None]:
        """Yield each batch's results, in no particular order. Close it after use. A stop raises Interrupted."""
        if not rollouts:
            return
        waiting, workers = deque(rollouts), self._workers
        here = Episodes(self._simulators, rollouts[0].seeds, self._check_stop)
        split = None
        if workers.requested:
            has_enough = len(rollouts) >= workers.requested
            split = Split.BATCHES if has_enough and self._can_send(policy) else Split.EPISODES
        elif workers.may_pay_off and self._devices.is_in_lockstep:  # The hosts' own timings could disagree.
            split = Split.EPISODES if len(rollouts[0].seeds) > 1 else None
        elif workers.may_pay_off:
            try:
                yield from self._run_while_timing(policy, waiting, here)
            except _WorkersWouldPayOff as finding:
                split = finding.split
        if split:
            yield from self._run_with_workers(policy, waiting, split)
        for rollout in waiting:
            yield run_batch(rollout, policy, self._devices, here)

    def replay(self, scored: EpisodeResult) -> bytes | None:
        """Return the video of an episode with a trace, or None if it has gone otherwise. A stop raises Interrupted."""
        return replay(scored, Episodes(self._simulators, [scored.seed], self._check_stop))

    def _run_while_timing(
        self, policy: Policy, waiting: deque[Rollout], here: Episodes
    ) -> Iterator[list[EpisodeResult]]:
        """Take the batches from the last, since the first have the videos and would make the rest seem slow."""
        pace, n_done = Pace(), 0

        def on_round(finished: Round, policy_s: float) -> None:
            current = waiting[-1]
            n_begun = len(current.seeds) * finished.n_steps / current.max_steps
            cost = pace.tick(n_done + n_begun, policy_s + _CALL_S * len(finished.calls))
            if cost and (split := self._best_split(policy, waiting, cost, n_begun)):
                raise _WorkersWouldPayOff(split)

        while waiting:
            yield run_batch(waiting[-1], policy, self._devices, here, on_round)
            n_done += len(waiting.pop().seeds)

    def _best_split(self, policy: Policy, waiting: Sequence[Rollout], cost: Cost, n_begun: float) -> Split | None:
        """Workers would start the current batch again, and so lose `n_begun` episodes' work."""
        n_episodes, n_cores = sum(len(rollout.seeds) for rollout in waiting), self._workers.n_cores
        n_slow = sum(len(rollout.video_seeds) for rollout in waiting) if waiting[-1].video_seeds else n_episodes
        work_s, start_s = n_episodes * cost.total_s, self._simulators.first_make_s
        times = {Split.EPISODES: time_with_workers(work_s, n_slow, n_cores, start_s, n_episodes * cost.serial_s)}
        if self._can_send(policy):
            times[Split.BATCHES] = time_with_workers(work_s, len(waiting), n_cores, start_s + _POLICY_START_S)
        best = min(times, key=times.__getitem__)
        return best if pays_off(times[best], work_s - n_begun * cost.total_s) else None

    def _run_with_workers(self, policy: Policy, waiting: deque[Rollout], split: Split) -> Iterator[list[EpisodeResult]]:
        """Empty `waiting`, unless the workers cannot start."""
        rollouts, devices = list(waiting), self._devices
        if split is Split.BATCHES:
            policy.reset(rollouts[0].seeds)  # What it remembers of an episode may not be picklable.
            job, n_parts = parallel.WholeBatches(policy, self._simulators, rollouts[0]), len(rollouts)
            with self._workers.started(job, n_parts, "evaluating", self._check_stop) as pool:
                if pool:
                    waiting.clear()
                    yield from parallel.run_whole_batches(rollouts, pool)
            return
        # Hosts in lockstep must run the policy in one order, whichever of their workers answers first.
        side_by_side = rollouts[:1] if devices.is_in_lockstep else rollouts
        n_parts = sum(len(rollout.seeds) for rollout in side_by_side)
        seeds, n_workers = rollouts[0].seeds, self._workers.requested or self._workers.n_cores
        episodes = Episodes(self._simulators, seeds[: 2 + 2 * len(seeds) // n_workers])  # About what one worker holds.
        with self._workers.started(episodes, n_parts, "evaluating", self._check_stop) as pool:
            if pool:
                waiting.clear()
                first = rollouts[: parallel.count_in_flight(side_by_side, len(pool.workers))]
                policies = parallel.policies_for(first, policy, devices, self._simulators)
                yield from parallel.run_interleaved(rollouts, policies, devices, pool)

    def _can_send(self, policy: Policy) -> bool:
        return self._devices.device.type == "cpu" and not parallel.why_not_copied(policy)

    def _check_stop(self) -> None:
        if self._stop.signal_number and not self._devices.is_in_lockstep:
            raise Interrupted
