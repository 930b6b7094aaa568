"""A short run that shows whether a backend gives one process's weights on this machine."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from lerobot_like import console
from lerobot_like.datasets.episode import EpisodeBuilder
from lerobot_like.datasets.writer import DatasetWriter
from lerobot_like.errors import InputError, RunError
from lerobot_like.features import ACTION, IMAGE, STATE
from lerobot_like.policies.locate import POLICY_FOLDER, WEIGHTS_FILE
from lerobot_like.settings import to_dict
from lerobot_like.tensors import read_tensors
from lerobot_like.training.config import DoctorConfig
from lerobot_like.training.run_folder import RunFolder

_STEPS, _SAME_WEIGHTS = 6, 1e-5
# Plain SGD, since clipping and Adam would both hide a gradient of the wrong scale.
_TRIAL = (
    f"--steps={_STEPS} --save_freq=1 --num_workers=0 --dataset.cache=false --deterministic=true --optimizer.type=sgd "
    "--optimizer.lr=2e-3 --optimizer.grad_clip_norm=0 --policy.type=act --policy.vision_backbone=light "
    "--policy.pretrained_backbone_weights=null --policy.dim_model=16 --policy.n_heads=2 --policy.dim_feedforward=32 "
    "--policy.n_encoder_layers=1 --policy.n_vae_encoder_layers=1 --policy.latent_dim=4 --policy.dropout=0 "
    "--policy.chunk_size=8 --policy.n_action_steps=8"
)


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
