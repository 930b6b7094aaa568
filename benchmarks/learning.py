"""Trains presets as a user would, and scores each one's last checkpoint on episodes that no recipe was tuned on.

python -m benchmarks.learning --pusht=pusht_cchi_v7_replay.zarr           # Every row: several hours.
python -m benchmarks.learning quickstart cartpole-swingup --seeds 7 8     # Two rows, with other training seeds.

Runs and scores stay in --output_dir, and a second call goes on from them. It exits with 1 if a row misses its target.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Row:
    preset: str
    target: float
    limit_minutes: int
    train_flags: tuple[str, ...] = ()
    metric: str = "pc_success"
    n_episodes: int = 500  # For each task.
    seeds: tuple[int, ...] = (1,)
    perturbed: dict[str, float] = field(default_factory=dict)  # More evaluations of the run: their flags and targets.

    @property
    def needs_pusht(self) -> bool:
        return "pusht" in self.preset


def dm_control(task: str) -> Row:
    return Row("tdmpc-dm-control-small", 800, 45, (f"--env.task={task}",), "avg_sum_reward", n_episodes=10)


ROWS = {
    "flow-pusht": Row("flow-pusht-small", 82, 30, seeds=(1, 2, 3)),
    "diffusion-pusht": Row("diffusion-pusht-small", 72, 20, seeds=(2,)),
    "flow-pusht-pixels": Row("flow-pusht-pixels-small", 60, 45),
    "quickstart": Row("quickstart", 98, 8, perturbed={"--eval.image_shift=3 --eval.brightness=0.2": 95}),
    "insertion-pixels": Row("act-aloha-insertion-pixels-small", 85, 30),
    **{task: dm_control(task) for task in ("cartpole-swingup", "walker-walk", "reacher-easy")},
    "mt10": Row("flow-metaworld-mt10-small", 93, 15, n_episodes=20),
}


def run(verb: str, *flags: str, **variables: str) -> None:
    command = [sys.executable, "-m", f"lerobot_like.scripts.{verb}", *flags]
    if status := subprocess.run(command, env=os.environ | variables, stdout=sys.stderr).returncode:
        sys.exit(status)


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def train(row: Row, seed: int, folder: Path, flags: list[str]) -> dict[str, float]:
    """Train from an empty cache, so that the time includes any recording. Return the wall and CPU minutes."""
    timing = folder / "minutes.json"
    if not timing.exists():
        if (folder / "run").exists():
            sys.exit(f"error: {folder} holds a run that did not end, and cannot be timed. Delete it.")
        started, cpu_before = time.perf_counter(), cpu_seconds()
        flags = [f"--preset={row.preset}", *row.train_flags, f"--seed={seed}", f"--output_dir={folder / 'run'}", *flags]
        with tempfile.TemporaryDirectory() as cache:
            run("train", *flags, LEROBOT_LIKE_CACHE=cache)
        minutes = {"wall": (time.perf_counter() - started) / 60, "cpu": (cpu_seconds() - cpu_before) / 60}
        timing.write_text(json.dumps(minutes))
    return json.loads(timing.read_text())


def score(row: Row, folder: Path, eval_seed: int, perturbation: str) -> float:
    scores = folder / f"{'perturbed' if perturbation else 'plain'}-{eval_seed}"
    if not (scores / "eval_info.json").exists():
        episodes = f"--seed={eval_seed}", f"--eval.n_episodes={row.n_episodes}", "--eval.n_videos=0"
        checkpoint = folder / "run" / "checkpoints" / "last"
        run("eval", f"--policy.path={checkpoint}", f"--output_dir={scores}", *episodes, *perturbation.split())
    return json.loads((scores / "eval_info.json").read_text())["overall"][row.metric]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}; by default all")
    parser.add_argument("--pusht", type=Path, help="Diffusion Policy's demonstrations, for the PushT rows")
    parser.add_argument("--seeds", type=int, nargs="+", help="training seeds; by default those of docs/results.md")
    parser.add_argument("--eval_seed", type=int, default=10000, help="the first episode's seed")
    parser.add_argument("--output_dir", type=Path, default=Path("outputs/learning"))
    arguments = parser.parse_args()
    arguments.rows = arguments.rows or list(ROWS)
    for name in arguments.rows:
        if name not in ROWS:
            parser.error(f"there is no row {name}. Use any of: {', '.join(ROWS)}")
        if ROWS[name].needs_pusht and not (arguments.pusht and arguments.pusht.exists()):
            parser.error(f"{name} needs the demonstrations. Set --pusht to the path of pusht_cchi_v7_replay.zarr")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    print("| Row | Training seeds | Scores | Mean | Target | Minutes (CPU) | Limit | Met |\n" + "|---" * 8 + "|")
    all_met = True
    for name in arguments.rows:
        row = ROWS[name]
        folders = {seed: arguments.output_dir / name / f"seed-{seed}" for seed in arguments.seeds or row.seeds}
        data = [f"--dataset.root={arguments.pusht}"] if row.needs_pusht else []
        slowest = max((train(row, *each, data) for each in folders.items()), key=lambda minutes: minutes["wall"])
        for perturbation, target in {"": row.target, **row.perturbed}.items():
            scores = [score(row, folder, arguments.eval_seed, perturbation) for folder in folders.values()]
            is_met = statistics.fmean(scores) >= target and slowest["wall"] <= row.limit_minutes
            all_met &= is_met
            cells = (
                f"{name} {perturbation}".strip(),
                ", ".join(map(str, folders)),
                ", ".join(f"{each:.1f}" for each in scores),
                f"{statistics.fmean(scores):.1f}",
                target,
                f"{slowest['wall']:.1f} ({slowest['cpu']:.1f})",
                row.limit_minutes,
                "yes" if is_met else "no",
            )
            print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
