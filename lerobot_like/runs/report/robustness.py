"""The report's parts on how a policy fails: how far its failed episodes got, and its ladder of perturbations."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from lerobot_like.runs.report.charts import Axis, Chart, Series, chart, format_number
from lerobot_like.runs.report.runs import Episode, Run, is_plottable, seed_of
from lerobot_like.utils.text import plural

_MAX_SEEDS = 12
_MAX_ROWS = 8
_NO_STAGE = "no stage reached"
_LADDER_CHARTS = {
    "eval.image_shift": ("Image shift", "in pixels"),
    "eval.brightness": ("Brightness", "as a share"),
    "eval.state_noise": ("State noise", "as a share of the deviation"),
    "eval.action_delay": ("Action delay", "in steps"),
    "env.object_range": ("Start region", "as a scale"),
}


class Row(NamedTuple):
    how_far: str
    n_episodes: int
    seeds: str


class Failures(NamedTuple):
    run: Run
    caption: str
    n_failed: int
    rows: list[Row]


def failure_tables(runs: list[Run]) -> Iterator[Failures]:
    """Group each run's failures by their stage, or list the nearest misses if the task has no stages."""
    for run in runs:
        failed = [episode for episode in run.last_episodes if not episode["success"]]
        if not (run.has_goal and failed):
            continue
        caption = f"{len(failed)} of {plural(len(run.last_episodes), 'episode')} failed"
        if run.last_evaluation.get("stages"):
            groups: dict[str, list[Episode]] = {name: [] for name in (_NO_STAGE, *run.last_evaluation["stages"])}
            for episode in failed:
                groups[run.stages.get(seed_of(episode)) or _NO_STAGE].append(episode)
            rows = [Row(name, len(group), _seeds(group)) for name, group in groups.items() if group]
        else:
            nearest = sorted(failed, key=lambda episode: episode["max_reward"], reverse=True)[:_MAX_ROWS]
            rows = [Row(how_far(run, episode), 1, _seeds([episode])) for episode in nearest]
            caption += f"; these {len(rows)} came nearest" if len(rows) < len(failed) else ""
        yield Failures(run, caption, len(failed), rows)


def how_far(run: Run, episode: Episode) -> str:
    if run.last_evaluation.get("stages"):
        return run.stages.get(seed_of(episode)) or _NO_STAGE
    return f"best reward {format_number(episode['max_reward'])}"


def ladder_charts(runs: list[Run]) -> Iterator[Chart | None]:
    for flag, (title, unit) in _LADDER_CHARTS.items():
        success_rates = [_ladder_series(run, flag, "pc_success") for run in runs if run.has_goal]
        returns = [_ladder_series(run, flag, "avg_sum_reward") for run in runs if not run.has_goal]
        yield chart(title, success_rates, f"--{flag}, {unit}", "success rate, %", Axis(-3, 103))
        yield chart(title, returns, f"--{flag}, {unit}", "return")


def _ladder_series(run: Run, flag: str, metric: str) -> Series:
    all_rungs: list[dict[str, Any]] = run.last_evaluation.get("ladder", {}).get(flag, [])
    rungs = [rung for rung in all_rungs if is_plottable(rung[metric])]
    points = [(rung["strength"], rung[metric]) for rung in rungs]
    intervals = [rung.get(f"{metric}_ci95") or (rung[metric], rung[metric]) for rung in rungs]
    tooltips = [f"{run.name}: {format_number(value)} at {strength}" for strength, value in points]
    return Series(run.name, run.css_class, points, intervals=intervals, tooltips=tooltips)


def _seeds(episodes: list[Episode]) -> str:
    listed = [f"{seed_of(each)} (diverged)" if each.get("unstable") else seed_of(each) for each in episodes]
    rest = f" and {len(listed) - _MAX_SEEDS} more" if len(listed) > _MAX_SEEDS else ""
    return ", ".join(listed[:_MAX_SEEDS]) + rest
