"""What --dataset.* options cost in loading speed: python -m benchmarks.data_options

Two synthetic datasets have 40 episodes of 200 rows each, 14 joints, and one 48x64 camera. One process builds ACT's
batches with and without each option, in alternating rounds, and the ratio is the median over the rounds.
"""

import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from lerobot_like.config.train import TrainConfig
from lerobot_like.datasets.config import DatasetConfig
from lerobot_like.datasets.dataset import Dataset
from lerobot_like.datasets.source import Source
from lerobot_like.datasets.stream import Stream
from lerobot_like.datasets.tools.episode import EpisodeBuilder
from lerobot_like.datasets.tools.writer import DatasetWriter
from lerobot_like.policies import ACTConfig
from lerobot_like.training.data_loader import BatchBuilder, StreamBatchBuilder
from lerobot_like.utils import console

EPISODES, ROWS, BATCH_SIZE, ROUNDS = 40, 200, 32, 41
NUMERIC_KEYS = "observation.state", "observation.environment_state", "action"
# The columns have the recorded sizes, so that the batches differ in nothing else.
COLUMNS = {
    "observation.state": ["observation.state[0:6]", "observation.environment_state[6:]"],
    "action": ["action[7:]", "action[0:6]", "observation.state[-1]"],
}
OPTIONS = {"weights": {"weights": [3, 1]}, "columns": {"columns": COLUMNS}}
# Each mode's settings, and its steps in a round. These are whole blocks of the sample order and the shuffle buffer.
MODES = {
    "no camera": ({"cameras": []}, 512),
    "cached frames": ({}, 256),
    "streamed, no camera": ({"cameras": [], "streaming": True}, 256),
    "streamed": ({"streaming": True}, 32),
}


def write(root):
    """All episodes reuse one video, since encoding is slow."""
    generator = np.random.default_rng(0)
    builder = EpisodeBuilder("wiggle", 50)
    for row in range(ROWS):
        builder.add_image("observation.images.top", np.full((48, 64, 3), row, np.uint8))
    episode = builder.finish({"action": np.zeros((ROWS, 14), np.float32)})
    writer = DatasetWriter(root, 50, None, {})
    for _ in range(EPISODES):
        episode.columns = {key: generator.random((ROWS, 14), np.float32) for key in NUMERIC_KEYS}
        writer.add(episode)
    writer.finish()
    return str(root)


def batch_builder(roots, **options):
    settings = DatasetConfig(root=roots, **options)
    source = Source(settings)
    dataset = (Stream if settings.streaming else Dataset)(source, source.episodes)
    config = TrainConfig(policy=ACTConfig().fitted_to(dataset.features, ""), dataset=settings, batch_size=BATCH_SIZE)
    if settings.streaming:
        return StreamBatchBuilder(dataset, config, rank=0, world_size=1, n_workers=0)
    dataset.fill_cache(dataset.keys)
    return BatchBuilder(dataset, config)


def samples_per_s(builder, steps):
    started = time.process_time()
    for step in steps:
        builder.batch_at(step)
    return len(steps) * BATCH_SIZE / (time.process_time() - started)


def compare(plain, changed, n_steps):
    """Return the median rate of each builder, and the median of their ratios."""
    rates = {plain: [], changed: []}
    for index in range(ROUNDS + 1):
        for builder in (plain, changed) if index % 2 else (changed, plain):
            rates[builder].append(samples_per_s(builder, range(index * n_steps + 1, (index + 1) * n_steps + 1)))
    without, with_option = (np.array(rates[builder][1:]) for builder in (plain, changed))  # The first round warms up.
    return statistics.median(without), statistics.median(with_option), statistics.median(with_option / without)


def main():
    print("| Option | Data | Samples per CPU-second without it | With it | Change |")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LEROBOT_LIKE_CACHE"] = f"{folder}/cache"
        roots = [write(Path(folder, name)) for name in ("first", "second")]
        for option, flags in OPTIONS.items():
            for mode, (settings, n_steps) in MODES.items():
                with console.muted():
                    builders = batch_builder(roots, **settings), batch_builder(roots, **settings, **flags)
                without, with_option, ratio = compare(*builders, n_steps)
                print(f"| {option} | {mode} | {without:,.0f} | {with_option:,.0f} | {ratio - 1:+.1%} |", flush=True)


if __name__ == "__main__":
    main()
