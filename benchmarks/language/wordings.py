"""Whether a policy does the right task for wordings that it never saw: python -m benchmarks.language.wordings

A point has to reach one of four targets, and only the sentence says which. All the sentences are model-written.
"""

import os
import tempfile
from pathlib import Path

import numpy as np

from lerobot_like import train
from lerobot_like.datasets.tools.episode import EpisodeBuilder
from lerobot_like.datasets.tools.writer import DatasetWriter
from lerobot_like.policies import PolicyConfig
from lerobot_like.policies.language.encoder_files import EXAMPLE
from lerobot_like.policies.locate import find_policy, read_policy_settings
from lerobot_like.policies.storage import restore_policy
from lerobot_like.utils import console
from lerobot_like.utils.settings import build

TARGETS = np.float32([(-1, 0), (1, 0), (0, 1), (0, -1)])
EPISODE_LENGTH, SUCCESS_RADIUS, STARTS_PER_WORDING = 16, 0.25, 5
# For each task: the sentence that is trained on, and then those that are not.
SUITES = {
    "objects": [
        ["pick up the red mug", "grab the red cup", "lift the coffee mug", "fetch me the cup", "take the red one"],
        [
            "open the top drawer",
            "pull out the upper drawer",
            "get that drawer open",
            "tug on the drawer's handle",
            "open the cabinet",
        ],
        [
            "wipe the table with the sponge",
            "clean the tabletop",
            "scrub the desk",
            "sponge off the surface",
            "mop up the spill",
        ],
        ["turn on the lamp", "switch the light on", "light up the room", "power the lamp", "make it brighter in here"],
    ],
    "directions": [
        [
            "drive to the left wall",
            "go left",
            "steer leftward",
            "make your way to the wall on the left",
            "turn to the left and keep going",
        ],
        [
            "drive to the right wall",
            "go right",
            "steer rightward",
            "make your way to the wall on the right",
            "turn to the right and keep going",
        ],
        [
            "drive to the front wall",
            "go forward",
            "steer straight ahead",
            "make your way to the wall in front",
            "advance",
        ],
        [
            "drive to the back wall",
            "go backward",
            "steer to the rear",
            "make your way to the wall behind you",
            "reverse",
        ],
    ],
}
POLICIES = {
    "act": {"dim_model": 64, "dim_feedforward": 128, "n_encoder_layers": 1, "n_vae_encoder_layers": 1, "chunk_size": 4},
    "flow": {"hidden_dim": 128, "cond_dim": 64, "horizon": 6, "drop_n_last_frames": 0, "scheduler_warmup_steps": 20},
}
STEPS = {"act": 300, "flow": 600}


def write(root, sentences):
    generator, writer = np.random.default_rng(0), DatasetWriter(root, 10, None, {})
    for episode in range(80):
        builder, position = EpisodeBuilder(sentences[episode % 4], 10), generator.uniform(-1, 1, 2).astype(np.float32)
        for _ in range(EPISODE_LENGTH):
            action = 0.2 * (TARGETS[episode % 4] - position)
            builder.add({"observation.state": position, "action": action})
            position = position + action
        writer.add(builder.finish())
    writer.finish()
    return root


def successes(run, wordings, **settings):
    """`wordings` has a list for each task. Return the share of its episodes that each wording ends at the target."""
    folder = find_policy(run)
    policy = restore_policy(build(PolicyConfig, read_policy_settings(folder) | settings), folder)
    said = [(text, task) for task, texts in enumerate(wordings) for text in texts for _ in range(STARTS_PER_WORDING)]
    texts, tasks = map(list, zip(*said, strict=True))
    positions = np.random.default_rng(1).uniform(-0.5, 0.5, (len(said), 2)).astype(np.float32)
    policy.reset(range(len(said)))
    for _ in range(EPISODE_LENGTH):
        positions += policy.select_action({"observation.state": positions, "task": texts}).numpy()
    has_arrived = np.linalg.norm(positions - TARGETS[tasks], axis=1) < SUCCESS_RADIUS
    return dict(zip(texts[::STARTS_PER_WORDING], has_arrived.reshape(-1, STARTS_PER_WORDING).mean(1), strict=True))


def main(folder):
    os.environ["LEROBOT_LIKE_CACHE"] = str(folder / "cache")
    for suite, tasks in SUITES.items():
        data = write(folder / suite, [texts[0] for texts in tasks])
        for kind, sizes in POLICIES.items():
            policy = {"type": kind, "language_encoder": EXAMPLE, "n_action_steps": 4, "optimizer_lr": 2e-3, **sizes}
            with console.muted():
                run = train(
                    folder / f"{suite}-{kind}",
                    dataset={"root": data},
                    policy=policy,
                    steps=STEPS[kind],
                    batch_size=32,
                    scheduler={"type": "cosine"},
                )
                known = successes(run, [texts[:1] for texts in tasks])
                new = successes(run, [texts[1:] for texts in tasks])
                unsnapped = successes(run, [texts[1:] for texts in tasks], snap_to_known_task=False)
            known_share, new_share, unsnapped_share = (np.mean(list(each.values())) for each in (known, new, unsnapped))
            print(
                f"{suite}, {kind}: {known_share:.0%} on its own sentences, {new_share:.0%} on {len(new)} new wordings"
            )
            print(f"  {unsnapped_share:.0%} with --policy.snap_to_known_task=false")
            print(f"  failed: {[text for text, share in new.items() if share < 1]}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
