"""What this machine can run, and the fix for what it cannot."""

import importlib.metadata
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator

import torch

from lerobot_like import files, plugins
from lerobot_like.backends import launch
from lerobot_like.envs import opengl
from lerobot_like.errors import InputError, install_command

# For each extra: what it is for, and the modules that show whether it works.
_EXTRAS = {
    "accelerate": ("several processes with ddp", ["accelerate"]),
    "deepspeed": ("--backend.type=deepspeed", ["deepspeed"]),
    "xla": ("TPUs, in an environment of its own", ["torch_xla"]),
    "aloha": ("--env.type=aloha", ["gym_aloha"]),
    "pusht": ("--env.type=pusht", ["gym_pusht", "cv2"]),
    "formats": ("HDF5 and zarr datasets", ["h5py", "zarr"]),
    "s3": ("datasets in S3", ["s3fs"]),
    "wandb": ("--wandb.enable", ["wandb"]),
}
# Modules that can be installed and still not load, with the fix.
_FRAGILE = {"cv2": "Run: sudo apt-get install libgl1 libglib2.0-0", "torch_xla": "It needs torch 2.9"}


def findings() -> Iterator[tuple[bool, str]]:
    """Each says whether something can run, and if not, the fix."""
    memory_gb = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 1e9
    yield (
        True,
        f"lerobot_like {_version('lerobot_like')}, Python {platform.python_version()}, torch {torch.__version__}",
    )
    yield True, f"CPU: {launch.usable_cores()} cores, {memory_gb:.0f} GB of memory"
    yield from _accelerators()
    for extra, (purpose, modules) in _EXTRAS.items():
        if not all(map(importlib.util.find_spec, modules)):
            yield False, f"{extra}, for {purpose}. {install_command(extra)}"
        elif (
            modules[-1] in _FRAGILE
            and subprocess.run([sys.executable, "-c", f"import {modules[-1]}"], capture_output=True).returncode
        ):
            yield False, f"{extra}: {modules[-1]} cannot be imported. {_FRAGILE[modules[-1]]}"
        else:
            yield True, f"{extra} ({modules[0]} {_version(modules[0])}), for {purpose}"
    if importlib.util.find_spec("mujoco"):
        found = opengl.find()
        yield not found.problem, f"OpenGL, for MuJoCo's pictures: {found.problem or found.variables['MUJOCO_GL']}"
    has_compiler = shutil.which(os.environ.get("CXX", "g++")) is not None
    yield has_compiler, "a C++ compiler, for --compile" + ". Run: sudo apt-get install g++" * (not has_compiler)
    yield _cache()
    for group in plugins.POLICIES, plugins.ENVS, plugins.DATASETS:
        for name in plugins.names(group):
            try:
                plugins.load(group, name)
                yield True, f"the plug-in {name}, in {group}"
            except InputError as error:
                yield False, str(error)


def _accelerators() -> Iterator[tuple[bool, str]]:
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        yield True, f"cuda:{index}: {gpu.name}, {gpu.total_memory / 1e9:.0f} GB" + ", without bf16" * (gpu.major < 8)
    if torch.backends.mps.is_available():
        yield True, "an Apple GPU, for one process"
    elif not torch.cuda.is_available():
        fix = "check `nvidia-smi` and CUDA_VISIBLE_DEVICES" if torch.version.cuda else "install a CUDA build of torch"
        yield False, f"a GPU, so training runs on the CPU. If there is one, {fix}"


def _cache() -> tuple[bool, str]:
    folder = files.cache_home()
    try:
        files.check_can_create(folder, "LEROBOT_LIKE_CACHE")
    except InputError as error:
        return False, f"the cache: {error}"
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    return True, f"the cache in {folder}, with {shutil.disk_usage(existing).free / 1e9:.0f} GB free"


def _version(package: str) -> str:
    return next((each.version for each in importlib.metadata.distributions(name=package)), "of unknown version")
