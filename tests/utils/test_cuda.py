"""A GPU that torch cannot use never sends a run to the CPU in silence."""

import gc
import multiprocessing
import os

import pytest
import torch

import lerobot_like
from lerobot_like import InputError
from lerobot_like.backends import open_devices
from lerobot_like.utils import cuda
from tests.helpers import PENDULUM, TINY_ACT, refusal, run_here, toy_flags, train_toy

TOO_OLD = "The NVIDIA driver on your system is too old (found version 12020)"


@pytest.fixture
def machine(monkeypatch, tmp_path_factory):
    """Return a function that makes torch answer as it does where CUDA cannot start."""

    def refuse_to_start():
        raise RuntimeError(f"{TOO_OLD}. Please update your GPU driver.")

    def machine(n_counted, n_device_files, cuda_version="13.0"):
        folder = tmp_path_factory.mktemp("dev")
        for name in "nvidiactl", *(f"nvidia{index}" for index in range(n_device_files)):
            (folder / name).touch()
        monkeypatch.setattr(cuda, "_DEVICE_FOLDER", folder)
        monkeypatch.setattr(torch.version, "cuda", cuda_version)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: n_counted)
        monkeypatch.setattr(torch.cuda, "init", refuse_to_start)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return machine


@pytest.mark.parametrize(("n_counted", "n_device_files"), [(4, 0), (0, 1)], ids=["old driver", "broken NVML"])
@pytest.mark.parametrize("device", [None, "cuda", "cuda:0"])
def test_an_unusable_gpu_is_refused_with_torchs_reason(machine, n_counted, n_device_files, device):
    machine(n_counted, n_device_files)
    with pytest.raises(InputError, match=r"CUDA 13\.0.* too old \(found version 12020\)\. Update .*device=cpu"):
        open_devices(device=device)


@pytest.mark.slow
def test_the_commands_and_the_api_refuse_an_old_driver_unless_asked_for_the_cpu(machine, toy_data, tmp_path, capsys):
    trained = train_toy(None, tmp_path / "trained", *PENDULUM, "--steps=1", "--eval_freq=0", policy="tdmpc")
    machine(n_counted=4, n_device_files=4)
    run = tmp_path / "run"
    assert TOO_OLD in refusal(capsys, "train", *toy_flags(toy_data, run, "--policy.device=null"))
    with pytest.raises(InputError, match="too old"):
        lerobot_like.train(run, dataset={"root": toy_data}, policy=TINY_ACT | {"device": "cuda"})
    evaluation = ["eval", f"--policy.path={trained}", f"--output_dir={run}"]
    assert TOO_OLD in refusal(capsys, *evaluation)
    assert not run.exists()
    assert run_here(*evaluation, "--policy.device=cpu") == 0


def test_doctor_reports_an_old_driver(machine, monkeypatch, capsys):
    machine(n_counted=4, n_device_files=4)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)  # The extras' checks are slow.
    assert run_here("doctor") == 0
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "GPU" in line]
    assert line.startswith("no   CUDA: ")
    assert TOO_OLD in line


@pytest.mark.parametrize(("n_device_files", "visible"), [(0, "0"), (2, ""), (2, "-1")])
def test_absent_or_hidden_gpus_mean_the_cpu(machine, monkeypatch, capsys, n_device_files, visible):
    machine(0, n_device_files)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert open_devices().device.type == "cpu"
    assert capsys.readouterr().err == ""


def test_a_build_without_cuda_says_that_it_leaves_the_gpu_idle(machine, capsys):
    machine(0, n_device_files=1, cuda_version=None)
    assert open_devices().device.type == "cpu"
    assert "built without CUDA, so it runs on the CPU" in capsys.readouterr().err


class CannotBeFreedInAChild:
    """Garbage in a cycle that, like a CUDA event, ends any other process that frees it."""

    def __init__(self):
        self.cycle, self.pid = self, os.getpid()

    def __del__(self):
        if os.getpid() != self.pid:
            os._exit(1)


def exit_status_of(work):
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    process.join()
    return process.exitcode


@pytest.mark.slow
def test_a_worker_leaves_its_parents_garbage_alone():
    def trainer():  # In a process of its own, since the protection cannot be undone.
        gc.disable()
        gc.freeze()  # So that a collection has little to search.
        cuda.protect_forks()
        CannotBeFreedInAChild()
        os._exit(exit_status_of(gc.collect))

    assert exit_status_of(trainer) == 0
