"""Time to open a dataset, and a loader worker's private memory, at two sizes: python -m benchmarks.dataset_scale

The datasets are synthetic: 400 rows in an episode, 14 joints, and one 16x16 camera in H.264. As in real ones, a
larger dataset has more files and not larger ones: a v3.0 file holds about 30 episodes.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.config.train import TrainConfig
from lerobot_like.datasets.config import DatasetConfig
from lerobot_like.datasets.dataset import Dataset
from lerobot_like.datasets.source import Source
from lerobot_like.datasets.stream import Stream
from lerobot_like.datasets.tools import writer as v3_writer
from lerobot_like.datasets.tools.episode import EpisodeBuilder
from lerobot_like.datasets.tools.writer import DatasetWriter
from lerobot_like.policies import ACTConfig
from lerobot_like.runtime.stop import StopRequest
from lerobot_like.training.data_loader import DataLoader

ROWS = 400
CAMERA = "observation.images.top"
STEPS = 100
EPISODE_COUNTS = 500, 5000


def write(root, n_episodes):
    """Write the same episodes as v3.0 and as v2.1. They all reuse one video, since encoding thousands is slow."""
    generator = np.random.default_rng(0)
    builder = EpisodeBuilder("wiggle", 50)
    for row in range(ROWS):
        builder.add_image(CAMERA, np.full((16, 16, 3), row % 256, np.uint8))
    episode = builder.finish({"action": np.zeros((ROWS, 14), np.float32)})
    v3_writer._FILE_SIZE_MB = 2
    writer = DatasetWriter(root / "v3", 50, None, {})
    for _ in range(n_episodes):
        episode.columns = {key: generator.random((ROWS, 14), np.float32) for key in ("observation.state", "action")}
        writer.add(episode)
    writer.finish()

    for folder in "meta", "data/chunk-000", f"videos/chunk-000/{CAMERA}":
        (root / "v2" / folder).mkdir(parents=True)
    table = pa.concat_tables(map(pq.read_table, sorted(root.glob("v3/data/*/*"))))
    for index in range(n_episodes):
        pq.write_table(table.slice(index * ROWS, ROWS), root / f"v2/data/chunk-000/episode_{index:06d}.parquet")
        (root / f"v2/videos/chunk-000/{CAMERA}/episode_{index:06d}.mp4").write_bytes(episode.clips[CAMERA].encoded[0])
    info = {"fps": 50, "features": json.loads((root / "v3/meta/info.json").read_text())["features"]}
    (root / "v2/meta/info.json").write_text(json.dumps(info))


def measure(root, mode):
    settings = DatasetConfig(root=root, streaming=mode == "streaming", cache=False)
    started = time.perf_counter()
    source = Source(settings)
    source.check_complete()
    dataset = (Stream if settings.streaming else Dataset)(source, source.episodes)
    dataset.stats(dataset.features, use_imagenet_stats=True)
    open_s = time.perf_counter() - started

    config = TrainConfig(
        policy=ACTConfig().fitted_to(dataset.features, ""), dataset=settings, batch_size=32, num_workers=1
    )
    steps = range(1, STEPS + 50)  # The worker must still be alive when it is measured.
    loader = DataLoader(dataset, None, None, config, steps, DeviceEnv(torch.device("cpu")), StopRequest())
    for step, _ in zip(steps, loader, strict=True):
        if step == STEPS:
            (worker,) = psutil.Process().children()
            private_mb = worker.memory_full_info().uss / 1e6
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    print(f"| {len(dataset.episodes):,} | {len(dataset):,} | {open_s:.1f} s | {private_mb:.0f} MB | {peak_mb:.0f} MB |")


def in_subprocess(*arguments):
    """Run a stage in a fresh process, so that no measurement includes another's memory."""
    command = [sys.executable, "-m", "benchmarks.dataset_scale", *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def main():
    print("| Dataset | Episodes | Rows | To open | A worker's private memory | The main process's peak |")
    with tempfile.TemporaryDirectory() as folder:
        for n_episodes in EPISODE_COUNTS:
            in_subprocess("write", f"{folder}/{n_episodes}", n_episodes)
        for version, mode in ("v3", "in place"), ("v2", "in place"), ("v3", "streaming"):
            for n_episodes in EPISODE_COUNTS:
                output = in_subprocess("measure", f"{folder}/{n_episodes}/{version}", mode)
                print(f"| {version}, {mode}", output.splitlines()[-1], flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["measure", root, mode]:
            measure(root, mode)
        case ["write", root, n_episodes]:
            write(Path(root), int(n_episodes))
        case _:
            main()
