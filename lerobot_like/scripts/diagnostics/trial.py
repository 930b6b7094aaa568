"""A short training run that checks whether a backend gives the same weights as a single process on this machine."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from lerobot_like.config.commands import DoctorConfig
from lerobot_like.datasets.tools.synthetic import write_synthetic_dataset
from lerobot_like.errors import InputError, RunError
from lerobot_like.features import ACTION, IMAGE, STATE, Arrays
from lerobot_like.policies.locate import POLICY_FOLDER, WEIGHTS_FILE
from lerobot_like.runs.folder import RunFolder
from lerobot_like.utils.console import log
from lerobot_like.utils.settings import to_dict
from lerobot_like.utils.tensors import read_tensors
from lerobot_like.utils.text import plural

_STEPS = 6
_TOLERANCE = 1e-5
_EPISODE_LENGTHS = (9, 3, 14, 6)  # Short and uneven, so that the ranks get different amounts of padding.
# Plain SGD, because gradient clipping and Adam would both hide a gradient of the wrong scale.
_TRAIN_FLAGS = (
    f"--steps={_STEPS} --save_freq=1 --num_workers=0 --dataset.cache=false --deterministic=true --optimizer.type=sgd "
    "--optimizer.lr=2e-3 --optimizer.grad_clip_norm=0 --policy.type=act --policy.vision_backbone=light "
    "--policy.pretrained_backbone_weights=null --policy.dim_model=16 --policy.n_heads=2 --policy.dim_feedforward=32 "
    "--policy.n_encoder_layers=1 --policy.n_vae_encoder_layers=1 --policy.latent_dim=4 --policy.dropout=0 "
    "--policy.chunk_size=8 --policy.n_action_steps=8"
)


def run_trial(config: DoctorConfig) -> str:
    """Train with the backend and with one CPU process. Return a summary if the weights agree, or raise RunError."""
    backend = config.backend.resolve(config.num_processes)
    backend_flags = _backend_flags(config, backend)
    setup = f"{backend} on {plural(config.num_processes, 'process')}"
    batch_size = (128 if backend == "xla" else 8) * config.num_processes
    log.info(f"\ntraining for {_STEPS} steps with {setup}, and then on one CPU process")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        _write_dataset(folder / "data")
        trial = _train(folder, "trial", [f"--batch_size={batch_size}", *backend_flags])
        reference = _train(folder, "reference", [f"--batch_size={batch_size}", "--policy.device=cpu"])
        update = _max_difference(reference.checkpoint(1), reference.checkpoint(_STEPS))
        error = _max_difference(trial.checkpoint(_STEPS), reference.checkpoint(_STEPS))
        devices = ", ".join(json.loads(trial.info.read_text())["devices"])
    summary = f"{setup} ({devices}) ends within {error:.1e} of one process's weights, which moved by {update:.1e}"
    if not error < _TOLERANCE < update:
        raise RunError(
            f"{summary}; it should be within {_TOLERANCE:g}. Do not trust that backend here, and try another."
        )
    return summary


def _backend_flags(config: DoctorConfig, backend: str) -> list[str]:
    flags = [f"--backend.{name}={value}" for name, value in to_dict(config.backend).items() if value is not None]
    flags.append(f"--num_processes={config.num_processes}")
    if backend == "local_sgd":  # It equals a single process only if it averages after every step.
        flags.append("--backend.sync_every=1")
    n_gpus = torch.cuda.device_count()
    if 0 < n_gpus < config.num_processes:
        log.warning(f"this machine has only {plural(n_gpus, 'GPU')}, so the trial runs on the CPU.")
        flags.append("--policy.device=cpu")
    return flags


def _write_dataset(root: Path) -> None:
    generator = np.random.default_rng(0)

    def random_row(frame_index: int) -> Arrays:
        state, action = generator.standard_normal((2, 3), np.float32)
        return {IMAGE: generator.integers(256, size=(16, 24, 3), dtype=np.uint8), STATE: state, ACTION: action}

    write_synthetic_dataset(root, _EPISODE_LENGTHS, random_row)


def _train(folder: Path, name: str, flags: list[str]) -> RunFolder:
    paths = [f"--dataset.root={folder / 'data'}", f"--output_dir={folder / name}"]
    command = [sys.executable, "-m", "lerobot_like.scripts.train", *_TRAIN_FLAGS.split(), *paths, *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        lines = result.stderr.strip().splitlines()
        cause = lines[-1].removeprefix("error: ") if lines else f"status {result.returncode}"
        error_type = InputError if result.returncode == 2 else RunError
        raise error_type(f"the trial failed: {cause}")
    return RunFolder(folder / name)


def _max_difference(checkpoint: Path, reference: Path) -> float:
    """Return the largest absolute difference between two checkpoints' weights, or NaN if any is NaN."""
    weights = read_tensors(checkpoint / POLICY_FOLDER / WEIGHTS_FILE)
    expected = read_tensors(reference / POLICY_FOLDER / WEIGHTS_FILE)
    return torch.stack([(weights[name] - expected[name]).abs().max() for name in expected]).max().item()
