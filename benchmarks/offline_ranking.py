"""How well the offline action error ranks ten checkpoints of one PushT run, against the simulator.

python -m benchmarks.offline_ranking DEMONSTRATIONS FOLDER

The run and the simulated evaluations stay in FOLDER, and a second call reuses them.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

from scipy import stats

import lerobot_like
from lerobot_like.utils import console

STEPS, N_CHECKPOINTS, N_EPISODES = 8000, 10, 50
POLICY = {
    "type": "diffusion",
    "down_dims": [32, 64],
    "diffusion_step_embed_dim": 64,
    "noise_scheduler_type": "DDIM",
    "num_inference_steps": 10,
    "optimizer_lr": 2e-3,
}


def train(demonstrations: Path, run: Path) -> list[Path]:
    """Return the checkpoints of a small U-Net on keypoints, with a tenth of the episodes held out."""
    if not (run / "checkpoints" / f"{STEPS:06d}").exists():
        lerobot_like.train(
            run,
            env={"type": "pusht", "obs_type": "environment_state_agent_pos"},
            dataset={"root": demonstrations, "eval_split": 0.1},
            policy=POLICY,
            ema={"decay": 0.995},
            batch_size=64,
            log_freq=1000,
            steps=STEPS,
            save_freq=STEPS // N_CHECKPOINTS,
            eval_freq=0,
            resume="auto",
        )
    return sorted(run.glob("checkpoints/0*"))


def simulate(checkpoint: Path, folder: Path) -> dict[str, Any]:
    if not (folder / "eval_info.json").exists():
        settings = {"n_episodes": N_EPISODES, "batch_size": N_EPISODES, "n_videos": 0}
        lerobot_like.evaluate(checkpoint, folder, eval=settings)
    return json.loads((folder / "eval_info.json").read_text())["overall"]


def score_offline(checkpoint: Path, demonstrations: Path) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder, console.muted():
        return lerobot_like.evaluate(checkpoint, folder, dataset={"root": demonstrations})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("demonstrations", type=Path, help="pusht_cchi_v7_replay.zarr")
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()

    checkpoints = train(arguments.demonstrations, arguments.folder / "run")
    simulated = [simulate(checkpoint, arguments.folder / "simulated" / checkpoint.name) for checkpoint in checkpoints]
    offline = [score_offline(checkpoint, arguments.demonstrations) for checkpoint in checkpoints]

    print("| Step | Action error | Average max reward | Success, % |\n|---|---|---|---|")
    for checkpoint, info, overall in zip(checkpoints, offline, simulated, strict=True):
        cells = info["overall"]["action_error"], overall["avg_max_reward"], overall["pc_success"]
        print(f"| {int(checkpoint.name)} | {cells[0]:.1f} | {cells[1]:.2f} | {cells[2]:.0f} |")
    last = offline[-1]["offline"]
    for name, errors in {**last["baselines"], "held_action": last["held_action"]}.items():
        print(f"{name}: {statistics.fmean(errors):.1f}")
    negated_errors = [-info["overall"]["action_error"] for info in offline]  # So that 1 is a perfect ranking.
    for metric in "avg_max_reward", "pc_success":
        scores = [overall[metric] for overall in simulated]
        for label, first in ("all", 0), ("the later half", N_CHECKPOINTS // 2):
            rho = stats.spearmanr(negated_errors[first:], scores[first:]).statistic
            print(f"Spearman's rho with {metric}, over {label}: {rho:.2f}")


if __name__ == "__main__":
    main()
