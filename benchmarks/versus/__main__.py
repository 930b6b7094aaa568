"""Run the same work in LeRobot and here, in turns, and print the ratios with their spread."""

import argparse
import os
import platform
import shutil
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.versus.sides import Ours, Theirs, run
from benchmarks.versus.work import ROWS, WORK
from lerobot_like.envs import opengl
from lerobot_like.runtime.launcher import usable_cores

MAX_ACTION_GAP = 1e-3  # Radians.


def measure(work, sides, material, repeats):
    """Return each side's costs for each figure. The sides alternate in going first, so that drift favors neither."""
    costs = defaultdict(lambda: defaultdict(list))
    for repeat in range(repeats):
        for side in sides[:: -1 if repeat % 2 else 1]:
            with tempfile.TemporaryDirectory() as scratch:
                for name, cost in work(side, material, Path(scratch)).items():
                    costs[name][side.name].append(cost)
    if actions := costs.pop("actions", None):
        gap = np.abs(np.subtract(actions["ours"], actions["LeRobot"])).max()
        print(f"The evaluations' actions differ by at most {gap:.0e}.", file=sys.stderr)
        if not gap < MAX_ACTION_GAP:
            sys.exit("That is too much: the two sides did not do the same work.")
    return costs


def row(name, theirs, ours):
    unit, target = ROWS[name]
    ratios = np.divide(theirs, ours)
    ratio = statistics.median(ratios)
    verdict = f"{target:g}×" if target else "1 s"
    is_met = ratio >= target if target else statistics.median(ours) < 1
    cells = [f"{statistics.median(costs):.3g} {unit}" for costs in (theirs, ours)]
    cells += [f"{ratio:.3g}× ({ratios.min():.3g} to {ratios.max():.3g})", verdict if is_met else f"{verdict}, missed"]
    return f"| {name} | {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lerobot_python", help="A Python that has LeRobot 0.7.1.")
    parser.add_argument("--only", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--material", type=Path, help="Keep the datasets and policies here, for the next time.")
    options = parser.parse_args()
    sides = [Theirs(os.path.abspath(options.lerobot_python)), Ours()]  # noqa: PTH100  (resolve() would leave the venv.)

    with tempfile.TemporaryDirectory() as temporary:
        material = (options.material or Path(temporary, "material")).absolute()
        os.environ.update(opengl.find().variables, OMP_NUM_THREADS=str(options.threads), HF_HUB_OFFLINE="1")
        os.environ.update(
            LEROBOT_LIKE_CACHE=str(material / "cache"), HF_HOME=str(material / "hf"), CUDA_VISIBLE_DEVICES=""
        )
        if not material.exists():
            material.mkdir(parents=True)
            try:
                run([sys.executable, "-m", "benchmarks.versus.material", material])
            except BaseException:
                shutil.rmtree(material)  # Otherwise the next run would take it for complete.
                raise
        versions = " and ".join(f"{side.torch_version()} ({side.name})" for side in sides)
        print(
            f"{platform.machine()}, {options.threads} threads, torch {versions}; median and range of {options.repeats}"
        )
        print("\n| Work | LeRobot | Ours | Ratio | Target |\n|---|---|---|---|---|", flush=True)
        for name in options.only:
            for figure, costs in measure(WORK[name], sides, material, options.repeats).items():
                print(row(figure, costs["LeRobot"], costs["ours"]), flush=True)


main()
