"""Selection of a headless OpenGL backend for MuJoCo.

Each backend is probed in a child process, because PyOpenGL keeps the first platform that it is given, and a
broken driver can crash the process that loads it.
"""

import contextlib
import functools
import importlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from lerobot_like.errors import InputError
from lerobot_like.utils import heartbeat
from lerobot_like.utils.console import log

_DISABLED_VALUES = ("off", "disable", "disabled", "false", "no", "0")
_INSTALL_HINT = "On Debian or Ubuntu run: sudo apt-get install libegl1 libgl1 libgl1-mesa-dri libosmesa6"
_PROBE_TIMEOUT_S = 120
_SOFTWARE_RENDERERS = ("llvmpipe", "softpipe", "swrast", "swiftshader", "software")
_NVIDIA_DEVICE = Path("/dev/nvidiactl")


@dataclass(frozen=True)
class OpenGL:
    """Either the environment variables with which MuJoCo can render, or the reason that it cannot."""

    variables: dict[str, str] = field(default_factory=dict)
    problem: str | None = None
    renderer: str = ""  # As the driver names itself.

    @property
    def is_software(self) -> bool:
        return any(name in self.renderer.lower() for name in _SOFTWARE_RENDERERS)


_cached: OpenGL | None = None
_warn_once = functools.cache(log.warning)


def find(gpu: int | None = None) -> OpenGL:
    """Return this process's OpenGL, on CUDA device `gpu` if EGL offers it. Later calls reuse the first result."""
    global _cached
    if _cached is None:
        if gpu is None and _NVIDIA_DEVICE.exists() and os.environ.get("LOCAL_RANK", "").isdecimal():
            gpu = int(os.environ["LOCAL_RANK"])  # A Gymnasium environment asks before the rank has its device.
        with heartbeat.activity("looking for OpenGL", heartbeat.Liveness.ALWAYS):  # Each probe has a timeout.
            _cached = search(gpu)
    return _cached


def check(gpu: int | None, has_camera: bool) -> None:
    """Look for OpenGL on CUDA device `gpu`. Only a simulator whose observations have images cannot do without."""
    problem = find(gpu).problem
    if problem and has_camera:
        raise InputError(f"{problem} (--env.obs_type=environment_state_agent_pos needs no OpenGL.)")
    if has_camera:
        warn_of_unused_gpu(gpu)


@contextlib.contextmanager
def selected_for_imports() -> Iterator[None]:
    """Import MuJoCo inside this, since it picks its backend on import. With no OpenGL it still simulates."""
    # Mesa and Triton each bundle LLVM, and Triton crashes if it loads second. torch's optimizers import Triton.
    if find().variables:
        with contextlib.suppress(ImportError):
            importlib.import_module("triton")
    original = os.environ.get("MUJOCO_GL")
    os.environ.update(find().variables or {"MUJOCO_GL": "off"})
    yield
    if find().problem:  # Child processes must not mistake the "off" above for the user's setting.
        del os.environ["MUJOCO_GL"]
        if original is not None:
            os.environ["MUJOCO_GL"] = original


def found() -> OpenGL | None:
    """Return the result of `find`, if this process has needed OpenGL."""
    return _cached


def adopt(result: OpenGL | None) -> None:
    """Take over another process's `found`, to render in the same way without a search."""
    global _cached
    _cached = result or _cached


def renderer_note() -> str:
    """Return the end of a log line that names the renderer, if MuJoCo has one."""
    return f", rendered by {_cached.renderer}" if _cached and _cached.renderer and "mujoco" in sys.modules else ""


def unused_gpu(result: OpenGL, gpu: int | None = None) -> str | None:
    """If a host with an NVIDIA GPU renders in software, return the cost and the fix."""
    if not result.is_software or (gpu is None and not _NVIDIA_DEVICE.exists()):
        return None
    fix = (
        "Start a container with NVIDIA_DRIVER_CAPABILITIES=all, which adds the graphics driver; outside one, install "
        "the driver's EGL library (libnvidia-gl)"
    )
    if result.variables.get("MUJOCO_GL") == "osmesa":
        fix += ". OSMesa never uses a GPU, so leave MUJOCO_GL unset, and install libegl1"
    return (
        f"this host has a GPU, but OpenGL renders in software, with {result.renderer}. One of aloha's 480x640 frames "
        f"then takes about 0.1 s of CPU time, and recording 50 episodes 30 to 60 CPU-minutes. {fix}."
    )


def warn_of_unused_gpu(gpu: int | None) -> None:
    if _cached and (message := unused_gpu(_cached, gpu)):
        _warn_once(message)


def search(gpu: int | None = None) -> OpenGL:
    """Return the first backend that works. If MUJOCO_GL is set, try only that one."""
    requested = os.environ.get("MUJOCO_GL", "").strip().lower()
    if requested in _DISABLED_VALUES:
        return OpenGL(problem=f"MUJOCO_GL={requested} turns OpenGL off. Unset it.")
    default_backends = ["egl", "osmesa"] if sys.platform == "linux" else ["glfw"]
    failures = []
    for backend in [requested] if requested else default_backends:
        attempt = _probe(backend, gpu)
        if attempt.problem is None:
            return attempt
        failures.append(f"{backend}: {attempt.problem}")
    reasons = "; ".join(failures)
    if requested:
        return OpenGL(problem=f"OpenGL does not work with MUJOCO_GL={requested} ({reasons}). Unset it. {_INSTALL_HINT}")
    return OpenGL(problem=f"no headless OpenGL works here ({reasons}). {_INSTALL_HINT}")


def _probe(backend: str, gpu: int | None) -> OpenGL:
    # -P keeps this folder, with its config.py, off the child's import path.
    command = [sys.executable, "-P", str(Path(__file__).with_name("opengl_probe.py"))]
    if gpu is not None:
        command.append(str(gpu))
    try:
        child = subprocess.run(
            command,
            env={**os.environ, "MUJOCO_GL": backend},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_PROBE_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        return OpenGL(problem=f"timed out after {_PROBE_TIMEOUT_S} s")
    if child.returncode != 0:
        lines = child.stderr.strip().splitlines()
        return OpenGL(problem=lines[-1][:120] if lines else f"exit status {child.returncode}")
    return OpenGL(**json.loads(child.stdout.splitlines()[-1]))


if __name__ == "__main__":
    sys.exit(search().problem)  # The Makefile runs this to see whether it must install system packages.
