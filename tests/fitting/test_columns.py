"""A policy that was trained with --dataset.columns: what it stores, and the raw observation that it takes."""

import re
import shlex

import numpy as np
import pytest
import torch

from lerobot_like import InputError, load_policy
from lerobot_like.datasets.config import DatasetConfig
from lerobot_like.datasets.dataset import Dataset
from lerobot_like.fitting.sources import open_as_trained
from tests.helpers import ALOHA, PENDULUM, assert_same_bits, logged, read_json, refusal, run_here, toy_flags, train_toy
from tests.named_data import JOINTS, STATE, noise, write_named

EFFORT = "observation.effort"
RAW = {"joints": noise(3), EFFORT: noise(), "action.arm": noise(2), "action.hand": noise(1)}
NAMES = {"joints": JOINTS, "action.arm": JOINTS[:2], "action.hand": JOINTS[2:]}
BUILT = {STATE: np.column_stack([noise(3)[:, [2, 0]], noise()]), "action": np.hstack([noise(2), noise(1)])}
SHAPING = [
    f"--rename_map={{joints: {STATE}}}",
    f'--dataset.columns={{action: [action.arm, action.hand], {STATE}: ["{STATE}[grip]", "{STATE}[0:1]", {EFFORT}]}}',
]
SHORT = ["--steps=2", "--log_freq=1", "--dataset.eval_split=0.5", "--max_eval_samples=4"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """`shaped` is trained on the dataset `raw` through the flags, and `plain` on `built`, which was shaped by hand."""
    folder = tmp_path_factory.mktemp("columns")
    train_toy(write_named(folder / "raw", RAW, NAMES, fps=15), folder / "shaped", *SHORT, *SHAPING)
    train_toy(write_named(folder / "built", BUILT, fps=15), folder / "plain", *SHORT)
    return folder


def act(run, observation):
    return load_policy(run).select_action({key: torch.from_numpy(values) for key, values in observation.items()})


def test_it_trains_validates_and_acts_as_on_rewritten_data(folder):
    assert_same_bits(folder / "shaped", folder / "plain")
    last_rows = [(folder / run / "metrics.jsonl").read_text().splitlines()[-1] for run in ("shaped", "plain")]
    assert len({re.search(r'"val_action_error": ([\d.]+)', row)[1] for row in last_rows}) == 1
    assert torch.equal(act(folder / "shaped", RAW), act(folder / "plain", BUILT))


def test_it_stores_the_names_and_the_rate(folder):
    config = load_policy(folder / "shaped").config
    assert config.action_names == JOINTS and config.trained_on.fps == 15
    assert config.trained_on.names[STATE] == ["grip", "pan", EFFORT]
    assert config.raw_shapes() == {"joints": (3,), EFFORT: (1,)}
    assert load_policy(folder / "plain").config.action_names == ["action 0", "action 1", "action 2"]


def test_an_observation_that_is_not_raw_is_refused(folder):
    with pytest.raises(InputError, match=f"has no {EFFORT}"):
        act(folder / "shaped", {STATE: BUILT[STATE]})
    with pytest.raises(InputError, match=r"as it was recorded, \(batch, 3\), but got \(24, 2\)"):
        act(folder / "shaped", RAW | {"joints": noise(2)})


def test_another_dataset_opens_as_the_policy_saw_its_own(folder, tmp_path):
    root = write_named(tmp_path, RAW | {"joints": noise(3)[:, ::-1]}, NAMES | {"joints": JOINTS[::-1]})
    policy = load_policy(folder / "shaped")
    source = open_as_trained(DatasetConfig(root=str(root)), policy.config)
    rows = Dataset(source, source.episodes).read(np.arange(24), dict.fromkeys(BUILT))
    for key, values in BUILT.items():
        np.testing.assert_array_equal(rows[key], values)
    assert torch.equal(policy.select_action(policy.raw_observation(rows)), act(folder / "plain", BUILT))


def test_it_resumes_exactly_and_keeps_its_columns(folder, tmp_path, capsys):
    flags = [*SHAPING, "--log_freq=1", "--dataset.streaming=true"]
    whole = train_toy(folder / "raw", tmp_path / "whole", *flags, "--steps=2")
    run = train_toy(folder / "raw", tmp_path / "run", *flags, "--steps=1")
    resume = "train", "--resume=true", f"--output_dir={run}", "--steps=2"
    assert "keeps its recipe" in refusal(capsys, *resume, "--dataset.columns={action: [action.arm]}")
    assert run_here(*resume) == 0
    assert_same_bits(whole, run)


def test_a_fine_tune_keeps_the_columns_and_renames_that_its_data_needs(folder, tmp_path, capsys):
    def fine_tune(data):
        flags = f"--policy.path={folder}/shaped", f"--dataset.root={data}", f"--output_dir={tmp_path}/{data.name}"
        return "train", *flags, "--steps=1", "--log_freq=1"

    for data in "raw", "built":
        assert run_here(*fine_tune(folder / data)) == 0
    assert logged(tmp_path / "raw", "loss") == logged(tmp_path / "built", "loss")
    assert torch.equal(act(tmp_path / "raw", RAW), act(tmp_path / "built", BUILT))
    config = load_policy(tmp_path / "built").config
    assert config.rename_map == config.trained_on.columns == {}
    other = write_named(tmp_path / "data/other", {STATE: noise(5), "action": noise(3)})
    assert f"has no {EFFORT}" in refusal(capsys, *fine_tune(other))


def test_the_export_carries_a_built_action_and_says_why_not_a_built_state(folder, tmp_path, capsys):
    columns = f"--dataset.columns={{action: [action.arm], {STATE}: [{EFFORT}], next.reward: [{EFFORT}]}}"
    built = train_toy(folder / "raw", tmp_path / "built", columns, "--steps=1", policy="tdmpc")
    export = "export", f"--policy.path={built}", f"--output_dir={tmp_path}/out", "--rename_map={}"
    assert "no processor step that slices or joins" in refusal(capsys, *export)
    assert not (tmp_path / "out").exists() and run_here(*export, "--policy.trained_on=null") == 0
    assert torch.equal(
        load_policy(built).normalized_inputs({EFFORT: noise()})[STATE],
        load_policy(tmp_path / "out").normalized_inputs({STATE: noise()[:, None]})[STATE],
    )

    columns = f"--dataset.columns={{action: [action.arm, action.hand], next.reward: [{EFFORT}]}}"
    run = train_toy(folder / "raw", tmp_path / "run", SHAPING[0], columns, "--steps=1", policy="tdmpc")
    assert run_here("export", f"--policy.path={run}", f"--output_dir={run}/out", "--rename_map={}") == 0
    assert "built action from action.arm, action.hand" in capsys.readouterr().err
    assert read_json(run / "out/config.json")["output_features"]["action"]["shape"] == [3]


def test_a_matrix_state_and_action_are_flattened(tmp_path):
    root = write_named(tmp_path / "data", {STATE: noise(2, 7), "action": noise(2, 3)})
    run = train_toy(root, tmp_path / "run", *SHORT)
    actions = act(run, {STATE: noise(2, 7)})
    assert actions.shape == (24, 6) and torch.equal(actions, act(run, {STATE: noise(2, 7).reshape(24, 14)}))
    with pytest.raises(InputError, match=r"\(batch, 2, 7\)"):
        act(run, {STATE: noise(7, 2)})


def test_data_with_no_action_is_offered_a_flag_that_loses_nothing(folder, tmp_path, capsys):
    message = refusal(capsys, "train", *toy_flags(folder / "raw", tmp_path))
    assert "--rename_map" not in message
    run = train_toy(
        folder / "raw", tmp_path, *shlex.split(re.search("--dataset.columns='.*'", message)[0]), "--steps=1"
    )
    assert load_policy(run).config.trained_on.columns == {
        "action": ["action.arm", "action.hand"],
        STATE: ["joints", EFFORT],
    }
    assert not capsys.readouterr().err


def test_it_collects_and_is_evaluated_on_the_simulators_raw_observation(tmp_path, capsys):
    columns = f'--dataset.columns={{{STATE}: ["{STATE}[2,0]"]}}'
    run = train_toy(None, tmp_path / "run", *PENDULUM, columns, "--steps=4", policy="tdmpc")
    stats = load_policy(run).normalizer.stats(STATE)  # The speed, and then the angle's cosine.
    assert stats["max"].shape == (2,) and stats["max"].abs()[1] <= 1 < max(stats["max"][0], -stats["min"][0])
    assert (
        run_here("eval", f"--policy.path={run}", "--eval.n_episodes=1", "--eval.n_videos=0", f"--output_dir={run}/e")
        == 0
    )
    other = "--env.task=MountainCarContinuous-v0"
    assert "of size 3, but the environment gives size 2" in refusal(capsys, "eval", f"--policy.path={run}", other)


@pytest.mark.slow
def test_joints_are_named_before_the_demonstrations_are_recorded(tmp_path, capsys, cache):
    flags = [
        *ALOHA,
        "--env.obs_type=environment_state_agent_pos",
        "--record.n_episodes=1",
        "--eval_freq=0",
        "--steps=1",
    ]
    wrong = f'--dataset.columns={{{STATE}: ["{STATE}[nose]"]}}'
    assert "left_arm_waist" in refusal(capsys, "train", *toy_flags(None, tmp_path / "run", *flags, wrong))
    assert not (cache / "recordings").exists()
    run = train_toy(None, tmp_path / "run", *flags, wrong.replace("nose", "left_arm_waist"))
    assert load_policy(run).config.trained_on.names[STATE] == ["left_arm_waist"]
