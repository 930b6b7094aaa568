"""Evaluating and recording with real workers gives what one process gives."""

import dataclasses
import os
import signal
import sys
import threading
from collections import deque
from typing import ClassVar

import gymnasium
import numpy as np
import psutil
import pytest
import torch

from lerobot_like import recording
from lerobot_like.backends import DeviceEnv
from lerobot_like.config.train import DemonstrationsConfig
from lerobot_like.envs import GymConfig
from lerobot_like.errors import InputError
from lerobot_like.evaluation import parallel
from lerobot_like.evaluation.rollout import Rollout, deterministic_kernels
from lerobot_like.evaluation.runner import Interrupted, Runner, Split
from lerobot_like.features import STATE
from lerobot_like.runtime import resources, simulator_pool
from lerobot_like.runtime.stop import StopRequest
from lerobot_like.simulation import pace
from lerobot_like.simulation.simulators import Simulators
from lerobot_like.simulation.workers import Workers
from tests.helpers import run_apart, tiny_policy
from tests.simulation import drift
from tests.simulation.drift import DriftConfig

CPU = DeviceEnv(torch.device("cpu"))
ROLLOUTS = [Rollout(range(3), range(2), 20), Rollout(range(3, 6), [], 20), Rollout(range(6, 8), [], 20)]


class Remembering(torch.nn.Module):
    """A plug-in's policy, with state in an attribute and in a buffer."""

    needs_observation = True

    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor(0.5))
        self.register_buffer("n_calls", torch.zeros(()))

    def reset(self, seeds):
        self.history = deque()
        self.n_calls.zero_()

    @torch.no_grad()
    def select_action(self, observation):
        self.history.append(observation[STATE][:, :2])
        self.n_calls += 1
        return self.gain * self.history[0] / self.n_calls - observation[STATE].mean()  # It depends on the whole batch.


class RememberingInItsClass(Remembering):
    history: ClassVar[deque] = deque()

    def reset(self, seeds):
        self.history.clear()
        self.n_calls.zero_()


@pytest.fixture(autouse=True)
def four_cores_and_no_orphans(monkeypatch):
    monkeypatch.setattr(resources, "core_share", lambda *_: 4)
    before = psutil.Process().children()
    yield
    assert set(psutil.Process().children()) <= set(before)


@pytest.fixture
def on_an_accelerator(monkeypatch):
    monkeypatch.setattr(Runner, "_can_send", lambda *_: False)


@pytest.fixture
def workers_always_pay_off(monkeypatch):
    monkeypatch.setattr(pace, "_WINDOW_S", 0)
    monkeypatch.setattr(pace, "_MAX_SHARE", float("inf"))


def evaluate(policy, n_workers, env=None, rollouts=ROLLOUTS, devices=CPU, stop=None):
    """Return the episodes' results, and the processes that simulated them."""
    runner = Runner(Simulators(env or DriftConfig()), n_workers, devices, stop or StopRequest())
    with deterministic_kernels():
        results = sorted((each for batch in runner.run(policy, rollouts) for each in batch), key=lambda each: each.seed)
    assert len({each.sum_reward for each in results}) == len(results), "equal scores would prove nothing"
    return results, {each.start.pop("process", [None])[0] for each in results}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["diffusion", "plug-in"])
def test_batches_in_flight_give_the_same_results_and_videos(kind, on_an_accelerator, capsys):
    policy = Remembering() if kind == "plug-in" else tiny_policy(kind, {STATE: [3]}).eval()
    expected, here = evaluate(policy, 0)
    results, processes = evaluate(policy, 2)
    assert results == expected and results[0].video != results[1].video and results[4].unstable
    assert len(processes - here) == 2 and "one batch at a time" not in capsys.readouterr().out


@pytest.mark.slow
def test_a_worker_with_its_own_policy_gives_the_same_results():
    policy = tiny_policy("act", {STATE: [3]}).eval()
    calls = []
    policy.model.register_forward_hook(lambda *_: calls.append(1))
    results, processes = evaluate(policy, 1)
    assert len(calls) == 1 and os.getpid() not in processes, "here the policy only gives its fingerprint"
    assert results == evaluate(policy, 0)[0]


def test_a_policy_whose_copies_share_state_runs_one_batch_at_a_time(capsys):
    simulators = Simulators(DriftConfig())
    policies = parallel.policies_for(ROLLOUTS, Remembering(), CPU, simulators)
    assert len(policies) == 3 and policies[0].gain is policies[2].gain
    assert len(parallel.policies_for(ROLLOUTS, RememberingInItsClass(), CPU, simulators)) == 1
    assert "one batch at a time" in capsys.readouterr().out


@pytest.mark.slow
def test_hosts_in_lockstep_call_the_policy_in_the_same_order_with_workers_or_without(on_an_accelerator):
    class Logging(Remembering):
        def select_action(self, observation):
            calls[-1].append(observation[STATE].tolist())
            return super().select_action(observation)

    pod, calls = DeviceEnv(torch.device("cpu")), []
    pod.is_in_lockstep = True
    for n_workers in 0, 2:
        calls.append([])
        evaluate(Logging(), n_workers, devices=pod)
    assert calls[0] == calls[1]


@pytest.mark.slow
def test_a_worker_that_only_simulates_imports_no_torch():
    modules = "runtime.simulator_worker", "evaluation.episode", "simulation.expert"
    imports = "".join(f"import lerobot_like.{name}\n" for name in modules)
    assert run_apart([sys.executable, "-c", f"{imports}import sys; print('torch' in sys.modules)"]).stdout == "False\n"


def test_a_tiny_job_starts_no_worker(monkeypatch):
    monkeypatch.setattr(simulator_pool, "Worker", None)
    assert evaluate(Remembering(), None)[1] == {os.getpid()}


@pytest.mark.parametrize(
    ("n_episodes", "batch_size", "cost", "is_on_cpu", "expected"),
    [
        (50, 5, (0.02, 0.001), True, None),
        (50, 5, (0.5, 0.01), True, Split.EPISODES),
        (50, 50, (0.5, 0.1), True, Split.EPISODES),
        (50, 5, (0.5, 0.48), True, Split.BATCHES),
        (50, 5, (0.5, 0.48), False, None),
        (1, 1, (100, 0.1), True, None),
    ],
)
def test_the_split_follows_from_where_the_time_goes(monkeypatch, n_episodes, batch_size, cost, is_on_cpu, expected):
    monkeypatch.setattr(Runner, "_can_send", lambda *_: is_on_cpu)
    waiting = [Rollout(range(batch_size), [], 20)] * (n_episodes // batch_size)
    runner = Runner(Simulators(DriftConfig()), None, CPU, StopRequest())
    assert runner._best_split(None, waiting, pace.Cost(*cost), 0) is expected


def test_a_slow_first_step_does_not_count_towards_the_pace(monkeypatch):
    monkeypatch.setattr(pace.time, "perf_counter", iter([0, 30, 30.25, 30.5]).__next__)
    meter = pace.Pace()
    costs = [meter.tick(progress, serial_s=0.125) for progress in (1, 2, 3)]
    monkeypatch.undo()
    assert costs == [None, None, (0.25, 0.125)]


@pytest.mark.slow
def test_workers_take_over_in_mid_batch_and_no_more_start_than_fit(
    workers_always_pay_off, on_an_accelerator, monkeypatch, capsys
):
    expected, _ = evaluate(Remembering(), 0)
    monkeypatch.setattr(resources, "available_memory", lambda: 3e9)
    monkeypatch.setattr(
        resources, "private_memory", lambda pid: resources.PrivateMemory(1e9, 2e9 if pid == os.getpid() else 1e9)
    )
    results, processes = evaluate(Remembering(), None)
    assert results == expected and len(processes - {os.getpid()}) == 2
    assert "2 simulator workers of 1.00 GB; no more fit" in capsys.readouterr().out

    monkeypatch.setattr(resources, "available_memory", lambda: 1e9)
    assert evaluate(Remembering(), None) == (expected, {os.getpid()})
    assert "0.8 GB can be spared" in capsys.readouterr().err


@pytest.mark.slow
def test_a_change_that_workers_would_not_see_keeps_the_work_here(
    workers_always_pay_off, on_an_accelerator, monkeypatch, capsys
):
    monkeypatch.setattr(resources, "core_share", lambda *_: 2)
    monkeypatch.setattr(drift, "WIND", 0.5)
    assert evaluate(Remembering(), None) == evaluate(Remembering(), 0)
    assert "a worker gives other results" in capsys.readouterr().err


def test_what_cannot_be_sent_is_refused_if_workers_were_asked_for(on_an_accelerator):
    env = DriftConfig()
    env.lock = threading.Lock()
    with pytest.raises(InputError, match=r"--num_sim_workers cannot be used: .* cannot pickle"):
        evaluate(Remembering(), 2, env)


@pytest.mark.slow
def test_a_gymnasium_environment_that_a_script_defines_reaches_the_workers(on_an_accelerator, monkeypatch):
    class Own(gymnasium.Env):
        observation_space, action_space = gymnasium.spaces.Box(-9, 9, (3,)), gymnasium.spaces.Box(-1, 1, (2,))

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            return self.np_random.normal(size=3).astype(np.float32), {}

        def step(self, action):
            return np.float32([*action, 0]), action.sum(), False, False, {}

    monkeypatch.setattr("__main__.Own", Own, raising=False)
    monkeypatch.setitem(gymnasium.registry, "Own-v0", gymnasium.envs.registration.EnvSpec("Own-v0", "__main__:Own"))
    env, rollouts = GymConfig("Own-v0", 20), ROLLOUTS[1:]
    assert evaluate(Remembering(), 1, env, rollouts) == evaluate(Remembering(), 0, env, rollouts)


@pytest.mark.slow
def test_a_stop_request_ends_busy_workers(on_an_accelerator):
    class Stopping(Remembering):
        def select_action(self, observation):
            stop.request(signal.SIGTERM)
            return super().select_action(observation)

    stop = StopRequest()
    with pytest.raises(Interrupted):
        evaluate(Stopping(), 1, DriftConfig(step_s=0.05), stop=stop)


@pytest.mark.slow
def test_workers_that_take_over_a_recording_give_the_same_episodes_and_failures(
    workers_always_pay_off, monkeypatch, capsys
):
    def record(n_workers):
        note, env = recording.Recording(None, [], []), DriftConfig()
        config, workers = DemonstrationsConfig(n_episodes=5, seed=0), Workers(n_workers, env, CPU)
        episodes = list(recording._successful_episodes(Simulators(env), config, CPU, note, workers))
        return note, [dataclasses.asdict(episode) for episode in episodes]

    monkeypatch.setattr(resources, "core_share", lambda *_: 2)
    (expected_note, expected), (note, episodes) = record(0), record(None)
    assert "recording with 2 simulator workers" in capsys.readouterr().out
    assert note == expected_note and (note.seeds, note.failed_seeds) == ([1, 2, 5, 7, 8], [0, 3, 4, 6])
    np.testing.assert_equal(episodes, expected)
