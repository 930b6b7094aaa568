"""The time, memory and page size of `lerobot-like inspect` on large datasets: python -m benchmarks.inspect.scale

The datasets are synthetic LeRobot v3.0: 400 rows in an episode, 14 joints, no camera. Every fourth episode is faulty.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.inspect.planting import ACTION, STATE
from benchmarks.inspect.writing import write_v3

ROWS, JOINTS, FPS = 400, 14, 50
EPISODE_COUNTS = 1000, 10_000


def episodes(count):
    generator = np.random.default_rng(0)
    times = np.arange(ROWS, dtype=np.float32) / FPS
    for index in range(count):
        rates, phases = generator.uniform(0.5, 2, (2, JOINTS)).astype(np.float32)
        action = np.sin(times[:, None] * rates + 4 * phases)
        state = action + 0.002 * generator.standard_normal(action.shape, np.float32)
        if index % 8 == 3:
            action[100:250] = action[100]
        if index % 8 == 7:
            state[200:, index % JOINTS] += 2 * np.pi
        yield {STATE: state, ACTION: action, "timestamp": times}


def measure(count, folder):
    # A child's peak memory starts from its parent's, so the data is written in another process.
    subprocess.run([sys.executable, "-m", "benchmarks.inspect.scale", "write", str(count), folder / "data"], check=True)
    flags = f"--dataset.root={folder}/data", f"--output_dir={folder}/out"
    started = time.perf_counter()
    with (folder / "log").open("w") as log:
        child = subprocess.Popen([sys.executable, "-m", "lerobot_like.scripts.inspect", *flags], stdout=log, stderr=log)
        _, status, usage = os.wait4(child.pid, 0)
    seconds = time.perf_counter() - started
    assert status == 0, (folder / "log").read_text()
    suspects = [each["episode"] for each in json.loads((folder / "out/inspect.json").read_text())["suspect_episodes"]]
    n_planted = sum(episode % 4 == 3 for episode in suspects)
    page = (folder / "out/inspect.html").read_bytes()
    print(
        f"| {count:,} | {n_planted:,} of {count // 4:,} | {len(suspects) - n_planted} | {seconds:.1f} s | "
        f"{usage.ru_maxrss * 1024 / 1e6:.0f} MB | {len(page) / 1e6:.1f} MB | {page.count(b'<details')} |",
        flush=True,
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["write"]:
        write_v3(Path(sys.argv[3]), episodes(int(sys.argv[2])), FPS)
    else:
        print("| Episodes | Faults found | Others flagged | Time | Peak memory | Page | Episodes plotted |")
        for count in map(int, sys.argv[1:] or EPISODE_COUNTS):
            with tempfile.TemporaryDirectory() as folder:
                measure(count, Path(folder))
