"""Finding a headless OpenGL for MuJoCo.

Each candidate is tried in a child process: PyOpenGL keeps the first platform it is given, and a broken
driver can crash whoever loads it.
"""

import json
import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from lerobot_like import pulse

_OFF = ("off", "disable", "disabled", "false", "no", "0")
_INSTALL = "On Debian or Ubuntu run: sudo apt-get install libegl1 libgl1 libgl1-mesa-dri libosmesa6"
_PROBE_TIMEOUT_S = 120


@dataclass(frozen=True)
class OpenGL:
    """Either the variables that make MuJoCo render, or why nothing does."""

    variables: dict[str, str] = field(default_factory=dict)
    problem: str | None = None


_found: OpenGL | None = None


def find(gpu: int | None = None) -> OpenGL:
    """This process's OpenGL, on CUDA device `gpu` where EGL offers it. The first call decides."""
    global _found
    if _found is None:
        with pulse.doing("looking for OpenGL", pulse.Life.ALWAYS):  # Each probe has a time-out.
            _found = search(gpu)
    return _found


def search(gpu: int | None = None) -> OpenGL:
    chosen = os.environ.get("MUJOCO_GL", "").strip().lower()
    if chosen in _OFF:
        return OpenGL(problem=f"MUJOCO_GL={chosen} turns OpenGL off. Unset it.")
    failures = []
    for backend in [chosen] if chosen else ["egl", "osmesa"] if sys.platform == "linux" else ["glfw"]:
        attempt = _probe(backend, gpu)
        if attempt.problem is None:
            return attempt
        failures.append(f"{backend}: {attempt.problem}")
    reasons = "; ".join(failures)
    if chosen:
        return OpenGL(problem=f"OpenGL does not work with MUJOCO_GL={chosen} ({reasons}). Unset it. {_INSTALL}")
    return OpenGL(problem=f"no headless OpenGL works here ({reasons}). {_INSTALL}")


def _probe(backend: str, gpu: int | None) -> OpenGL:
    # -P keeps this folder, with its config.py, off the child's import path.
    command = [sys.executable, "-P", str(Path(__file__).with_name("opengl_probe.py"))]
    try:
        child = subprocess.run(
            command + ([] if gpu is None else [str(gpu)]),
            env={**os.environ, "MUJOCO_GL": backend},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_PROBE_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        return OpenGL(problem=f"no answer in {_PROBE_TIMEOUT_S} s")
    if child.returncode != 0:
        lines = child.stderr.strip().splitlines()
        return OpenGL(problem=lines[-1][:120] if lines else f"exit status {child.returncode}")
    return OpenGL(json.loads(child.stdout.splitlines()[-1]))


if __name__ == "__main__":
    sys.exit(search().problem)  # The Makefile asks this before it installs anything.
