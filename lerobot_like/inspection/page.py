"""The content of inspect.html, within a size that a browser opens quickly. The template escapes all its text."""

import base64
import hashlib
import itertools
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

from lerobot_like.inspection.plots import EpisodePlots, plot_episode, shortened
from lerobot_like.inspection.survey import Inspection
from lerobot_like.runs.report.rendering import render
from lerobot_like.utils import console, files
from lerobot_like.utils.text import plural

_FOLDER = Path(__file__).parent
_TABLE_BYTES = 6_000_000
_PLOT_BYTES = 10_000_000
_SUSPECTS_SHARE = 0.8  # Of the plots' bytes and number. The rest shows what is usual, however many are suspect.
_MAX_PLOTTED = 300
_MARKUP_BYTES = 150  # Around a row of the table, a chart or a frame.
_MAX_PROBLEMS = 100
_MAX_TASK_LENGTH, _MAX_REASON_LENGTH, _MAX_FLAG_LENGTH = 200, 600, 1_000_000
_N_OPEN = 3


class _Row(NamedTuple):
    episode: int
    length: int
    task: str
    reason: str


def write_page(inspection: Inspection, summary: dict[str, Any], path: Path) -> None:
    suspects = _suspects_by_priority(inspection)
    others = _spread_out([episode for episode in inspection.source.episodes if episode not in inspection.findings])
    plots = _plot(inspection, suspects, others)
    rows = _table_rows(inspection, summary, list(dict.fromkeys([*plots, *suspects, *others])))
    script = (_FOLDER / "sort.js").read_text(encoding="utf-8")
    problems = summary["problems"]
    content = {
        "summary": summary,
        "n_frames": sum(summary["episode_lengths"].values()),
        "problems": [shortened(problem, _MAX_REASON_LENGTH) for problem in problems[:_MAX_PROBLEMS]],
        "flag": shortened(inspection.exclusion_flag() or "", _MAX_FLAG_LENGTH),
        "rows": sorted(rows.values(), key=lambda row: (not row.reason, row.episode)),
        "plots": plots,
        "open": sorted(plots, key=lambda episode: (episode not in inspection.findings, episode))[:_N_OPEN],
        "plural": plural,
        "script": script,
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }
    files.write_text(path, render("inspect.html.jinja", content, _FOLDER))


def _suspects_by_priority(inspection: Inspection) -> list[int]:
    """Take each kind of fault in turn, so that thousands of one kind do not crowd out the others."""
    by_kind: dict[str, list[int]] = {}
    for episode, findings in inspection.findings.items():
        by_kind.setdefault(findings[0].kind, []).append(episode)
    turns = itertools.zip_longest(*map(_spread_out, by_kind.values()))
    return [episode for turn in turns for episode in turn if episode is not None]


def _spread_out(episodes: list[int]) -> list[int]:
    """Order the episodes so that any number of the first are spread over all: by their positions' reversed bits."""
    return [episodes[index] for index in sorted(range(len(episodes)), key=lambda index: f"{index:040b}"[::-1])]


def _plot(inspection: Inspection, suspects: list[int], others: list[int]) -> dict[int, EpisodePlots]:
    plots: dict[int, EpisodePlots] = {}
    n_bytes = 0
    with console.Progress("plotting", min(_MAX_PLOTTED, len(suspects) + len(others)), "episodes") as progress:
        for episodes, share in (suspects, _SUSPECTS_SHARE), (others, 1), (suspects, 1):
            for episode in episodes:
                if n_bytes >= share * _PLOT_BYTES or len(plots) >= share * _MAX_PLOTTED:
                    break
                if episode in plots or episode not in inspection.finder.measures:
                    continue
                findings = inspection.findings.get(episode, [])
                plots[episode] = plot_episode(inspection.source, episode, inspection.finder.signals, findings)
                n_bytes += sum(map(_size, _texts(plots[episode])))
                progress.advance()
    return plots


def _table_rows(inspection: Inspection, summary: dict[str, Any], episodes: list[int]) -> dict[int, _Row]:
    reasons = {each["episode"]: each["reason"] for each in summary["suspect_episodes"]}
    rows = {}
    n_bytes = 0
    for episode in episodes:
        measures = inspection.finder.measures.get(episode)
        task = shortened(inspection.source.tasks.get(measures.task, "") if measures else "", _MAX_TASK_LENGTH)
        reason = shortened(reasons.get(episode, ""), _MAX_REASON_LENGTH)
        n_bytes += _size(escape(task + reason))
        if n_bytes > _TABLE_BYTES:
            break
        rows[episode] = _Row(episode, measures.length if measures else 0, task, reason)
    return rows


def _texts(plots: EpisodePlots) -> Iterator[str]:
    yield from (escape(chart.title) + chart.svg for chart in plots.charts)
    yield from (frame.jpeg for strip in plots.strips.values() for frame in strip)


def _size(markup: str) -> int:
    return len(markup.encode(errors="replace")) + _MARKUP_BYTES
