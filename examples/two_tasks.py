"""Train one policy on two tasks, and ask it for each: in the words of its data, and in words that it never saw.

python examples/two_tasks.py

It needs the extras `language` and `formats`. The robot is a point, and only the sentence says which way it should go.
"""

import argparse
from pathlib import Path

import h5py
import numpy as np

from lerobot_like import load_policy, train

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2", help="A hub id or a folder")
parser.add_argument("--steps", type=int, default=300)
options = parser.parse_args()

# A dataset for each task, in ALOHA's format. LeRobot's format has its own sentences, and needs no `single_task`.
velocities = {"move left": (-0.1, 0.0), "move right": (0.1, 0.0)}
folders = [Path("outputs/two_tasks_data", sentence.split()[-1]) for sentence in velocities]
generator = np.random.default_rng(0)
for folder, velocity in zip(folders, velocities.values(), strict=True):
    folder.mkdir(parents=True, exist_ok=True)
    for episode in range(10):
        actions = generator.normal(velocity, 0.01, (20, 2))
        with h5py.File(folder / f"episode_{episode}.hdf5", "w") as file:
            file["observations/qpos"] = generator.uniform(-2, 2, 2) + actions.cumsum(0) - actions
            file["action"] = actions

small_act = {"dim_model": 32, "dim_feedforward": 64, "n_heads": 2, "n_encoder_layers": 1, "use_vae": False}
run = train(
    "outputs/two_tasks",
    resume="auto",
    steps=options.steps,
    batch_size=32,
    dataset={"root": folders, "single_task": list(velocities)},
    policy={"type": "act", "language_encoder": options.encoder, "chunk_size": 5, "n_action_steps": 5, **small_act},
    optimizer={"lr": 3e-3},
)

policy = load_policy(run)
tasks = [*policy.known_tasks.sentences, "go to the left wall", "please head right"]  # The last two need the encoder.
positions = np.zeros((len(tasks), 2), np.float32)
policy.reset()
for _ in range(10):
    positions += policy.select_action({"observation.state": positions, "task": tasks}).numpy()
for task, (x, y) in zip(tasks, positions, strict=True):
    print(f"{task}: ends at x = {x:+.2f}, y = {y:+.2f}")
