"""The requests and bytes that streaming from the hub takes, on a stand-in on loopback: python -m benchmarks.streaming

The dataset is synthetic, with the sizes of the public aloha ones: episodes of 400 frames at 50 Hz, about 5 kB a frame.
"""

import os
import tempfile
from pathlib import Path

import numpy as np
import torch

from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.config.train import TrainConfig
from lerobot_like.datasets.config import DatasetConfig
from lerobot_like.datasets.source import Source
from lerobot_like.datasets.stream import Stream
from lerobot_like.datasets.tools.episode import EpisodeBuilder
from lerobot_like.datasets.tools.writer import DatasetWriter
from lerobot_like.policies import ACTConfig
from lerobot_like.runtime.stop import StopRequest
from lerobot_like.training.data_loader import DataLoader
from tests.hub_server import serve

N_EPISODES, ROWS, BATCH_SIZE = 64, 400, 64
REPORTED_SAMPLES = 1024, N_EPISODES * ROWS


def write(root):
    generator = np.random.default_rng(0)
    builder = EpisodeBuilder("wiggle", 50)
    for _ in range(ROWS):
        builder.add_image("observation.images.top", generator.integers(256, size=(56, 64, 3), dtype=np.uint8))
    episode = builder.finish({"action": np.zeros((ROWS, 14), np.float32)})
    writer = DatasetWriter(root, 50, None, {})
    for _ in range(N_EPISODES):
        episode.columns = {key: generator.random((ROWS, 14), np.float32) for key in ("observation.state", "action")}
        writer.add(episode)
    writer.finish()
    return sum(path.stat().st_size for path in root.rglob("*") if path.is_file())


def measure(server, bytes_per_sample):
    print("| Stage | The samples' own size | Requests | Fetched |\n|---|---|---|---|")
    settings = DatasetConfig(repo_id="lab/noise", streaming=True)
    source = Source(settings)
    stream = Stream(source, source.episodes)
    print(f"| Opening | | {len(server.sent):,} | {sum(server.sent) / 1e6:,.0f} MB |")
    server.sent.clear()
    policy = ACTConfig().fitted_to(stream.features, "")
    config = TrainConfig(policy=policy, dataset=settings, batch_size=BATCH_SIZE, num_workers=0)
    steps = range(1, REPORTED_SAMPLES[-1] // BATCH_SIZE + 1)
    loader = DataLoader(stream, None, None, config, steps, DeviceEnv(torch.device("cpu")), StopRequest())
    for step, _ in zip(steps, loader, strict=True):
        if (n_samples := step * BATCH_SIZE) in REPORTED_SAMPLES:
            own_size = f"{n_samples * bytes_per_sample / 1e6:.0f} MB"
            print(f"| {n_samples:,} samples | {own_size} | {len(server.sent):,} | {sum(server.sent) / 1e6:,.0f} MB |")


def main():
    with tempfile.TemporaryDirectory() as folder, serve(Path(folder)) as server:
        os.environ.update(HF_ENDPOINT=server.url, HF_HOME=f"{folder}/home", NO_PROXY="127.0.0.1")
        from huggingface_hub.constants import ENDPOINT

        assert server.url == ENDPOINT, "the hub's client was imported too early"
        n_bytes = write(Path(folder, "datasets/lab/noise/main"))
        measure(server, n_bytes / (N_EPISODES * ROWS))


if __name__ == "__main__":
    main()
