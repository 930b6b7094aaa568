"""How often `compare` calls two equal policies different, and how often its intervals cover the truth.

python -m benchmarks.calibration [--trials=2000]

Episodes differ in difficulty, and a run's skill differs by training seed. Both sides see the same episodes, unless the
design says otherwise.
"""

import argparse
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from lerobot_like.comparison import inference
from lerobot_like.comparison.results import Score


class Design(NamedTuple):
    n_runs: tuple[int, int]
    n_episodes: int = 100
    is_success: bool = True
    is_paired: bool = True


DESIGNS = {
    "5 seeds against 5": Design((5, 5)),
    "3 against 3": Design((3, 3)),
    "1 against 4": Design((1, 4)),
    "Two evaluations, the same 200 seeds": Design((1, 1), 200),
    "Two evaluations, other seeds": Design((1, 1), 200, is_paired=False),
    "Two evaluations of a return": Design((1, 1), 50, is_success=False),
}
SEED_DEVIATION = 0.5  # In logits, about 10 points of success.


def draw_scores(generator, design, n_runs, difficulty, first_seed):
    spread = SEED_DEVIATION if max(design.n_runs) > 1 else 0  # Two single evaluations are of equal checkpoints.
    scores = []
    for skill in generator.normal(0, spread, n_runs):
        if design.is_success:
            values = 100.0 * (generator.random(design.n_episodes) < expit(skill - difficulty))
        else:
            values = 50 + 10 * (skill - difficulty + generator.normal(size=design.n_episodes))
        scores.append(Score(float(values.mean()), dict(enumerate(values.tolist(), first_seed)), None))
    return scores


def simulate(design, n_trials, seed=0):
    """Return the shares of significant results, of differences' intervals that hold 0, and of means' that hold 50."""
    generator, counts = np.random.default_rng(seed), np.zeros(3)
    for _ in range(n_trials):
        difficulty = generator.normal(size=design.n_episodes)
        first = draw_scores(generator, design, design.n_runs[0], difficulty, 0)
        if not design.is_paired:
            difficulty = generator.normal(size=design.n_episodes)
        second = draw_scores(generator, design, design.n_runs[1], difficulty, 0 if design.is_paired else 10**6)
        result = inference.difference(first, second, design.is_success, is_same_task=True)
        low, high = inference.mean_interval(second, design.is_success)
        counts += result.p_value < inference.ALPHA, result.ci95[0] <= 0 <= result.ci95[1], low <= 50 <= high
    return counts / n_trials


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    n_trials = parser.parse_args().trials
    print("design | significant | the difference is covered | the mean is covered")
    for name, design in DESIGNS.items():
        print(name, *(f"{share:.1%}" for share in simulate(design, n_trials)), sep=" | ")


if __name__ == "__main__":
    main()
