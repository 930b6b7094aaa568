import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lerobot_like import InputError, load_policy, make_env
from lerobot_like.backends import DeviceEnv
from lerobot_like.config.train import EvalConfig
from lerobot_like.envs.aloha.config import INSERTION, TRANSFER_CUBE, AlohaConfig
from lerobot_like.evaluation.evaluator import Evaluator
from lerobot_like.evaluation.perturbations import Perturbations, Perturber, shifted
from lerobot_like.evaluation.strengths import ladder, perturbations_of
from lerobot_like.features import STATE
from lerobot_like.runtime.stop import StopRequest
from lerobot_like.utils.settings import to_dict
from tests.evaluation.probe import CAMERA, ProbeConfig
from tests.helpers import tiny_policy, train_toy

CPU = DeviceEnv(torch.device("cpu"))
STRENGTHS = {"image_shift": 3, "brightness": 0.3, "state_noise": 0.2, "action_delay": 2}


def probe_policy(**settings):
    return tiny_policy("act", {CAMERA: [3, 16, 24], STATE: [3]}, n_action_steps=4, **settings).eval()


def evaluate(policy, n_workers=0, env=None, **settings):
    config = EvalConfig(**{"n_episodes": 6, "batch_size": 2, "seed": 0, "n_videos": 0} | settings)
    return Evaluator(env or ProbeConfig(), config, CPU, StopRequest(), n_workers).evaluate(policy)


def perturber(seed, **strengths):
    simulator = ProbeConfig().make()
    simulator.start(seed)
    return Perturber(Perturbations(**strengths), seed, simulator), simulator.observe()


@given(st.integers(1, 6), st.integers(1, 6), st.integers(-8, 8), st.integers(-8, 8))
def test_a_shift_repeats_the_edges(height, width, down, right):
    image = np.arange(height * width * 3, dtype=np.uint8).reshape(height, width, 3)
    padded = np.pad(image, [(8, 8), (8, 8), (0, 0)], mode="edge")
    expected = padded[8 - down : 8 - down + height, 8 - right : 8 - right + width]
    np.testing.assert_array_equal(shifted(image, down, right), expected)


def test_each_episode_has_one_offset_and_all_within_the_limit_occur():
    candidates, found = [(down, right) for down in range(-2, 3) for right in range(-2, 3)], set()
    for seed in range(80):
        episode, observation = perturber(seed, image_shift=1)
        first, later = (episode.observed(observation, step)[CAMERA] for step in (0, 7))
        np.testing.assert_array_equal(first, later)
        (offset,) = [each for each in candidates if np.array_equal(first, shifted(observation[CAMERA], *each))]
        found.add(offset)
    assert found == {(down, right) for down in (-1, 0, 1) for right in (-1, 0, 1)}


def test_brightness_scales_the_image_within_its_share_and_saturates():
    gains = []
    for seed in range(60):
        episode, _ = perturber(seed, brightness=0.4)
        dim, bright = episode.observed({CAMERA: np.uint8([[[100] * 3, [255] * 3]])}, 0)[CAMERA][0, :, 0].tolist()
        assert bright == pytest.approx(min(255, 2.55 * dim), abs=2)
        gains.append(dim / 100)
    assert 0.6 <= min(gains) < 0.7 and 1.3 < max(gains) <= 1.4


def test_noise_is_a_share_of_each_deviation_whichever_steps_are_observed():
    policy = probe_policy()
    policy.normalizer.stats(STATE)["std"].copy_(torch.tensor([10.0, 1, 0]))
    noise_std = perturbations_of(EvalConfig(state_noise=0.5), policy, ProbeConfig()).noise_std
    episode, observation = perturber(0, noise_std=noise_std)
    clean = observation[STATE].copy()
    seen = np.stack([episode.observed(observation, step)[STATE] for step in range(2000)])
    assert (seen - clean).std(0) == pytest.approx([5, 0.5, 0], rel=0.06) and seen.dtype == np.float32
    assert len(np.unique(seen[:, 0])) > 1990 and np.array_equal(observation[STATE], clean)
    for seed, is_same in (0, True), (1, False):
        skipping, _ = perturber(seed, noise_std=noise_std)
        assert np.array_equal(skipping.observed(observation, 150)[STATE], seen[150]) == is_same


def test_noise_without_a_stored_deviation_is_estimated_aloud_or_refused(capsys):
    config = EvalConfig(state_noise=1)
    noise_std = perturbations_of(
        config, probe_policy(normalization_mapping={"STATE": "MIN_MAX"}), ProbeConfig()
    ).noise_std
    assert noise_std[STATE] == pytest.approx(2 / 12**0.5) and "only the range" in capsys.readouterr().err
    with pytest.raises(InputError, match="no statistics"):
        perturbations_of(config, probe_policy(normalization_mapping={"STATE": "IDENTITY"}), ProbeConfig())


@pytest.mark.slow
def test_noise_reaches_the_parts_that_a_state_is_built_from(toy_data, tmp_path):
    columns = '--dataset.columns={observation.state: ["observation.state[2:3]", "observation.state[0:1]"]}'
    policy = load_policy(train_toy(toy_data, tmp_path, columns, "--steps=1"))
    last, first = policy.normalizer.stats(STATE)["std"].tolist()
    noise_std = perturbations_of(EvalConfig(state_noise=1), policy, ProbeConfig()).noise_std
    assert noise_std[STATE].tolist() == [first, 0, last]


def test_noise_reaches_a_state_that_only_the_dataset_had_under_another_name():
    policy = tiny_policy("act", {STATE: [3]}, rename_map={"state": STATE})
    assert perturbations_of(EvalConfig(state_noise=1), policy, ProbeConfig()).noise_std.keys() == {STATE}


def test_every_action_arrives_exactly_that_late(monkeypatch):
    policy, sent = probe_policy(), []
    select_action = policy.select_action
    monkeypatch.setattr(policy, "select_action", lambda seen: sent.append(select_action(seen)) or sent[-1])
    evaluate(policy, n_episodes=1, action_delay=5)
    np.testing.assert_array_equal(ProbeConfig.received[0], np.concatenate([np.zeros((5, 2)), *sent[:7]]))


def test_each_perturbation_reaches_the_policy_and_follows_from_the_seed():
    def returns(**settings):
        return [episode.sum_reward for episode in evaluate(policy, batch_size=1, **settings).episodes]

    policy = probe_policy()
    plain = returns(n_episodes=3)
    for name, strength in STRENGTHS.items():
        perturbed = returns(n_episodes=3, **{name: strength})
        assert perturbed != plain and perturbed[2:] == returns(n_episodes=1, seed=2, **{name: strength}), name


@pytest.mark.slow
def test_workers_give_the_same_perturbed_episodes_and_replays():
    policy, settings = probe_policy(), STRENGTHS | {"n_videos": 2, "batch_size": 6}
    episodes = evaluate(policy, 2, **settings).episodes
    assert episodes == evaluate(policy, 0, **settings).episodes and episodes[5].video


@pytest.mark.parametrize("strengths", [{}, STRENGTHS])
@pytest.mark.slow
def test_the_videos_are_the_failed_episodes_as_they_were_scored(strengths):
    policy = probe_policy()
    live = evaluate(policy, n_videos=6, **strengths).episodes
    assert len({episode.video for episode in live}) == 6
    for n_videos, seeds in (1, [2]), (3, [0, 2, 5]):
        result = evaluate(policy, n_videos=n_videos, **strengths)
        assert result.episodes == [
            each if each.seed in seeds else dataclasses.replace(each, video=None) for each in live
        ]
    assert result.failures() == [{"seed": 2, "stage": "near"}, {"seed": 5, "stage": "near"}]
    unreplayed = evaluate(policy, n_videos=1, replay_failures=False).episodes
    assert [episode.seed for episode in unreplayed if episode.video] == [0]


def test_a_replay_that_goes_otherwise_is_not_shown(capsys):
    episodes = evaluate(probe_policy(), env=ProbeConfig(follows_seed=False), n_videos=2).episodes
    assert [episode.seed for episode in episodes if episode.video] == [0, 1]
    assert "seed 2, 5 has no video" in capsys.readouterr().err


def test_the_ladder_has_only_what_applies():
    rungs = list(ladder(EvalConfig(max_episode_steps=4), tiny_policy("act", {STATE: [3]}), ProbeConfig()))
    assert [(rung.flag, rung.strength) for rung in rungs] == [
        *(("eval.state_noise", strength) for strength in (0.03, 0.1, 0.3)),
        *(("eval.action_delay", strength) for strength in (1, 3)),
    ]
    rungs = ladder(EvalConfig(), tiny_policy("act", {STATE: [14]}), AlohaConfig(object_range=1.25))
    assert [rung.env.object_range for rung in rungs if rung.flag == "env.object_range"] == [1.5, 2]


@pytest.mark.slow
@pytest.mark.parametrize(("task", "centres"), [(TRANSFER_CUBE, [(0.1, 0.5)]), (INSERTION, [(0.15, 0.5), (-0.15, 0.5)])])
def test_the_object_range_scales_alohas_region_about_its_centre(task, centres):
    def places(env):
        return np.array([env.start(seed) or list(env.places().values()) for seed in range(40)])

    plain, wide = (make_env("aloha", task=task, obs_type="environment_state_agent_pos", object_range=n) for n in (1, 2))
    offsets = places(plain) - centres
    np.testing.assert_allclose(offsets.max(0), -offsets.min(0), atol=0.02)
    np.testing.assert_allclose(places(wide) - centres, 2 * offsets, atol=1e-12)
    # A recording's cache key is made of these.
    assert to_dict(wide.config) == to_dict(plain.config) | {"object_range": 2} and "object_range" not in to_dict(
        plain.config
    )
    before, idle = plain.observe()[STATE], plain.idle_action()
    for _ in range(8):
        plain.advance(idle)
    np.testing.assert_allclose(plain.observe()[STATE], before, atol=0.1)
