import sys

import av
import numpy as np
import pytest

from lerobot_like import InputError, load_policy, make_env
from lerobot_like.config.merge import read_preset
from lerobot_like.envs import DMControlConfig
from lerobot_like.envs.simulator import UnstableSimulation
from tests.helpers import assert_same_bits, logged, read_json, refusal, run_apart, run_here

pytestmark = pytest.mark.slow

PRESET = "tdmpc-dm-control-small"
SHORT = [f"--preset={PRESET}", "--env.task=reacher-easy", "--env.episode_length=6", "--batch_size=8", "--log_freq=2"]
SHORT += ["--online.steps_between_rollouts=2", "--eval.n_episodes=2", "--scheduler.type=constant"]


def flat(observation):
    return np.concatenate([np.ravel(values) for values in observation.values()]).astype(np.float32)


@pytest.mark.parametrize("task", ["walker-walk", "cartpole-swingup", "reacher-easy", "ball_in_cup-catch"])
def test_an_episode_is_the_suites_own_for_its_seed_whatever_came_before(task):
    env = make_env("dm_control", task=task, action_repeat=3)
    env.reset(seed=1)
    env.step(np.ones(env.action_space.shape))

    from dm_control import suite  # Only now that OpenGL is selected.

    original = suite.load(*task.split("-"), task_kwargs={"random": 2**32 - 1})
    assert np.array_equal(env.reset(seed=2**32 - 1)[0]["observation.state"], flat(original.reset().observation))
    for action in np.random.default_rng(0).uniform(-1.5, 1.5, (20, *env.action_space.shape)):
        steps = [original.step(action.clip(-1, 1)) for _ in range(3)]
        observation, reward, *_ = env.step(action)
        assert np.array_equal(observation["observation.state"], flat(steps[-1].observation))
        assert reward == pytest.approx(sum(step.reward for step in steps), rel=1e-12)


@pytest.mark.parametrize(("settings", "n_actions", "n_steps"), [({}, 143, 1000), ({"episode_length": 5}, 5, 35)])
def test_an_episode_ends_at_the_time_limit_which_is_not_terminal(settings, n_actions, n_steps):
    env = make_env("dm_control", task="cartpole-balance", action_repeat=7, **settings)
    env.reset(seed=0)
    endings = [env.step(np.zeros(1))[2:4] for _ in range(env.config.time_limit)]
    assert endings == [(False, False)] * (n_actions - 1) + [(False, True)]
    assert env.physics.time() == pytest.approx(0.01 * n_steps)


@pytest.mark.parametrize(("task", "dims"), [("reacher-easy", [0]), ("walker-walk", []), ("cartpole-swingup", [])])
def test_only_unlimited_joints_that_are_observed_in_radians_count_as_angles(task, dims):
    assert DMControlConfig(task).angle_dims() == dims  # The reacher's wrist has limits, and the others give cosines.


def test_diverging_physics_is_reported():
    env = make_env("dm_control", task="cartpole-balance")
    env.reset(seed=0)
    with pytest.raises(UnstableSimulation):
        env.step(np.full(1, np.nan))


def test_an_unknown_task_is_refused_with_the_valid_ones(capsys, tmp_path):
    message = refusal(capsys, "train", f"--preset={PRESET}", "--env.task=Walker_Wolk", f"--output_dir={tmp_path}/run")
    assert "Did you mean walker-walk?" in message and "ball_in_cup-catch, cartpole-balance" in message
    assert not (tmp_path / "run").exists()
    with pytest.raises(InputError, match="cannot be 'walker'"):
        make_env("dm_control", task="walker")


def test_every_task_has_one_name_however_it_is_spelled():
    assert make_env("dm_control", task="cup-catch").config.task == "ball_in_cup-catch"  # TD-MPC's name for it.
    assert DMControlConfig("pointmass-easy").task == "point_mass-easy"

    from lerobot_like.envs.dm_control.upstream import TASKS

    for task in TASKS:
        spellings = task, task.replace("_", "-"), task.replace("-", "_"), task.replace("-", "/"), task.upper()
        assert {DMControlConfig(spelling).task for spelling in spellings} == {task}


def test_it_steps_without_opengl():
    script = """
import pytest
from lerobot_like import InputError, make_env
env = make_env("dm_control", task="walker-walk")
env.reset(seed=0)
env.step(env.action_space.sample())
for needs_opengl in env.render, lambda: make_env("dm_control", task="quadruped-escape"):
    pytest.raises(InputError, needs_opengl).match("MUJOCO_GL")
"""
    run_apart([sys.executable, "-c", script], MUJOCO_GL="off")


def test_the_preset_collects_100_episodes_and_keeps_them_all():
    preset = read_preset(PRESET)
    online, n_rounds = preset["online"], (preset["steps"] - 1) // preset["online"]["steps_between_rollouts"]
    assert online["n_random_episodes"] + n_rounds * online["n_episodes"] == 100
    assert online["capacity"] >= 100 * (1000 + 1)


def test_the_preset_trains_resumes_exactly_and_is_evaluated_with_videos_and_perturbations(tmp_path, capsys):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    assert run_here("train", *SHORT, "--steps=6", f"--output_dir={whole}", "--eval.n_videos=1") == 0
    assert run_here("train", *SHORT, "--steps=3", f"--output_dir={parts}", "--eval_freq=0") == 0
    assert run_here("train", *SHORT, "--resume=true", "--steps=6", "--eval_freq=0", f"--output_dir={parts}") == 0
    assert_same_bits(whole, parts)
    assert load_policy(parts).config.angle_dims == [0]
    assert logged(whole, "online_episodes")[-1][1] > read_preset(PRESET)["online"]["n_random_episodes"]

    with av.open(whole / "eval/000006/videos/seed_1000.mp4") as video:
        frames = [frame.to_ndarray(format="rgb24").astype(int) for frame in video.decode(video=0)]
    assert len(frames) == 6 and frames[0].std() > 10 and np.abs(frames[0] - frames[-1]).max() > 50

    flags = f"--policy.path={whole}", "--eval.n_episodes=1", "--eval.n_videos=0", f"--output_dir={tmp_path}/eval"
    assert "reads no camera" in refusal(capsys, "eval", *flags, "--eval.image_shift=1")
    assert run_here("eval", *flags, "--eval.state_noise=0.1", "--eval.action_delay=1") == 0
    assert read_json(tmp_path / "eval/eval_info.json")["per_episode"][0]["length"] == 6
