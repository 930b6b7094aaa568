"""An offline evaluation's eval_info.json, and what it says in words."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from lerobot_like.evaluation.offline.scores import Scores
from lerobot_like.evaluation.offline.selection import Selection
from lerobot_like.utils.text import plural

_N_WORST_LISTED = 10
_MAX_PRINTED_DIMENSIONS = 32
_MAX_PRINTED_TASKS = 20
_CONSTANT_TOLERANCE = 1e-6  # Of a dimension's mean, or of 1.


def describe(scores: Scores, chosen: Selection, names: list[str], n_executed: int) -> dict[str, Any]:
    """Return "overall", "per_task", "offline" and "per_episode"."""
    error, positions = scores.error("policy"), scores.by_position
    ranked = sorted(scores.episodes, key=lambda score: score.badness, reverse=True)
    return {
        "overall": {"action_error": float(error.mean()), "n_episodes": len(ranked), "n_frames": scores.n_frames},
        "per_task": {task: _task_entry(*sums.tolist()) for task, sums in sorted(scores.by_task.items())},
        "offline": {
            "names": names,
            "action_error": error.tolist(),
            "baselines": {name: scores.error(name).tolist() for name in ("mean_action", "previous_action")},
            "held_action": scores.error("held_action").tolist(),
            "verdict": list(_verdict(scores, names, chosen.mean_action)),
            "warnings": list(leakage_warnings(chosen)),
            "selection": chosen.kind,
            "worst_episodes": [score.episode for score in ranked[:_N_WORST_LISTED]],
            "by_position": {
                "n_executed": n_executed,
                "action_error": (positions.policy / positions.counts).tolist(),
                "held_action": (positions.held / positions.counts).tolist(),
            },
        },
        "per_episode": [
            {name: value for name, value in vars(score).items() if name != "task" or len(scores.by_task) > 1}
            | {"trained_on": None if chosen.trained_on is None else score.episode in chosen.trained_on}
            for score in sorted(ranked, key=lambda score: score.episode)
        ],
    }


def _task_entry(n_episodes: float, n_frames: float, policy: float, mean_action: float) -> dict[str, float]:
    counts = {"n_episodes": int(n_episodes), "n_frames": int(n_frames)}
    return {"action_error": policy / n_frames, **counts, "mean_action_error": mean_action / n_frames}


def leakage_warnings(chosen: Selection) -> Iterator[str]:
    if chosen.trained_on is None:
        yield (
            "it cannot be told whether the policy was trained on these episodes, because it has no list of its own "
            "and names no such dataset. If it was, the error is lower than it will be on new data."
        )
    elif chosen.trained_on:
        yield (
            f"the policy was trained on {len(chosen.trained_on)} of the {plural(len(chosen.episodes), 'episode')} "
            "scored, so the error is lower than it will be on new data. Score other episodes, or hold some out in "
            "training with --dataset.eval_split=0.1."
        )


def summary(info: dict[str, Any]) -> str:
    """Return the table of errors and the verdict, for the console."""
    offline, overall = info["offline"], info["overall"]
    columns = np.array([offline["action_error"], *offline["baselines"].values()])
    rows = list(zip(offline["names"], columns.T, strict=True))[:_MAX_PRINTED_DIMENSIONS]
    rows.append((f"mean of {plural(len(offline['names']), 'dimension')}", columns.mean(1)))
    title = "mean absolute error"
    width = max(len(title), *(len(name) for name, _ in rows))
    lines = [f"{title:<{width}}{'policy':>17}{'mean action':>17}{'previous action':>17}"]
    lines += [name.ljust(width) + "".join(f"{value:>17.4g}" for value in values) for name, values in rows]
    if len(per_task := info["per_task"]) > 1:
        lines += _task_lines(per_task)
    worst = ", ".join(map(str, offline["worst_episodes"][:5]))
    return "\n".join([*lines, *offline["verdict"], f"The worst episodes of {overall['n_episodes']}: {worst}."])


def _task_lines(per_task: dict[str, Any]) -> Iterator[str]:
    ranked = sorted(per_task, key=lambda task: -per_task[task]["action_error"])
    yield f"{'policy':>10}{'mean action':>13}{'episodes':>10}  task, worst first"
    for task in ranked[:_MAX_PRINTED_TASKS]:
        own, text = per_task[task], json.dumps(task[:100], ensure_ascii=False)
        yield f"{own['action_error']:>10.4g}{own['mean_action_error']:>13.4g}{own['n_episodes']:>10}  {text}"
    if len(ranked) > _MAX_PRINTED_TASKS:
        yield f"and {plural(len(ranked) - _MAX_PRINTED_TASKS, 'more task')}, in eval_info.json"


def _verdict(scores: Scores, names: list[str], mean_action: np.ndarray) -> Iterator[str]:
    errors = {name: scores.error(name) for name in scores.sums}
    policy, mean, previous, held = (
        errors[name].mean() for name in ("policy", "mean_action", "previous_action", "held_action")
    )
    if policy >= mean:
        yield f"The policy does no better than always giving the mean action: {policy:.4g} against {mean:.4g}."
    else:
        yield f"The policy beats the mean action: {policy:.4g} against {mean:.4g}."
        varies = errors["mean_action"] > _CONSTANT_TOLERANCE * np.maximum(1, np.abs(mean_action))
        if weak := [names[index] for index in np.flatnonzero(varies & (errors["policy"] >= errors["mean_action"]))]:
            yield f"But it does no better than the mean action in {', '.join(weak)}."

    if policy < previous:
        yield f"It beats repeating the previous action: {policy:.4g} against {previous:.4g}."
        return
    yield f"It does no better than repeating the previous action: {policy:.4g} against {previous:.4g}."
    if held > previous:
        yield (
            "That baseline is given the recording at every frame. Held for a whole chunk, the previous action scores "
            f"{held:.4g}, which the policy {'beats' if policy < held else 'does not beat either'}."
        )
