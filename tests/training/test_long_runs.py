"""What matters in a run that lasts for days, with nobody watching."""

import shlex
import time
from collections import Counter

import pytest

from lerobot_like.backends import Updater
from lerobot_like.runs.folder import RunFolder
from lerobot_like.training import monitor
from lerobot_like.utils import files
from tests.helpers import assert_same_bits, command, logged, run_apart, toy_flags, train_toy
from tests.unruly import UNRULY


@pytest.mark.slow
def test_the_clock_adds_saves_and_changes_no_result(toy_data, tmp_path, monkeypatch):
    flags = "--steps=14", "--save_freq=6", "--log_freq=5"
    plain = train_toy(toy_data, tmp_path / "plain", *flags)
    steps, step = [], Updater.step
    monkeypatch.setattr(Updater, "step", lambda *arguments: steps.append(1) or step(*arguments))
    monkeypatch.setattr(monitor, "time", type("Clock", (), {"monotonic": lambda: 100.0 * len(steps)}))
    timed = train_toy(toy_data, tmp_path / "timed", *flags, "--save_every_s=350")
    assert sorted(int(path.name) for path in timed.glob("checkpoints/0*")) == [4, 6, 10, 12, 14]
    assert_same_bits(plain, timed)


@pytest.mark.slow
def test_each_evaluation_is_read_once(toy_data, tmp_path, monkeypatch):
    reads, read_json = Counter(), files.read_json
    monkeypatch.setattr(files, "read_json", lambda path: reads.update([path]) or read_json(path))
    step = Updater.step
    monkeypatch.setattr(Updater, "step", lambda *arguments: time.sleep(0.05) or step(*arguments))  # For the report.
    train_toy(toy_data, tmp_path, *UNRULY, "--steps=6", "--eval_freq=1", "--keep_last=2")
    assert [count for path, count in reads.items() if path.name == "eval_info.json"] == [1] * 6


def test_metrics_are_parsed_as_they_arrive_and_half_a_line_waits_for_its_end(tmp_path):
    run = RunFolder(tmp_path)
    for piece, steps in ('{"step": 1}\n{"st', [1]), ('ep": 2}', [1, 2]), ('\nnonsense\n{"step": 3}\n', [1, 2, 3]):
        with run.metrics.open("a") as file:
            file.write(piece)
        assert [row["step"] for row in run.read_metrics()] == steps
    run.rewind_to(1)
    assert run.read_metrics() == [{"step": 1}]


@pytest.mark.slow
@pytest.mark.parametrize(("redirections", "n_processes"), [(">&-", 1), ("<&- >&- 2>&-", 2)])
def test_a_run_with_closed_streams_finishes(toy_data, tmp_path, redirections, n_processes):
    flags = toy_flags(toy_data, tmp_path, "--steps=3", "--log_freq=1", f"--num_processes={n_processes}")
    done = run_apart(["sh", "-c", f"exec {shlex.join(command('train', *flags))} {redirections}"])
    assert logged(tmp_path) == [(1,), (2,), (3,)] and done.stderr == ""


@pytest.mark.slow
def test_nothing_follows_the_last_line_of_a_good_run(toy_data, tmp_path):
    done = run_apart(command("train", *toy_flags(toy_data, tmp_path, "--steps=1", "--num_processes=2")))
    assert done.stdout.splitlines()[-1].startswith("done: ") and done.stderr == ""
