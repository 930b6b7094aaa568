"""Damage, retention, and what a resumed run may not change."""

import json
import shutil

import numpy as np
import pytest
import torch

from lerobot_like import load_policy
from lerobot_like.training import setup
from tests.helpers import (
    assert_same_bits,
    contents,
    flip_a_bit,
    logged,
    read_json,
    refusal,
    run_here,
    toy_flags,
    train_toy,
    weights,
    write_dataset,
)
from tests.unruly import UNRULY

EVERY = ["--steps=6", "--log_freq=1", "--save_freq=2"]
WEIGHTS, MOMENTS = "pretrained_model/model.safetensors", "training_state/updater.safetensors"


@pytest.fixture(scope="module")
def baseline(toy_data, tmp_path_factory):
    return train_toy(toy_data, tmp_path_factory.mktemp("baseline"), *EVERY)


@pytest.fixture
def run(baseline, tmp_path):
    return shutil.copytree(baseline, tmp_path / "run", symlinks=True)


def kept(run):
    return sorted(int(path.name) for path in run.glob("checkpoints/0*"))


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        (WEIGHTS, flip_a_bit),
        (MOMENTS, flip_a_bit),
        (MOMENTS, lambda path: path.write_bytes(path.read_bytes()[:1000])),
        ("training_state/progress.json", lambda path: path.unlink()),
        ("training_state", shutil.rmtree),
        ("pretrained_model/train_config.json", lambda path: path.write_text("")),
        ("checksums.json", lambda path: path.write_text("{")),
    ],
)
@pytest.mark.parametrize(
    "way", ["--output_dir={}", "--config_path={}/checkpoints/last/pretrained_model/train_config.json"]
)
@pytest.mark.slow
def test_a_damaged_checkpoint_is_named_skipped_and_kept(baseline, run, capsys, file, damage, way):
    damage(run / "checkpoints/000006" / file)
    damaged = contents(run / "checkpoints/000006")
    assert run_here("train", "--resume=true", way.format(run)) == 0
    (warning,) = capsys.readouterr().err.splitlines()
    assert f"000006/{file}" in warning and read_json(run / "run.json")["started_after_step"] == 4
    assert_same_bits(run, baseline)
    assert contents(run / "superseded/1/checkpoints/000006") == damaged


def test_loading_a_run_skips_damaged_weights(baseline, run):
    flip_a_bit(run / "checkpoints/000006" / WEIGHTS)
    torch.testing.assert_close(load_policy(run).state_dict(), weights(baseline, "000004"), rtol=0, atol=0)


def test_with_every_checkpoint_damaged_only_auto_starts_from_scratch(baseline, run, toy_data, capsys):
    for path in run.glob(f"checkpoints/0*/{MOMENTS}"):
        flip_a_bit(path)
    assert "every checkpoint" in refusal(capsys, "train", "--resume=true", f"--output_dir={run}")
    assert_same_bits(train_toy(toy_data, run, *EVERY, "--resume=auto"), baseline)


def test_a_list_of_checksums_cannot_name_a_file_outside(run, capsys):
    (run / "checkpoints/000006/checksums.json").write_text('{"format_version": 1, "sha256": {"../../run.json": ""}}')
    assert "outside its folder" in refusal(capsys, "train", "--resume=true", f"--config_path={run}/checkpoints/000006")


def test_a_checkpoint_from_before_checksums_and_signatures_resumes(baseline, run):
    shutil.rmtree(run / "checkpoints/000006")
    (run / "checkpoints/000004/checksums.json").unlink()
    progress = read_json(path := run / "checkpoints/000004/training_state/progress.json")
    del progress["dataset_signature"]
    path.write_text(json.dumps(progress))
    assert run_here("train", "--resume=true", f"--output_dir={run}") == 0
    assert_same_bits(run, baseline)


def test_a_saved_recipe_does_not_choose_where_a_new_run_writes(baseline, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_here("train", f"--config_path={baseline}", "--steps=1") == 0
    assert len(list(tmp_path.glob("outputs/train/*/*/run.json"))) == 1


@pytest.mark.parametrize(
    ("lengths", "change", "said"),
    [
        ([9, 3, 14], {}, "it had 4 episodes of 32 frames in all, and now has 3 of 26"),
        ([3, 9, 14, 6], {}, "the episodes' length has other values"),
        ([9, 3, 14, 6], {"action": np.ones(2, np.float32)}, ": action has other values."),
        (
            [9, 3, 14, 6],
            {"observation.images.front": np.zeros((16, 24, 3), np.uint8)},
            ": observation.images.front shows",
        ),
    ],
)
def test_a_resume_says_how_the_dataset_has_changed(run, tmp_path, capsys, lengths, change, said):
    data = write_dataset(tmp_path / "data", lengths, edit=lambda row: row | change)
    assert said in refusal(capsys, "train", "--resume=true", f"--output_dir={run}", f"--dataset.root={data}")


@pytest.mark.parametrize("by", ["eval", "val_loss"])
@pytest.mark.slow
def test_the_last_and_the_best_are_kept_also_across_a_resume(toy_data, tmp_path, by):
    flags = ["--keep_last=2", "--save_freq=4", "--log_freq=0", "--optimizer.lr=3e-2", "--resume=auto"]
    flags += [*UNRULY, "--eval_freq=3"] if by == "eval" else ["--dataset.eval_split=0.25", "--eval_steps=3"]
    for steps in 12, 30:
        run = train_toy(toy_data, tmp_path, *flags, f"--steps={steps}")
    scores = {
        int(path.parent.name): -read_json(path)["overall"]["avg_sum_reward"] for path in run.glob("eval/*/*.json")
    }
    scores = scores or dict(logged(run, "val_loss"))
    best = min(scores, key=scores.get)
    assert best < 28 and kept(run) == [best, 28, 30] and (run / "checkpoints/best").readlink().name == f"{best:06d}"


def test_weights_that_overflow_at_a_finite_loss_are_not_saved(toy_data, tmp_path, capsys):
    flags = "--optimizer.type=sgd", "--optimizer.lr=3e38", "--optimizer.grad_clip_norm=0", "--steps=1"
    assert run_here("train", *toy_flags(toy_data, tmp_path, *flags)) == 1
    assert "not finite after step 1" in capsys.readouterr().err and kept(tmp_path) == []


@pytest.mark.slow
def test_the_steps_that_fp16_skips_are_counted(toy_data, tmp_path):
    each = logged(train_toy(toy_data, tmp_path / "each", "--precision=fp16", "--steps=12", "--log_freq=1"), "grad_norm")
    together = train_toy(toy_data, tmp_path / "together", "--precision=fp16", "--steps=12", "--log_freq=12")
    skipped = sum(norm is None for _, norm in each)
    assert 0 < skipped < 12 and logged(together, "skipped_steps") == [(12, skipped)]


def test_a_command_that_names_a_checkpoint_still_works_once_that_is_pruned(run):
    named = f"--config_path={run}/checkpoints/000002/pretrained_model/train_config.json"
    for steps in 8, 10:
        assert run_here("train", "--resume=auto", named, "--keep_last=1", f"--steps={steps}") == 0
    assert kept(run) == [10] and read_json(run / "run.json")["started_after_step"] == 8


def test_a_run_that_is_overtaken_during_its_set_up_does_not_rewind_the_other(baseline, run, monkeypatch, capsys):
    late, prepare_run = (run / "checkpoints/000006").rename(run / "late"), setup.prepare_run
    monkeypatch.setattr(
        setup, "prepare_run", lambda *all: late.rename(run / "checkpoints/000006") and prepare_run(*all)
    )
    assert "another run has saved" in refusal(capsys, "train", "--resume=true", f"--output_dir={run}")
    assert_same_bits(run, baseline)
