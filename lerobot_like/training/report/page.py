"""The page's sections. Every text that comes from a run goes through `escape`."""

import base64
import json
import statistics
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from pathlib import Path
from typing import Any

from lerobot_like import files
from lerobot_like.errors import InputError
from lerobot_like.training.report.charts import Axis, Series, chart, number
from lerobot_like.training.report.runs import Run, is_number, read_runs

_MARK = '<!doctype html>\n<meta name="generator" content="lerobot_like report 1">'
_ONLY_ITSELF = "default-src 'none'; style-src 'unsafe-inline'; media-src data:; img-src data:"
_SHOWN_APART = ("step", "loss", "val_loss", "val_action_error", "samples_per_s", "data_wait_s")
_UNSET = "(not set)"


def write_report(folders: list[Path], path: Path) -> None:
    try:
        page = _page(read_runs(folders))
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, ArithmeticError) as error:
        raise InputError(
            f"the files in {', '.join(map(str, folders))} lack or garble {error}. Restore them."
        ) from error
    files.write_text(path, page)


def is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_MARK)) == _MARK.encode()


def _page(runs: list[Run]) -> str:
    title = escape(runs[0].name if len(runs) == 1 else f"{len(runs)} runs")
    others = dict.fromkeys(name for run in runs for row in run.metrics for name in row if name not in _SHOWN_APART)
    body = [
        _table(
            ["Run", "Policy", "Steps", "Ran on", "Loss", "Samples per second", "Last evaluation"], map(_summary, runs)
        ),
        _section("Learning and speed", [*_learning(runs), *_speed(runs)], "Nothing has been logged: see --log_freq."),
        _section(
            "Rollouts",
            [each for run in runs for each in (*_videos(run), *_workspace(run))],
            "There is no evaluation to show.",
        ),
        _section(
            "Predicted and recorded actions",
            [each for run in runs for each in _predictions(run)],
            "No episodes were held out. Train with --dataset.eval_split=0.1 to see them here.",
        ),
        _section("Other metrics", [_curves(runs, name, name, log=True) for name in others], ""),
        _settings(runs),
    ]
    return (
        f'{_MARK}\n<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_ONLY_ITSELF}"><link rel="icon" href="data:,">\n'
        f"<title>{title}</title><style>{Path(__file__).with_name('style.css').read_text()}</style>\n"
        f"<h1>{title}</h1>\n" + "\n".join(body) + "\n</html>\n"
    )


def _summary(run: Run) -> list[str]:
    losses, rates = run.curve("loss"), [rate for _, rate in run.curve("samples_per_s")]
    overall, score = run.last_evaluation.get("overall"), ""
    if overall and _has_goal(run):
        low, high = overall["pc_success_ci95"]
        score = f"{overall['pc_success']:.0f}% of {overall['n_episodes']} ({low:.0f} to {high:.0f})"
    elif overall:
        score = f"return {overall['avg_sum_reward']:.1f} over {overall['n_episodes']}"
    info = run.info
    cells = [
        run.settings.get("policy.type", ""),
        f"{max([0, *run.evaluations, *(row['step'] for row in run.metrics)])} of {run.settings.get('steps', '?')}",
        f"{info['backend']}, {len(info['devices'])} × {info['devices'][0]}, {info['precision']}" if info else "",
        number(losses[-1][1]) if losses else "",
        number(statistics.median(rates)) if rates else "",
        score,
    ]
    return [_label(run), *(escape(str(cell)) for cell in cells)]


def _learning(runs: list[Run]) -> Iterator[str]:
    yield _curves(runs, "loss", "Loss", log=True)
    successes = [_scores(run, "pc_success") for run in runs if _has_goal(run)]
    yield chart("Success, %", successes, "step", "with 95% intervals", Axis(-3, 103))
    yield chart(
        "Return", [_scores(run, "avg_sum_reward") for run in runs if not _has_goal(run)], "step", "with 95% intervals"
    )
    yield _curves(runs, "val_loss", "Validation loss", log=True)
    yield _curves(runs, "val_action_error", "Action error", "on held-out episodes, in the action's units", log=True)


def _speed(runs: list[Run]) -> Iterator[str]:
    rates = [Series(run.name, run.style, run.curve("samples_per_s")) for run in runs]
    fastest = max((rate for each in rates for _, rate in each.points), default=0)
    yield chart("Throughput", rates, "step", "samples per second", Axis(0, 1.1 * fastest or 1))
    waits = [Series(run.name, run.style, [(step, 1000 * s) for step, s in run.curve("data_wait_s")]) for run in runs]
    yield chart("Data wait", waits, "step", "milliseconds per step", log=True)


def _curves(runs: list[Run], name: str, title: str, note: str = "", log: bool = False) -> str:
    return chart(title, [Series(run.name, run.style, run.curve(name)) for run in runs], "step", note, log=log)


def _scores(run: Run, name: str) -> Series:
    found = {step: info["overall"] for step, info in run.evaluations.items() if is_number(info["overall"][name])}
    intervals = [each.get(f"{name}_ci95") or (each[name], each[name]) for each in found.values()]
    return Series(run.name, run.style, [(step, each[name]) for step, each in found.items()], intervals=intervals)


def _has_goal(run: Run) -> bool:
    return any(episode.get("has_goal", True) for episode in run.last_evaluation.get("per_episode", []))


def _videos(run: Run) -> Iterator[str]:
    for episode, video in run.videos:
        source = f"data:video/mp4;base64,{base64.b64encode(video).decode()}"
        outcome = (
            ("success" if episode["success"] else "failure")
            if _has_goal(run)
            else f"return {episode['sum_reward']:.1f}"
        )
        yield (
            f"<figure><figcaption><b>Seed {escape(str(episode['seed']))}</b> {escape(run.name)}: {outcome}</figcaption>"
            f'<video controls loop muted autoplay playsinline src="{source}"></video></figure>'
        )


def _workspace(run: Run) -> Iterator[str]:
    episodes = run.last_evaluation.get("per_episode", [])
    for thing in dict.fromkeys(thing for episode in episodes for thing in episode.get("start", {})):

        def marks(chosen: list[dict[str, Any]], style: str, shape: Any, thing: str = thing) -> Series:
            notes = [f"seed {each['seed']}, max reward {each['max_reward']:.2f}" for each in chosen]
            return Series(thing, style, [tuple(each["start"][thing]) for each in chosen], shape, notes=notes)

        passed, failed = ([each for each in episodes if each["success"] == outcome] for outcome in (True, False))
        series = [marks(passed, "plain", "dots"), marks(failed, "bad", "crosses")]
        yield chart(
            f"Where the {thing} began", series, "x, and y upwards", f"{run.name}: the {len(failed)} crosses failed"
        )


def _predictions(run: Run) -> Iterator[str]:
    for index, episode in enumerate(run.predictions.get("episodes", [])):
        figures = []
        for column, name in enumerate(run.predictions["names"]):
            series = [Series("recorded", "plain", list(enumerate(row[column] for row in episode["recorded"])))]
            for plan in episode["plans"]:
                rows = enumerate(plan["actions"], plan["first_row"])
                series.append(
                    Series("predicted", run.style, [(n, row[column]) for n, row in rows if is_number(row[column])])
                )
            figures.append(chart(str(name), series, "frame"))
        about = f"{run.name}, held-out episode {episode['episode']}, at step {run.predictions['step']}"
        yield (
            f'<details style="grid-column: 1 / -1"{" open" * (index == 0)}><summary>{escape(about)}. Grey is recorded; '
            f'each coloured piece is one plan.</summary><div class="cards">{"".join(figures)}</div></details>'
        )


def _settings(runs: list[Run]) -> str:
    flags = [flag for flag in dict.fromkeys(flag for run in runs for flag in run.settings) if flag != "format_version"]
    rows = {
        flag: [json.dumps(run.settings[flag]) if flag in run.settings else _UNSET for run in runs] for flag in flags
    }

    def table(chosen: Iterable[str]) -> str:
        return _table(
            ["Flag", *map(_label, runs)], ([escape(text) for text in (f"--{flag}", *rows[flag])] for flag in chosen)
        )

    differing = [flag for flag, values in rows.items() if len(set(values)) > 1]
    differences = f"<h2>Where the settings differ</h2>{table(differing) if differing else '<p>Nowhere.</p>'}"
    return differences * (len(runs) > 1) + f"<details><summary>All settings</summary>{table(flags)}</details>" * bool(
        flags
    )


def _label(run: Run) -> str:
    return f'<span class="{run.style}">●</span>&nbsp;{escape(run.name)}'


def _section(title: str, figures: Sequence[str], if_empty: str) -> str:
    if not any(figures):
        return f"<h2>{title}</h2><p>{if_empty}</p>" if if_empty else ""
    return f'<h2>{title}</h2><div class="cards">{"".join(figures)}</div>'


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are HTML."""
    lines = [
        "".join(f"<th>{head}</th>" for head in heads),
        *("".join(f"<td>{cell}</td>" for cell in row) for row in rows),
    ]
    return f'<div class="table"><table>{"".join(f"<tr>{line}</tr>" for line in lines)}</table></div>'
