"""One episode as the page shows it: a chart for each joint, and a strip of frames from each camera."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from lerobot_like.datasets.selection import evenly_spaced
from lerobot_like.datasets.source import Source
from lerobot_like.errors import InputError
from lerobot_like.features import Arrays
from lerobot_like.inspection import thumbnails
from lerobot_like.inspection.finding import Finding, usual
from lerobot_like.inspection.signals import Signal
from lerobot_like.runs.report.charts import Axis, Chart, Point, Series, chart

_MAX_POINTS = 240
_MAX_JOINTS = 64
_MAX_NAME_LENGTH = 100
_MAX_MAGNITUDE = 1e300  # An axis must be able to span the values.
_MIN_AXIS_SHARE = 0.05  # Of the joint's value, and of the usual joint's range.
_CSS_CLASSES = {"state": "c0", "action": "c1"}


class Frame(NamedTuple):
    row: int
    jpeg: str  # In base64.
    is_suspect: bool


class EpisodePlots(NamedTuple):
    charts: list[Chart]
    strips: dict[str, list[Frame]]
    n_joints_left_out: int


def plot_episode(source: Source, episode: int, signals: dict[str, Signal], findings: list[Finding]) -> EpisodePlots:
    """Leave out whatever cannot be read. The page lists that among the problems."""
    charts: list[Chart | None] = []
    strips = {}
    with suppress(InputError):
        columns = source.columns(episode)
        charts += _joint_charts(columns, signals, findings)
        if (gaps := [finding for finding in findings if finding.kind == "gap"]) and columns["timestamp"].ndim == 1:
            steps = Series("time step", "plain", _points(np.append(np.nan, np.diff(columns["timestamp"]))))
            charts.insert(0, chart("Time step", [steps], "frame", "seconds", spans=_spans(gaps)))
    for key in source.camera_keys:
        with suppress(InputError):
            strips[key] = _strip(source, episode, key, findings)
    n_joints = max((len(signal.joints) for signal in signals.values()), default=0)
    return EpisodePlots([each for each in charts if each], strips, max(0, n_joints - _MAX_JOINTS))


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 1]}…"


def _joint_charts(columns: Arrays, signals: dict[str, Signal], findings: list[Finding]) -> Iterator[Chart | None]:
    """The state and the action share their charts if they have the same joints."""
    values = {name: each for name, signal in signals.items() if (each := signal.read(columns)) is not None}
    groups: dict[tuple[str, ...], list[str]] = {}
    for name in values:
        groups.setdefault(tuple(signals[name].joints), []).append(name)
    for joints, names in groups.items():
        named = [finding.joint for finding in findings if finding.signal in names and finding.joint is not None]
        plotted = {
            joint: [Series(name, _CSS_CLASSES[name], _points(values[name][:, joint])) for name in reversed(names)]
            for joint in list(dict.fromkeys([*named, *range(len(joints))]))[:_MAX_JOINTS]
        }
        axes = _y_axes(list(plotted.values()))
        for (joint, series), axis in zip(plotted.items(), axes, strict=True):
            # A fault of the other signal or of a camera is marked too, to show what the robot did meanwhile.
            marked = [each for each in findings if each.joint is None or (each.signal in names and each.joint == joint)]
            title = shortened(joints[joint], _MAX_NAME_LENGTH)
            yield chart(title, series, "frame", " and ".join(names), axis, spans=_spans(marked))


def _y_axes(charts: list[list[Series]]) -> Iterator[Axis]:
    """Fit each joint, but do not magnify the noise of one that stays still until it looks like motion."""
    values = [[y for series in each for _, y in series.points] or [0] for each in charts]
    usual_range = float(usual([max(each) - min(each) for each in values]))
    for each in values:
        middle = (min(each) + max(each)) / 2
        margin = _MIN_AXIS_SHARE * max(usual_range, abs(middle)) / 2
        yield Axis.around([min(each), max(each), middle - margin, middle + margin])


def _spans(findings: Sequence[Finding]) -> list[Point]:
    return list(dict.fromkeys((finding.rows[0], finding.rows[-1]) for finding in findings if finding.rows))


def _points(values: np.ndarray) -> list[Point]:
    """Return the finite values. Of a long episode, keep the extremes of each bin, so that a spike stays visible."""
    rows = np.flatnonzero(np.abs(values.astype(np.float64)) < _MAX_MAGNITUDE)
    if len(rows) > _MAX_POINTS:
        bin_size = math.ceil(2 * len(rows) / _MAX_POINTS)
        bins = np.pad(rows, (0, -len(rows) % bin_size), mode="edge").reshape(-1, bin_size)
        extremes = np.stack([values[bins].argmin(1), values[bins].argmax(1)], axis=1)
        rows = np.union1d(np.take_along_axis(bins, extremes, 1), rows[[0, -1]])
    return list(zip(rows.tolist(), values[rows].tolist(), strict=True))


def _strip(source: Source, episode: int, key: str, findings: list[Finding]) -> list[Frame]:
    """Return evenly spaced frames, and the first and last of each stretch in which this camera is suspect."""
    stretches = [finding.rows for finding in findings if finding.signal == key]
    rows = set(evenly_spaced(range(source.length(episode)), thumbnails.PER_ROW))
    rows.update(row for stretch in stretches for row in (stretch[0], stretch[-1]))
    frames = []
    for row in sorted(rows):
        (frame,) = source.frames(key, episode, range(row, row + 1))
        frames.append(Frame(row, thumbnails.base64_jpeg(frame), any(row in stretch for stretch in stretches)))
    return frames
