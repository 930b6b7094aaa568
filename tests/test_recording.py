from pathlib import Path

import numpy as np
import torch

from lerobot_like import load_dataset, make_env
from lerobot_like.envs.aloha.config import AlohaConfig
from tests.helpers import ALOHA, TINY, command, contents, read_json, refusal, run_apart, run_here

TOP = "observation.images.top"


def test_replaying_an_episodes_actions_gives_its_frames_joints_and_rewards(aloha_data):
    note = read_json(aloha_data / "meta/recording.json")
    assert (note["seeds"], note["failed_seeds"]) == ([1001, 1002, 1003], [])
    env = make_env(**note["env"])
    observation, _ = env.reset(seed=1002)
    episode = list(load_dataset(aloha_data, episodes=[1]))
    for frame in episode:
        np.testing.assert_array_equal(frame["observation.state"], observation["observation.state"])
        assert np.abs(frame[TOP].permute(1, 2, 0).int().numpy() - observation[TOP]).mean() < 2
        observation, reward, success, truncated, _ = env.step(frame["action"].numpy())
        assert (reward, success, truncated) == (frame["next.reward"], frame["next.success"], frame["next.done"])
    assert len(episode) == 400 and episode[-1]["next.reward"] == 4
    assert "observation.environment_state" not in episode[0]


def test_two_processes_and_their_workers_record_the_same_files(aloha_data, tmp_path):
    flags = "--n_episodes=3", "--seed=1001", "--num_processes=2", "--num_sim_workers=1"
    done = run_apart(command("record", *ALOHA, *flags, f"--output_dir={tmp_path}"))
    assert "with 1 simulator worker" in done.stdout and not done.stderr
    assert contents(tmp_path) == contents(aloha_data)


def test_failed_episodes_are_left_out_and_counted(tmp_path, monkeypatch, capsys):
    make = AlohaConfig.make

    def make_clumsy(config):
        env = make(config)
        expert, attempts = env.expert, iter([False, True, False, True])
        env.expert = lambda: expert() if next(attempts) else iter([np.zeros(14, np.float32)] * 400)
        return env

    monkeypatch.setattr(AlohaConfig, "make", make_clumsy)
    flags = "--env.type=aloha", "--env.obs_type=environment_state_agent_pos", "--n_episodes=2", "--seed=0"
    monkeypatch.chdir(tmp_path)
    assert run_here("record", *flags, "--output_dir=.") == 0
    assert sorted(path.name for path in Path().iterdir()) == ["data", "meta"]
    assert "left out 2 failed episodes" in capsys.readouterr().out
    note = read_json(tmp_path / "meta/recording.json")
    assert (note["seeds"], note["failed_seeds"]) == ([1, 3], [0, 2])
    assert [load_dataset(tmp_path)[row]["next.reward"] for row in (399, 799)] == [4, 4]


def test_a_demonstration_can_end_before_the_time_limit_but_not_before_its_success(tmp_path, capsys):
    flags = "record", "--env.type=aloha", "--env.obs_type=environment_state_agent_pos", "--n_episodes=1"
    assert "max_episode_steps=2" in refusal(capsys, *flags, "--max_episode_steps=2", f"--output_dir={tmp_path}/none")
    assert run_here(*flags, "--max_episode_steps=300", f"--output_dir={tmp_path}/short") == 0
    dataset = load_dataset(tmp_path / "short")
    assert len(dataset) == 300 and dataset[-1]["next.done"] and dataset[-1]["next.success"]
    assert read_json(tmp_path / "short/meta/recording.json")["env"]["episode_length"] == 400


def test_train_records_once_and_then_reuses(tmp_path, cache, capsys):
    flags = [*TINY, *ALOHA, "--record.n_episodes=1", "--steps=1", "--eval_freq=0"]
    assert run_here("train", *flags, f"--output_dir={tmp_path}/first") == 0
    assert "recorded 1 episode " in capsys.readouterr().out
    assert run_here("train", *flags, "--seed=5", f"--output_dir={tmp_path}/second") == 0
    assert "reusing" in capsys.readouterr().out
    changed = "--env.render_quality=stock", "--env.episode_length=20"
    assert run_here("train", "--resume=true", "--steps=2", *changed, f"--output_dir={tmp_path}/first") == 0
    assert "reusing" in capsys.readouterr().out
    assert run_here("train", *flags, "--env.observation_width=40", f"--output_dir={tmp_path}/wider") == 0
    assert len(list((cache / "recordings").iterdir())) == 2


def test_lerobot_reads_the_same_frames(aloha_data, tmp_path, lerobot_python):
    rows = [0, 399, 400, 777, 1199]
    script = f"""
import sys, torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset
dataset = LeRobotDataset("local/recorded", root=sys.argv[1])
assert len(dataset) == 1200 and "cube" in dataset[0]["task"] and "action" in dataset.meta.stats
torch.save([dataset[row] for row in {rows}], sys.argv[2])
"""
    run_apart([lerobot_python, "-c", script, aloha_data, tmp_path / "frames.pt"], HF_HUB_OFFLINE="1")
    dataset = load_dataset(aloha_data)
    for row, theirs in zip(rows, torch.load(tmp_path / "frames.pt", weights_only=True), strict=True):
        ours = dataset[row]
        torch.testing.assert_close(theirs[TOP] * 255, ours.pop(TOP).float(), rtol=0, atol=2)
        torch.testing.assert_close({key: theirs[key] for key in ours}, ours)
