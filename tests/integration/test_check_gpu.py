"""`make check-gpu`, its benchmark and the doctor's all-reduce. The whole rehearsal is `make check-gpu DEVICE=cpu`."""

import sys
import time

import psutil
import pytest
import torch

from benchmarks import gpu
from benchmarks.check_gpu import __main__ as check_gpu
from benchmarks.check_gpu.stages import Stage
from lerobot_like.scripts.diagnostics.collective import collective_problem
from tests.helpers import living, read_json, run_apart

OPTIONAL_MODULES = """accelerate deepspeed gym_aloha gym_pusht h5py hypothesis mujoco psutil s3fs tensorboard wandb
xdist zarr""".split()  # noqa: SIM905


def script_stage(name, ends_by, script, folder):
    methods = {"arguments": lambda self, seconds: ["-c", script], "results": lambda self, output: output.split()}
    return type(name, (Stage,), {"name": name, "ends_by": ends_by, **methods})("cpu", folder / name)


def test_a_stage_that_fails_or_hangs_is_reported_and_the_next_still_runs(tmp_path):
    path = tmp_path / "report.json"
    hang = "import os, time; print(os.fork() or ''); time.sleep(600)"
    peek = f"import json; print(*(each['status'] for each in json.load(open({str(path)!r}))['stages'].values()))"
    stages = [
        script_stage("hangs", 0.02, hang, tmp_path),
        script_stage("fails", 0.5, "raise SystemExit(3)", tmp_path),
        script_stage("peeks", 1, peek, tmp_path),
    ]
    assert not check_gpu.run_stages(stages, {"limit_s": 100}, path, time.monotonic())
    report = read_json(path)
    assert report["status"] == "failed"
    assert [each["status"] for each in report["stages"].values()] == ["timed out", "failed", "passed"]
    assert report["stages"]["peeks"]["output"] == ["timed out failed running"]  # What the file held at that time.
    (child,) = map(int, report["stages"]["hangs"]["results"])
    assert not living(each for each in psutil.process_iter() if each.pid == child)


def test_it_refuses_without_a_gpu_and_overwrites_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    path = tmp_path / "report.json"
    assert check_gpu.main([f"--output={path}"]) == 2
    assert "make check-gpu DEVICE=cpu" in capsys.readouterr().err
    assert not path.exists()
    path.write_text("earlier")
    assert check_gpu.main([f"--output={path}", "--device=cpu"]) == 2
    assert path.read_text() == "earlier"


def test_the_gpu_tests_need_no_optional_package_and_skip_only_its_own_cases():
    script = f"import sys, pytest; sys.modules.update(dict.fromkeys({OPTIONAL_MODULES})); sys.exit(pytest.main())"
    arguments = [sys.executable, "-c", script, "tests/integration/test_gpu.py", "-k", "bf16 and (ddp or zero3)"]
    output = run_apart(arguments, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", LEROBOT_LIKE_TEST_DEVICE="cpu").stdout
    assert "needs accelerate" in output
    assert "needs deepspeed" in output


def test_the_benchmark_times_every_loop_before_it_traces_any(tmp_path, monkeypatch):
    monkeypatch.delenv("LEROBOT_PYTHON", raising=False)
    results = tmp_path / "results.jsonl"
    table = run_apart([sys.executable, "-m", "benchmarks.gpu", "--rehearse", f"--results={results}"]).stdout
    rows = [row.split("|") for row in table.splitlines()[-2:]]
    assert [row[1].strip() for row in rows] == [gpu.PLAIN, gpu.FP32]
    assert all(float(row[2]) > 0 for row in rows)
    assert ["gpu_busy" in line for line in results.read_text().splitlines()] == [False, False, True, True]


@pytest.mark.skipif(sys.platform != "linux", reason="gloo reads this variable on Linux")
def test_a_failed_all_reduce_names_the_ranks_and_a_setting(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    problem = collective_problem(2, "cpu")
    assert "ranks 0 (on " in problem
    assert "Set GLOO_SOCKET_IFNAME" in problem
