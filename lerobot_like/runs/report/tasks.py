"""The report's scores for each of several tasks. `tasks.html.jinja` lays them out."""

from typing import Any, NamedTuple

from lerobot_like.runs.report.charts import format_number
from lerobot_like.runs.report.runs import Run

_MAX_TASKS = 200


class Cell(NamedTuple):
    text: str
    pc_success: float | None = None


class TaskTable(NamedTuple):
    runs: list[Run]
    rows: dict[str, list[Cell]]  # For each task, a cell for each run.


def task_table(all_runs: list[Run]) -> TaskTable | None:
    """Return each run's last scores, if any was evaluated on several tasks."""
    runs = [run for run in all_runs if run.per_task]
    if not any(len(run.per_task) > 1 for run in runs):
        return None
    tasks = dict.fromkeys(task for run in runs for task in run.per_task)
    return TaskTable(runs, {task: [_cell(run, run.per_task.get(task)) for run in runs] for task in tasks})


def offline_task_rows(run: Run) -> list[tuple[object, ...]]:
    """Return the worst tasks of an offline evaluation that has several."""
    ranked = sorted(run.per_task.items(), key=lambda item: -item[1]["action_error"])
    return [
        (task, *map(format_number, (own["action_error"], own["mean_action_error"])), own["n_episodes"], own["n_frames"])
        for task, own in (ranked[:_MAX_TASKS] if len(ranked) > 1 else [])
    ]


def _cell(run: Run, scores: dict[str, Any] | None) -> Cell:
    if scores is None:
        return Cell("")
    if not run.has_goal:
        return Cell(f"return {scores['avg_sum_reward']:.1f} over {scores['n_episodes']}")
    rate, (low, high) = scores["pc_success"], scores["pc_success_ci95"]
    return Cell(f"{rate:.0f}% of {scores['n_episodes']} (95% CI {low:.0f} to {high:.0f})", rate)
