"""Checking what this machine can run, and naming the fix for what it cannot."""

import importlib.metadata
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch

from lerobot_like.envs import opengl
from lerobot_like.errors import InputError, first_line, install_command
from lerobot_like.runtime import launcher
from lerobot_like.scripts.diagnostics.collective import collective_problem
from lerobot_like.utils import cuda, files, plugins
from lerobot_like.utils.text import plural

# Extra -> what it is for, and the modules that it must provide.
_EXTRAS = {
    "accelerate": ("several processes with ddp", ["accelerate"]),
    "deepspeed": ("--backend.type=deepspeed", ["deepspeed"]),
    "xla": ("TPUs, in a virtual environment of its own", ["torch_xla"]),
    "aloha": ("--env.type=aloha", ["gym_aloha"]),
    "pusht": ("--env.type=pusht", ["gym_pusht", "cv2"]),
    "dm_control": ("--env.type=dm_control", ["dm_control"]),
    "metaworld": ("--env.type=metaworld", ["metaworld"]),
    "formats": ("HDF5 and zarr datasets", ["h5py", "zarr"]),
    "language": ("--policy.language_encoder", ["sentence_transformers"]),
    "onnx": ("export --format=onnx", ["onnxruntime", "onnx", "onnx_ir", "onnxscript"]),
    "s3": ("datasets in S3", ["s3fs"]),
    "serve": ("serve and eval --policy.url", ["websockets", "msgpack"]),
    "tensorboard": ("--tensorboard.enable", ["tensorboard"]),
    "wandb": ("--wandb.enable", ["wandb"]),
}
# Modules that can be installed and still fail to import, with the fix.
_IMPORT_FIXES = {"cv2": "Run: sudo apt-get install libgl1 libglib2.0-0", "torch_xla": "It needs torch 2.9"}


class Check(NamedTuple):
    ok: bool
    message: str  # If the check failed, this includes the fix.


def check_machine() -> Iterator[Check]:
    versions = f"lerobot_like {_version('lerobot_like')}, Python {platform.python_version()}, torch {torch.__version__}"
    yield Check(True, versions)
    memory_gb = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 1e9
    yield Check(True, f"CPU: {plural(launcher.usable_cores(), 'core')}, {memory_gb:.0f} GB of memory")
    yield from _check_accelerators()
    for extra, (purpose, modules) in _EXTRAS.items():
        yield _check_extra(extra, purpose, modules)
    if importlib.util.find_spec("mujoco"):
        yield _check_opengl()
    yield _check_compiler()
    yield _check_cache()
    yield from _check_plugins()


def _check_accelerators() -> Iterator[Check]:
    if problem := cuda.driver_problem():
        yield Check(False, f"CUDA: {problem}")
    elif torch.cuda.is_available():
        yield from _check_gpus()
    elif torch.backends.mps.is_available():
        yield Check(True, "an Apple GPU, for one process")
    else:
        fix = "check `nvidia-smi` and CUDA_VISIBLE_DEVICES" if torch.version.cuda else "install a CUDA build of torch"
        yield Check(False, f"a GPU, so training runs on the CPU. If there is one, {fix}")


def _check_gpus() -> Iterator[Check]:
    n_gpus = torch.cuda.device_count()
    for index in range(n_gpus):
        try:
            gpu = torch.cuda.get_device_properties(index)
        except RuntimeError as error:
            yield Check(False, f"cuda:{index}: {first_line(error)}")
        else:
            caveat = ", without bf16" if gpu.major < 8 else ""
            yield Check(True, f"cuda:{index}: {gpu.name}, {gpu.total_memory / 1e9:.0f} GB{caveat}")
    problem = collective_problem(n_gpus, "cuda")
    subject = f"an all-reduce over NCCL across {plural(n_gpus, 'GPU')}"
    yield Check(not problem, f"{subject}: {problem}" if problem else subject)


def _check_extra(extra: str, purpose: str, modules: list[str]) -> Check:
    if not all(map(importlib.util.find_spec, modules)):
        return Check(False, f"{extra}, for {purpose}. {install_command(extra)}")
    for module in modules:
        if module in _IMPORT_FIXES and not _can_import(module):
            return Check(False, f"{extra}: {module} cannot be imported. {_IMPORT_FIXES[module]}")
    return Check(True, f"{extra} ({modules[0]} {_version(modules[0])}), for {purpose}")


def _check_opengl() -> Check:
    gpu = 0 if torch.cuda.is_available() else None
    found = opengl.find(gpu)
    problem = found.problem or opengl.unused_gpu(found, gpu)
    answer = problem or f"{found.variables['MUJOCO_GL']}, with {found.renderer}"
    return Check(not problem, f"OpenGL, for MuJoCo's rendering: {answer}")


def _check_compiler() -> Check:
    if shutil.which(os.environ.get("CXX", "g++")):
        return Check(True, "a C++ compiler, for --compile")
    return Check(False, "a C++ compiler, for --compile. Run: sudo apt-get install g++")


def _check_cache() -> Check:
    folder = files.cache_home()
    try:
        files.check_can_create(folder, "LEROBOT_LIKE_CACHE")
    except InputError as error:
        return Check(False, f"the cache: {error}")
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    return Check(True, f"the cache in {folder}, with {shutil.disk_usage(existing).free / 1e9:.0f} GB free")


def _check_plugins() -> Iterator[Check]:
    for group in plugins.POLICIES, plugins.ENVS, plugins.DATASETS:
        for name in plugins.names(group):
            try:
                plugins.load(group, name)
            except InputError as error:
                yield Check(False, str(error))
            else:
                yield Check(True, f"the plug-in {name}, in {group}")


def _can_import(module: str) -> bool:
    """Try the import in a subprocess, since a broken native library can crash the interpreter."""
    return subprocess.run([sys.executable, "-c", f"import {module}"], capture_output=True).returncode == 0


def _version(package: str) -> str:
    distributions = importlib.metadata.distributions(name=package)
    return next((distribution.version for distribution in distributions), "of unknown version")
