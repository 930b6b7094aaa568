"""Telling a machine with no GPU from one whose GPUs torch cannot use, and making a GPU's process safe to fork."""

import functools
import gc
import os
import warnings
from pathlib import Path

import torch

from lerobot_like.errors import first_line

_DEVICE_FOLDER = Path("/dev")


def driver_problem() -> str | None:
    """Return the cause and the fix if there are GPUs but CUDA does not start. Otherwise return None.

    torch counts GPUs through NVML, which works with a driver of any age. NVML itself fails after a driver upgrade
    without a reboot, and then only the device files show the GPUs.
    """
    with warnings.catch_warnings(action="ignore"):  # torch warns once, of what `init` raises each time.
        if torch.cuda.is_available():
            return None
        if not (torch.cuda.device_count() or (torch.version.cuda and _has_device_files())):
            return None
        cause = "torch.cuda.is_available() is false"
        try:
            torch.cuda.init()
        except (RuntimeError, AssertionError) as error:
            cause = first_line(error).partition(". Please ")[0]
    return (
        f"this machine has a GPU, but torch {torch.__version__}, built for CUDA {torch.version.cuda}, cannot use it: "
        f"{cause}. Update the NVIDIA driver, or install a build of torch for the CUDA version that `nvidia-smi` shows"
    )


def needs_cuda_build() -> bool:
    """Whether there is an NVIDIA GPU, but this torch was built without CUDA."""
    return not torch.version.cuda and _has_device_files()


@functools.cache
def protect_forks() -> None:
    """Keep a forked child from collecting its parent's garbage: freeing a CUDA event or graph there aborts it."""
    os.register_at_fork(after_in_child=gc.freeze)


def _has_device_files() -> bool:
    """GPUs that the user has hidden do not count, nor do those that a job's cgroup denies."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip().lower() in ("", "-1", "none", "nodevfiles"):
        return False
    return any(os.access(path, os.R_OK | os.W_OK) for path in _DEVICE_FOLDER.glob("nvidia[0-9]*"))
