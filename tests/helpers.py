"""Tiny policies, toy data, and ways to run commands and compare their output, for all tests."""

import collections
import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from lerobot_like.datasets.tools.synthetic import write_synthetic_dataset
from lerobot_like.policies import PolicyConfig
from lerobot_like.scripts import cli
from lerobot_like.utils.settings import build

REPOSITORY = Path(__file__).parents[1]
TEST_DEVICE = os.environ.get("LEROBOT_LIKE_TEST_DEVICE", "cuda")  # "cpu" rehearses the GPU tests.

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
TINY_FLOW = {
    "type": "flow",
    "spatial_softmax_num_keypoints": 4,
    "hidden_dim": 16,
    "cond_dim": 12,
    "num_layers": 2,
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
TINY_POLICIES = {
    "act": TINY_ACT | {"type": "act", "dropout": 0},
    "diffusion": TINY_DIFFUSION,
    "flow": TINY_FLOW,
    "tdmpc": TINY_TDMPC,
}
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
    """Run a command in this process, which saves its start-up time, and return its exit status."""
    return cli.main([str(argument) for argument in arguments])


def command(verb, *flags):
    return [sys.executable, "-m", f"lerobot_like.scripts.{verb}", *map(str, flags)]


def run_apart(arguments, expect=0, cwd=REPOSITORY, **variables):
    """Run a subprocess with extra environment variables, and check its exit status."""
    result = subprocess.run(arguments, capture_output=True, text=True, timeout=900, cwd=cwd, env=os.environ | variables)
    assert result.returncode == expect, result.stdout + result.stderr
    return result


def living(processes, within_s=10):
    """Wait up to `within_s` for the processes to exit, and return those that are still alive."""
    import psutil  # The GPU tests run without it.

    def is_alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + within_s
    while (alive := list(filter(is_alive, processes))) and time.monotonic() < deadline:
        time.sleep(0.05)
    return alive


def toy_flags(data, run, *flags, policy=None):
    sizes = [f"--policy.{name}={value}" for name, value in TINY_POLICIES[policy].items()] if policy else TINY
    source = [f"--dataset.root={data}"] if data else []
    return [*sizes, *source, f"--output_dir={run}", "--optimizer.lr=1e-2", "--batch_size=12", *flags]


def train_toy(data, run, *flags, policy=None):
    assert run_here("train", *toy_flags(data, run, *flags, policy=policy)) == 0
    return run


def tiny_policy(kind, inputs, **settings):
    """Return a policy with random, non-zero weights. `inputs` gives each input key's shape."""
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
    """Return a training batch whose samples lie `steps_left` rows before the end of their episodes."""
    config = policy.config
    size = len(steps_left)
    batch = {}
    for key, offsets in config.windows().items():
        leading = (size,) if offsets is None else (size, len(offsets))
        batch[key] = random_values(config.features[key], *leading) if key in config.features else torch.randn(leading)
        if offsets is not None:
            is_pad = torch.tensor(list(offsets)) >= torch.tensor(steps_left)[:, None]
            batch |= {f"{key}_is_pad": is_pad, f"{key}_valid_steps": torch.full((size,), (~is_pad).sum() / size)}
    if "next.terminal" in batch:
        batch["next.terminal"] = torch.zeros_like(batch["next.terminal"], dtype=torch.bool)
    noise = config.draw_noise(np.random.default_rng(0), size)
    return batch | {key: torch.from_numpy(values) for key, values in noise.items()}


@contextlib.contextmanager
def counting_operations():
    """Yield a Counter of the ATen operations that run inside the block, by name."""
    counts = collections.Counter()

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            counts[function.overloadpacket.__name__] += 1
            return function(*args, **kwargs or {})

    with Counting():
        yield counts


def refusal(capsys, *arguments):
    """Check that a command refuses its input with one line and exit status 2, and return that line."""
    capsys.readouterr()
    assert run_here(*arguments) == 2
    (line,) = [line for line in capsys.readouterr().err.splitlines() if not line.startswith("warning:")]
    return line


def write_dataset(root, lengths, cameras=(("front", (16, 24)),), edit=lambda row: row):
    """Write seeded random episodes whose images have one colour each. `edit` may replace each row."""
    generator = np.random.default_rng(0)

    def random_row(frame_index):
        row = {
            f"observation.images.{name}": np.full((*size, 3), generator.integers(30, 226, 3), np.uint8)
            for name, size in cameras
        }
        row["observation.state"] = generator.normal(size=3).astype(np.float32)
        row["action"] = generator.normal(size=2).astype(np.float32)
        row["next.reward"] = np.float32(row["action"].sum())
        return edit(row)

    write_synthetic_dataset(root, lengths, random_row, robot_type="toy")
    return root


def flip_a_bit(path):
    """Corrupt a file near its end, where a safetensors file has tensor data and so still opens."""
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


def read_json(path):
    return json.loads(Path(path).read_text())


def logged(run, *names):
    """Return (step, *values) for each line of metrics.jsonl."""
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [tuple(row[name] for name in ("step", *names)) for row in rows]


def weights(run, checkpoint="last"):
    return load_file(run / "checkpoints" / checkpoint / "pretrained_model" / "model.safetensors")


def largest_gap(first, second):
    """Return the largest absolute difference between two state dicts."""
    assert first.keys() == second.keys()
    return max((first[name] - second[name]).abs().max().item() for name in first)


def assert_same_bits(first, second):
    """Check that two runs have bit-identical weights, optimizer state and logged metrics."""
    saved = first / "checkpoints" / "last"
    for file in [path.relative_to(saved) for path in saved.glob("*/*.safetensors")] or ["missing"]:
        tensors = [load_file(run / "checkpoints" / "last" / file) for run in (first, second)]
        torch.testing.assert_close(*tensors, rtol=0, atol=0)
    assert logged(first, "loss", "grad_norm", "lr") == logged(second, "loss", "grad_norm", "lr") != []


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
