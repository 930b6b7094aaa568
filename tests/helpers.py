import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from safetensors.torch import load_file

from lerobot_like.datasets.episode import EpisodeBuilder
from lerobot_like.datasets.writer import DatasetWriter
from lerobot_like.policies import PolicyConfig
from lerobot_like.scripts import cli
from lerobot_like.settings import build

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
TINY_DIFFUSION = {
    "type": "diffusion",
    "vision_backbone": "light",
    "crop_shape": [14, 20],
    "spatial_softmax_num_keypoints": 4,
    "down_dims": [16, 24],
    "n_groups": 2,
    "diffusion_step_embed_dim": 8,
    "horizon": 8,
    "n_action_steps": 4,
    "drop_n_last_frames": 3,
    "num_inference_steps": 3,
    "scheduler_warmup_steps": 2,
    "device": "cpu",
}
TINY_TDMPC = {
    "type": "tdmpc",
    "image_encoder_hidden_dim": 4,
    "state_encoder_hidden_dim": 8,
    "latent_dim": 6,
    "mlp_dim": 16,
    "q_ensemble_size": 3,
    "horizon": 3,
    "cem_iterations": 2,
    "n_gaussian_samples": 12,
    "n_pi_samples": 3,
    "n_elites": 4,
    "target_model_momentum": 0.9,
    "device": "cpu",
}
TINY_POLICIES = {"act": TINY_ACT | {"type": "act", "dropout": 0}, "diffusion": TINY_DIFFUSION, "tdmpc": TINY_TDMPC}
PENDULUM = ["--env.type=gym", "--env.task=Pendulum-v1", "--env.episode_length=12", "--eval.n_episodes=2"]
PENDULUM += ["--eval.n_videos=0", "--online.n_random_episodes=3", "--online.steps_between_rollouts=3"]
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
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=900, cwd=cwd, env=os.environ | variables)
    assert done.returncode == expect, done.stdout + done.stderr
    return done


def living(processes, within_s=10):
    """Those that have not ended by then."""

    def is_alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + within_s
    while (left := list(filter(is_alive, processes))) and time.monotonic() < deadline:
        time.sleep(0.05)
    return left


def toy_flags(data, run, *flags, policy=None):
    sizes = [f"--policy.{name}={value}" for name, value in TINY_POLICIES[policy].items()] if policy else TINY
    source = [f"--dataset.root={data}"] if data else []
    return [*sizes, *source, f"--output_dir={run}", "--optimizer.lr=1e-2", "--batch_size=12", *flags]


def train_toy(data, run, *flags, policy=None):
    assert run_here("train", *toy_flags(data, run, *flags, policy=policy)) == 0
    return run


def tiny_policy(kind, inputs, **settings):
    """With random weights, none of them zero. `inputs` gives each key's shape."""
    types = {"observation.state": "STATE", "observation.environment_state": "ENV"}
    features = {
        "input_features": {key: {"type": types.get(key, "VISUAL"), "shape": shape} for key, shape in inputs.items()},
        "output_features": {"action": {"type": "ACTION", "shape": [2]}},
    }
    policy = build(PolicyConfig, TINY_POLICIES[kind] | features | settings).make()
    for parameter in policy.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return policy


def random_values(feature, *leading):
    shape = *leading, *feature.shape
    return torch.randint(256, shape, dtype=torch.uint8) if feature.type == "VISUAL" else torch.randn(shape)


def random_observation(policy, size=3):
    return {key: random_values(feature, size) for key, feature in policy.config.input_features.items()}


def random_batch(policy, steps_left=(99, 1, 3, 99)):
    """As training makes it, for samples that lie so many rows before their episode's end."""
    config, size, batch = policy.config, len(steps_left), {}
    for key, offsets in config.windows().items():
        leading = (size,) if offsets is None else (size, len(offsets))
        batch[key] = random_values(config.features[key], *leading) if key in config.features else torch.randn(leading)
        if offsets is not None:
            is_pad = torch.tensor(list(offsets)) >= torch.tensor(steps_left)[:, None]
            batch |= {f"{key}_is_pad": is_pad, f"{key}_valid_steps": torch.full((size,), (~is_pad).sum() / size)}
    if "next.terminal" in batch:
        batch["next.terminal"] = torch.zeros_like(batch["next.terminal"], dtype=torch.bool)
    return batch | {key: torch.from_numpy(v) for key, v in config.draw_noise(np.random.default_rng(0), size).items()}


def refusal(capsys, *arguments):
    """The one line that a command answers bad input with."""
    capsys.readouterr()
    assert run_here(*arguments) == 2
    (line,) = [line for line in capsys.readouterr().err.splitlines() if not line.startswith("warning:")]
    return line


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
            row["next.reward"] = np.float32(row["action"].sum())
            builder.add(edit(row))
        writer.add(builder.finish())
    writer.finish()
    return root


def flip_a_bit(path):
    """Near the end, where a safetensors file has its numbers and still opens."""
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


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
    saved = first / "checkpoints" / "last"
    for file in [path.relative_to(saved) for path in saved.glob("*/*.safetensors")] or ["missing"]:
        tensors = [load_file(run / "checkpoints" / "last" / file) for run in (first, second)]
        torch.testing.assert_close(*tensors, rtol=0, atol=0)
    assert logged(first, "loss", "grad_norm", "lr") == logged(second, "loss", "grad_norm", "lr") != []


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
