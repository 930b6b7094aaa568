"""What `doctor` reports about the extras."""

import importlib.util
import tomllib

from lerobot_like.envs import opengl
from lerobot_like.scripts.diagnostics import machine
from tests.helpers import REPOSITORY, run_here


def test_every_missing_extra_is_listed_with_its_install_command(monkeypatch, capsys):
    extras = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert machine._EXTRAS.keys() == extras.keys() - {"all", "dev"}
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert run_here("doctor") == 0
    lines = capsys.readouterr().out.splitlines()
    for extra in machine._EXTRAS:
        (line,) = [line for line in lines if line.startswith(f"no   {extra}, for ")]
        assert f'pip install "lerobot_like[{extra}]"' in line


def test_the_renderer_is_named_and_software_beside_a_gpu_is_a_finding(monkeypatch, tmp_path):
    monkeypatch.setattr(opengl, "_cached", opengl.OpenGL({"MUJOCO_GL": "egl"}, renderer="llvmpipe (LLVM 15)"))
    monkeypatch.setattr(opengl, "_NVIDIA_DEVICE", tmp_path / "nvidiactl")
    monkeypatch.setattr(machine.torch.cuda, "is_available", lambda: False)
    assert machine._check_opengl() == (True, "OpenGL, for MuJoCo's rendering: egl, with llvmpipe (LLVM 15)")
    (tmp_path / "nvidiactl").touch()
    ok, message = machine._check_opengl()
    assert not ok and "llvmpipe (LLVM 15)" in message and "NVIDIA_DRIVER_CAPABILITIES" in message
