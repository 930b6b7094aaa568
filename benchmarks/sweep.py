"""A sweep of four small runs on all cores, against the same `train` commands in turn on one core.

python -m benchmarks.sweep
"""

import os
import subprocess
import tempfile
import time
from pathlib import Path

from tests.helpers import assert_same_bits, command, toy_flags, write_dataset

SEEDS = [1, 2, 3, 4]


def seconds(arguments, cores):
    started = time.perf_counter()
    subprocess.run(arguments, check=True, capture_output=True, preexec_fn=lambda: os.sched_setaffinity(0, cores))
    return time.perf_counter() - started


def main():
    cores = sorted(os.sched_getaffinity(0))[:2]
    os.environ.pop("OMP_NUM_THREADS", None)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["LEROBOT_LIKE_CACHE"] = f"{name}/cache"
        data = write_dataset(folder / "data", [40] * 8)

        def flags(output, extra):
            return toy_flags(data, folder / output, "--steps=400", "--log_freq=100", extra)

        in_turn = sum(seconds(command("train", *flags(f"{seed}", f"--seed={seed}")), cores[:1]) for seed in SEEDS)
        swept = seconds(command("sweep", *flags("sweep", f"--grid={{seed: {SEEDS}}}")), cores)
        for seed in SEEDS:
            assert_same_bits(folder / f"{seed}", folder / f"sweep/seed-{seed}")
    print(f"in turn on one core: {in_turn:.1f} s; swept on {len(cores)}: {swept:.1f} s; {in_turn / swept:.2f}x")


if __name__ == "__main__":
    main()
