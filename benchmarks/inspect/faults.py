"""The share of planted faults that `inspect` finds, and of untouched episodes that it flags.

python -m benchmarks.inspect.faults DATASET... [--first_seed=2000]

Each trial draws some of a recording's episodes, damages a quarter of them (two of five), writes them as a dataset and
inspects that. A fault counts as found only under its own kind. The checks were tuned on seeds below 100.
"""

import argparse
import math
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.inspect.planting import ACTION, CAMERA, CAMERA_FAULTS, COLUMN_FAULTS, KINDS, STATE, plant_faults
from benchmarks.inspect.writing import write_v2
from lerobot_like.datasets.config import DatasetConfig
from lerobot_like.datasets.source import Source
from lerobot_like.inspection.survey import Inspection
from lerobot_like.utils import console

SIZES = 5, 8, 12, 20, 40, math.inf
MAX_EPISODES_WITH_CAMERA = 8
IMAGE_HEIGHT = 96


def load(root):
    """Return the rate, the episodes without their camera, and the first few that have one with it."""
    source = Source(DatasetConfig(root=root))
    episodes, filmed = [], []
    for index in source.episodes:
        columns = source.columns(index)
        episodes.append({key: columns[key] for key in (STATE, ACTION, "timestamp")})
        if source.camera_keys and not source.missing_files(index) and len(filmed) < MAX_EPISODES_WITH_CAMERA:
            frames = source.frames(source.camera_keys[0], index, range(source.length(index)))
            small = [Image.fromarray(frame).reduce(max(1, len(frame) // IMAGE_HEIGHT)) for frame in frames]
            filmed.append(episodes[-1] | {CAMERA: np.stack(small)})
    return source.fps, episodes, filmed


def run_trial(episodes, fps, size, faults, generator):
    """Return each planted fault with whether it was found, and the findings of each untouched episode by its index."""
    chosen = np.sort(generator.choice(len(episodes), size, replace=False))
    full_turn = 360 if np.abs(episodes[0][STATE]).max() > 20 else 2 * math.pi
    n_faults = 1 if size < 5 else max(2, size // 4)
    drawn = generator.permutation(np.tile(faults, math.ceil(n_faults / len(faults))))[:n_faults].tolist()
    damaged, planted = plant_faults([episodes[index] for index in chosen], drawn, generator, full_turn)
    with tempfile.TemporaryDirectory() as folder:
        write_v2(Path(folder), damaged, fps)
        inspection = Inspection(Source(DatasetConfig(root=folder)))
        inspection.read_all()
    findings = [inspection.findings.get(index, []) for index in range(size)]
    outcomes = [(fault, KINDS[fault] in [each.kind for each in findings[index]]) for index, fault in planted.items()]
    return outcomes, {int(chosen[index]): findings[index] for index in range(size) if index not in planted}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+")
    parser.add_argument("--first_seed", type=int, default=2000)
    parser.add_argument("--trials", type=int, default=24, help="For each dataset, without cameras.")
    parser.add_argument("--camera_trials", type=int, default=4)
    options = parser.parse_args()
    planted, found = Counter(), Counter()
    print("| Recording | Episodes | Planted faults found | Untouched episodes flagged |")
    for number, root in enumerate(options.datasets):
        with console.muted():
            fps, episodes, filmed = load(root)
        trials = [(episodes, SIZES[trial % len(SIZES)], COLUMN_FAULTS) for trial in range(options.trials)]
        trials += [(filmed, 5, CAMERA_FAULTS)] * (options.camera_trials if filmed else 0)
        outcomes, untouched = [], []
        for seed, (pool, size, faults) in enumerate(trials, options.first_seed):
            with console.muted():
                trial = run_trial(pool, fps, min(size, len(pool)), faults, np.random.default_rng([seed, number]))
            outcomes += trial[0]
            untouched += trial[1].items()
        planted.update(fault for fault, _ in outcomes)
        found.update(fault for fault, is_found in outcomes if is_found)
        flagged = Counter((index, findings[0].reason) for index, findings in untouched if findings)
        hits = sum(is_found for _, is_found in outcomes)
        cells = Path(root).name, len(episodes), f"{hits} of {len(outcomes)}", f"{flagged.total()} of {len(untouched)}"
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
        for (index, reason), count in flagged.most_common():
            print(f"    untouched episode {index}, {count} times: {reason}")
    print(*(f"{fault}: {found[fault]} of {planted[fault]}" for fault in KINDS), sep="\n")
    print(f"in all: {found.total()} of {planted.total()}, {found.total() / planted.total():.1%}")


if __name__ == "__main__":
    main()
