"""Loader workers, as real processes."""

import multiprocessing
import os
import random
import signal
import threading
import time
from contextlib import closing

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lerobot_like.errors import InputError, RunError
from lerobot_like.runtime.stop import StopRequest
from lerobot_like.runtime.worker_pool import prefetch
from tests.helpers import assert_same_bits, train_toy

CPU = torch.device("cpu")


def of_every_layout(step):
    numbers = torch.randn(4, 6, generator=torch.Generator().manual_seed(step))
    images = torch.full((2, 240, 320, 3), step % 256, dtype=torch.uint8)  # More than a socket holds.
    return {
        "channels last": images.movedim(-1, -3),
        "with gaps": numbers[1:, ::2],
        "repeated": numbers[0].expand(3, 6),
        "bf16": numbers.bfloat16(),
        "bool": numbers > 0,
        "empty": numbers[:0].clone(),
        "pid": torch.tensor(os.getpid()),
    }


@settings(max_examples=15, deadline=None)
@given(first=st.integers(1, 99), n_steps=st.integers(0, 14), n_workers=st.integers(1, 3), factor=st.integers(1, 3))
@pytest.mark.slow
def test_workers_take_the_steps_in_turn_and_batches_arrive_as_they_were_made(first, n_steps, n_workers, factor):
    steps = range(first, first + n_steps)
    batches = list(prefetch(of_every_layout, steps, n_workers, factor, CPU, StopRequest()))
    pids = [int(batch.pop("pid")) for batch in batches]
    assert pids == (pids[:n_workers] * n_steps)[:n_steps] and len(set(pids)) == min(n_workers, n_steps)
    for step, batch in zip(steps, batches, strict=True):
        expected = {key: values for key, values in of_every_layout(step).items() if key != "pid"}
        torch.testing.assert_close(batch, expected, rtol=0, atol=0, check_stride=True)
    assert not any(map(psutil.pid_exists, pids))


def test_workers_get_no_further_ahead_than_asked(tmp_path):
    def make(step):
        (tmp_path / str(step)).touch()
        return {}

    with closing(prefetch(make, range(1000), 2, 3, CPU, StopRequest())) as batches:
        next(batches)
        time.sleep(0.3)
    assert 0 <= max(int(path.name) for path in tmp_path.iterdir()) <= 2 * 3


@pytest.mark.slow
def test_a_worker_that_is_killed_at_any_moment_is_named_and_nothing_else_is_said(capfd):
    generator = random.Random(0)
    for _ in range(40):
        index, number = generator.randrange(2), generator.choice([signal.SIGKILL, signal.SIGUSR2])
        with closing(prefetch(of_every_layout, range(10**9), 2, 2, CPU, StopRequest())) as batches:
            workers = [int(next(batches)["pid"]) for _ in range(2)]
            threading.Timer(generator.uniform(0, 0.01), os.kill, [workers[index], number]).start()
            with pytest.raises(RunError, match=f"^loader worker {index} was killed by {number.name}"):
                all(batches)
        assert not any(map(psutil.pid_exists, workers))
    assert capfd.readouterr() == ("", "")


class Unpicklable(Exception):
    def __init__(self, what, why):
        super().__init__(f"{what}: {why}")


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (InputError("torn video"), InputError),
        (ConnectionResetError("torn video"), ConnectionResetError),
        (Unpicklable("a.mp4", "torn video"), RuntimeError),
    ],
)
def test_an_error_in_a_worker_is_raised_at_its_step_with_its_traceback(error, kind):
    def fail_at_3(step):
        if step == 3:
            raise error
        return {"step": torch.tensor(step)}

    batches = prefetch(fail_at_3, range(9), 2, 2, CPU, StopRequest())
    assert [next(batches)["step"] for _ in range(3)] == [0, 1, 2]
    with pytest.raises(kind, match="torn video") as raised:
        next(batches)
    assert "in fail_at_3" in raised.value.__notes__[0]


@pytest.mark.slow
def test_every_start_method_gives_the_same_run(toy_data, tmp_path):
    default = multiprocessing.get_start_method(allow_none=True)
    try:
        for method in "fork", "forkserver", "spawn":
            multiprocessing.set_start_method(method, force=True)
            run = train_toy(toy_data, tmp_path / method, "--steps=2", "--log_freq=1", "--num_workers=1")
            assert_same_bits(run, tmp_path / "fork")
    finally:
        multiprocessing.set_start_method(default, force=True)


@pytest.mark.gpu
def test_batches_for_a_gpu_arrive_in_pinned_memory():
    (batch,) = prefetch(of_every_layout, range(1), 1, 1, torch.device("cuda", 0), StopRequest())
    assert all(values.is_pinned() for values in batch.values() if values.numel())
