import io
import itertools
from types import SimpleNamespace

import av
import numpy as np
import pytest
import torch
from scipy.stats import binomtest

from lerobot_like import load_policy, make_env
from lerobot_like.backends import DeviceEnv
from lerobot_like.envs.aloha.config import AlohaConfig
from lerobot_like.evaluation.episode import Episodes
from lerobot_like.evaluation.metrics import EvalResult, wilson_interval
from lerobot_like.evaluation.rollout import Rollout, run_batch
from lerobot_like.simulation.simulators import Simulators
from tests.helpers import ALOHA, SHORT_EVAL, TINY, assert_same_bits, command, contents, read_json, run_apart, run_here

CPU = DeviceEnv(torch.device("cpu"))


@pytest.fixture(scope="module")
def run(aloha_data, tmp_path_factory):
    """Trained just enough to swing an arm at the cube."""
    run = tmp_path_factory.mktemp("run")
    flags = [*TINY, *ALOHA, *SHORT_EVAL, "--policy.chunk_size=50", "--policy.n_action_steps=50", "--optimizer.lr=3e-3"]
    flags += [
        "--policy.use_vae=false",
        "--policy.dropout=0",
        "--steps=1000",
        "--eval_freq=600",
        "--policy.dim_model=32",
    ]
    assert run_here("train", *flags, f"--dataset.root={aloha_data}", f"--output_dir={run}") == 0
    return run


def rollout(policy, env, seeds, video_seeds):
    return run_batch(Rollout(seeds, video_seeds, env.time_limit), policy, CPU, Episodes(Simulators(env), seeds))


def open_loop(actions):
    """A policy that plays (steps, episodes, 14) without observing."""
    steps = iter(torch.from_numpy(actions))
    return SimpleNamespace(reset=lambda seeds: None, needs_observation=False, select_action=lambda _: next(steps))


@pytest.mark.slow
def test_success_rewards_and_holding_are_told_apart():
    envs = [make_env("aloha", task="AlohaTransferCube-v0", obs_type="environment_state_agent_pos") for _ in range(4)]
    actions, rewards = np.zeros((400, 4, 14), np.float32), np.zeros((400, 4))
    for seed, env in enumerate(envs):
        env.start(seed)
        for step, action in enumerate(itertools.islice(env.expert(), 400)):
            actions[step, seed], rewards[step, seed] = action, env.advance(action).reward
    actions[350:, 1, 6] = 1  # Drops the cube after the handover.
    actions[:, 2, 13] = 1  # Never closes its gripper.
    actions[100:, 3] = np.nan
    results = rollout(open_loop(actions), envs[0].config, range(4), range(0))

    assert [(each.success, each.held, each.unstable) for each in results] == [
        (True, True, False),
        (True, False, False),
        (False, False, False),
        (False, False, True),
    ]
    ended = int(rewards[:, 0].argmax()) + 1
    assert (results[0].length, results[0].sum_reward, results[0].max_reward) == (ended, rewards[:ended, 0].sum(), 4)
    overall = EvalResult(AlohaConfig(), results, seconds=1).overall()
    assert (overall["pc_success"], overall["pc_held"], overall["n_unstable"]) == (50, 25, 1)


@pytest.mark.parametrize(("successes", "trials"), [(0, 10), (3, 7), (97, 100), (50, 50)])
def test_the_interval_is_wilsons(successes, trials):
    assert wilson_interval(successes, trials) == pytest.approx(
        binomtest(successes, trials).proportion_ci(method="wilson")
    )


@pytest.mark.slow
def test_only_frames_that_are_read_are_rendered(run, monkeypatch):
    settings = read_json(run / "checkpoints/last/pretrained_model/train_config.json")["env"] | {"episode_length": 120}
    envs = [make_env(**settings) for _ in range(2)]
    qualities, render = [], type(envs[0])._render_top
    monkeypatch.setattr(
        type(envs[0]), "_render_top", lambda env, *args: qualities.append(args[0]) or render(env, *args)
    )
    results = rollout(load_policy(run), envs[0].config, range(2), range(1))
    assert (qualities.count("fast"), qualities.count("plain"), len(qualities)) == (2 * 3, 60, 66)
    with av.open(io.BytesIO(results[0].video)) as video:
        frames = [frame.to_ndarray() for frame in video.decode(video=0)]
    assert len(frames) == 60 and not np.array_equal(frames[0], frames[-1]) and results[1].video is None


def test_training_evaluates_on_unseen_seeds_when_due_and_at_the_end(run):
    assert sorted(path.name for path in (run / "eval").iterdir()) == ["000600", "001000"]
    info = read_json(run / "eval/001000/eval_info.json")
    assert [episode["seed"] for episode in info["per_episode"]] == [1004, 1005, 1006]  # 1001 to 1003 were recorded.
    assert [bool(episode["video"]) for episode in info["per_episode"]] == [True, True, False]
    assert (run / "eval/001000" / info["per_episode"][0]["video"]).stat().st_size > 0


def test_recorded_seeds_are_refused(run, tmp_path, capsys):
    assert run_here("eval", f"--policy.path={run}", "--seed=990", f"--output_dir={tmp_path}") == 2
    assert "1001 to 1003. Use --seed=1004" in capsys.readouterr().err


@pytest.mark.slow
def test_any_number_of_processes_gives_the_same_result(run, tmp_path):
    flags = [f"--policy.path={run}", "--seed=40", "--env.episode_length=300", "--policy.device=cpu"]
    flags += ["--eval.n_episodes=7", "--eval.batch_size=2", "--eval.n_videos=3"]
    assert run_here("eval", *flags, "--num_sim_workers=0", f"--output_dir={tmp_path}/1") == 0
    run_apart(command("eval", *flags, f"--output_dir={tmp_path}/3", "--num_processes=3"))
    one, three = (read_json(tmp_path / name / "eval_info.json") for name in "13")
    assert one["overall"].pop("eval_s") > 0 < three["overall"].pop("eval_s")
    assert one == three
    assert [episode["seed"] for episode in one["per_episode"]] == list(range(40, 47))
    assert len({episode["sum_reward"] for episode in one["per_episode"]}) > 1, "equal scores would prove nothing"
    videos = contents(tmp_path / "1/videos")
    assert videos == contents(tmp_path / "3/videos") and len(videos) == 3


@pytest.mark.slow
def test_evaluating_does_not_change_the_run(aloha_data, tmp_path):
    flags = [*TINY, *ALOHA, *SHORT_EVAL, f"--dataset.root={aloha_data}", "--steps=4", "--log_freq=1"]
    for frequency in 0, 2:
        assert run_here("train", *flags, f"--eval_freq={frequency}", f"--output_dir={tmp_path}/{frequency}") == 0
    assert_same_bits(tmp_path / "0", tmp_path / "2")


def test_evaluation_takes_the_recordings_render_settings(aloha_data, tmp_path, capsys):
    flags = [*TINY, *ALOHA, *SHORT_EVAL, f"--dataset.root={aloha_data}", "--steps=1", "--env.render_quality=stock"]
    assert run_here("train", *flags, f"--output_dir={tmp_path}") == 0
    assert "--env.render_quality=fast" in capsys.readouterr().err
    assert read_json(tmp_path / "eval/000001/eval_info.json")["env"]["render_quality"] == "fast"


@pytest.mark.slow
def test_a_resumed_run_makes_up_for_an_evaluation_that_was_cut_off(aloha_data, tmp_path):
    flags = [*TINY, *ALOHA, *SHORT_EVAL, f"--dataset.root={aloha_data}", "--steps=1", f"--output_dir={tmp_path}"]
    assert run_here("train", *flags) == 0
    (tmp_path / "eval/000001").rename(tmp_path / "eval/.000001.abc.partial")
    assert run_here("train", *flags, "--resume=auto") == 0
    assert [path.name for path in (tmp_path / "eval").iterdir()] == ["000001"]


def test_a_policy_trained_with_no_environment_remembers_its_datasets(aloha_data, tmp_path):
    assert run_here("train", *TINY, f"--dataset.root={aloha_data}", "--steps=1", f"--output_dir={tmp_path}/run") == 0
    assert run_here("eval", f"--policy.path={tmp_path}/run", *SHORT_EVAL, f"--output_dir={tmp_path}/score") == 0
    env = read_json(tmp_path / "score/eval_info.json")["env"]
    assert (env["task"], env["render_quality"]) == ("AlohaTransferCube-v0", "fast")
