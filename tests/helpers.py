import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from lerobot_like.datasets.writer import DatasetWriter, EpisodeBuilder
from lerobot_like.scripts import cli

REPOSITORY = Path(__file__).parents[1]

TINY_ACT = {
    "vision_backbone": "light",
    "pretrained_backbone_weights": None,
    "dim_model": 16,
    "n_heads": 2,
    "dim_feedforward": 32,
    "n_encoder_layers": 1,
    "n_vae_encoder_layers": 1,
    "latent_dim": 4,
    "chunk_size": 8,
    "n_action_steps": 8,
    "device": "cpu",
}
TINY = [f"--policy.{name}={value}" for name, value in TINY_ACT.items()]
ALOHA = [
    "--env.type=aloha",
    "--env.task=AlohaTransferCube-v0",
    "--env.observation_height=24",
    "--env.observation_width=32",
    "--env.render_quality=fast",
]
SHORT_EVAL = ["--env.episode_length=12", "--eval.n_episodes=3", "--eval.batch_size=2", "--eval.n_videos=2"]


def run_here(*arguments):
    """A command in this process, which saves its start-up time. Returns the exit status."""
    return cli.main([str(argument) for argument in arguments])


def command(verb, *flags):
    return [sys.executable, "-m", f"lerobot_like.scripts.{verb}", *map(str, flags)]


def run_apart(arguments, expect=0, cwd=REPOSITORY, **variables):
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=600, cwd=cwd, env=os.environ | variables)
    assert done.returncode == expect, done.stdout + done.stderr
    return done


def toy_flags(data, run, *flags):
    return [*TINY, f"--dataset.root={data}", f"--output_dir={run}", "--optimizer.lr=1e-2", "--batch_size=12", *flags]


def train_toy(data, run, *flags):
    assert run_here("train", *toy_flags(data, run, *flags)) == 0
    return run


def write_dataset(root, lengths, cameras=(("front", (16, 24)),), edit=lambda row: row):
    generator = np.random.default_rng(0)
    writer = DatasetWriter(root, fps=10, robot_type="toy", column_names={})
    for length in lengths:
        builder = EpisodeBuilder("wiggle", fps=10)
        for _ in range(length):
            row = {
                f"observation.images.{name}": np.full((*size, 3), generator.integers(30, 226, 3), np.uint8)
                for name, size in cameras
            }
            row["observation.state"] = generator.normal(size=3).astype(np.float32)
            row["action"] = generator.normal(size=2).astype(np.float32)
            builder.add(edit(row))
        writer.add(builder.finish())
    writer.finish()
    return root


def read_json(path):
    return json.loads(Path(path).read_text())


def logged(run, *names):
    """(step, *values) for each line of metrics.jsonl."""
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [tuple(row[name] for name in ("step", *names)) for row in rows]


def weights(run, checkpoint="last"):
    return load_file(run / "checkpoints" / checkpoint / "pretrained_model" / "model.safetensors")


def largest_gap(first, second):
    assert first.keys() == second.keys()
    return max((first[name] - second[name]).abs().max().item() for name in first)


def assert_same_bits(first, second):
    """The weights, the optimizer's state and the logged numbers of two runs."""
    for file in "pretrained_model/model.safetensors", "training_state/updater.safetensors":
        tensors = [load_file(run / "checkpoints" / "last" / file) for run in (first, second)]
        torch.testing.assert_close(*tensors, rtol=0, atol=0)
    assert logged(first, "loss", "grad_norm", "lr") == logged(second, "loss", "grad_norm", "lr") != []


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
