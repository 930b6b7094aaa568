"""Columns that a run does not use, and settings that would ruin it."""

import re
import shlex

import numpy as np
import pytest
import torch

from lerobot_like import load_policy
from lerobot_like.config.train import TrainConfig
from lerobot_like.datasets import stream
from lerobot_like.datasets.replay import ReplayBuffer
from lerobot_like.features import ACTION, REWARD, Feature
from lerobot_like.fitting import suitability
from lerobot_like.policies import DiffusionConfig, TDMPCConfig
from tests.helpers import PENDULUM, refusal, run_here, toy_flags, train_toy
from tests.named_data import JOINTS, STATE, noise, write_joints, write_named


def cameras(names):
    return {f"observation.images.{name}": ("yuv420p", {}) for name in names}


def fine_tune(base, data, *flags):
    return "train", f"--policy.path={base}", f"--dataset.root={data}", f"--output_dir={data}-run", "--steps=1", *flags


def test_every_unused_column_is_named_with_a_flag_that_uses_it(tmp_path, capsys):
    columns = {STATE: noise(3), "action": noise(2), "action.hand": noise(), "gripper": noise(), "tactile": noise(2, 2)}
    columns |= {"next.reward": noise(), "annotation.action.label": noise()}
    root = write_named(tmp_path / "data", columns, cameras=cameras("a"))
    train_toy(root, tmp_path / "run", "--steps=1", "--dataset.cameras=[]")
    printed = capsys.readouterr()
    assert "does not read the camera observation.images.a" in printed.out
    action, state = printed.err.splitlines()
    assert "does not learn action.hand (1)." in action and "does not read gripper (1), tactile (2x2)." in state
    offered = shlex.split(re.search("--dataset.columns='.*'", state)[0])
    run = train_toy(root, tmp_path / "more", "--steps=1", "--dataset.cameras=[]", *offered)
    assert load_policy(run).config.input_features[STATE].shape == (8,)
    assert "does not read" not in capsys.readouterr().err


def test_a_stream_checks_the_datasets_that_its_statistics_skip(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(stream, "MAX_SAMPLED_EPISODES", 1)
    roots = f"[{write_named(tmp_path / 'a')},{write_named(tmp_path / 'b', {STATE: noise(3), 'action': noise(4)})}]"
    message = refusal(capsys, "train", *toy_flags(roots, tmp_path / "run", "--dataset.streaming=true", "--steps=1"))
    assert f"action is 2 in {tmp_path}/a, and 4 in {tmp_path}/b" in message and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("size", "settings", "warning"),
    [
        ((480, 640), {}, "only 2% of top"),
        ((128, 128), {}, "only 43%"),
        ((480, 640), {"crop_shape": (76, 76)}, "only 2%"),
        ((96, 96), {}, ""),
        ((480, 640), {"crop_shape": None}, ""),
        ((480, 640), {"resize_shape": (96, 96)}, ""),
    ],
)
def test_a_crop_that_hides_most_of_the_image_is_warned_of(capsys, size, settings, warning):
    inputs = {"small": Feature("VISUAL", (3, 96, 96)), "top": Feature("VISUAL", (3, *size))}
    suitability.check_settings(DiffusionConfig(input_features=inputs, **settings), TrainConfig(), None)
    printed = capsys.readouterr().err
    assert warning in printed and len(printed.splitlines()) == bool(warning)


@pytest.mark.parametrize("mode", ["QUANTILES", "QUANTILE10"])
def test_a_rare_action_gets_its_full_range_and_the_others_their_quantiles(tmp_path, capsys, mode):
    action = noise(4, rows=400)
    trigger = np.isin(np.arange(400), [100, 101, 300])
    action[:, 1], action[:, 2], action[:, 3] = trigger, 5, trigger + action[:, 3] / 1000
    names = {"action": ["arm", "trigger", "fixed", "noisy"]}
    root = write_named(tmp_path / "data", {STATE: noise(3, rows=400), "action": action}, names)
    run = train_toy(root, tmp_path / "run", "--steps=1", f"--policy.normalization_mapping.ACTION={mode}")
    widened, narrow = capsys.readouterr().err.splitlines()
    assert "action[trigger] changes so rarely" in widened and "action[noisy] has rare values" in narrow
    high = np.quantile(action[:, 0], 0.99 if mode == "QUANTILES" else 0.9)
    bounds = load_policy(run).normalizer.unnormalize("action", torch.tensor([[-1.0], [1.0]]))
    assert bounds[1, :3].tolist() == pytest.approx([high, 1, 5]) and bounds[0, 1] == 0


@pytest.mark.slow
def test_actions_that_would_be_clipped_and_frames_that_would_be_skipped_are_warned_of(tmp_path, capsys):
    root = write_named(tmp_path / "data", {STATE: 100 * noise(3), "action": noise(2)})
    modes = "--policy.normalization_mapping={ACTION: MEAN_STD, STATE: IDENTITY}"
    train_toy(root, tmp_path / "run", "--steps=1", modes, "--policy.drop_n_last_frames=7", policy="diffusion")
    printed = capsys.readouterr().err
    assert "clips it at 1" in printed and "only 10 of 24 frames" in printed and "is not normalized" in printed
    train_toy(root, tmp_path / "sound", "--steps=1", policy="diffusion")
    assert not capsys.readouterr().err


@pytest.mark.slow
def test_a_fine_tune_is_told_of_other_cameras_with_a_flag_that_works(tmp_path, capsys):
    one, two, three = (write_named(tmp_path / names, cameras=cameras(names)) for names in ("a", "ab", "abc"))
    base = train_toy(two, tmp_path / "base", "--steps=1")
    assert run_here(*fine_tune(base, three)) == 0
    assert re.search("camera observation.images.c.*--policy.input_features={}", capsys.readouterr().err)
    assert "--policy.input_features={}" in refusal(capsys, *fine_tune(base, one))
    assert run_here(*fine_tune(base, one, "--policy.input_features={}")) == 0
    assert list(load_policy(f"{one}-run").config.input_features) == ["observation.images.a", STATE]

    diffusion = train_toy(two, tmp_path / "diffusion", "--steps=1", policy="diffusion")
    message = refusal(capsys, *fine_tune(diffusion, one, f"--output_dir={tmp_path}/fewer"))
    assert "--policy.input_features={}, which starts afresh the layers that were made for 2 cameras" in message
    assert run_here(*fine_tune(diffusion, one, f"--output_dir={tmp_path}/fewer", "--policy.input_features={}")) == 0
    assert "started afresh: unet.down.0.blocks.0.film.weight" in capsys.readouterr().out


@pytest.mark.slow
def test_a_fine_tune_is_told_of_another_rate_order_or_range(tmp_path, capsys):
    still = write_named(tmp_path / "still", {STATE: noise(3), "action": noise(3) * [1, 1, 0]}, {"action": JOINTS})
    base = train_toy(still, tmp_path / "base", "--steps=1")
    assert run_here(*fine_tune(base, still)) == 0 and not capsys.readouterr().err
    other = write_joints(tmp_path / "other", JOINTS[::-1], fps=30)
    assert run_here(*fine_tune(base, other, "--keep_stats=true")) == 0
    rate, order, frozen = capsys.readouterr().err.splitlines()
    assert "trained at 10 Hz, but this data runs at 30 Hz" in rate
    assert "(pan, lift, grip), but this data has (grip, lift, pan)" in order and "action[pan] varies" in frozen
    config = load_policy(f"{other}-run").config
    assert (config.trained_on.fps, config.action_names) == (30, JOINTS[::-1])


@pytest.mark.parametrize("source", [[], ["--dataset.streaming=true"], PENDULUM], ids=["dataset", "stream", "online"])
@pytest.mark.parametrize(("vmin", "vmax", "is_clipped"), [(0, 6, True), (-6, -2, True), (-6, 6, False)])
def test_rewards_outside_the_bins_are_warned_of(toy_data, tmp_path, capsys, source, vmin, vmax, is_clipped):
    bins = "--policy.num_bins=8", f"--policy.vmin={vmin}", f"--policy.vmax={vmax}"
    train_toy(None if source is PENDULUM else toy_data, tmp_path / "run", "--steps=1", *source, *bins, policy="tdmpc")
    assert ("clips rewards and values to its bins" in capsys.readouterr().err) == is_clipped


@pytest.mark.parametrize(
    ("reward", "discount", "is_clipped"), [(4, 0.97, False), (8, 0.97, True), (4, 0.99, True), (4, 1, False)]
)
def test_values_outside_the_bins_are_warned_of(capsys, reward, discount, is_clipped):
    replay = ReplayBuffer(capacity=10)
    replay.add({ACTION: np.zeros((2, 1), "float32"), REWARD: np.array([0, reward], "float32")})
    suitability.check_rewards(TDMPCConfig(num_bins=32, vmin=0, vmax=5.15, discount=discount), None, replay)
    assert ("too narrow" in capsys.readouterr().err) == is_clipped
