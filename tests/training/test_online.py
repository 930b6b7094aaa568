import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from lerobot_like import make_env
from lerobot_like.backends.updater import Updater
from lerobot_like.datasets.replay import ReplayBuffer
from tests.helpers import (
    PENDULUM,
    assert_same_bits,
    logged,
    read_json,
    refusal,
    run_here,
    toy_flags,
    train_toy,
    weights,
)


class Corridor(gymnasium.Env):
    """Ends for good after `length` steps. It observes a bit of everything, and cannot render."""

    action_space = gymnasium.spaces.Box(0, 10, (1, 2))
    observation_space = gymnasium.spaces.Dict(
        place=gymnasium.spaces.Box(0, 99, (1,)),
        door=gymnasium.spaces.Discrete(2),
        pixels=gymnasium.spaces.Box(0, 255, (3, 6, 8), np.uint8),
    )

    def __init__(self, length=4):
        self.length = length

    def reset(self, seed=None, options=None):
        self.place = 0
        return self.seen(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.place += 1
        return self.seen(), float(self.place), self.place == self.length, False, {}

    def seen(self):
        return {"place": np.float32([self.place]), "door": 1, "pixels": np.full((3, 6, 8), self.place, np.uint8)}


gymnasium.register("Corridor-v0", Corridor, max_episode_steps=6)


def replay(run):
    return load_file(run / "checkpoints/last/training_state/replay.safetensors")


@given(st.lists(st.integers(1, 6), min_size=1, max_size=12), st.integers(7, 20), st.booleans())
def test_the_buffer_holds_the_latest_complete_episodes_and_windows_stay_inside_them(lengths, capacity, reloaded):
    buffer = ReplayBuffer(capacity)
    for episode, length in enumerate(lengths):
        values = np.arange(length + 1.0)[:, None] + 100 * episode
        buffer.add({"observation.state": values, "action": values})
        if reloaded:
            state, buffer = buffer.state(), ReplayBuffer(capacity)
            buffer.restore(state)
    kept = [episode for episode in range(len(lengths)) if sum(n + 1 for n in lengths[episode:]) <= capacity]
    steps = [(episode, step) for episode in kept for step in range(lengths[episode])]
    assert buffer.n_steps == len(steps)
    batch = buffer.read(buffer.rows_of(np.arange(len(steps))), {"observation.state": range(4), "action": range(3)})
    for row, (episode, step) in enumerate(steps):
        for key, size, last in ("observation.state", 4, lengths[episode]), ("action", 3, lengths[episode] - 1):
            assert batch[key][row, :, 0].tolist() == [100 * episode + min(step + t, last) for t in range(size)]
            assert batch[f"{key}_is_pad"][row].tolist() == [step + t > last for t in range(size)]


@pytest.mark.parametrize(("length", "rows", "terminal"), [(4, 5, [0, 0, 0, 1, 0]), (9, 7, [0] * 7)])
@pytest.mark.slow
def test_a_time_limit_is_not_a_terminal_state(tmp_path, length, rows, terminal):
    env = ["--env.type=gym", "--env.task=Corridor-v0", f"--env.kwargs={{length: {length}}}", "--eval.n_episodes=1"]
    run = train_toy(None, tmp_path, *env, "--online.n_random_episodes=1", "--steps=1", policy="tdmpc")
    kept = replay(run)
    assert kept["next.terminal"].tolist() == terminal
    assert kept["observation.state"].tolist() == [[place, 0, 1] for place in range(rows)]  # The last one too.
    assert kept["observation.image"][:, 0, 0, 0].tolist() == list(range(rows))
    assert kept["next.reward"][:-1].tolist() == list(range(1, rows))
    assert read_json(run / "eval/000001/eval_info.json")["overall"]["avg_sum_reward"] == sum(range(rows))
    assert weights(run)["normalizer.action.max"].tolist() == [10, 10]


def test_a_gym_environment_is_gymnasiums_own():
    ours, upstream = make_env("gym", task="Pendulum-v1"), gymnasium.make("Pendulum-v1")
    assert np.array_equal(ours.reset(seed=3)[0]["observation.state"], upstream.reset(seed=3)[0])
    for action in np.random.default_rng(0).uniform(-2, 2, (200, 1)).astype(np.float32):
        (seen, *outcome, _), (expected, *expected_outcome, _) = ours.step(action), upstream.step(action)
        assert np.array_equal(seen["observation.state"], expected) and outcome == expected_outcome
    assert outcome[1:] == [False, True]


@pytest.mark.slow
def test_an_online_run_resumes_exactly_with_its_buffer(tmp_path, capsys):
    flags = [*PENDULUM, "--log_freq=4", "--online.capacity=55", "--online.action_noise=0.2"]
    baseline = train_toy(None, tmp_path / "baseline", *flags, "--steps=12", policy="tdmpc")
    parts = train_toy(None, tmp_path / "parts", *flags, "--steps=7", policy="tdmpc")
    assert run_here("train", "--resume=true", f"--output_dir={parts}", "--steps=12", "--eval.n_videos=1") == 0
    assert_same_bits(baseline, parts)
    assert logged(baseline, "online_return", "online_episodes") == logged(parts, "online_return", "online_episodes")
    assert replay(baseline)["episode_rows"].tolist() == [13] * 4 and replay(baseline)["episodes_played"] == 6
    assert "--env.episode_length was 12" in refusal(
        capsys, "train", "--resume=true", f"--output_dir={parts}", "--env.episode_length=5"
    )
    assert list(parts.glob("eval/000012/videos/*.mp4"))


@pytest.mark.slow
def test_offline_then_online_mixes_the_batches(pusht_zarr, tmp_path, monkeypatch):
    batches, step = [], Updater.step
    monkeypatch.setattr(Updater, "step", lambda self, batch, *rest: batches.append(batch) or step(self, batch, *rest))
    env = ["--env.type=pusht", "--env.obs_type=environment_state_agent_pos", "--env.episode_length=9", "--eval_freq=0"]
    online = ["--online.enable=true", "--online.offline_steps=2", "--online.replay_share=0.25"]
    run = train_toy(pusht_zarr, tmp_path, *env, *online, "--dataset.episodes=[0,1]", "--steps=4", policy="tdmpc")
    collected = replay(run)["action"]
    assert [int(torch.isin(batch["action"][:, 0, 0], collected).sum()) for batch in batches] == [0, 0, 3, 3]


@pytest.mark.parametrize(
    ("kind", "flags", "named"),
    [
        ("act", PENDULUM, "--policy.type=tdmpc"),
        ("tdmpc", [*PENDULUM, "--online.enable=false"], "--dataset.root"),
        ("tdmpc", [*PENDULUM, "--online.offline_steps=5"], "--dataset.root"),
        ("tdmpc", [*PENDULUM, "--online.capacity=12"], "13 or more"),
        ("tdmpc", [*PENDULUM, "--eval.seed=3500000000"], "overlap"),
        ("tdmpc", ["--env.type=gym"], "--env.task"),
        ("tdmpc", ["--env.type=gym", "--env.task=Pendulun-v1"], "Pendulum"),
        ("tdmpc", ["--env.type=gym", "--env.task=CartPole-v1"], "continuous"),
    ],
)
def test_bad_input(tmp_path, capsys, kind, flags, named):
    assert named in refusal(capsys, "train", *toy_flags(None, tmp_path / "run", *flags, policy=kind))
    assert not (tmp_path / "run").exists()


def test_only_the_command_line_may_ask_for_an_import(tmp_path, capsys):
    task = "--env.task=tests.training.test_online:Corridor-v0"
    run = train_toy(None, tmp_path / "run", "--env.type=gym", task, "--steps=1", "--eval_freq=0", policy="tdmpc")
    flags = [f"--policy.path={run}", "--eval.n_episodes=1", f"--output_dir={tmp_path}/score"]
    assert task in refusal(capsys, "eval", *flags)
    assert run_here("eval", *flags, task) == 0
