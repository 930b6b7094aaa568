import pkgutil

import numpy as np
import pytest
import torch
import zarr

from lerobot_like import load_dataset, make_env
from lerobot_like.datasets.formats.pusht import derived_columns
from tests.helpers import read_json, train_toy


@pytest.mark.parametrize("obs_type", ["pixels_agent_pos", "environment_state_agent_pos"])
def test_observations_and_rewards_match_gym_pusht(obs_type):
    ours = make_env("pusht", obs_type=obs_type)
    upstream = pkgutil.resolve_name("gym_pusht.envs:PushTEnv")(obs_type=obs_type)
    keys = {
        "pixels": "observation.image",
        "environment_state": "observation.environment_state",
        "agent_pos": "observation.state",
    }
    results = []
    for seed in 5, 6:
        results.append((ours.reset(seed=seed), upstream.reset(seed=seed)))
        actions = np.random.default_rng(seed).uniform(100, 400, (40, 2)).astype(np.float32)
        results += [(ours.step(action), upstream.step(action)) for action in actions]
        assert ours.upstream.block.position == upstream.block.position
    assert len({step[1] for step, _ in results if len(step) > 2}) > 3, "the block must move over the goal"
    for (observation, *outcome, _), (expected, *expected_outcome, _) in results:
        assert outcome == expected_outcome
        for name, values in expected.items():
            assert np.array_equal(observation[keys[name]], values.astype(observation[keys[name]].dtype))


@pytest.mark.parametrize("episode", [0, 77, 205])
@pytest.mark.slow
def test_replaying_a_demonstration_gives_its_keypoints_rewards_and_images(pusht_zarr, episode):
    dataset, group = load_dataset(pusht_zarr, [episode]), zarr.open_group(pusht_zarr, mode="r")
    first = int(np.append(0, group["meta/episode_ends"][:])[episode])
    states = group["data/state"][first : first + len(dataset)]
    images = group["data/img"][first : first + len(dataset)]
    env = make_env("pusht", obs_type="environment_state_agent_pos")
    env.reset(seed=0)
    for row, state in enumerate(states.tolist()):
        env.upstream.block.angle = state[4]  # Set first, because rotating the block moves it.
        env.upstream.agent.position, env.upstream.block.position = state[:2], state[2:4]
        for key, values in env.observe().items():
            np.testing.assert_allclose(dataset[row][key], values, atol=1e-3)
        assert torch.equal(dataset[row]["observation.image"].movedim(0, -1).float(), torch.from_numpy(images[row]))
        if row:
            assert dataset[row - 1]["next.reward"] == pytest.approx(env.upstream._get_coverage() / 0.95, abs=1e-5)
    assert dataset[-1]["next.reward"] > 0.8


def test_derived_rewards_and_success_match_the_simulator():
    env = make_env("pusht")
    env.reset(seed=0)
    env.upstream.block.angle, env.upstream.agent.position = np.pi / 4, (20, 20)
    for offset in 0.5, 3, 40, 200:
        env.upstream.block.position = 256 + offset, 256
        before = np.array([20, 20, 100, 100, 0])
        _, reward, terminated, *_ = env.step(np.float32([20, 20]))
        columns = derived_columns(np.stack([before, env.upstream.get_obs()]))
        assert (columns["next.reward"][0], columns["next.success"][0]) == (pytest.approx(reward), terminated)
        assert terminated == (offset == 0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("obs_type", "key"),
    [("pixels_agent_pos", "observation.image"), ("environment_state_agent_pos", "observation.environment_state")],
)
def test_the_policys_inputs_follow_the_observation_type(pusht_zarr, tmp_path, obs_type, key):
    flags = ["--env.type=pusht", f"--env.obs_type={obs_type}", "--env.episode_length=6", "--eval.n_episodes=2"]
    run = train_toy(pusht_zarr, tmp_path, *flags, "--dataset.episodes=[3]", "--steps=2", policy="diffusion")
    assert read_json(run / "checkpoints/last/pretrained_model/config.json")["input_features"].keys() == {
        key,
        "observation.state",
    }
    assert len(list(run.glob("eval/000002/videos/*.mp4"))) == 2
