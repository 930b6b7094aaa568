import shlex

import numpy as np
import pytest
import torch

from lerobot_like import InputError, load_dataset, load_policy
from lerobot_like.datasets.tools.episode import EpisodeBuilder
from lerobot_like.datasets.tools.writer import DatasetWriter
from lerobot_like.features import ACTION, ENV_STATE, STATE, Feature
from lerobot_like.fitting import relative_actions
from lerobot_like.policies import ACTConfig
from lerobot_like.scripts.common.flags import parse_flags
from lerobot_like.utils.columns import Column, TrainedOn
from tests.helpers import (
    assert_same_bits,
    random_batch,
    random_observation,
    refusal,
    run_here,
    tiny_policy,
    toy_flags,
    train_toy,
)

KINDS = ["act", "diffusion", "flow"]
RELATIVE = "--policy.use_relative_actions=true"
JOINTS = ["hip", "knee", "Left_Gripper"]


def config_of(action, state, **settings):
    """Each of `action` and `state` is a list of names, or the width of an unnamed vector."""
    vectors = {ACTION: action, STATE: state}
    names = {key: each for key, each in vectors.items() if isinstance(each, list)}
    sizes = {key: (len(each) if key in names else each,) for key, each in vectors.items()}
    features = {
        "input_features": {STATE: Feature("STATE", sizes[STATE])},
        "output_features": {ACTION: Feature("ACTION", sizes[ACTION])},
    }
    return ACTConfig(**features, trained_on=TrainedOn(10, names), use_relative_actions=True, **settings)


def write_arm(root, lengths, order=(0, 1, 2), seed=0):
    """An arm that wanders far from zero, and whose targets lie just ahead of it."""
    generator, names = np.random.default_rng(seed), [JOINTS[index] for index in order]
    writer = DatasetWriter(root, 10, None, column_names={STATE: names, ACTION: names})
    for length in lengths:
        path = (100 * generator.normal(size=3) + generator.normal(size=(length + 1, 3)).cumsum(0)).astype(np.float32)
        builder = EpisodeBuilder("wander", 10)
        for step in range(length):
            builder.add({STATE: path[step, list(order)], ACTION: path[step + 1, list(order)]})
        writer.add(builder.finish())
    writer.finish()
    return root


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    return write_arm(tmp_path_factory.mktemp("arm") / "data", [20, 3, 12])


@pytest.fixture(scope="module")
def run(arm, tmp_path_factory):
    return train_toy(arm, tmp_path_factory.mktemp("run"), RELATIVE, "--steps=4", "--log_freq=1", "--save_freq=2")


def offsets_of(root, window):
    """Return every unpadded action of every chunk minus its frame's state, by a plain loop."""
    frames = list(load_dataset(root))
    return torch.stack(
        [
            frames[row + offset][ACTION] - frame[STATE]
            for row, frame in enumerate(frames)
            for offset in window
            if 0 <= row + offset < len(frames) and frames[row + offset]["episode_index"] == frame["episode_index"]
        ]
    )


def assert_stats(run, offsets, dimensions=slice(2)):
    stats = load_policy(run).normalizer.stats(ACTION)
    expected = offsets.mean(0), offsets.std(0, correction=0), offsets.amin(0), offsets.amax(0)
    for name, values in zip(("mean", "std", "min", "max"), expected, strict=True):
        torch.testing.assert_close(stats[name][dimensions], values[dimensions], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("action", "state", "settings", "origins"),
    [
        (JOINTS, JOINTS, {}, {0: 0, 1: 1}),
        (JOINTS, [" Hip", "KNEE", "finger"], {}, {0: 0, 1: 1}),
        (JOINTS, JOINTS[:2], {}, {0: 0, 1: 1}),
        (JOINTS, 3, {"relative_exclude_joints": ()}, {0: 0, 1: 1, 2: 2}),
        (JOINTS, JOINTS, {"relative_exclude_joints": (" KNEE ", "0")}, {2: 2}),
        (2, 2, {}, {0: 0, 1: 1}),
        (JOINTS, ["speed", "knee", "pelvis", "load"], {"relative_state_joints": ("Pelvis", "1")}, {0: 2, 1: 1}),
    ],
)
def test_which_dimensions_are_paired(action, state, settings, origins):
    assert config_of(action, state, **settings).action_origins() == origins


@pytest.mark.parametrize(
    ("action", "state", "settings", "message"),
    [
        (2, 3, {}, r"state \(width 3: unnamed\) from action \(width 2: unnamed\).*widths differ"),
        (3, 2, {"relative_exclude_joints": ("2",)}, "widths differ"),
        (["hip_vel", "gripper"], ["hip"], {}, "widths differ"),
        (JOINTS, ["x", "y", "z"], {}, "x, y, z.*hip, knee.*names differ"),
        (JOINTS, JOINTS, {"relative_exclude_joints": ("kne3",)}, "'kne3'.*Did you mean knee"),
        (2, 2, {"relative_exclude_joints": ("2",)}, "index from 0 to 1"),
        (JOINTS, JOINTS, {"relative_exclude_joints": ("",)}, "names no dimension"),
        (2, 2, {"relative_exclude_joints": ("0", "1")}, "keeps all of"),
        (JOINTS, JOINTS, {"relative_state_joints": ("hip",)}, "lists 1, but 2"),
        (JOINTS, JOINTS, {"relative_state_joints": ("hip", "elbow")}, "'elbow'"),
    ],
)
def test_an_action_and_a_state_that_do_not_line_up_are_refused(action, state, settings, message):
    with pytest.raises(InputError, match=message):
        config_of(action, state, **settings).action_origins()


def test_the_advice_for_joints_in_another_order_works():
    state = ["speed", "knee", "hip"]
    with pytest.raises(InputError, match="pair them by name") as error:
        config_of(JOINTS, state).action_origins()
    flags = parse_flags(shlex.split(str(error.value).partition(" add ")[2].removesuffix(".")))
    joints = tiny_policy("act", {STATE: [3]}, **flags["policy"]).config.relative_state_joints
    assert config_of(JOINTS, state, relative_state_joints=joints).action_origins() == {0: 2, 1: 1}


def test_names_that_columns_make_up_do_not_count_as_different_but_can_be_excluded():
    recorded = {"action.arm": Column((2,)), "action.gripper": Column((1,)), "observation.joints": Column((3,))}
    columns = {ACTION: ["action.arm", "action.gripper"], STATE: ["observation.joints[0:3]"]}
    config = config_of(["action.arm.0", "action.arm.1", "action.gripper"], [f"observation.joints.{i}" for i in "012"])
    config.trained_on = TrainedOn(10, config.trained_on.names, columns, recorded)
    assert config.action_origins() == {0: 0, 1: 1}


def test_a_policy_without_a_state_is_refused():
    with pytest.raises(InputError, match=r"needs observation\.state"):
        tiny_policy("flow", {ENV_STATE: [2]}, use_relative_actions=True)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [*((kind, {}) for kind in KINDS), ("act", {"n_action_steps": 1, "temporal_ensemble_coeff": 0.1})],
)
def test_moving_the_robot_moves_the_relative_actions_with_it_and_keeps_the_loss(kind, settings):
    """Its state's statistics move too, so that the network sees the same."""
    pairing = {"use_relative_actions": True, "relative_exclude_joints": [0], "relative_state_joints": [2]}
    policy = tiny_policy(kind, {STATE: [3]}, **pairing, **settings).eval()
    batch, states = random_batch(policy), [random_observation(policy)[STATE] for _ in range(10)]
    results = []
    for shift in torch.zeros(3), torch.tensor([3.0, 5.0, 7.0]):
        stats = {"mean": shift, "std": 1.0, "min": shift - 1, "max": shift + 1}
        policy.normalizer.set_stats({STATE: stats, ACTION: {"mean": 0.5, "std": 2.0, "min": -1.5, "max": 2.5}})
        action_shift = torch.tensor([0, shift[2]])
        loss = policy(batch | {STATE: batch[STATE] + shift, ACTION: batch[ACTION] + action_shift})["loss"]
        policy.reset([1, 2, 3])
        actions = torch.stack([policy.select_action({STATE: state + shift}) for state in states])
        results.append((loss, actions - action_shift))
    torch.testing.assert_close(*results, rtol=0, atol=1e-3)


def test_a_chunk_starts_from_the_latest_state_in_training_and_in_inference():
    policy = tiny_policy("flow", {STATE: [2]}, use_relative_actions=True).eval()
    policy.mlp.register_forward_hook(lambda module, inputs, output: torch.zeros_like(output))
    batch = random_batch(policy)
    batch[ACTION] = batch[STATE][:, -1:] + batch["noise.action"]
    assert policy(batch)["loss"].item() == pytest.approx(0, abs=1e-9)
    chunk = policy.predict_action_chunk({STATE: batch[STATE]}, batch["noise.action"])
    torch.testing.assert_close(chunk, batch[ACTION][:, 1:])


def test_the_statistics_are_those_of_the_relative_chunks_but_for_the_gripper(arm, run):
    assert_stats(run, offsets_of(arm, range(8)))
    assert_stats(run, torch.stack([frame[ACTION] for frame in load_dataset(arm)]), dimensions=2)


def test_the_statistics_of_a_streamed_mixture_whose_joints_differ_in_order(arm, tmp_path):
    other = write_arm(tmp_path / "other", [9, 15], order=(1, 0, 2), seed=1)
    flags = [RELATIVE, "--steps=1", f"--dataset.root=[{arm},{other}]", "--dataset.streaming=true"]
    run = train_toy(None, tmp_path / "run", *flags, "--dataset.weights=[1,2]", policy="flow")
    assert_stats(run, torch.cat([offsets_of(arm, range(-1, 7)), offsets_of(other, range(-1, 7))[:, [1, 0, 2]]]))


def test_built_columns_are_relative_to_the_built_state(arm, tmp_path):
    columns = '--dataset.columns={action: ["action[knee]"], observation.state: ["observation.state[knee]"]}'
    run = train_toy(arm, tmp_path, RELATIVE, "--steps=1", columns)
    assert_stats(run, offsets_of(arm, range(8))[:, 1:2])
    action = load_policy(run).select_action({STATE: torch.tensor([[-200.0, 100.0, 0.0]])})
    assert action.item() == pytest.approx(100, abs=20)


def test_noise_on_the_state_widens_the_statistics_as_it_does_the_offsets(arm, run, tmp_path):
    noisy = load_policy(train_toy(arm, tmp_path, RELATIVE, "--steps=1", "--dataset.state_noise=0.5")).normalizer
    assert (load_policy(run).normalizer.stats(ACTION)["std"][:2] < 4).all()
    torch.testing.assert_close(noisy.stats(ACTION)["std"][:2], noisy.stats(STATE)["std"][:2] / 2, rtol=0.4, atol=0)


def test_a_large_datasets_statistics_come_from_some_of_its_chunks(arm, run, tmp_path, monkeypatch):
    monkeypatch.setattr(relative_actions, "_MAX_VALUES", 18 * 8 * 3)
    sampled, whole = (
        load_policy(each).normalizer.stats(ACTION)["std"]
        for each in (train_toy(arm, tmp_path, RELATIVE, "--steps=1"), run)
    )
    assert not torch.equal(sampled, whole) and torch.allclose(sampled, whole, rtol=0.2)


def test_resuming_is_exact(arm, run, tmp_path):
    resumed = train_toy(arm, tmp_path, RELATIVE, "--steps=2", "--log_freq=1")
    assert run_here("train", "--resume=true", f"--output_dir={resumed}", "--steps=4") == 0
    assert_same_bits(run, resumed)


def test_a_fine_tune_may_change_what_is_relative_only_with_new_statistics(arm, run, tmp_path, capsys):
    def fine_tune(parent, name, *flags):
        source = f"--policy.path={parent}", f"--dataset.root={arm}"
        return "train", *source, f"--output_dir={tmp_path / name}", "--steps=1", *flags

    absolute, every_joint = "--policy.use_relative_actions=false", "--policy.relative_exclude_joints=[]"
    assert run_here(*fine_tune(run, "absolute", absolute)) == 0
    assert_stats(tmp_path / "absolute", torch.stack([frame[ACTION] for frame in load_dataset(arm)]))
    assert run_here(*fine_tune(tmp_path / "absolute", "all", RELATIVE, every_joint)) == 0
    assert_stats(tmp_path / "all", offsets_of(arm, range(8)), slice(3))
    assert "now give absolute actions" in refusal(capsys, *fine_tune(run, "kept", absolute, "--keep_stats=true"))
    evaluation = "eval", f"--policy.path={run}", f"--dataset.root={arm}", f"--output_dir={tmp_path}/eval"
    assert "learned action[0, 1] relative to" in refusal(capsys, *evaluation, every_joint)


def test_data_that_does_not_suit_is_refused_before_anything_is_written_or_warned_of(toy_data, tmp_path, capsys):
    flags = toy_flags(toy_data, tmp_path / "run", RELATIVE, "--steps=1")
    assert "widths differ" in refusal(capsys, "train", *flags)
    assert not (tmp_path / "run").exists()
    assert run_here("train", *flags, "--policy.relative_state_joints=[0,1]") == 0
    assert "varies more once the state is subtracted" in capsys.readouterr().err
