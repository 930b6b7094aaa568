"""Charts as SVG text. Colours come from the page's style sheet, by class."""

import html
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

Point = tuple[float, float]
N_COLOURS = 8
_WIDTH, _HEIGHT = 440, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 54, 16, 10, 38
_MOST_POINTS, _MOST_DOTS = 400, 40


@dataclass
class Series:
    name: str
    style: str  # A class of the style sheet.
    points: Sequence[Point]
    shape: Literal["line", "dots", "crosses"] = "line"
    intervals: Sequence[Point] = field(default_factory=list)  # Low and high, for each point.
    notes: Sequence[str] = field(default_factory=list)  # Likewise, what hovering shows.


@dataclass
class Axis:
    low: float
    high: float
    is_log: bool = False

    @classmethod
    def around(cls, values: Sequence[float], may_be_log: bool = False) -> "Axis":
        low, high = min(values), max(values)
        if may_be_log and low > 0 and high > 30 * low:
            return cls(low / 1.1, high * 1.1, is_log=True)
        margin = (high - low) / 25 if high - low > 1e-9 * max(1e-9, abs(high)) else abs(high) / 10 + 1e-3
        return cls(low - margin, high + margin)

    def share(self, value: float) -> float:
        scale = math.log if self.is_log else float
        return (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))

    def ticks(self) -> list[float]:
        if self.is_log:
            powers = range(math.floor(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
            digits = (1, 3) if len(powers) <= 4 else (1,)
            marks = [digit * 10.0**power for power in powers[:: len(powers) // 7 + 1] for digit in digits]
            return [mark for mark in marks if self.low <= mark <= self.high]
        unit = 10 ** math.floor(math.log10((self.high - self.low) / 6))
        step = next(each * unit for each in (1, 2, 5, 10, 20) if (self.high - self.low) / (each * unit) <= 6)
        return [index * step for index in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]


def chart(
    title: str, series: Sequence[Series], x_label: str, note: str = "", y_axis: Axis | None = None, log: bool = False
) -> str:
    """A figure, or nothing if there is nothing to draw. With `log`, a wide range of values gets such an axis."""
    if not (series := [each for each in series if each.points]):
        return ""
    origin = [0] if any(each.shape == "line" for each in series) else []  # Time starts at 0, even for one point.
    across = Axis.around([*origin, *(x for each in series for x, _ in each.points)])
    heights = [y for each in series for _, y in each.points] + [
        y for each in series for ys in each.intervals for y in ys
    ]
    up = y_axis or Axis.around(heights, log)

    def place(x: float, y: float) -> Point:
        left = _LEFT + across.share(x) * (_WIDTH - _LEFT - _RIGHT)
        return round(left, 1), round(_HEIGHT - _BOTTOM - up.share(y) * (_HEIGHT - _TOP - _BOTTOM), 1)

    parts = [f'<text x="{(_LEFT + _WIDTH - _RIGHT) / 2}" y="{_HEIGHT - 3}" class="mid">{html.escape(x_label)}</text>']
    for tick in up.ticks():
        y = place(across.low, tick)[1]
        parts.append(f'<path class="grid" d="M{_LEFT} {y}H{_WIDTH - _RIGHT}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y + 4}" class="end">{number(tick)}</text>')
    for tick in across.ticks():
        parts.append(
            f'<text x="{place(tick, up.low)[0]}" y="{_HEIGHT - _BOTTOM + 16}" class="mid">{number(tick)}</text>'
        )
    for each in series:
        marks = []
        if each.shape == "line":
            path = " ".join("{},{}".format(*place(*point)) for point in _thinned(each.points))
            marks.append(f'<polyline points="{path}"><title>{html.escape(each.name)}</title></polyline>')
        for (x, _), (low, high) in zip(each.points, each.intervals, strict=False):
            marks.append('<path class="interval" d="M{} {}V{}"/>'.format(*place(x, low), place(x, high)[1]))
        has_dots = each.shape != "line" or len(each.points) == 1 or (each.intervals and len(each.points) <= _MOST_DOTS)
        for index, point in enumerate(each.points if has_dots else []):
            (x, y), text = place(*point), each.notes[index] if each.notes else f"{each.name}: {number(point[1])}"
            hover = f"<title>{html.escape(text)}</title>"
            cross = f'<path d="M{x - 4} {y - 4}l8 8m0-8l-8 8">{hover}</path>'
            marks.append(cross if each.shape == "crosses" else f'<circle cx="{x}" cy="{y}" r="2.5">{hover}</circle>')
        parts.append(f'<g class="{each.style}">{"".join(marks)}</g>')
    title = html.escape(title)
    return (
        f"<figure><figcaption><b>{title}</b> {html.escape(note)}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{title}">{"".join(parts)}</svg></figure>'
    )


def number(value: float) -> str:
    if abs(value) >= 10_000:
        return f"{value / 1e6:.4g}M" if abs(value) >= 1e6 else f"{value / 1e3:.4g}k"
    return f"{value:.4g}"


def _thinned(points: Sequence[Point]) -> list[Point]:
    """Neighbours are averaged, so that a run of any length gives a small page."""
    size = math.ceil(len(points) / _MOST_POINTS)
    groups = [list(zip(*points[start : start + size], strict=True)) for start in range(0, len(points), size)]
    return [(statistics.fmean(xs), statistics.fmean(ys)) for xs, ys in groups]
