"""What this machine can run, and a trial that shows whether a backend gives one process's run here."""

import importlib.metadata
import importlib.util
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from lerobot_like import console, files, plugins
from lerobot_like.backends import launch
from lerobot_like.datasets.episode import EpisodeBuilder
from lerobot_like.datasets.writer import DatasetWriter
from lerobot_like.envs import opengl
from lerobot_like.errors import InputError, RunError, install_command
from lerobot_like.features import ACTION, IMAGE, STATE
from lerobot_like.policies.locate import POLICY_FOLDER, WEIGHTS_FILE
from lerobot_like.settings import to_dict
from lerobot_like.tensors import read_tensors
from lerobot_like.training.config import DoctorConfig
from lerobot_like.training.run_folder import RunFolder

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
_STEPS, _SAME_WEIGHTS = 6, 1e-5
# Plain SGD, since clipping and Adam would both hide a gradient of the wrong scale.
_TRIAL = (
    f"--steps={_STEPS} --save_freq=1 --num_workers=0 --dataset.cache=false --deterministic=true --optimizer.type=sgd "
    "--optimizer.lr=2e-3 --optimizer.grad_clip_norm=0 --policy.type=act --policy.vision_backbone=light "
    "--policy.pretrained_backbone_weights=null --policy.dim_model=16 --policy.n_heads=2 --policy.dim_feedforward=32 "
    "--policy.n_encoder_layers=1 --policy.n_vae_encoder_layers=1 --policy.latent_dim=4 --policy.dropout=0 "
    "--policy.chunk_size=8 --policy.n_action_steps=8"
)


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


def trial(config: DoctorConfig) -> str:
    backend = config.backend.resolve(config.num_processes)
    asked = [f"--backend.{name}={value}" for name, value in to_dict(config.backend).items() if value is not None]
    asked += [f"--num_processes={config.num_processes}", *["--backend.sync_every=1"] * (backend == "local_sgd")]
    what = f"{backend} on {config.num_processes} process" + "es" * (config.num_processes > 1)
    if 0 < torch.cuda.device_count() < config.num_processes:
        console.warn(f"there are GPUs for only {torch.cuda.device_count()} processes, so the trial is on the CPU.")
        asked.append("--policy.device=cpu")
    console.say(f"\ntraining for {_STEPS} steps with {what}, and then on one CPU process")
    with tempfile.TemporaryDirectory() as name:
        folder, batch = Path(name), f"--batch_size={(128 if backend == 'xla' else 8) * config.num_processes}"
        _write_data(folder / "data")
        tried = _train(folder, "tried", [batch, *asked])
        plain = _train(folder, "plain", [batch, "--policy.device=cpu"])
        moved, gap = _largest_gap(plain.checkpoint(1), plain), _largest_gap(tried.checkpoint(_STEPS), plain)
        devices = ", ".join(json.loads(tried.info.read_text())["devices"])
    found = f"{what} ({devices}) ends within {gap:.1e} of one process's weights, which moved by {moved:.1e}"
    if not gap < _SAME_WEIGHTS < moved:
        raise RunError(
            f"{found}; it should be within {_SAME_WEIGHTS:g}. Do not trust that backend here, and try another."
        )
    return found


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


def _write_data(root: Path) -> None:
    generator, writer = np.random.default_rng(0), DatasetWriter(root, 10, None, {})
    for length in 9, 3, 14, 6:  # Short and uneven, so that the ranks count different numbers of padded steps.
        builder = EpisodeBuilder("wiggle", 10)
        for _ in range(length):
            state, action = generator.standard_normal((2, 3), np.float32)
            builder.add(
                {IMAGE: generator.integers(256, size=(16, 24, 3), dtype=np.uint8), STATE: state, ACTION: action}
            )
        writer.add(builder.finish())
    writer.finish()


def _train(folder: Path, name: str, flags: list[str]) -> RunFolder:
    places = [f"--dataset.root={folder / 'data'}", f"--output_dir={folder / name}"]
    command = [sys.executable, "-m", "lerobot_like.scripts.train", *_TRIAL.split(), *places, *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        cause = (done.stderr.strip().splitlines() or [f"status {done.returncode}"])[-1].removeprefix("error: ")
        raise (InputError if done.returncode == 2 else RunError)(f"the trial failed: {cause}")
    return RunFolder(folder / name)


def _largest_gap(checkpoint: Path, run: RunFolder) -> float:
    ours, last = (read_tensors(path / POLICY_FOLDER / WEIGHTS_FILE) for path in (checkpoint, run.checkpoint(_STEPS)))
    return torch.stack([(ours[name] - last[name]).abs().max() for name in last]).max().item()
