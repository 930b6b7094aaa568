"""Images on the device, background saves and profiling change no result."""

import threading

import pytest

from lerobot_like.training import checkpointer
from lerobot_like.training.trainer import Trainer
from tests.helpers import (
    TINY_POLICIES,
    assert_same_bits,
    logged,
    read_json,
    train_toy,
)


@pytest.mark.parametrize("kind", TINY_POLICIES)
@pytest.mark.slow
def test_images_that_are_kept_and_augmented_on_the_device_give_the_same_run(toy_data, tmp_path, kind):
    flags = "--steps=3", "--log_freq=1", "--dataset.image_transforms.enable=true", "--optimizer.type=sgd"
    host = train_toy(toy_data, tmp_path / "host", *flags, policy=kind)
    device = train_toy(
        toy_data, tmp_path / "device", *flags, "--dataset.on_device=true", "--num_workers=1", policy=kind
    )
    assert_same_bits(host, device)


def test_training_continues_while_a_checkpoint_is_written_and_does_not_change_it(toy_data, tmp_path, monkeypatch):
    flags = "--steps=8", "--save_freq=4", "--log_freq=3"
    plain, has_continued = train_toy(toy_data, tmp_path / "plain", *flags), threading.Event()
    write, log = checkpointer.write_tensors, Trainer.log

    def write_late(path, tensors):
        assert has_continued.wait(30)
        write(path, tensors)

    monkeypatch.setattr(checkpointer, "write_tensors", write_late)
    monkeypatch.setattr(Trainer, "log", lambda *row: log(*row) or (row[1] == 6 and has_continued.set()))
    late = train_toy(toy_data, tmp_path / "late", *flags)
    sums = [read_json(run / "checkpoints/000004/checksums.json")["sha256"] for run in (plain, late)]
    assert [name for name in sums[0] if sums[0][name] != sums[1][name] and name.endswith("safetensors")] == []
    totals = read_json(late / "checkpoints/000004/training_state/progress.json")["unlogged_totals"]
    assert totals["loss"][1] == 1 and logged(late, "loss") == logged(plain, "loss")


@pytest.mark.parametrize(("steps", "traced"), [(10, [6, 7, 8]), (2, [1, 2])])
@pytest.mark.slow
def test_profile_writes_a_trace_of_a_few_steps(toy_data, tmp_path, steps, traced):
    run = train_toy(toy_data, tmp_path, f"--steps={steps}", "--profile")
    names = {event["name"] for event in read_json(run / "profile/rank0.json")["traceEvents"] if "name" in event}
    assert sorted(name for name in names if name.startswith("step ")) == [f"step {step}" for step in traced]
    assert {"waiting for data", "aten::convolution_backward"} <= names
