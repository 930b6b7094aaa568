"""Sweeps that really train."""

import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.helpers import REPOSITORY, command, living, logged, read_json, refusal, run_apart, run_here, toy_flags


def test_the_example_goes_from_its_question_to_an_answer_with_one_recording(tmp_path, cache):
    small = ["--record.n_episodes=1", "--steps=2", "--eval.n_episodes=2", "--eval.max_episode_steps=4"]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = run_apart([REPOSITORY / "examples/longer_chunk.sh", *small, "--grid.seed=[1]"], cwd=tmp_path, PATH=path)
    root = tmp_path / "outputs/longer_chunk"
    content = read_json(root / "compare.json")
    assert [group["settings"]["policy.n_action_steps"] for group in content["groups"]] == [5, 50]
    assert content["pairs"][0]["verdict"] in done.stdout and (root / "report.html").exists()
    assert ["reusing the demonstrations" in log.read_text() for log in root.glob("*/train.log")] == [True, True]


def test_a_sweep_stops_on_a_signal_goes_on_past_a_failure_and_repeats_no_run(toy_data, tmp_path, capsys):
    def flags(*extra):
        return toy_flags(toy_data, tmp_path, "--log_freq=1", "--grid={optimizer.lr: [1e-2]}", *extra)

    good = tmp_path / "optimizer.lr-1e-2"
    sweep = psutil.Popen(command("sweep", *flags("--steps=1000000")), stdout=subprocess.DEVNULL)
    try:
        while sweep.poll() is None and not (good / "run.json").exists():
            time.sleep(0.02)
        children = sweep.children(recursive=True)
    finally:
        sweep.terminate()
    assert sweep.wait(60) == 143 and not living(children)
    steps = 3 + max([0, *(int(path.name) for path in good.glob("checkpoints/0*"))])

    assert run_here("sweep", *flags(f"--steps={steps}", "--grid={optimizer.lr: [1e30,1e-2]}", "--max_parallel=1")) == 1
    assert "1 of 2 runs failed: optimizer.lr-1e30" in (errors := capsys.readouterr().err) and "not finite" in errors
    assert logged(good) == [(step,) for step in range(1, steps + 1)]
    assert read_json(good / "run.json")["started_after_step"] == steps - 3
    assert [group["n_runs"] for group in read_json(tmp_path / "compare.json")["groups"]] == [1]

    log = (good / "train.log").read_text()
    assert run_here("sweep", *flags(f"--steps={steps}")) == 0
    assert (good / "train.log").read_text() == log
    assert "keeps its recipe" in refusal(capsys, "sweep", *flags(f"--steps={steps}", "--batch_size=6"))
    assert "--precision=(not set)" in refusal(capsys, "sweep", *flags(f"--steps={steps}", "--precision=bf16"))
