"""Starting and stopping real processes."""

import signal
import subprocess
import time

import psutil
import pytest

from lerobot_like import InputError
from lerobot_like.backends.device_env import cuda_index
from lerobot_like.backends.launch import World
from tests.helpers import assert_same_bits, command, logged, read_json, run_apart, run_here, toy_flags, train_toy

STEADY = ["--num_processes=2", "--log_freq=7", "--save_freq=20"]


@pytest.fixture
def start():
    """Starts `train`, and waits for its first checkpoint."""
    jobs = []

    def start(flags, run):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        jobs.append(job := subprocess.Popen(command("train", *flags, "--steps=1000000"), **pipes))
        deadline = time.monotonic() + 120
        while not (run / "checkpoints/last").exists():
            assert job.poll() is None and time.monotonic() < deadline
            time.sleep(0.02)
        return job, psutil.Process(job.pid).children(recursive=True)

    yield start
    for job in jobs:
        job.kill()


def assert_all_end(processes):
    def is_alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 20
    while any(map(is_alive, processes)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_an_interrupted_run_resumes_bit_for_bit(start, toy_data, tmp_path, number, status):
    run = tmp_path / "interrupted"
    job, ranks = start(toy_flags(toy_data, run, *STEADY), run)
    job.send_signal(number)
    assert (job.communicate(timeout=60)[1], job.returncode, len(ranks)) == ("", status, 2)
    assert_all_end(ranks)
    steps = f"--steps={int(str((run / 'checkpoints/last').readlink())) + 45}"
    run_apart(command("train", "--resume=true", f"--output_dir={run}", steps))
    run_apart(command("train", *toy_flags(toy_data, tmp_path / "whole", *STEADY, steps)))
    assert_same_bits(run, tmp_path / "whole")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_every_process_saves_the_step_that_was_reached(start, toy_data, tmp_path, number):
    """As Ctrl-C and job schedulers send it. It also ends whatever reads the output."""
    flags = toy_flags(toy_data, tmp_path, *STEADY, "--log_freq=1", "--save_freq=23", "--num_workers=1")
    job, others = start(flags, tmp_path)
    for process in job, *others:
        process.send_signal(number)
    job.stdout.close()
    assert "Traceback" not in job.stderr.read() and job.wait() == 128 + number
    assert int((tmp_path / "checkpoints/last").readlink().name) == logged(tmp_path)[-1][0] > 23
    assert_all_end(others)


def test_two_runs_cannot_share_a_folder(start, toy_data, tmp_path, capsys):
    flags = toy_flags(toy_data, tmp_path, "--resume=auto", "--save_freq=100")
    job, _ = start(flags, tmp_path)
    assert run_here("train", *flags, "--steps=1000000") == 2
    assert "another run is writing" in capsys.readouterr().err and job.poll() is None


def test_a_killed_rank_ends_the_job_and_is_named(start, toy_data, tmp_path):
    job, ranks = start(toy_flags(toy_data, tmp_path, *STEADY), tmp_path)
    next(rank for rank in ranks if rank.environ()["RANK"] == "1").kill()
    assert "rank 1 was killed by SIGKILL" in job.communicate(timeout=60)[1] and job.returncode == 1
    assert_all_end(ranks)


def test_ranks_show_their_messages_and_an_error_once(toy_data, tmp_path):
    flags = toy_flags(toy_data, tmp_path / "run", "--num_processes=2", "--batch_size=2", "--dataset.episodes=[9]")
    done = run_apart(command("train", *flags), expect=2)
    assert done.stdout.count("global batch 2 = 2 processes x 1 samples") == 1
    warning, error = done.stderr.splitlines()
    assert "too little work" in warning and error.startswith("error: ") and "no episode 9" in error
    assert not (tmp_path / "run").exists()


def test_ddp_on_one_process_is_the_single_run(toy_data, tmp_path):
    flags = "--steps=4", "--log_freq=1"
    run_apart(command("train", *toy_flags(toy_data, tmp_path / "ddp", *flags, "--backend.type=ddp")))
    assert read_json(tmp_path / "ddp/run.json")["backend"] == "ddp"
    single = train_toy(toy_data, tmp_path / "single", *flags)
    assert dict(logged(tmp_path / "ddp", "loss")) == pytest.approx(dict(logged(single, "loss")), rel=1e-4)


def test_the_launchers_precision_is_honoured(toy_data, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    assert read_json(train_toy(toy_data, tmp_path, "--steps=1") / "run.json")["precision"] == "bf16"


def test_every_rank_gets_its_own_gpu():
    assert [cuda_index(None, World(4 + rank, 8, rank, 4), n_gpus=4) for rank in range(4)] == [0, 1, 2, 3]
    with pytest.raises(InputError, match="--num_processes=1"):
        cuda_index(None, World(0, 2, 0, 2), n_gpus=1)
    with pytest.raises(InputError, match="share cuda:0"):
        cuda_index(0, World(0, 2, 0, 2), n_gpus=2)
