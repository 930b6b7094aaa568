"""Which checkpoints a run keeps. The scores are read from its folder, so a resumed run makes the same choices."""

import math

from lerobot_like.policies.locate import checkpoints_of
from lerobot_like.runs.folder import RunFolder
from lerobot_like.utils import files
from lerobot_like.utils.console import log

_VALIDATION_METRICS = {"val_loss": "val_loss", "action_error": "val_action_error"}


def prune(run: RunFolder, keep_last: int, best_by: str) -> None:
    """Link the best checkpoint by --keep_best, and keep only that and the newest `keep_last`. 0 keeps all."""
    steps = [int(path.name) for path in checkpoints_of(run.root)]
    rankings = _ranking_metrics(run, best_by)
    best = max(rankings.keys() & steps, key=lambda step: (rankings[step], step), default=None)
    if best is not None and best != run.best_step():
        run.link("best", run.checkpoint(best))
    for step in steps[:-keep_last] if keep_last else []:
        if step != best:
            files.remove_atomically(run.checkpoint(step))
            log.info(f"removed {run.checkpoint(step)}, to keep the last {keep_last}")


def announce_best(run: RunFolder, best_by: str) -> None:
    step, rankings = run.best_step(), _ranking_metrics(run, best_by)
    if step not in rankings:
        return
    text = f"best: {run.checkpoints / 'best'} is step {step}, by {_VALIDATION_METRICS.get(best_by, 'its evaluation')}"
    if len(rankings) > 1:
        text += ". It was picked for that score, which is therefore optimistic: score it again on other episodes"
    log.info(text)


def _ranking_metrics(run: RunFolder, best_by: str) -> dict[int, tuple[float, ...]]:
    """Higher is better. Rewards break ties between success rates, and decide alone where a task has no goal."""
    if metric := _VALIDATION_METRICS.get(best_by):
        rows = [row for row in run.read_metrics() if row.get(metric) is not None]
        return {row["step"]: (-row[metric],) for row in rows if math.isfinite(row[metric])}
    rankings: dict[int, tuple[float, ...]] = {}
    for step, evaluation in run.read_evaluations().items() if best_by == "eval" else []:
        overall = evaluation["overall"]
        max_reward = overall["avg_max_reward"] if overall["pc_success"] else 0
        rankings[step] = overall["pc_success"], max_reward, overall["avg_sum_reward"]
    return rankings
