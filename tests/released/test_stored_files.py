"""Runs and a dataset that the release wrote, and the loss curves that it gave."""

import numpy as np
import pytest

from lerobot_like import load_dataset
from lerobot_like.utils.settings import flatten
from tests.helpers import contents, read_json, run_here
from tests.released import FIXTURES
from tests.released.pinned_runs import PINNED, SHORT_EVAL, train_flags
from tests.released.write_fixtures import curves, first_actions

EXPECTED = read_json(FIXTURES / "expected.json")
OTHER_CPUS = 2e-3  # They round differently, and Adam magnifies that. `benchmarks.same_bits` compares exactly.


def assert_released_curves(name):
    for metric, values in curves(name).items():
        assert values == pytest.approx(EXPECTED[name]["curves"][metric], rel=OTHER_CPUS), metric


def saved_settings(run):
    settings = dict(flatten(read_json(run / "checkpoints/last/pretrained_model/train_config.json")))
    del settings["dataset.root"], settings["output_dir"]
    return settings


@pytest.mark.parametrize("name", PINNED)
@pytest.mark.slow
def test_a_new_run_gives_the_released_curves_and_settings(released, name):
    old = (released / name).rename(released / "old")
    assert run_here("train", *train_flags(name)) == 0
    assert_released_curves(name)
    assert (saved_settings(old) | {"steps": 8}).items() <= saved_settings(released / name).items()


@pytest.mark.parametrize("name", PINNED)
def test_a_released_run_acts_as_it_did(released_files, name):
    np.testing.assert_allclose(first_actions(released_files / name), EXPECTED[name]["actions_at_step_4"], atol=1e-3)


@pytest.mark.parametrize("name", PINNED)
@pytest.mark.slow
def test_a_released_run_resumes_evaluates_and_reports(released, name):
    scored = read_json(released / name / "eval/000004/eval_info.json")
    assert run_here("eval", f"--policy.path={name}", *SHORT_EVAL.split(), "--output_dir=again") == 0
    again = read_json(released / "again/eval_info.json")
    assert again["env"] == scored["env"]
    for episode, expected in zip(again["per_episode"], scored["per_episode"], strict=True):
        assert episode == expected | {
            key: pytest.approx(expected[key], rel=OTHER_CPUS) for key in ("sum_reward", "max_reward")
        }

    assert run_here("report", f"--runs=[{name},again]", f"--output={name}/report.html") == 0
    assert "4 of 4" in (released / name / "report.html").read_text()

    before = contents(released / name / "checkpoints/000004")
    moved = [] if "online" in name else ["--dataset.root=dataset"]
    assert run_here("train", "--resume=true", f"--output_dir={name}", "--steps=8", *moved) == 0
    assert read_json(released / name / "run.json")["started_after_step"] == 4
    assert_released_curves(name)
    assert contents(released / name / "checkpoints/000004") == before


def test_the_released_dataset_opens_and_has_no_problem(released):
    dataset = load_dataset("dataset")
    assert (len(dataset), dataset.fps, list(dataset.episodes)) == (1200, 50, [0, 1, 2])
    assert dataset[1199]["observation.images.top"].shape == (3, 24, 32) and dataset[1199]["next.done"]
    assert run_here("inspect", "--dataset.root=dataset", "--output_dir=inspected") == 0
    assert read_json(released / "inspected/inspect.json")["problems"] == []
