"""Scores an MT10 policy under one wrong sentence for all tasks, and under paraphrases that it was not trained on.

python -m benchmarks.instructions outputs/mt10          # A run of flow-metaworld-mt10-small.

The paraphrases are model-written. Each task's episodes are shared equally among its four.
"""

import argparse
import statistics
import tempfile
from pathlib import Path
from typing import Any

from lerobot_like import evaluate
from lerobot_like.envs.metaworld.tasks import SENTENCES

PARAPHRASES = {
    "reach-v3": [
        "Reach the goal position with your hand.",
        "Go to the marked point without touching anything.",
        "Bring the end effector to the goal.",
        "move your arm to the target",
    ],
    "push-v3": [
        "Shove the puck across the tabletop to the goal.",
        "Slide the small cylinder over to the marked spot.",
        "Nudge the puck to the goal without lifting it.",
        "push the object to the goal",
    ],
    "pick-place-v3": [
        "Grab the puck and raise it to the goal.",
        "Take the small cylinder and carry it up to the marked spot.",
        "Hoist the puck into the air, to the goal position.",
        "pick and place the object",
    ],
    "door-open-v3": [
        "Open the door.",
        "Pull on the handle until the door stands open.",
        "Could you get the door open for me?",
        "open up the safe's door",
    ],
    "drawer-open-v3": [
        "Open the drawer.",
        "Slide the drawer out by its handle.",
        "Could you get the drawer open for me?",
        "draw out the drawer",
    ],
    "drawer-close-v3": [
        "Close the drawer.",
        "Slide the drawer back in.",
        "The drawer should be closed, please.",
        "shove the drawer closed",
    ],
    "button-press-topdown-v3": [
        "Push the button from the top.",
        "Come down on the button.",
        "Depress the switch vertically.",
        "hit the button",
    ],
    "peg-insert-side-v3": [
        "Put the peg into the box's side opening.",
        "Pick up the rod and slot it in sideways.",
        "Fit the stick horizontally into the hole.",
        "insert the peg",
    ],
    "window-open-v3": [
        "Open the window.",
        "Push the window's handle until it is open.",
        "Let some air in through the window.",
        "open up the sliding pane",
    ],
    "window-close-v3": [
        "Close the window.",
        "Push the window's handle until it is closed.",
        "The window should be closed, please.",
        "shut the sliding pane",
    ],
}
N_WORDINGS = 4


def success_by_task(policy: Path, seed: int, n_episodes: int, **told: Any) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        settings = {"n_episodes": n_episodes, "batch_size": 10, "n_videos": 0, **told}
        info = evaluate(policy, folder, seed=seed, eval=settings)
    return {task: scores["pc_success"] for task, scores in info["per_task"].items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("policy", type=Path)
    parser.add_argument("--seed", type=int, default=10000, help="the first episode's")
    parser.add_argument("--n_episodes", type=int, default=20, help=f"for each task; a multiple of {N_WORDINGS}")
    parser.add_argument("--wrong", default=SENTENCES["reach-v3"], help="the sentence for all tasks")
    arguments = parser.parse_args()
    policy, seed, n_episodes = arguments.policy, arguments.seed, arguments.n_episodes
    if n_episodes < 1 or n_episodes % N_WORDINGS:
        parser.error(f"--n_episodes must be a multiple of {N_WORDINGS}")

    share, paraphrased = n_episodes // N_WORDINGS, []
    for index in range(N_WORDINGS):
        wordings = {task: own[index] for task, own in PARAPHRASES.items()}
        paraphrased.append(success_by_task(policy, seed + index * share, share, instructions=wordings))
    columns = {
        "Own sentence": success_by_task(policy, seed, n_episodes),
        "Model-written paraphrases": {task: statistics.fmean(each[task] for each in paraphrased) for task in wordings},
        f'"{arguments.wrong}"': success_by_task(policy, seed, n_episodes, instruction=arguments.wrong),
    }
    print(f"| Success, % | {' | '.join(columns)} |\n" + "|---" * 4 + "|")
    for task in PARAPHRASES:
        print(f"| `{task}` | " + " | ".join(f"{column[task]:.0f}" for column in columns.values()) + " |")
    print("| All | " + " | ".join(f"{statistics.fmean(column.values()):.1f}" for column in columns.values()) + " |")
    for index, scores in enumerate(paraphrased):
        for task in (task for task, score in scores.items() if score < 50):
            print(f"Mostly failed: {PARAPHRASES[task][index]!r}, for {task}")


if __name__ == "__main__":
    main()
