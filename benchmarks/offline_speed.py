"""Offline evaluation of a small state policy: its time against a plain loop's, and its memory on two datasets.

python -m benchmarks.offline_speed
"""

import argparse
import gc
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import lerobot_like
from lerobot_like.datasets.tools.episode import EpisodeBuilder
from lerobot_like.datasets.tools.writer import DatasetWriter
from lerobot_like.utils import console

STATE, N_JOINTS = "observation.state", 14
POLICY = {
    "dim_model": 64,
    "n_heads": 4,
    "dim_feedforward": 128,
    "n_encoder_layers": 1,
    "use_vae": False,
    "chunk_size": 8,
    "n_action_steps": 8,
    "device": "cpu",
}


def write_dataset(root: Path, n_episodes: int) -> Path:
    """Write random walks of 150 to 250 frames. Past the first 128, they repeat, which is quicker to write."""
    generator, episodes = np.random.default_rng(0), []
    for length in generator.integers(150, 251, 128):
        builder = EpisodeBuilder("walk", 30)
        walk = generator.normal(size=(length + 1, N_JOINTS)).cumsum(0).astype(np.float32)
        for state, action in itertools.pairwise(walk):
            builder.add({STATE: state, "action": action})
        episodes.append(builder.finish())
    writer = DatasetWriter(root, 30, None, {})
    for index in range(n_episodes):
        writer.add(episodes[index % len(episodes)])
    writer.finish()
    return root


def plain_loop(run: Path, root: Path) -> float:
    """Return the action error, from the loop in docs/evaluation.md."""
    policy, errors = lerobot_like.load_policy(run), []
    for frame in lerobot_like.load_dataset(root):
        if frame["frame_index"] == 0:
            policy.reset([1000 + int(frame["episode_index"])])
        action = policy.select_action({key: value[None] for key, value in frame.items()})
        errors.append((action[0] - frame["action"]).abs())
    return torch.stack(errors).double().mean().item()


def compare_times(run: Path, root: Path, n_repeats: int) -> None:
    """Both sides load the policy and the dataset, and the evaluation also writes its files and its report."""
    with tempfile.TemporaryDirectory() as folder, console.muted():  # Imports are not timed.
        lerobot_like.evaluate(run, folder, dataset={"root": root, "episodes": [0]})
    ratios = []
    for _ in range(n_repeats):
        with tempfile.TemporaryDirectory() as folder, console.muted():
            gc.collect()  # Neither side pays for the other's garbage.
            started = time.perf_counter()
            overall = lerobot_like.evaluate(run, folder, dataset={"root": root})["overall"]
            ours = time.perf_counter() - started
            gc.collect()
            started = time.perf_counter()
            expected = plain_loop(run, root)
            plain = time.perf_counter() - started
        assert abs(overall["action_error"] / expected - 1) < 1e-5, (overall, expected)
        ratios.append(plain / ours)
        print(f"{overall['n_frames']} frames: evaluate {ours:.2f} s, the plain loop {plain:.2f} s")
    print(f"{statistics.median(ratios):.1f} times as fast ({min(ratios):.1f} to {max(ratios):.1f})")


def peak_memory_mb(run: Path, root: Path, folder: Path) -> float:
    flags = f"--policy.path={run}", f"--dataset.root={root}", f"--output_dir={folder}"
    command = [sys.executable, "-m", "lerobot_like.scripts.eval", *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        # VmHWM starts anew at exec. A child's `ru_maxrss` would start at this process's.
        status, peak_kb = Path(f"/proc/{process.pid}/status"), 0
        while process.poll() is None:
            lines = [line.split() for line in status.read_text().splitlines() if line.startswith("VmHWM")]
            peak_kb = int(lines[0][1]) if lines else peak_kb
            time.sleep(0.02)
    assert process.returncode == 0, command
    return peak_kb / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, nargs=2, default=[256, 4096], help="The first is also timed.")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        roots = {size: write_dataset(folder / f"data-{size}", size) for size in arguments.episodes}
        with console.muted():
            timed = roots[arguments.episodes[0]]
            run = lerobot_like.train(folder / "run", policy=POLICY, dataset={"root": timed}, steps=1)
        compare_times(run, timed, arguments.repeats)
        for size, root in roots.items():
            print(f"{size} episodes: peak memory {peak_memory_mb(run, root, folder / f'eval-{size}'):.0f} MB")


if __name__ == "__main__":
    main()
