"""Forming the process group, and forming it again when hosts come and go. `benchmarks.elastic` runs more trials."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from benchmarks import elastic
from lerobot_like.runtime import launcher
from tests.helpers import REPOSITORY, command, living, toy_flags

OPEN_DEVICES = """
import os, sys, time
import torch.distributed as dist
from lerobot_like import RunError
from lerobot_like.backends import BackendConfig, open_devices
if os.environ["RANK"] == "1":
    dist.all_reduce = lambda tensor: time.sleep(600)  # As over a peer-to-peer link that hangs.
try:
    open_devices(BackendConfig("local_sgd", timeout_s=float(sys.argv[1]), connect_timeout_s=3), "cpu")
except RunError as error:
    print(error, flush=True)
    os._exit(0)
"""


def error_of_rank_0(n_ranks, started, timeout_s):
    arguments, variables = [sys.executable, "-c", OPEN_DEVICES, str(timeout_s)], launcher.rank_variables(n_ranks)
    ranks = [subprocess.Popen(arguments, env=os.environ | variables[rank], stdout=subprocess.PIPE) for rank in started]
    try:
        return ranks[0].communicate(timeout=120)[0].decode()
    finally:
        for rank in ranks:
            rank.kill()


def test_a_job_survives_the_loss_of_rank_0s_host_with_torchruns_default_settings(toy_data, tmp_path):
    gap, description = elastic.trial(tmp_path, toy_data, "ddp", seed=0, gains_a_host=False)
    assert gap < elastic.MAX_GAP, description
    assert any("TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1" in path.read_text() for path in tmp_path.glob("*.log"))


def test_a_first_collective_that_hangs_is_named_with_the_settings_to_try():
    error = error_of_rank_0(2, started=[0, 1], timeout_s=1800)
    assert "1 (on " in error and "within --backend.connect_timeout_s=3" in error and "GLOO_SOCKET_IFNAME" in error


def test_ranks_that_were_never_started_are_named():
    assert error_of_rank_0(3, started=[0], timeout_s=1).startswith(
        "ranks 1, 2 did not join within --backend.timeout_s=1"
    )


@pytest.mark.parametrize("is_listening", [False, True])
def test_a_rank_0_that_freezes_before_the_others_join_is_named_in_one_line(toy_data, tmp_path, is_listening):
    flags = toy_flags(toy_data, tmp_path, "--num_processes=2", "--backend.timeout_s=5")
    job = psutil.Popen(command("train", *flags), stdout=subprocess.PIPE, stderr=subprocess.PIPE, cwd=REPOSITORY)
    try:
        while len(ranks := sorted(job.children(), key=lambda rank: rank.pid)) < 2:
            time.sleep(0.01)
        if is_listening:  # Its store accepts a connection, and then never answers.
            ranks[1].send_signal(signal.SIGSTOP)
            while not any(each.status == psutil.CONN_LISTEN for each in ranks[0].net_connections()):
                time.sleep(0.01)
        ranks[0].send_signal(signal.SIGSTOP)
        ranks[1].send_signal(signal.SIGCONT)
        (line,) = job.communicate(timeout=120)[1].decode().splitlines()
    finally:
        if job.poll() is None:
            job.terminate()
    assert "rank 0 did not join" in line and job.returncode == 1 and not living(ranks)
