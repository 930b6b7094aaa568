"""Errors against recorded actions, beside their baselines. `offline.html.jinja` lays out an evaluation's section."""

import statistics
from collections.abc import Iterator
from typing import Any

from lerobot_like.runs.report.charts import Axis, Chart, Series, chart, format_number
from lerobot_like.runs.report.runs import Run
from lerobot_like.runs.report.tasks import offline_task_rows
from lerobot_like.utils.text import plural

BASELINES = {"val_baseline_mean_action": "mean action", "val_baseline_previous_action": "previous action"}

_MAX_CHARTS = 32
_TRAINED_ON = {True: "yes", False: "no", None: "unknown"}
_SELECTIONS = {"held_out": "held out in training", "listed": "chosen by flags", "all": "none known to be held out"}


def action_error_chart(runs: list[Run]) -> Chart | None:
    """Return training's `val_action_error`, over a grey line for each of its baselines."""
    levels = dict.fromkeys((BASELINES[key], value) for run in runs for key in BASELINES for _, value in run.curve(key))
    curves = [Series(run.name, run.css_class, run.curve("val_action_error")) for run in runs]
    last_step = max((step for curve in curves for step, _ in curve.points), default=0)
    lines = [Series(name, "plain", [(0, value), (last_step, value)]) for name, value in levels]
    caption = "on held-out episodes, in the action's units"
    if levels:
        caption += ". Grey: " + ", ".join(f"{name} {format_number(value)}" for name, value in levels)
    return chart("Action error", [*lines, *curves], "step", caption, allow_log=True)


def offline_section(run: Run) -> dict[str, Any]:
    info = run.last_evaluation
    offline, overall = info["offline"], info["overall"]
    episodes = {row["episode"]: row for row in info["per_episode"]}
    baselines = offline["baselines"]
    columns = [offline["action_error"], baselines["mean_action"], baselines["previous_action"], offline["held_action"]]
    rows = list(zip(offline["names"], *columns, strict=True))
    rows.append(("Mean over the dimensions", *map(statistics.fmean, columns)))
    return {
        "run": run,
        "policy": info["policy"]["path"],
        "datasets": " and ".join(offline["datasets"]),
        "size": f"{plural(overall['n_episodes'], 'episode')} ({_SELECTIONS[offline['selection']]})",
        "frames": plural(overall["n_frames"], "frame"),
        "warnings": [text[:1].upper() + text[1:] for text in offline["warnings"]],
        "verdict": " ".join(offline["verdict"]),
        "errors": [(name, *map(format_number, values)) for name, *values in rows],
        "tasks": offline_task_rows(run),
        "n_tasks": len(run.per_task),
        "n_executed": offline["by_position"]["n_executed"],
        "by_position": list(_position_charts(offline, run.css_class)),
        "by_episode": _episode_chart(list(episodes.values()), run.css_class),
        "worst": [_episode_cells(episodes[episode]) for episode in offline["worst_episodes"]],
        "traces": [_trace(trace, episodes, offline, run.css_class) for trace in run.predictions.get("episodes", [])],
    }


def _position_charts(offline: dict[str, Any], css_class: str) -> Iterator[Chart | None]:
    by_position = offline["by_position"]
    for dimension, name in enumerate(offline["names"][:_MAX_CHARTS]):
        held = [(position, errors[dimension]) for position, errors in enumerate(by_position["held_action"])]
        policy = [(position, errors[dimension]) for position, errors in enumerate(by_position["action_error"])]
        series = [Series("previous action, held", "plain", held), Series("policy", css_class, policy)]
        yield chart(str(name), series, "position in the chunk", y_axis=_from_zero(series))


def _episode_chart(episodes: list[dict[str, Any]], css_class: str) -> Chart | None:
    errors = sorted((row["action_error"] for row in episodes), reverse=True)
    series = [Series("action error", css_class, list(enumerate(errors, 1)))]
    return chart("Error by episode", series, "rank, worst first", "mean over the dimensions", _from_zero(series))


def _from_zero(series: list[Series]) -> Axis:
    return Axis(0, 1.05 * max(error for each in series for _, error in each.points) or 1)


def _episode_cells(row: dict[str, Any]) -> tuple[object, ...]:
    return row["episode"], format_number(row["action_error"]), row["length"], _TRAINED_ON[row["trained_on"]]


def _trace(trace: dict[str, Any], episodes: dict[int, Any], offline: dict[str, Any], css_class: str) -> dict[str, Any]:
    charts = []
    for dimension, name in enumerate(offline["names"][: len(trace["recorded"][0])]):
        series = [
            Series(kind, colour, [(t, row[dimension]) for t, row in zip(trace["frames"], trace[kind], strict=True)])
            for kind, colour in (("recorded", "plain"), ("predicted", css_class))
        ]
        charts.append(chart(str(name), series, "frame"))
    error = episodes[trace["episode"]]["action_error"]
    n_worse = sum(row["action_error"] > error for row in episodes.values())
    rank = "the worst" if n_worse == 0 else "the best" if n_worse == len(episodes) - 1 else f"rank {n_worse + 1}"
    return {"title": f"Episode {trace['episode']}, {rank}: error {format_number(error)}", "charts": charts}
