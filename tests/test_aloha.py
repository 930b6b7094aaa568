import ctypes.util
import itertools
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from lerobot_like import make_env
from lerobot_like.envs import opengl, opengl_probe
from tests.helpers import ALOHA, SHORT_EVAL, TINY, command, read_json, run_apart

TASKS = ["AlohaTransferCube-v0", "AlohaInsertion-v0"]
TOP = "observation.images.top"
STATE_ONLY = "environment_state_agent_pos"
NO_EGL = {"__EGL_VENDOR_LIBRARY_FILENAMES": "/nonexistent"}


@pytest.mark.parametrize("task", TASKS)
def test_joints_rewards_and_pixels_are_stock_gym_alohas(task, monkeypatch):
    ours, blind = make_env("aloha", task=task), make_env("aloha", task=task, obs_type=STATE_ONLY)
    stock = gymnasium.make(f"gym_aloha:gym_aloha/{task}", obs_type="pixels_agent_pos", max_episode_steps=400)
    physics = stock.unwrapped._env.physics
    np.testing.assert_array_equal(ours.reset(seed=7)[0][TOP], stock.reset(seed=7)[0]["pixels"]["top"])
    blind.reset(seed=7)
    rewards = set()
    for step, action in enumerate(itertools.islice(blind.expert(), 330)):
        with monkeypatch.context() as patch:
            if step % 80:  # Three renders at every step would take minutes.
                patch.setattr(physics, "render", lambda **_: np.zeros((480, 640, 3), np.uint8))
            expected, *expected_outcome = stock.step(action)
        observation, *outcome = blind.step(action)
        assert outcome == expected_outcome
        np.testing.assert_array_equal(blind.physics.data.qpos, physics.data.qpos)
        np.testing.assert_array_equal(observation["observation.state"], expected["agent_pos"].astype(np.float32))
        np.testing.assert_array_equal(observation["observation.environment_state"], np.float32(physics.data.qpos[16:]))
        ours.advance(action)
        if step % 80 == 0:
            np.testing.assert_array_equal(ours.observe()[TOP], expected["pixels"]["top"])
        rewards.add(outcome[0])
    assert {0, 2, 4} <= rewards
    np.testing.assert_array_equal(ours.render(), stock.render())
    physics.free()


@pytest.mark.filterwarnings("ignore::UserWarning")  # Advice on unbounded spaces.
def test_it_is_a_gymnasium_environment_with_a_time_limit():
    env = make_env("aloha", observation_height=21, observation_width=35, render_quality="fast", episode_length=3)
    check_env(env)
    env.reset(seed=0)
    assert [env.step(np.zeros(14))[3] for _ in range(3)] == [False, False, True]


@pytest.mark.parametrize("quality", ["stock", "fast"])
@pytest.mark.parametrize("size", [(96, 128), (601, 801)])
def test_the_cube_is_where_the_stock_picture_has_it_at_any_size(quality, size):
    def cube_position(**settings):
        picture = make_env("aloha", task=TASKS[0], **settings).reset(seed=3)[0][TOP].astype(int)
        return (np.argwhere(picture[..., 0] > 2 * picture[..., 1] + 30).mean(0) + 0.5) / picture.shape[:2]

    found = cube_position(observation_height=size[0], observation_width=size[1], render_quality=quality)
    np.testing.assert_allclose(found, cube_position(), atol=0.01)


@pytest.mark.parametrize("task", TASKS)
def test_the_expert_succeeds_and_holds_on(task):
    env, held = make_env("aloha", task=task, obs_type=STATE_ONLY), 0
    for seed in range(20):
        env.start(seed)
        held += [env.advance(action) for action in itertools.islice(env.expert(), 400)][-1].success
    assert held >= 18


def test_without_egl_osmesa_is_found_and_exits_quietly():
    if not ctypes.util.find_library("OSMesa"):
        pytest.skip("libosmesa6 is not installed")
    script = """
import os
os.environ.pop("MUJOCO_GL", None), os.environ.pop("PYOPENGL_PLATFORM", None)
from lerobot_like import make_env
picture = make_env("aloha", observation_height=24, observation_width=32).reset(seed=0)[0]["observation.images.top"]
import torch
torch.optim.AdamW([torch.zeros(1)])  # It imports triton, which Mesa can make crash.
print(os.environ["MUJOCO_GL"], picture.std() > 10)
"""
    done = run_apart([sys.executable, "-c", script], **NO_EGL)
    assert (done.stdout.split(), done.stderr) == (["osmesa", "True"], "")


def test_egl_comes_first(monkeypatch):
    monkeypatch.delenv("MUJOCO_GL", raising=False)
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(opengl, "_probe", lambda backend, gpu: opengl.OpenGL({"MUJOCO_GL": backend}))
    assert opengl.search().variables == {"MUJOCO_GL": "egl"}


def test_a_rank_renders_on_the_egl_device_that_is_its_gpu():
    assert opengl_probe.egl_variables(0, [None, 1, 0]) == {"MUJOCO_EGL_DEVICE_ID": "2"}
    assert opengl_probe.egl_variables(0, [None]) == {}
    assert opengl.search(gpu=0).problem is None


def test_without_opengl_pixels_are_refused_and_state_works(tmp_path, cache):
    broken = {"MUJOCO_GL": "egl", "PYOPENGL_PLATFORM": "egl", **NO_EGL}
    flags = [*TINY, *ALOHA, "--record.n_episodes=1", "--steps=2", "--eval.n_episodes=1", f"--output_dir={tmp_path}/run"]
    refusal = run_apart(command("train", *flags), expect=2, **broken).stderr
    assert "apt-get install" in refusal and len(refusal.splitlines()) == 1
    assert not (tmp_path / "run").exists()

    done = run_apart(command("train", *flags, f"--env.obs_type={STATE_ONLY}"), **broken)
    assert "no videos" in done.stderr
    assert read_json(tmp_path / "run/eval/000002/eval_info.json")["overall"]["n_episodes"] == 1
    asked = run_apart(command("eval", f"--policy.path={tmp_path}/run", *SHORT_EVAL), expect=2, cwd=tmp_path, **broken)
    assert "--eval.n_videos=0" in asked.stderr
