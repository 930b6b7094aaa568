import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lerobot_like import InputError
from lerobot_like.config.perturbations import check_perturbations
from lerobot_like.config.train import EvalConfig
from lerobot_like.evaluation.inference_delay import DelayedPlayer
from lerobot_like.evaluation.runner import Runner
from lerobot_like.features import STATE
from lerobot_like.runtime import resources
from tests.evaluation.probe import PROBE, ProbeConfig
from tests.evaluation.test_perturbations import evaluate
from tests.helpers import read_json, run_here, tiny_policy, train_toy

RELATIVE = {"use_relative_actions": True, "relative_state_joints": [0, 1]}


class Clock:
    """Observes the step. Each action is the step at which it was predicted, and the one that it is meant for."""

    config = None

    def __init__(self, n_obs_steps, length):
        self.n_obs_steps, self.length, self.requests = n_obs_steps, length, []

    def predict_action_chunk(self, observation, seeds, **overlap):
        history = observation["step"].flatten().tolist()
        self.requests.append((history, seeds, overlap))
        return np.array([[[history[-1], history[-1] + position] for position in range(self.length)]])


@given(st.integers(1, 4), st.integers(0, 4), st.integers(0, 4), st.integers(1, 3), st.booleans())
def test_each_action_is_on_time_and_from_the_newest_chunk_that_has_arrived(delay, slack, spare, n_obs_steps, fits):
    period = delay + slack
    clock = Clock(n_obs_steps, period + delay + spare)
    player = DelayedPlayer(clock, [5], delay, period, fits)
    actions = [
        player.select_action({"step": torch.tensor([step])} if player.needs_observation else {})[0].tolist()
        for step in range(30)
    ]
    assert actions == [[max(0, step - delay) // period * period, step] for step in range(30)]
    for step, (history, _, overlap) in zip(range(0, 30, period), clock.requests, strict=True):
        assert history == [max(0, step - age) for age in reversed(range(n_obs_steps))]
        old = [[step - period, step + position] for position in range(delay)]
        expected = {"committed_actions": old} if fits and step else {}
        assert {key: values[0].tolist() for key, values in overlap.items()} == expected
    assert len({seeds[0] for _, seeds, _ in clock.requests}) == len(clock.requests)


@pytest.mark.parametrize(("n_action_steps", "delay", "period"), [(4, 2, 4), (8, 3, 5), (1, 3, 3)])
def test_the_simulator_idles_and_then_gets_what_was_predicted_that_many_steps_before(n_action_steps, delay, period):
    policy, chunks = tiny_policy("act", {STATE: [3]}, n_action_steps=n_action_steps).eval(), []
    policy.model.register_forward_hook(lambda module, inputs, chunk: chunks.append(chunk[0]))
    evaluate(policy, n_episodes=1, inference_delay=delay, real_time_chunking=False)
    played = [torch.zeros(delay, 2), *(chunk[delay : delay + period] for chunk in chunks)]
    np.testing.assert_array_equal(ProbeConfig.received[0], torch.cat(played)[:12])


@pytest.mark.parametrize("kind", ["act", "diffusion", "flow"])
def test_fitting_changes_the_actions_only_from_the_second_chunk_on(kind):
    policy, received = tiny_policy(kind, {STATE: [3]}, n_action_steps=4, **RELATIVE).eval(), []
    for fits in True, False:
        evaluate(policy, n_episodes=1, inference_delay=2, real_time_chunking=fits)
        received.append(np.array(ProbeConfig.received[0]))
    assert (received[0][:6] == received[1][:6]).all() and (received[0][6] != received[1][6]).any()


@pytest.mark.slow
@pytest.mark.parametrize("sends_policy", [False, True])
def test_workers_change_no_result_and_no_replayed_video(monkeypatch, sends_policy):
    monkeypatch.setattr(resources, "core_share", lambda *_: 4)
    monkeypatch.setattr(Runner, "_can_send", lambda *_: sends_policy)
    policy, settings = tiny_policy("flow", {STATE: [3]}, **RELATIVE).eval(), {"inference_delay": 2, "n_videos": 1}
    here, apart = (evaluate(policy, n, **settings).episodes for n in (0, 1 if sends_policy else 2))
    assert here == apart and here[2].video and len({episode.sum_reward for episode in here}) == 6


def test_the_commands_take_the_delay_and_record_it(toy_data, tmp_path):
    flags = [*PROBE, "--eval.n_videos=0", "--eval.inference_delay=1"]
    run = train_toy(toy_data, tmp_path / "run", *flags, "--steps=1", policy="flow")
    for name, own in {"delayed": flags, "plain": flags[:-1]}.items():
        assert run_here("eval", f"--policy.path={run}", *own, f"--output_dir={tmp_path / name}") == 0
    folders = run / "eval/000001", tmp_path / "delayed", tmp_path / "plain"
    trained, delayed, plain = (read_json(folder / "eval_info.json") for folder in folders)
    assert trained["per_episode"] == delayed["per_episode"] != plain["per_episode"]
    assert (delayed["eval"]["inference_delay"], delayed["eval"]["real_time_chunking"]) == (1, True)


@pytest.mark.parametrize(
    ("kind", "settings", "delay", "message"),
    [
        ("tdmpc", {}, 1, "ACT, Diffusion and flow"),
        ("flow", {}, 4, "chunks of 7 .* at most 3"),
        ("act", {"n_action_steps": 1, "temporal_ensemble_coeff": 0.1}, 1, "temporal_ensemble_coeff=null"),
        ("act", {"chunk_size": 40}, 12, "no action would arrive"),
    ],
)
def test_a_delay_that_a_policy_cannot_play_is_refused(kind, settings, delay, message):
    policy = tiny_policy(kind, {STATE: [3]}, **settings)
    with pytest.raises(InputError, match=f"inference_delay={delay}.*{message}"):
        check_perturbations(EvalConfig(inference_delay=delay), policy.config, ProbeConfig())
