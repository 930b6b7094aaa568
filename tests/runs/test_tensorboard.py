"""The events are read back with the reader that TensorBoard's own server uses."""

import json

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from lerobot_like.runs.loggers.base import RunInfo
from lerobot_like.runs.loggers.tensorboard import TensorBoardLogger
from tests.helpers import logged, read_json, run_here, train_toy
from tests.unruly import UNRULY

FLAGS = [*UNRULY, "--tensorboard.enable=true", "--log_freq=1", "--save_freq=2", "--eval_freq=2"]


def events(run, tag):
    reader = EventAccumulator(str(run / "tensorboard"), size_guidance={"tensors": 0}).Reload()
    return [(event.step, make_ndarray(event.tensor_proto).item()) for event in reader.Tensors(tag)]


def assert_events_match_the_runs_files(run, steps):
    assert [step for step, _ in events(run, "train/loss")] == list(range(1, steps + 1))
    for name in "loss", "lr", "grad_norm":
        assert dict(events(run, f"train/{name}")) == pytest.approx(dict(logged(run, name)))
    overall = {step: read_json(run / f"eval/{step:06d}/eval_info.json")["overall"] for step in range(2, steps + 1, 2)}
    assert events(run, "eval/pc_success") == [(step, 0) for step in overall]
    lows = [(step, pytest.approx(each["avg_sum_reward_ci95"][0])) for step, each in overall.items()]
    assert events(run, "eval/avg_sum_reward_low") == lows


@pytest.mark.slow
def test_the_curves_are_logged_and_a_resume_continues_them(toy_data, tmp_path):
    run = train_toy(toy_data, tmp_path, *FLAGS, "--steps=4")
    assert_events_match_the_runs_files(run, 4)
    assert json.loads(events(run, "config/text_summary")[0][1])["batch_size"] == 12
    assert run_here("train", "--resume=true", f"--output_dir={run}", "--steps=6", *UNRULY) == 0
    assert_events_match_the_runs_files(run, 6)


@pytest.mark.slow
def test_steps_that_a_resume_supersedes_are_dropped(toy_data, tmp_path):
    run = train_toy(toy_data, tmp_path, *FLAGS, "--steps=6")
    older = f"--config_path={run}/checkpoints/000002"
    assert run_here("train", "--resume=true", older, "--steps=4", "--precision=bf16", *UNRULY) == 0
    assert_events_match_the_runs_files(run, 4)


def test_a_scalar_is_on_disk_before_the_logger_closes(tmp_path):
    with TensorBoardLogger(RunInfo(tmp_path, None, {}, 0, None)) as logger:
        logger.log_metrics(1, {"loss": 0.5, "grad_norm": None})
        assert events(tmp_path, "train/loss") == [(1, 0.5)]


def test_nothing_is_written_unless_asked(toy_data, tmp_path):
    assert not (train_toy(toy_data, tmp_path, "--steps=1") / "tensorboard").exists()
