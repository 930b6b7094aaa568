"""A run that began under one version of a preset resumes under the next."""

import shutil

import pytest
import yaml

from lerobot_like import load_policy
from lerobot_like.config import merge
from tests.helpers import TINY_ACT, assert_same_bits, logged, read_json, refusal, run_here, train_toy

FIRST = {"steps": 6, "batch_size": 4, "log_freq": 1, "save_freq": 2, "policy": {"type": "act", **TINY_ACT}}
PENDULUM = {"type": "gym", "task": "Pendulum-v1"}


@pytest.fixture(scope="module")
def train(toy_data, tmp_path_factory):
    """Runs the same command each time, with the preset changed as given."""
    presets = tmp_path_factory.mktemp("presets")

    def train(run, changes, *flags):
        (presets / "mine.yaml").write_text(yaml.safe_dump(merge.merge(FIRST, changes)))
        return "train", "--preset=mine", f"--dataset.root={toy_data}", f"--output_dir={run}", "--resume=auto", *flags

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(merge, "_PRESETS", presets)
        yield train


@pytest.fixture(scope="module")
def finished(train, tmp_path_factory):
    run = tmp_path_factory.mktemp("finished")
    assert run_here(*train(run, {})) == 0
    return run


@pytest.fixture
def interrupted(finished, tmp_path):
    run = shutil.copytree(finished, tmp_path / "run", symlinks=True)
    shutil.rmtree(run / "checkpoints/000006")
    return run


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"batch_size": 9, "num_processes": 3, "optimizer": {"lr": 1.0}}, "--batch_size, --optimizer.lr"),
        ({"policy": {"dim_model": 32, "n_action_steps": 2}}, "--policy.dim_model"),
        ({"policy": {"type": "diffusion"}}, "--policy.type"),
        ({"precision": "bf16"}, "--precision"),
        ({"micro_batch_size": 1}, "--micro_batch_size"),
        ({"dataset": {"eval_split": 0.3}, "eval_steps": 2, "keep_last": 1}, "--dataset.eval_split"),
        ({"env": PENDULUM}, "environment"),
        ({"steps": 3}, "--steps"),
    ],
)
def test_the_checkpoints_recipe_wins_and_one_line_says_so(train, finished, interrupted, capsys, changes, named):
    assert run_here(*train(interrupted, changes)) == 0
    (line,) = capsys.readouterr().err.splitlines()
    assert "the preset mine" in line and named in line and "the checkpoint's recipe wins" in line
    assert_same_bits(interrupted, finished)
    assert (interrupted / "checkpoints/000002").exists()


def test_an_unchanged_preset_says_nothing(train, finished, interrupted, capsys):
    assert run_here(*train(interrupted, {})) == 0
    assert capsys.readouterr().err == ""
    assert_same_bits(interrupted, finished)


@pytest.mark.parametrize("changes", [{}, {"batch_size": 8}])
def test_a_run_continues_to_the_presets_steps_at_its_frequencies(train, interrupted, changes):
    assert run_here(*train(interrupted, changes | {"steps": 10, "log_freq": 5})) == 0
    assert [step for (step,) in logged(interrupted)] == [1, 2, 3, 4, 5, 10]
    assert read_json(interrupted / "run.json")["config"]["batch_size"] == 4


def test_a_flag_that_changes_the_recipe_is_still_refused(train, interrupted, capsys):
    assert "--seed was 1000 and is now 5" in refusal(capsys, *train(interrupted, {"batch_size": 8}, "--seed=5"))


def test_a_new_run_takes_the_changed_preset(train, tmp_path):
    assert run_here(*train(tmp_path, {"batch_size": 8, "steps": 1})) == 0
    assert read_json(tmp_path / "run.json")["config"]["batch_size"] == 8


def test_a_fine_tune_keeps_the_options_that_its_policy_left_at_their_defaults(train, toy_data, tmp_path):
    parent = train_toy(toy_data, tmp_path / "parent", "--steps=1", policy="flow")
    options = {"type": "flow", "fourier_bands": 2, "action_stride": 2, "loss_decay": 0.5}
    flags = f"--policy.path={parent}", "--policy.loss_decay=0.9", "--policy.device=cpu"
    assert run_here(*train(tmp_path / "tuned", {"policy": options, "steps": 1}, *flags)) == 0
    tuned = load_policy(tmp_path / "tuned").config
    assert (tuned.fourier_bands, tuned.action_stride, tuned.loss_decay) == (0, 1, 0.9)
