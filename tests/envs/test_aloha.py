import ctypes.util
import itertools
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from lerobot_like import make_env
from lerobot_like.envs import AlohaConfig, opengl, opengl_probe
from tests.helpers import ALOHA, SHORT_EVAL, TINY, command, read_json, run_apart

TASKS = ["AlohaTransferCube-v0", "AlohaInsertion-v0"]
TOP = "observation.images.top"
STATE_ONLY = "environment_state_agent_pos"
NO_EGL = {"__EGL_VENDOR_LIBRARY_FILENAMES": "/nonexistent"}


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_joints_rewards_and_pixels_match_gym_aloha(task, monkeypatch):
    ours = make_env("aloha", task=task)
    state_only = make_env("aloha", task=task, obs_type=STATE_ONLY)
    upstream = gymnasium.make(f"gym_aloha:gym_aloha/{task}", obs_type="pixels_agent_pos", max_episode_steps=400)
    physics = upstream.unwrapped._env.physics
    np.testing.assert_array_equal(ours.reset(seed=7)[0][TOP], upstream.reset(seed=7)[0]["pixels"]["top"])
    state_only.reset(seed=7)
    rewards = set()
    for step, action in enumerate(itertools.islice(state_only.expert(), 330)):
        with monkeypatch.context() as patch:
            if step % 80:  # Three renders at every step would take minutes.
                patch.setattr(physics, "render", lambda **_: np.zeros((480, 640, 3), np.uint8))
            expected, *expected_outcome = upstream.step(action)
        observation, *outcome = state_only.step(action)
        assert outcome == expected_outcome
        np.testing.assert_array_equal(state_only.physics.data.qpos, physics.data.qpos)
        np.testing.assert_array_equal(observation["observation.state"], expected["agent_pos"].astype(np.float32))
        np.testing.assert_array_equal(observation["observation.environment_state"], np.float32(physics.data.qpos[16:]))
        ours.advance(action)
        if step % 80 == 0:
            np.testing.assert_array_equal(ours.observe()[TOP], expected["pixels"]["top"])
        rewards.add(outcome[0])
    assert {0, 2, 4} <= rewards
    np.testing.assert_array_equal(ours.render(), upstream.render())
    physics.free()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")  # Advice on unbounded spaces.
def test_it_is_a_gymnasium_environment_with_a_time_limit():
    env = make_env("aloha", observation_height=21, observation_width=35, render_quality="fast", episode_length=3)
    check_env(env)
    env.reset(seed=0)
    assert [env.step(np.zeros(14))[3] for _ in range(3)] == [False, False, True]


@pytest.mark.slow
@pytest.mark.parametrize("quality", ["stock", "fast"])
@pytest.mark.parametrize("size", [(96, 128), (601, 801)])
def test_the_cube_is_at_the_same_relative_position_at_any_size_and_quality(quality, size):
    def cube_position(**settings):
        image = make_env("aloha", task=TASKS[0], **settings).reset(seed=3)[0][TOP].astype(int)
        return (np.argwhere(image[..., 0] > 2 * image[..., 1] + 30).mean(0) + 0.5) / image.shape[:2]

    found = cube_position(observation_height=size[0], observation_width=size[1], render_quality=quality)
    np.testing.assert_allclose(found, cube_position(), atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_the_expert_succeeds_and_holds_the_goal(task):
    env = make_env("aloha", task=task, obs_type=STATE_ONLY)
    held = 0
    for seed in range(20):
        env.start(seed)
        held += [env.advance(action) for action in itertools.islice(env.expert(), 400)][-1].success
    assert held >= 18


def test_with_a_margin_the_insertion_expert_reaches_the_pin_sooner_and_holds_it():
    def successes(**settings):
        env = make_env("aloha", task="AlohaInsertion-v0", obs_type=STATE_ONLY, **settings)
        env.start(0)
        return [env.advance(action).success for action in itertools.islice(env.expert(), 320)]

    usual, further = successes(), successes(insertion_margin=0.015)
    assert further[-1] and further.index(True) < usual.index(True) - 5


def test_the_reported_positions_are_where_the_seed_puts_the_peg_and_the_socket():
    env = make_env("aloha", task="AlohaInsertion-v0", obs_type=STATE_ONLY)
    poses = env.reset(seed=3)[0]["observation.environment_state"]  # The peg's 7 values, then the socket's.
    assert env.places() == {"peg": pytest.approx(poses[:2]), "socket": pytest.approx(poses[7:9])}


@pytest.mark.slow
def test_without_egl_osmesa_is_found_and_exits_quietly():
    if not ctypes.util.find_library("OSMesa"):
        pytest.skip("libosmesa6 is not installed")
    script = """
import os
os.environ.pop("MUJOCO_GL", None), os.environ.pop("PYOPENGL_PLATFORM", None)
from lerobot_like import make_env
image = make_env("aloha", observation_height=24, observation_width=32).reset(seed=0)[0]["observation.images.top"]
import torch
torch.optim.AdamW([torch.zeros(1)])  # It imports triton, which Mesa can make crash.
from lerobot_like.envs import opengl
print(opengl.find().variables["MUJOCO_GL"], image.std() > 10)
"""
    done = run_apart([sys.executable, "-c", script], **NO_EGL)
    assert (done.stdout.split(), done.stderr) == (["osmesa", "True"], "")


def test_egl_is_preferred(monkeypatch):
    monkeypatch.delenv("MUJOCO_GL", raising=False)
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(opengl, "_probe", lambda backend, gpu: opengl.OpenGL({"MUJOCO_GL": backend}))
    assert opengl.search().variables == {"MUJOCO_GL": "egl"}


@pytest.mark.slow
def test_a_rank_renders_on_the_egl_device_that_is_its_gpu():
    assert opengl_probe.egl_variables(0, [None, 1, 0]) == {"MUJOCO_EGL_DEVICE_ID": "2"}
    assert opengl_probe.egl_variables(0, [None]) == {}
    found = opengl.search(gpu=0)
    assert found.problem is None and found.renderer


@pytest.mark.parametrize(
    ("renderer", "gpu", "obs_type", "warns"),
    [
        ("llvmpipe (LLVM 1, 256 bits)", 0, "pixels_agent_pos", True),
        ("llvmpipe (LLVM 2)", None, "pixels_agent_pos", False),
        ("llvmpipe (LLVM 3)", 0, STATE_ONLY, False),
        ("NVIDIA H100 80GB HBM3/PCIe/SSE2", 0, "pixels_agent_pos", False),
    ],
)
def test_a_gpu_host_that_renders_in_software_is_warned_once(
    monkeypatch, tmp_path, capsys, renderer, gpu, obs_type, warns
):
    monkeypatch.setattr(opengl, "_cached", opengl.OpenGL({"MUJOCO_GL": "egl"}, renderer=renderer))
    monkeypatch.setattr(opengl, "_NVIDIA_DEVICE", tmp_path / "absent")
    for _ in range(2):
        AlohaConfig(obs_type=obs_type).check_machine(gpu)
    errors = capsys.readouterr().err
    assert [errors.count(part) for part in (renderer, "NVIDIA_DRIVER_CAPABILITIES", "CPU-minutes")] == [warns] * 3


@pytest.mark.slow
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
