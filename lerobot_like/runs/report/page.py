"""The report's content. `page.html.jinja` lays it out, and escapes all text that comes from a run."""

import base64
import json
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from lerobot_like.errors import InputError, first_line
from lerobot_like.runs.folder import RunFolder
from lerobot_like.runs.report.charts import Axis, Chart, Series, chart, format_number
from lerobot_like.runs.report.offline import BASELINES, action_error_chart, offline_section
from lerobot_like.runs.report.rendering import render
from lerobot_like.runs.report.robustness import failure_tables, how_far, ladder_charts
from lerobot_like.runs.report.runs import Episode, Run, is_plottable, read_runs, seed_of
from lerobot_like.runs.report.tasks import task_table
from lerobot_like.utils import files
from lerobot_like.utils.text import plural

# Every report of every release starts with these bytes. `report` overwrites only files that do.
_SIGNATURE = '<!doctype html>\n<meta name="generator" content="lerobot_like report 1">'
_MAX_TASKS_PLOTTED = 6
_MAIN_METRICS = ("step", "loss", "val_loss", "val_action_error", *BASELINES, "samples_per_s", "data_wait_s")


class _Video(NamedTuple):
    title: str
    caption: str
    base64: str


class _HeldOutEpisode(NamedTuple):
    title: str
    is_open: bool
    charts: list[Chart | None]  # One for each action dimension.


def write_report(folders: list[RunFolder], path: Path) -> None:
    """Write the report on the runs in `folders` to `path`, atomically."""
    try:
        content = _content(read_runs(folders))
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, ArithmeticError) as error:
        raise InputError(
            f"a file in {', '.join(str(folder.root) for folder in folders)} has a missing or malformed value "
            f"({type(error).__name__}: {first_line(error)}). Restore it."
        ) from error
    files.write_text(path, f"{_SIGNATURE}\n{render('page.html.jinja', content)}")


def is_report(path: Path) -> bool:
    return files.starts_with(path, _SIGNATURE)


def _content(all_runs: list[Run]) -> dict[str, Any]:
    """Return the template's variables. A list of cards has None for each chart without data."""
    runs = [run for run in all_runs if not run.is_offline]
    logged = dict.fromkeys(metric for run in runs for row in run.metrics for metric in row)
    other_metrics = [metric for metric in logged if metric.partition("/")[0] not in _MAIN_METRICS]
    settings = _settings(all_runs)
    return {
        "title": all_runs[0].name if len(all_runs) == 1 else plural(len(all_runs), "run"),
        "offline": [offline_section(run) for run in all_runs if run.is_offline],
        "runs": runs,
        "all_runs": all_runs,
        "summaries": [(run, _summary(run)) for run in runs],
        "notes": [note for run in runs for note in _notes(run)],
        "tasks": task_table(runs),
        "failures": list(failure_tables(runs)),
        "ladder": list(ladder_charts(runs)),
        "training": [*_learning_charts(runs), *_speed_charts(runs)],
        "rollouts": [card for run in runs for card in (*_videos(run), *_start_position_charts(run))],
        "held_out": [episode for run in runs for episode in _held_out_episodes(run)],
        "other_metrics": [_metric_chart(runs, metric, metric) for metric in other_metrics],
        "settings": settings,
        "differing_settings": {flag: values for flag, values in settings.items() if len(set(values)) > 1},
    }


def _summary(run: Run) -> dict[str, str]:
    """Return the run's cells in the summary table."""
    last_step = max([0, *run.evaluations, *(row["step"] for row in run.metrics)])
    losses = [loss for _, loss in run.curve("loss")]
    rates = [rate for _, rate in run.curve("samples_per_s")]
    steps = f"{last_step} of {run.settings.get('steps', '?')}" if run.is_training else str(last_step or "not known")
    hardware = ""
    if run.info:
        devices = run.info["devices"]
        hardware = f"{run.info['backend']}, {len(devices)} × {devices[0]}, {run.info['precision']}"
    return {
        "policy": run.settings.get("policy.type", ""),
        "steps": steps,
        "hardware": hardware,
        "loss": format_number(losses[-1]) if losses else "",
        "throughput": format_number(statistics.median(rates)) if rates else "",
        "evaluation": _last_result(run),
    }


def _notes(run: Run) -> Iterator[str]:
    if run.best_step and max(len(run.evaluations), len(run.curve("val_loss"))) > 1:
        yield (
            f"{run.name}: checkpoints/best is step {run.best_step}. It was picked for its score, which is therefore "
            "optimistic. Score it again on other episodes."
        )
    if not run.is_training and "policy" not in run.last_evaluation:
        yield f"{run.name} was written by an older release, and does not say which policy it scored or how that acted."


def _last_result(run: Run) -> str:
    overall = run.last_evaluation.get("overall")
    if not overall:
        return ""
    episodes = plural(overall["n_episodes"], "episode")
    if not run.has_goal:
        return f"return {overall['avg_sum_reward']:.1f} over {episodes}"
    low, high = overall["pc_success_ci95"]
    return f"{overall['pc_success']:.0f}% success in {episodes} (95% CI {low:.0f} to {high:.0f})"


def _learning_charts(runs: list[Run]) -> Iterator[Chart | None]:
    success_rates = [_eval_series(run, "pc_success") for run in runs if run.has_goal]
    returns = [_eval_series(run, "avg_sum_reward") for run in runs if not run.has_goal]
    yield _metric_chart(runs, "loss", "Loss")
    yield chart("Success rate, %", success_rates, "step", "with 95% confidence intervals", Axis(-3, 103))
    yield chart("Return", returns, "step", "with 95% confidence intervals")
    yield _metric_chart(runs, "val_loss", "Validation loss")
    yield from _dataset_charts(runs, "val_loss", "Validation loss")
    yield action_error_chart(runs)
    yield from _dataset_charts(runs, "val_action_error", "Action error", "on held-out episodes, in the action's units")


def _dataset_charts(runs: list[Run], metric: str, title: str, caption: str = "") -> Iterator[Chart | None]:
    """Yield a chart for each dataset, whose metric is METRIC/DATASET."""
    for name in dict.fromkeys(name for run in runs for row in run.metrics for name in row):
        if name.startswith(f"{metric}/"):
            yield _metric_chart(runs, name, f"{title}: {name.partition('/')[2]}", caption)


def _speed_charts(runs: list[Run]) -> Iterator[Chart | None]:
    rates = [Series(run.name, run.css_class, run.curve("samples_per_s")) for run in runs]
    max_rate = max((rate for series in rates for _, rate in series.points), default=0)
    yield chart("Throughput", rates, "step", "samples per second", Axis(0, 1.1 * max_rate or 1))

    waits = []
    for run in runs:
        milliseconds = [(step, 1000 * seconds) for step, seconds in run.curve("data_wait_s")]
        waits.append(Series(run.name, run.css_class, milliseconds))
    yield chart("Data wait", waits, "step", "milliseconds per step", allow_log=True)


def _metric_chart(runs: list[Run], metric: str, title: str, caption: str = "") -> Chart | None:
    curves = [Series(run.name, run.css_class, run.curve(metric)) for run in runs]
    return chart(title, curves, "step", caption, allow_log=True)


def _eval_series(run: Run, metric: str) -> Series:
    points, intervals = [], []
    for step, evaluation in run.evaluations.items():
        overall = evaluation["overall"]
        value = overall[metric]
        if step and is_plottable(value):
            points.append((step, value))
            intervals.append(overall.get(f"{metric}_ci95") or (value, value))
    return Series(run.name, run.css_class, points, intervals=intervals)


def _videos(run: Run) -> Iterator[_Video]:
    for episode, video in run.videos:
        if run.has_goal:
            outcome = "success" if episode["success"] else f"failure ({how_far(run, episode)})"
        else:
            outcome = f"return {episode['sum_reward']:.1f}"
        yield _Video(f"Seed {seed_of(episode)}", f"{run.name}: {outcome}", base64.b64encode(video).decode())


def _start_position_charts(run: Run) -> Iterator[Chart | None]:
    """Yield a scatter plot of each object's initial positions, for the tasks that failed most."""
    if len(run.per_task) <= 1:
        yield from _object_charts(run.name, run.last_episodes)
        return
    for task in sorted(run.per_task, key=lambda task: run.per_task[task]["pc_success"])[:_MAX_TASKS_PLOTTED]:
        yield from _object_charts(f"{run.name}, {task}", [each for each in run.last_episodes if each["task"] == task])


def _object_charts(label: str, episodes: list[Episode]) -> Iterator[Chart | None]:
    """The failed episodes are crosses."""
    succeeded = [episode for episode in episodes if episode["success"]]
    failed = [episode for episode in episodes if not episode["success"]]
    caption = f"{plural(len(failed), 'episode')} failed (×)" if failed else "No episode failed"
    for name in dict.fromkeys(name for episode in episodes for name in episode.get("start", {})):
        series = [_start_positions(succeeded, name, "plain", "dots"), _start_positions(failed, name, "bad", "crosses")]
        yield chart(f"Initial {name} position", series, "x (top view, y upwards)", f"{label}: {caption}")


def _start_positions(episodes: list[Episode], name: str, css_class: str, kind: Literal["dots", "crosses"]) -> Series:
    points = [tuple(episode["start"][name]) for episode in episodes]
    tooltips = [f"seed {episode['seed']}, max reward {episode['max_reward']:.2f}" for episode in episodes]
    return Series(name, css_class, points, kind, tooltips=tooltips)


def _held_out_episodes(run: Run) -> Iterator[_HeldOutEpisode]:
    for index, episode in enumerate(run.predictions.get("episodes", [])):
        charts = [
            chart(str(name), _action_series(episode, dimension, run.css_class), "frame")
            for dimension, name in enumerate(run.predictions["names"])
        ]
        title = f"{run.name}, held-out episode {episode['episode']}, at step {run.predictions['step']}"
        yield _HeldOutEpisode(title, is_open=index == 0, charts=charts)


def _action_series(episode: dict[str, Any], dimension: int, css_class: str) -> list[Series]:
    """Return one dimension of the recorded actions, followed by that of each predicted chunk."""
    recorded = [(frame, action[dimension]) for frame, action in enumerate(episode["recorded"])]
    series = [Series("recorded", "plain", recorded)]
    for chunk in episode["plans"]:
        predicted = [(frame, action[dimension]) for frame, action in enumerate(chunk["actions"], chunk["first_row"])]
        series.append(Series("predicted", css_class, [point for point in predicted if is_plottable(point[1])]))
    return series


def _settings(runs: list[Run]) -> dict[str, list[str]]:
    """Return each flag's value in each run, as text."""
    omitted = "format_version", "policy.language.tasks"  # There may be thousands of sentences.
    flags = dict.fromkeys(flag for run in runs for flag in run.settings if flag not in omitted)
    return {
        flag: [json.dumps(run.settings[flag]) if flag in run.settings else "(not set)" for run in runs]
        for flag in flags
    }
