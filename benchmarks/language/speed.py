"""What language costs in training: python -m benchmarks.language.speed [step] [small] [start]

step: one process trains each policy with and without language, in alternating rounds. A step includes building its
batch, and the ratio is the median over the rounds, in CPU time.
small: the same for the network of flow-metaworld-mt10-small.
start: `lerobot-like train --steps=1` on 10,000 episodes with a sentence each, once those are cached. A few are
encoded, to time that, and the cache gets random embeddings for the rest.
"""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from lerobot_like.backends import BackendConfig, open_devices
from lerobot_like.config.load import resolve_train
from lerobot_like.config.merge import read_preset
from lerobot_like.datasets.tools.episode import EpisodeBuilder
from lerobot_like.datasets.tools.writer import DatasetWriter
from lerobot_like.policies.language import encoder
from lerobot_like.policies.language.cache import EmbeddingCache
from lerobot_like.policies.language.encoder_files import EXAMPLE
from lerobot_like.runtime.stop import StopRequest
from lerobot_like.training.trainer import Trainer
from lerobot_like.utils import console

ROUNDS, N_ENCODED = 61, 256
SMALL_FLOW = "flow-metaworld-mt10-small"
# Small networks with no camera, beside which the conditioning weighs most. Each has its batch size.
POLICIES = {
    "flow": ({}, 256),
    "act": (
        {
            "dim_model": 128,
            "dim_feedforward": 512,
            "n_encoder_layers": 2,
            "n_vae_encoder_layers": 2,
            "chunk_size": 50,
            "n_action_steps": 50,
        },
        16,
    ),
    "diffusion": ({"down_dims": [64, 128]}, 64),
}
WORDS = [
    "put place drop set move stack slide lay carry throw",
    "red blue green yellow black white small large wooden metal",
    "cube ball mug plate spoon bottle sponge pen book towel",
    "box bowl drawer basket sink pan bin bag tray pot",
]
SENTENCES = ["{} the {} {} in the {}".format(*words) for words in itertools.product(*map(str.split, WORDS))]


def write(root, n_episodes, length, sizes=None):
    sizes = sizes or {"observation.state": 39, "action": 4}
    generator, writer = np.random.default_rng(0), DatasetWriter(root, 10, None, {})
    for sentence in SENTENCES[:n_episodes]:
        columns = {key: generator.random((length, size), np.float32) for key, size in sizes.items()}
        writer.add(EpisodeBuilder(sentence, 10).finish(columns))
    writer.finish()
    return str(root)


def seconds_per_step(trainer, batches):
    started = time.process_time()
    trainer.updater.step(next(batches))
    return time.process_time() - started


def compare_steps(name, flags, policy, n_rounds=ROUNDS):
    with console.muted(), open_devices(BackendConfig("single"), "cpu") as devices:
        policies = [policy | {"device": "cpu", "language_encoder": each} for each in (None, EXAMPLE)]
        trainers = [Trainer(*resolve_train(flags | {"policy": each}), devices, StopRequest()) for each in policies]
        sides = [(trainer, iter(trainer.data_loader)) for trainer in trainers]
        rounds = [[seconds_per_step(*side) for side in sides] for _ in range(n_rounds + 1)][1:]
    plain_ms = 1000 * statistics.median(plain for plain, _ in rounds)
    low, median, high = statistics.quantiles([told / plain - 1 for plain, told in rounds])
    print(
        f"{name}, batch {flags['batch_size']}: {plain_ms:.1f} ms a step, {median:+.1%} with language "
        f"(quartiles {low:+.1%} and {high:+.1%})"
    )


def step(folder):
    flags = {"dataset": {"root": write(folder / "ten", 10, 200)}, "output_dir": str(folder / "unused")}
    for kind, (sizes, batch_size) in POLICIES.items():
        compare_steps(kind, flags | {"batch_size": batch_size}, {"type": kind, **sizes})


def small(folder):
    preset = read_preset(SMALL_FLOW)
    root = write(folder / "ten", 10, 200, {"observation.state": 4, "observation.environment_state": 39, "action": 4})
    flags = {"dataset": preset["dataset"] | {"root": root}, "batch_size": preset["batch_size"]}
    compare_steps(SMALL_FLOW, flags | {"output_dir": str(folder / "unused")}, preset["policy"], 5 * ROUNDS)


def start(folder):
    language = encoder.pin_encoder(EXAMPLE)
    started = time.process_time()
    encoder.embed(SENTENCES[:N_ENCODED], language)
    print(f"encoding: {1000 * (time.process_time() - started) / N_ENCODED:.1f} ms for each sentence")
    cache, vectors = (
        EmbeddingCache(language.digest),
        np.random.default_rng(0).normal(size=(len(SENTENCES), language.dim)),
    )
    with cache.locked():
        cache.write(dict(zip(SENTENCES, vectors, strict=True)))
    flags = [f"--dataset.root={write(folder / 'many', len(SENTENCES), 16)}", f"--output_dir={folder}/run", "--steps=1"]
    flags += ["--policy.type=flow", f"--policy.language_encoder={EXAMPLE}"]
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "lerobot_like.scripts.train", *flags], check=True)
    print(f"{len(SENTENCES):,} cached sentences: {time.perf_counter() - started:.1f} s from the command to its end")


if __name__ == "__main__":
    for part in sys.argv[1:] or ["step", "small", "start"]:
        with tempfile.TemporaryDirectory() as temporary:
            os.environ["LEROBOT_LIKE_CACHE"] = f"{temporary}/cache"
            {"step": step, "small": small, "start": start}[part](Path(temporary))
