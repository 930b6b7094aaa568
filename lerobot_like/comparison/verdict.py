"""The content of compare.json: each group's score, each pair's difference, and what they mean in words."""

import itertools
import statistics
from collections.abc import Iterator
from typing import Any

from lerobot_like.comparison import inference
from lerobot_like.comparison.groups import Group
from lerobot_like.comparison.results import Score
from lerobot_like.utils.text import plural

_HIGHER_IS_BETTER = ("pc_success", "avg_max_reward", "avg_sum_reward")
_MAX_USEFUL_SIZE = 10**6
# The flags that decide which episodes, dimensions and steps a validation score is over.
_VALIDATION = ("dataset.episodes", "dataset.exclude_", "dataset.eval_", "dataset.columns", "policy.n_action_steps")


def judge(groups: list[Group], metric: str) -> dict[str, Any]:
    is_success, higher_is_better = metric == "pc_success", metric in _HIGHER_IS_BETTER
    pairs = list(itertools.combinations(groups, 2))
    results = [
        inference.difference(first.scores, second.scores, is_success, first.results[0].task == second.results[0].task)
        for first, second in pairs
    ]
    tested = [result.p_value for result in results if result.p_value is not None]
    corrected = iter(inference.holm(tested))
    return {
        "metric": metric,
        "higher_is_better": higher_is_better,
        "groups": [_group_entry(group, is_success) for group in groups],
        "pairs": [
            _pair_entry(first.name, second.name, result, p_value, len(tested), higher_is_better)
            for (first, second), result in zip(pairs, results, strict=True)
            for p_value in [None if result.p_value is None else next(corrected)]
        ],
        "warnings": list(_warnings(groups, metric)),
    }


def _group_entry(group: Group, is_success: bool) -> dict[str, Any]:
    runs = [
        {"path": str(result.folder), "seed": result.settings.get("seed"), "step": score.step, "mean": score.mean}
        | {"n_episodes": len(score.episodes)}
        for result, score in zip(group.results, group.scores, strict=True)
    ]
    return {
        "name": group.name,
        "settings": group.settings,
        "n_runs": len(runs),
        "mean": statistics.fmean(score.mean for score in group.scores),
        "ci95": inference.mean_interval(group.scores, is_success),
        "runs": runs,
        **({"per_task": per_task} if (per_task := _task_entries(group, is_success)) else {}),
    }


def _task_entries(group: Group, is_success: bool) -> dict[str, dict[str, Any]]:
    scores: dict[str, list[Score]] = {}
    for score in group.scores:
        for task, own in score.by_task().items():
            scores.setdefault(task, []).append(own)
    return {
        task: {"mean": statistics.fmean(each.mean for each in own), "ci95": inference.mean_interval(own, is_success)}
        for task, own in scores.items()
    }


def _pair_entry(
    a: str, b: str, result: inference.Difference, p_value: float | None, n_pairs: int, higher_is_better: bool
) -> dict[str, Any]:
    is_significant = p_value is not None and p_value < inference.ALPHA
    needed = None
    if is_significant:
        better, worse = (a, b) if (result.value > 0) == higher_is_better else (b, a)
        verdict = f"{better} is better than {worse}, by {abs(result.value):.3g}."
    else:
        needed, advice = _what_would_tell(result, n_pairs)
        verdict = f"The data cannot tell {a} from {b}. {advice}"
    return {
        "a": a,
        "b": b,
        "difference": result.value,
        "ci95": result.ci95,
        "p_value": p_value,
        "test": result.test,
        "uncorrected_p_value": result.p_value,
        "significant": is_significant,
        "needed": needed,
        "verdict": verdict,
    }


def _what_would_tell(result: inference.Difference, n_pairs: int) -> tuple[dict[str, int] | None, str]:
    if result.ci95 is None:
        return None, "One number for each allows no test: train each with 3 or more seeds."
    # Where the means are equal, aim at half of what the interval still allows.
    gap = abs(result.value) or (result.ci95[1] - result.ci95[0]) / 4
    if not gap:
        return None, "Their scores are identical."
    size = inference.size_needed(result, gap, n_pairs)
    if size > _MAX_USEFUL_SIZE:
        return None, f"Their difference of {gap:.3g} is too small for any practical number of {result.unit}s."
    amount = plural(size, "episode") if result.unit == "episode" else f"{size} training seeds, with as many episodes,"
    return {f"{result.unit}s": size}, f"About {amount} for each would show a true difference of {gap:.3g}."


def _warnings(groups: list[Group], metric: str) -> Iterator[str]:
    results = [result for group in groups for result in group.results]
    scores = [score for group in groups for score in group.scores]
    if len(tasks := dict.fromkeys(result.task for result in results)) > 1:
        yield f"the evaluations were on different tasks or data ({', '.join(tasks)}), so their scores may not compare."
    elif conditions := [flag for flag in groups[0].settings if flag.startswith("env.")]:
        yield f"the evaluations were on different versions of the task: they differ in --{', --'.join(conditions)}."
    episode_sets = dict.fromkeys(score.numbers() for score in scores if score.episodes)
    if len(episode_sets) > 1:
        kind = "episodes" if metric == "action_error" else "seeds"
        spans = "; ".join(f"{len(each)} from {min(each)} to {max(each)}" for each in list(episode_sets)[:4])
        yield f"the evaluations were on different {kind} ({spans}). The same ones would make the test sharper."
    if metric.startswith("val_") and (flags := [flag for flag in groups[0].settings if flag.startswith(_VALIDATION)]):
        yield f"the runs differ in --{', --'.join(flags)}, so {metric} may not measure the same thing in each."
    has_several_seeds = len({str(result.settings.get("seed")) for result in results}) > 1
    is_about_training = has_several_seeds or not all(result.run.is_evaluation for result in results)
    if is_about_training and "scored_step" in groups[0].settings:
        yield "some runs were last scored before their final step, so they are grouped by that step."
    if is_about_training and len(groups) > 1 and any(len(group.results) == 1 for group in groups):
        yield (
            "a group with one run says how good that checkpoint is, not its settings: another training seed may "
            "score differently. Use 3 or more seeds for each."
        )
    if metric == "loss":
        yield "this is the training loss, which says little about a policy. Set --env.type or --dataset.eval_split."
    if metric == "pc_success" and not any(score.mean for score in scores):
        yield "no episode succeeded. --metric=avg_max_reward shows which got further."
