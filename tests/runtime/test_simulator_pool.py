"""Simulator workers, as real processes. They import this module, so it imports nothing heavy."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest

from lerobot_like.errors import RunError, origin
from lerobot_like.runtime.launcher import STOP_SIGNALS
from lerobot_like.runtime.simulator_pool import Pool
from lerobot_like.utils import heartbeat

pytestmark = pytest.mark.slow


def new_pool(timeout_s=60):
    return Pool({}, "testing", timeout_s, lambda: None)


def own_pid(job):
    return os.getpid()


def sleep_and_return(seconds, job):
    time.sleep(seconds)
    return seconds


def jam(job):
    with heartbeat.activity("stepping the simulator", heartbeat.Liveness.BEATS):
        raise ArithmeticError("the gears have jammed")


def crash(job):
    ctypes.string_at(0)


def spin(job):
    with heartbeat.activity("stepping the simulator", heartbeat.Liveness.BEATS):
        while True:
            pass


def keep_beating(job):
    while True:
        heartbeat.beat()
        time.sleep(0.05)


def start_a_child(job):
    return subprocess.Popen(["sleep", "100"]).pid


def have_ended(pids):
    from tests.helpers import living

    return not living([psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)])


def test_results_keep_their_order_through_stop_signals_and_errors_keep_their_origin(capfd):
    with new_pool() as pool:
        started = pool.add_workers(2, {}, own_pid)
        for number in STOP_SIGNALS:  # The worker is still starting.
            pool.workers[0].process.send_signal(number)
        pids = [pool.result(future) for future in started]
        delays = [0.2, 0, 0.01, 0]
        assert list(pool.map(partial(sleep_and_return, delay) for delay in delays)) == delays
        with pytest.raises(ArithmeticError, match="jammed") as raised:
            pool.result(pool.workers[1].submit(jam))
        pids.append(pool.result(pool.workers[1].submit(start_a_child)))
    assert origin(raised.value).startswith("jam (test_simulator_pool.py:")
    assert heartbeat.interrupted_activity(raised.value) == "stepping the simulator"
    assert have_ended(pids) and capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (signal.SIGKILL, "was killed by SIGKILL, .* --num_sim_workers"),
        (crash, r"was killed by SIGSEGV, in string_at .*, called from crash \(test_simulator_pool.py:"),
        (signal.SIGSTOP, "stopped answering"),
        (spin, r"stalled while stepping the simulator, in spin \(test_simulator_pool.py"),
    ],
)
def test_a_worker_that_dies_or_stalls_is_named_while_another_goes_on(fault, cause):
    with pytest.raises(RunError, match=f"^simulator worker 1 {cause}"), new_pool(timeout_s=2.5) as pool:
        pids = [pool.result(future) for future in pool.add_workers(2, {}, own_pid)]
        endless = pool.workers[0].submit(keep_beating)
        if callable(fault):
            pool.workers[1].submit(fault)
        else:
            os.kill(pids[1], fault)
        pool.result(endless)
    assert have_ended(pids)


def test_even_a_frozen_worker_ends_with_a_rank_that_is_killed():
    script = f"""
from {__name__} import *
pool = new_pool()
pid = pool.result(pool.add_workers(1, {{}}, own_pid)[0])
print(pid, flush=True)
os.kill(pid, signal.SIGSTOP)
os.kill(os.getpid(), signal.SIGKILL)
"""
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True, timeout=60)
    assert have_ended([int(done.stdout)])
