"""The comparison's page. `comparison.html.jinja` lays it out."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lerobot_like.comparison.groups import Group, format_value
from lerobot_like.runs.report.charts import N_COLOURS, Axis, Chart, Series, chart, format_number
from lerobot_like.runs.report.rendering import render
from lerobot_like.utils import files

_SIGNATURE = '<!doctype html>\n<meta name="generator" content="lerobot_like comparison 1">'
_TITLES = {
    "pc_success": "Success, %",
    "avg_max_reward": "Max reward",
    "avg_sum_reward": "Return",
    "action_error": "Action error",
    "val_action_error": "Validation action error",
    "val_loss": "Validation loss",
    "loss": "Training loss",
}
_MAX_PAIRS = 300
_MAX_TASKS = 200


def write_page(groups: list[Group], content: dict[str, Any], path: Path) -> None:
    colours = {group.name: f"c{index % N_COLOURS}" for index, group in enumerate(groups)}
    values = [run["mean"] for group in content["groups"] for run in group["runs"]]
    values += [bound for group in content["groups"] for bound in group["ci95"] or ()]
    variables = {
        "title": metric_title(content),
        "content": content,
        "groups": best_first(content),
        "pairs": pairs_to_show(content, _MAX_PAIRS),
        "tasks": tasks_to_show(content, _MAX_TASKS),
        "colours": colours,
        "axis": Axis.around(values),
        "curves": [_curves(groups, colours, metric) for metric in dict.fromkeys([content["metric"], "loss"])],
        "number": format_number,
        "interval": format_interval,
        "text_of": format_value,
    }
    files.write_text(path, f"{_SIGNATURE}\n{render('comparison.html.jinja', variables, Path(__file__).parent)}")


def is_comparison(path: Path) -> bool:
    return files.starts_with(path, _SIGNATURE)


def metric_title(content: dict[str, Any]) -> str:
    title = _TITLES[content["metric"]]
    return title if content["higher_is_better"] else f"{title} (lower is better)"


def best_first(content: dict[str, Any]) -> list[dict[str, Any]]:
    return sorted(content["groups"], key=lambda group: group["mean"], reverse=content["higher_is_better"])


def pairs_to_show(content: dict[str, Any], limit: int) -> list[dict[str, Any]]:
    """Return the pairs of the best groups first."""
    ranks = {group["name"]: rank for rank, group in enumerate(best_first(content))}
    return sorted(content["pairs"], key=lambda pair: sorted((ranks[pair["a"]], ranks[pair["b"]])))[:limit]


def tasks_to_show(content: dict[str, Any], limit: int) -> list[str]:
    return list(dict.fromkeys(task for group in content["groups"] for task in group.get("per_task", ())))[:limit]


def format_interval(interval: Sequence[float] | None) -> str:
    return "none" if interval is None else f"{interval[0]:.3g} to {interval[1]:.3g}"


def _curves(groups: list[Group], colours: dict[str, str], metric: str) -> Chart | None:
    series = []
    for group in groups:
        for run in (result.run for result in group.results):
            evaluated = [(step, each["overall"].get(metric)) for step, each in run.evaluations.items()]
            points = run.curve(metric) or [(step, value) for step, value in evaluated if isinstance(value, int | float)]
            series.append(Series(run.name, colours[group.name], points if len(points) > 1 else []))
    return chart(_TITLES[metric], series, "step", "one line for each run", allow_log=metric != "pc_success")
