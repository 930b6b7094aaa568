"""Training in one process."""

import math
import shutil
import sys

import pytest
import torch

from lerobot_like import load_dataset, load_policy
from lerobot_like.training import checkpointer
from tests.helpers import (
    assert_same_bits,
    contents,
    largest_gap,
    logged,
    read_json,
    run_apart,
    run_here,
    toy_flags,
    train_toy,
    weights,
    write_dataset,
)

EVERY = ["--log_freq=3", "--save_freq=4", "--scheduler.num_warmup_steps=6"]


@pytest.fixture(scope="module")
def baseline(toy_data, tmp_path_factory):
    """An uninterrupted run, with dropout."""
    return train_toy(toy_data, tmp_path_factory.mktemp("baseline"), *EVERY, "--steps=10")


def test_a_runs_folder(baseline, toy_data):
    assert sorted(path.name for path in (baseline / "checkpoints").iterdir()) == ["000004", "000008", "000010", "last"]
    assert str((baseline / "checkpoints/last").readlink()) == "000010"
    saved = {path.name for path in (baseline / "checkpoints/last/pretrained_model").iterdir()}
    assert saved == {"config.json", "train_config.json", "model.safetensors"}
    assert logged(baseline, "lr") == [(3, 0.005), (6, 0.01), (9, 0.01)]
    assert all(min(row) > 0 for row in logged(baseline, "loss", "grad_norm", "samples_per_s", "data_wait_s"))

    info, policy = read_json(baseline / "run.json"), load_policy(baseline)
    assert (info["backend"], info["world_size"], info["devices"]) == ("single", 1, ["cpu"])
    assert torch.__version__.startswith(info["versions"]["torch"])
    assert info["state_bytes_per_rank"] == sum(3 * parameter.nbytes + 4 for parameter in policy.parameters())
    frame = load_dataset(toy_data)[0]
    assert policy.select_action({key: value[None] for key, value in frame.items()}).shape == (1, 2)


def test_a_logged_line_is_the_mean_of_its_steps(baseline, toy_data, tmp_path):
    losses = [loss for _, loss in logged(train_toy(toy_data, tmp_path, *EVERY, "--steps=6", "--log_freq=1"), "loss")]
    assert [loss for _, loss in logged(baseline, "loss")[:2]] == pytest.approx(
        [sum(losses[:3]) / 3, sum(losses[3:]) / 3]
    )


@pytest.mark.slow
def test_it_learns_from_a_dataset_with_a_constant_column(shared_data, tmp_path):
    run = train_toy(
        shared_data / "lerobot-written/v30-counter-video",
        tmp_path,
        "--steps=300",
        "--log_freq=25",
        "--optimizer.lr=2e-3",
    )
    losses = [loss for _, loss in logged(run, "l1_loss")]
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize("flags", [[], ["--precision=fp16"], ["--optimizer.type=sgd", "--optimizer.momentum=0.9"]])
@pytest.mark.slow
def test_resuming_is_exact(toy_data, tmp_path, flags):
    train_toy(toy_data, tmp_path / "baseline", *EVERY, *flags, "--steps=10")
    train_toy(toy_data, tmp_path / "parts", *EVERY, *flags, "--steps=5")
    moved = (tmp_path / "parts").rename(tmp_path / "moved")
    assert run_here("train", "--resume=true", f"--output_dir={moved}", "--steps=10") == 0
    assert_same_bits(tmp_path / "baseline", moved)


def test_resuming_from_a_named_checkpoint_into_a_new_folder(baseline, tmp_path):
    before = contents(baseline)
    config = baseline / "checkpoints/000004/pretrained_model/train_config.json"
    assert run_here("train", "--resume=true", f"--config_path={config}", f"--output_dir={tmp_path}") == 0
    assert largest_gap(weights(tmp_path), weights(baseline)) == 0
    assert logged(tmp_path, "loss") == logged(baseline, "loss")[1:]
    assert contents(baseline) == before


def test_resuming_from_an_older_checkpoint_in_place_loses_nothing(baseline, tmp_path):
    run = shutil.copytree(baseline, tmp_path / "run")  # It follows the `last` link, as many ways to copy do.
    config = run / "checkpoints/000004/pretrained_model/train_config.json"
    assert run_here("train", "--resume=true", f"--config_path={config}") == 0
    assert_same_bits(run, baseline)
    assert contents(run / "superseded/1/checkpoints/000010") == contents(baseline / "checkpoints/000010")


def test_a_save_that_fails_leaves_no_checkpoint_and_auto_carries_on(baseline, toy_data, tmp_path, monkeypatch):
    write = checkpointer.write_tensors

    def fail_at_step_8(path, state):
        if state["steps_taken"] == 8:
            raise OSError("no space left")
        write(path, state)

    flags = [*EVERY, "--steps=10", "--resume=auto"]
    with monkeypatch.context() as patch:
        patch.setattr(checkpointer, "write_tensors", fail_at_step_8)
        assert run_here("train", *toy_flags(toy_data, tmp_path, *flags)) == 1
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["000004", "last"]
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "lo')
    for _ in range(2):  # The second time there is nothing left to do.
        assert_same_bits(train_toy(toy_data, tmp_path, *flags), baseline)


@pytest.mark.parametrize("flag", ["--num_workers=2", "--dataset.cache=false"])
@pytest.mark.slow
def test_how_frames_are_loaded_changes_nothing(baseline, toy_data, tmp_path, flag):
    assert_same_bits(train_toy(toy_data, tmp_path, *EVERY, "--steps=10", flag), baseline)


def test_another_seed_is_another_run(baseline, toy_data, tmp_path):
    assert (
        largest_gap(weights(train_toy(toy_data, tmp_path, *EVERY, "--steps=10", "--seed=1")), weights(baseline)) > 0.1
    )


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.slow
def test_reduced_precision_stays_near_fp32_with_fp32_weights(toy_data, tmp_path, precision):
    flags = "--steps=12", "--log_freq=12", "--policy.dropout=0", "--optimizer.lr=1e-5"
    ((_, exact),) = logged(train_toy(toy_data, tmp_path / "fp32", *flags), "loss")
    ((_, loss, norm),) = logged(
        train_toy(toy_data, tmp_path / "low", *flags, f"--precision={precision}"), "loss", "grad_norm"
    )
    assert loss != exact and loss == pytest.approx(exact, rel=0.03) and math.isfinite(norm)
    assert {tensor.dtype for tensor in weights(tmp_path / "low").values()} == {torch.float32}


@pytest.mark.slow
def test_clipping_and_the_backbones_rate(toy_data, tmp_path):
    def first_update(name, *flags):
        sgd = "--steps=1", "--optimizer.type=sgd", "--optimizer.weight_decay=0", "--optimizer.grad_clip_norm=0"
        return weights(train_toy(toy_data, tmp_path / name, *sgd, "--optimizer.lr=1", *flags))

    start = first_update("start", "--optimizer.lr=0")
    free, clipped = first_update("free"), first_update("clipped", "--optimizer.grad_clip_norm=0.5")
    halved, frozen = (first_update(rate, f"--policy.optimizer_lr_backbone={rate}") for rate in ("5e-6", "0"))
    assert torch.cat([(clipped[name] - start[name]).flatten() for name in start]).norm() == pytest.approx(0.5, rel=1e-3)
    for name in start:
        move, in_backbone = free[name] - start[name], name.startswith("model.backbone.")
        torch.testing.assert_close(halved[name] - start[name], move / 2 if in_backbone else move)
        assert torch.equal(frozen[name], start[name]) == (in_backbone or not move.any())


def test_fine_tuning_starts_from_the_weights_with_the_new_datasets_statistics(baseline, tmp_path):
    data = write_dataset(tmp_path / "data", [6], edit=lambda row: row | {"action": row["action"] + 100})
    flags = f"--policy.path={baseline}", f"--dataset.root={data}", "--steps=1", "--optimizer.lr=0"
    assert run_here("train", *flags, f"--output_dir={tmp_path}/run") == 0
    before, after = weights(baseline), weights(tmp_path / "run")
    assert all(torch.equal(after[name], before[name]) for name in before if name.startswith("model."))
    assert after["normalizer.action.mean"].min() > 90


def test_a_diverged_run_stops_and_is_not_saved(toy_data, tmp_path, capsys):
    flags = "--optimizer.type=sgd", "--optimizer.lr=1e30", "--steps=5", "--log_freq=1"
    assert run_here("train", *toy_flags(toy_data, tmp_path, *flags)) == 1
    assert "not finite at step 2" in capsys.readouterr().err
    assert not (tmp_path / "checkpoints").exists()


@pytest.mark.parametrize("policy", ["act", "diffusion"])
@pytest.mark.slow
def test_one_device_needs_no_extra(toy_data, tmp_path, policy):
    script = """
import sys
sys.modules.update(dict.fromkeys(["accelerate", "deepspeed", "gym_aloha", "gym_pusht", "mujoco", "scipy", "wandb"]))
sys.modules.update(dict.fromkeys(["h5py", "s3fs", "shapely", "tensorboard", "zarr"]))
from lerobot_like.scripts.cli import main
sys.exit(main(sys.argv[1:]))
"""
    done = run_apart(
        [sys.executable, "-c", script, "train", *toy_flags(toy_data, tmp_path, "--steps=2", policy=policy)]
    )
    assert done.stderr == "" and (tmp_path / "checkpoints/000002").is_dir()


def test_a_fine_tuning_command_with_a_preset_can_be_repeated(baseline, toy_data, tmp_path):
    flags = ["--preset=quickstart", "--env=null", "--num_processes=1", f"--policy.path={baseline}", "--resume=auto"]
    for steps in 1, 2:
        assert (
            run_here("train", *flags, f"--dataset.root={toy_data}", f"--output_dir={tmp_path}", f"--steps={steps}") == 0
        )
    assert read_json(tmp_path / "run.json")["started_after_step"] == 1
