"""The Python API leaves its caller's environment, random streams and process-wide settings as it found them."""

import contextlib
import logging
import os
import random
import signal
import sys
import warnings

import numpy as np
import pytest
import torch
from huggingface_hub.utils import are_progress_bars_disabled

import lerobot_like
from lerobot_like.backends import BackendConfig, OptimizerConfig, UpdateRule, make_updater, open_devices
from lerobot_like.utils import hub, process_state
from tests.helpers import TINY_ACT


def state():
    return {
        "environment": {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"},
        "streams": (random.getstate(), np.random.get_state()[1].tobytes(), torch.get_rng_state().numpy().tobytes()),
        "threads": torch.get_num_threads(),
        "arithmetic": (torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32),
        "kernels": (torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark),
        "messages": (list(warnings.filters), list(logging.root.handlers), are_progress_bars_disabled()),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)],
        "group": (torch.distributed.is_initialized(), sys.excepthook),
    }


@contextlib.contextmanager
def unchanged():
    before = state()
    yield
    assert state() == before


@pytest.fixture(autouse=True)
def callers_settings(monkeypatch):
    """Settings that differ from those of a run."""
    for name in "SDL_VIDEODRIVER", "CUBLAS_WORKSPACE_CONFIG", "ACCELERATE_TORCH_DEVICE", "RANK", "LOCAL_RANK":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with process_state.settings_restored():
        torch.set_num_threads(2)
        torch.set_float32_matmul_precision("high")
        torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = True, True
        yield


class Model(torch.nn.Linear):
    def forward(self, batch):
        return {"loss": super().forward(torch.nn.functional.dropout(batch["x"])).square().mean()}


@pytest.mark.slow
def test_the_commands_and_loaders(toy_data, tmp_path):
    flags = {"policy": TINY_ACT, "dataset": {"root": toy_data}, "steps": 1, "deterministic": True}
    with unchanged():
        run = lerobot_like.train(tmp_path / "run", backend={"type": "ddp"}, **flags)
    with unchanged(), pytest.raises(lerobot_like.InputError, match="light"):
        lerobot_like.export(run, tmp_path / "exported")
    with unchanged():
        lerobot_like.load_policy(run)
        lerobot_like.load_dataset(toy_data)[0]


def test_an_environment_leaves_no_variables():
    with unchanged(), contextlib.closing(lerobot_like.make_env("gym", task="Pendulum-v1")) as env:
        env.reset(seed=0)
        assert "SDL_VIDEODRIVER" not in os.environ


@pytest.mark.parametrize("fails", [False, True])
def test_devices_undo_their_own_settings_and_keep_the_callers(fails, monkeypatch):
    before = state()
    with contextlib.suppress(KeyError), open_devices(BackendConfig("local_sgd"), "cpu"):
        assert os.environ["RANK"] == "0" and torch.get_num_threads() == 1
        monkeypatch.setenv("CALLERS_OWN", "1")
        if fails:
            raise KeyError
    before["environment"]["CALLERS_OWN"] = "1"
    assert state() == before


def test_a_step_neither_reads_nor_moves_the_callers_stream():
    def losses(callers_seed, restores):
        torch.manual_seed(0)
        rule = UpdateRule(OptimizerConfig(lr=0.1), restores_generators=restores)
        with open_devices(device="cpu") as devices:
            updater = make_updater(Model(16, 1), devices, rule)
            torch.manual_seed(callers_seed)
            with unchanged() if restores else contextlib.nullcontext():
                return [updater.step({"x": torch.ones(4, 16)})["loss"].item() for _ in range(3)]

    assert losses(1, restores=True) == losses(2, restores=True) == losses(1, restores=False)


def test_the_hubs_progress_bars_are_off_only_during_a_transfer():
    with unchanged(), hub.transferring(bars=False):
        assert are_progress_bars_disabled()


def test_the_newer_tf32_settings_come_back_too():
    torch.set_float32_matmul_precision("highest")
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    with process_state.settings_restored():
        torch.backends.cuda.matmul.allow_tf32 = False
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"
