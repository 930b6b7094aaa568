"""A NaN, from a simulator or from a policy, ends its own episode and nothing else."""

import numpy as np
import pytest
import torch

from lerobot_like import InputError, evaluate
from lerobot_like.backends import DeviceEnv
from lerobot_like.evaluation.episode import Episodes
from lerobot_like.evaluation.metrics import EpisodeResult, EvalResult
from lerobot_like.evaluation.perturbations import Perturbations
from lerobot_like.evaluation.rollout import Rollout, collect_episodes, run_batch
from lerobot_like.features import STATE
from lerobot_like.serving.checkpoint import predictor_for
from lerobot_like.simulation.simulators import Simulators
from tests.evaluation.probe import Probe, ProbeConfig
from tests.helpers import tiny_policy
from tests.serving.servers import Running

CPU = DeviceEnv(torch.device("cpu"))
SEEDS = [0, 1, 2]


@pytest.fixture
def break_seed_1(monkeypatch):
    """Call it, and that episode's state is NaN from its second step on."""
    advance = Probe.advance

    def broken(probe, action):
        outcome = advance(probe, action)
        if probe.seed == 1 and len(probe.config.received[1]) == 2:
            probe.state = probe.state * np.nan
        return outcome

    return lambda: monkeypatch.setattr(Probe, "advance", broken)


def results_of(policy, delay=0):
    rollout = Rollout(SEEDS, [], 8, Perturbations(inference_delay=delay))
    return run_batch(rollout, policy, CPU, Episodes(Simulators(ProbeConfig()), SEEDS))


@pytest.mark.parametrize(("kind", "delay"), [("act", 0), ("act", 1), ("flow", 0), ("flow", 1)])
def test_a_simulators_nan_leaves_the_other_episodes_as_they_were(kind, delay, break_seed_1):
    policy = tiny_policy(kind, {STATE: [3]}, n_action_steps=2).eval()
    healthy = results_of(policy, delay)
    break_seed_1()
    first, broken, last = results_of(policy, delay)
    assert [first, last] == healthy[::2] and broken.unstable and broken.length == 2 + delay
    assert np.isfinite(ProbeConfig.received[1]).all()
    with pytest.raises(InputError, match="NaN"):  # The checks are back afterwards.
        policy.normalized_inputs({STATE: np.full(3, np.nan)})


def test_an_unstable_episode_gives_no_goal_to_a_task_that_has_none():
    episodes = [EpisodeResult(0, sum_reward=6, length=3), EpisodeResult(1, unstable=True)]
    assert EvalResult(ProbeConfig(), episodes, 1).summary().startswith("average return 3.0 over 2, 1 cut short")


def test_a_diverged_policy_moves_nothing():
    policy = tiny_policy("act", {STATE: [3]}).eval()
    policy.model.action_head.bias.data[1] = torch.inf
    assert all(each.unstable and not ProbeConfig.received[each.seed] for each in results_of(policy))


def test_no_nan_reaches_the_replay_buffer(break_seed_1):
    policy = tiny_policy("tdmpc", {STATE: [3]}).eval()
    break_seed_1()
    simulators = [ProbeConfig(episode_length=4).make() for _ in SEEDS]
    episodes = collect_episodes(policy, policy.config, CPU, simulators, SEEDS, 0.1)
    assert [len(episode[STATE]) for episode in episodes] == [5, 2, 5]
    assert all(np.isfinite(values).all() for episode in episodes for values in episode.values())


def test_a_served_policys_episode_ends_alone_too(break_seed_1, tmp_path):
    break_seed_1()
    env = {"type": "gym", "task": "tests.evaluation.probe:Probe-v0"}
    with Running(predictor_for(tiny_policy("flow", {STATE: [3]}, n_action_steps=2).eval(), {})) as server:
        info = evaluate(server.url, tmp_path, env=env, seed=0, eval={"n_episodes": 3, "n_videos": 0}, num_sim_workers=0)
    assert [episode["unstable"] for episode in info["per_episode"]] == [False, True, False]
