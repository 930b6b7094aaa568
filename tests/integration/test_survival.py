"""Real processes, and real signals: kills, pre-emption, stalls and crashes."""

import json
import resource
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from benchmarks import kills
from lerobot_like import load_dataset
from tests.helpers import (
    ALOHA,
    REPOSITORY,
    assert_same_bits,
    command,
    living,
    logged,
    read_json,
    run_apart,
    run_here,
    toy_flags,
    train_toy,
    write_dataset,
)

STEADY = ["--num_processes=2", "--log_freq=7", "--save_freq=20"]
TIMEOUT_S = 6
SHORT_TIMEOUT = f"--backend.timeout_s={TIMEOUT_S}"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"]


def unruly(**settings):
    """Two episodes, so that each of two ranks runs one."""
    env = ["--env.type=gym", "--env.task=tests.unruly:Unruly-v0", f"--env.kwargs={json.dumps(settings)}"]
    return [*env, "--eval.n_episodes=2", "--eval.batch_size=1", "--eval.n_videos=0"]


def wait_for(job, condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert job.poll() is None and time.monotonic() < deadline, job.stderr.read()
        time.sleep(0.005)


@pytest.fixture
def start():
    """Starts a command and waits for `condition`. Returns it and all below it, the ranks first."""
    families = []

    def start(arguments, condition):
        job = subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, cwd=REPOSITORY)
        families.append(family := [psutil.Process(job.pid)])
        wait_for(job, condition)
        family += sorted(family[0].children(recursive=True), key=lambda each: each.pid)
        return job, family[1:]

    yield start
    for family in families:
        for process in living(family, within_s=0):
            process.kill()


@pytest.fixture
def training(start, toy_data, tmp_path):
    """An endless run in `tmp_path`, at its first checkpoint."""

    def training(*flags):
        arguments = command("train", *toy_flags(toy_data, tmp_path, "--steps=1000000", "--save_freq=20", *flags))
        return start(arguments, (tmp_path / "checkpoints/last").exists)

    return training


def the_error(job, others, within_s=60):
    """The job ends in time, with status 1, one line, and no process left."""
    errors = job.communicate(timeout=within_s)[1]
    assert len(errors.splitlines()) == 1 and errors.startswith("error: "), errors
    assert job.returncode == 1 and not living(others)
    return errors


def saved_step(run):
    return int((run / "checkpoints/last").readlink().name)


def test_a_run_that_is_killed_at_random_moments_ends_with_the_same_bits(tmp_path, monkeypatch):
    monkeypatch.chdir(REPOSITORY)
    _, tally = kills.survive(tmp_path, n_kills=3, seed=157)
    assert tally["in a save"] and tally["the launcher"]


def test_a_recording_and_a_cache_that_are_killed_half_made_are_made_again(start, cache, aloha_data, tmp_path):
    flags = [*ALOHA, "--record.n_episodes=3", "--record.seed=1001", "--eval_freq=0", "--steps=2", "--log_freq=1"]
    job, _ = start(
        command("train", *toy_flags(None, tmp_path / "run", *flags)), lambda: any(cache.glob("*/.*.partial"))
    )
    job.kill()
    assert job.wait() and not any(cache.glob("recordings/Aloha*"))

    def has_some_frames():
        return any(path.stat().st_blocks for path in cache.glob("frames/*"))

    job, _ = start(command("train", *toy_flags(None, tmp_path / "run", *flags)), has_some_frames)
    job.kill()
    assert job.wait() and next(cache.glob("frames/*")).read_bytes()[-1] == 0, "the last episode is not marked complete"
    (recorded,) = (cache / "recordings").iterdir()  # The half-made one has been swept away.
    cached, plain = load_dataset(recorded), load_dataset(aloha_data, cache=False)
    assert all(
        (cached[row]["observation.images.top"] == plain[row]["observation.images.top"]).all() for row in (0, 399, 1199)
    )
    assert len(list(cache.glob("frames/*"))) == 1


def test_a_signal_to_one_rank_stops_all_at_one_step_and_the_run_resumes_exactly(training, toy_data, tmp_path):
    job, ranks = training(*STEADY, "--save_freq=23")
    ranks[1].send_signal(signal.SIGUSR1)
    assert (job.communicate(timeout=60)[1], job.returncode, len(ranks), living(ranks)) == ("", 143, 2, [])
    assert saved_step(tmp_path) % 10 == 0 or saved_step(tmp_path) % 23 == 0
    steps = f"--steps={saved_step(tmp_path) + 15}"
    run_apart(command("train", "--resume=true", f"--output_dir={tmp_path}", steps))
    run_apart(command("train", *toy_flags(toy_data, tmp_path / "uninterrupted", *STEADY, steps)))
    assert_same_bits(tmp_path, tmp_path / "uninterrupted")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_every_process_saves_the_step_that_was_reached(training, tmp_path, number):
    """As Ctrl-C and job schedulers send it. It also ends whatever reads the output."""
    job, others = training(*STEADY, "--log_freq=1", "--save_freq=23", "--num_workers=1")
    for process in job, *others:
        process.send_signal(number)
    job.stdout.close()
    assert "Traceback" not in job.stderr.read() and job.wait() == 128 + number
    assert saved_step(tmp_path) == logged(tmp_path)[-1][0] > 23
    assert not living(others)


def test_a_long_evaluation_trips_no_timeout_and_gives_way_to_a_signal(start, toy_data, tmp_path):
    run, mark = tmp_path / "run", tmp_path / "evaluating"
    flags = toy_flags(toy_data, run, "--steps=6", "--eval_freq=4", "--resume=auto", SHORT_TIMEOUT)
    slow = [*unruly(rank=1, step_s=0.5, mark=str(mark)), "--env.episode_length=1000", "--num_processes=2"]
    job, ranks = start(command("train", *flags, *slow), mark.exists)
    time.sleep(1.5 * TIMEOUT_S)  # Rank 0 has long finished its episode, and waits.
    assert job.poll() is None
    ranks[0].terminate()
    assert (job.communicate(timeout=15)[1], job.returncode, saved_step(run)) == ("", 143, 4)
    assert not (run / "eval").exists()
    quick = [*unruly(step_s=0), "--env.episode_length=5", "--num_processes=1"]
    assert run_here("train", *flags, *quick) == 0
    assert sorted(path.name for path in (run / "eval").iterdir()) == ["000004", "000006"]


def test_torchrun_restarts_a_killed_run_and_takes_its_ranks_along_when_killed_itself(start, toy_data, tmp_path):
    flags = toy_flags(toy_data, tmp_path, "--steps=1000000", "--save_freq=20", "--log_freq=5", "--resume=auto")
    restarting = [*TORCHRUN, "--max-restarts=1", "-m", "lerobot_like.scripts.train", *flags]
    job, ranks = start(restarting, (tmp_path / "checkpoints/last").exists)
    ranks[1].kill()
    wait_for(job, lambda: 0 < read_json(tmp_path / "run.json")["started_after_step"] < saved_step(tmp_path))
    ranks = psutil.Process(job.pid).children()
    job.kill()
    assert len(ranks) == 2 and not living(ranks)
    steps = [step for (step,) in logged(tmp_path)]
    assert steps == list(range(5, steps[-1] + 1, 5))


def test_two_runs_cannot_share_a_folder(training, toy_data, tmp_path, capsys):
    job, _ = training("--resume=auto", "--save_freq=100")
    assert run_here("train", *toy_flags(toy_data, tmp_path, "--resume=auto", "--steps=1000000")) == 2
    assert "another run is writing" in capsys.readouterr().err and job.poll() is None


def test_a_killed_rank_ends_the_job_and_is_named(training):
    job, others = training(*STEADY, "--num_workers=1")
    others[1].kill()
    assert "rank 1 was killed by SIGKILL" in the_error(job, others)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_frozen_rank_ends_the_job_in_time_and_is_named(training, rank):
    job, ranks = training(*STEADY, SHORT_TIMEOUT)
    ranks[rank].suspend()
    assert f"rank {rank} stopped answering" in the_error(job, ranks, within_s=TIMEOUT_S + 2)


@pytest.mark.parametrize(
    ("number", "cause"),
    [(signal.SIGKILL, "loader worker 0 was killed by SIGKILL"), (signal.SIGSTOP, "stalled while waiting for a batch")],
)
def test_a_loader_worker_that_dies_or_freezes_ends_the_job(training, number, cause):
    job, workers = training("--num_workers=2", SHORT_TIMEOUT)
    workers[0].send_signal(number)
    assert cause in the_error(job, workers, within_s=TIMEOUT_S + 3)


def test_a_loader_worker_that_dies_in_a_long_evaluation_ends_the_job_in_time(start, toy_data, tmp_path):
    flags = toy_flags(toy_data, tmp_path / "run", "--steps=9", "--eval_freq=2", "--num_workers=1", SHORT_TIMEOUT)
    slow = [*unruly(rank=0, step_s=0.5, mark=f"{tmp_path}/mark"), "--env.episode_length=1000"]
    job, (worker,) = start(command("train", *flags, *slow), (tmp_path / "mark").exists)
    worker.kill()
    assert "loader worker 0 was killed by SIGKILL" in the_error(job, [worker], within_s=TIMEOUT_S)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise", "rank 1 failed while stepping the simulator: ArithmeticError: the gears have jammed"),
        ("crash", "rank 1 was killed by SIGSEGV"),
        ("spin", "rank 1 stalled while stepping the simulator, in misbehave (unruly.py:"),
    ],
)
def test_a_simulator_that_fails_ends_the_job_and_is_named(start, toy_data, tmp_path, fault, cause):
    flags = [*STEADY, SHORT_TIMEOUT, "--steps=3", "--policy.dim_feedforward=100000"]  # Slow to write.
    flags += [*unruly(fault=fault, rank=1, mark=f"{tmp_path}/mark")]
    job, ranks = start(command("train", *toy_flags(toy_data, tmp_path / "run", *flags)), (tmp_path / "mark").exists)
    errors = job.communicate(timeout=TIMEOUT_S + 2)[1]
    assert cause in errors and errors.count("error: rank") == 1 and "Traceback" not in errors
    assert (job.returncode, living(ranks), saved_step(tmp_path / "run")) == (1, [], 3)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_download_that_outlasts_the_timeout_does_not_trip_it(hub, tmp_path, streaming):
    write_dataset(hub.root / "datasets/team/toy/main", [9])
    hub.delays[".mp4"] = 4
    flags = toy_flags(None, tmp_path / "run", "--dataset.repo_id=team/toy", "--steps=1", "--backend.timeout_s=3")
    run_apart(command("train", *flags, f"--dataset.streaming={streaming}", "--batch_size=4"))
    assert any(".mp4" in path for path in hub.fetched)


def test_a_loss_that_is_not_finite_stops_all_ranks_with_one_message(toy_data, tmp_path):
    flags = "--num_processes=2", "--optimizer.type=sgd", "--optimizer.lr=1e30", "--steps=5", "--save_freq=1"
    done = run_apart(command("train", *toy_flags(toy_data, tmp_path, *flags)), expect=1)
    (line,) = done.stderr.splitlines()
    assert "not finite at step 2" in line and saved_step(tmp_path) == 1


def limited(kind, size, arguments):
    def limit():
        resource.setrlimit(kind, (size, size))

    done = subprocess.run(arguments, capture_output=True, text=True, timeout=300, preexec_fn=limit)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1
    return line


def test_a_full_disk_loses_no_checkpoint(toy_data, tmp_path):
    flags = "--save_freq=2", "--log_freq=1", "--keep_last=1", "--resume=auto"
    uninterrupted, run = (train_toy(toy_data, tmp_path / str(steps), *flags, f"--steps={steps}") for steps in (6, 2))
    line = limited(resource.RLIMIT_FSIZE, 100_000, command("train", *toy_flags(toy_data, run, *flags, "--steps=6")))
    assert f"cannot write {run}/checkpoints/000004" in line and f"{run}/checkpoints/000002 is valid" in line
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["000002", "last"]
    assert_same_bits(train_toy(toy_data, run, *flags, "--steps=6"), uninterrupted)


def test_running_out_of_memory_suggests_micro_batches(toy_data, tmp_path):
    flags = "--batch_size=30000", "--policy.dim_feedforward=20000", "--steps=1"
    line = limited(resource.RLIMIT_DATA, 4 * 2**30, command("train", *toy_flags(toy_data, tmp_path, *flags)))
    assert "ran out of memory while training" in line and "--micro_batch_size" in line


def test_wandb_being_unreachable_does_not_stop_training(toy_data, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        variables = {"WANDB_BASE_URL": f"http://127.0.0.1:{closed.getsockname()[1]}", "WANDB_API_KEY": "0" * 40}
        flags = toy_flags(toy_data, tmp_path, "--steps=2", "--log_freq=1", "--wandb.enable=true", SHORT_TIMEOUT)
        done = run_apart(command("train", *flags), NO_PROXY="127.0.0.1", **variables)
    assert "It logs offline" in done.stderr and "Traceback" not in done.stderr
    assert saved_step(tmp_path) == 2 and any(tmp_path.glob("wandb/offline-run-*/*.wandb"))


def test_wandb_dying_in_mid_run_does_not_stop_training(training, tmp_path):
    job, others = training("--wandb.enable=true", "--wandb.mode=offline", "--log_freq=1")
    for process in others:
        process.kill()
    before = saved_step(tmp_path)
    wait_for(job, lambda: saved_step(tmp_path) > before + 40)
    job.terminate()
    errors = job.communicate(timeout=60)[1]
    assert others and job.returncode == 143 and "Traceback" not in errors
