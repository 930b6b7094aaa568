"""Line and scatter charts as SVG. Colours come from the page's style sheet, by CSS class."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from html import escape
from typing import Literal, NamedTuple, Self

Point = tuple[float, float]
N_COLOURS = 8

_WIDTH, _HEIGHT = 440, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 54, 16, 10, 38  # The margins around the plot area.
_MAX_LINE_POINTS = 400
_MAX_LINE_MARKERS = 40
_MAX_LINEAR_INTERVALS = 6
_MIN_LOG_RATIO = 30


@dataclass
class Series:
    name: str
    css_class: str
    points: Sequence[Point]
    kind: Literal["line", "dots", "crosses"] = "line"
    intervals: Sequence[Point] = field(default_factory=list)  # An error bar (low, high) for each point.
    tooltips: Sequence[str] = field(default_factory=list)  # One for each point.


class Chart(NamedTuple):
    title: str
    caption: str
    svg: str  # Markup, in which all text is already escaped.


@dataclass
class Axis:
    low: float
    high: float
    is_log: bool = False

    @classmethod
    def around(cls, values: Sequence[float], allow_log: bool = False) -> Self:
        """Return an axis that covers `values` with a margin. With `allow_log`, a wide positive range is logarithmic."""
        low, high = min(values), max(values)
        if allow_log and low > 0 and high > _MIN_LOG_RATIO * low:
            return cls(low / 1.1, high * 1.1, is_log=True)
        is_constant = high - low <= 1e-9 * max(1e-9, abs(high))
        margin = abs(high) / 10 + 1e-3 if is_constant else (high - low) / 25
        return cls(low - margin, high + margin)

    def normalize(self, value: float) -> float:
        """Return the position of `value` on the axis, from 0 at `low` to 1 at `high`."""
        return self.normalize_all([value])[0]

    def normalize_all(self, values: Sequence[float]) -> list[float]:
        scale = math.log if self.is_log else float
        low, span = scale(self.low), scale(self.high) - scale(self.low)
        return [(scale(value) - low) / span for value in values]

    def ticks(self) -> list[float]:
        return self._log_ticks() if self.is_log else self._linear_ticks()

    def _log_ticks(self) -> list[float]:
        exponents = range(math.floor(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
        mantissas = (1, 3) if len(exponents) <= 4 else (1,)
        stride = len(exponents) // 7 + 1
        ticks = [mantissa * 10.0**exponent for exponent in exponents[::stride] for mantissa in mantissas]
        return [tick for tick in ticks if self.low <= tick <= self.high]

    def _linear_ticks(self) -> list[float]:
        span = self.high - self.low
        unit = 10 ** math.floor(math.log10(span / _MAX_LINEAR_INTERVALS))
        spacings = [multiple * unit for multiple in (1, 2, 5, 10, 20)]
        spacing = next(spacing for spacing in spacings if span / spacing <= _MAX_LINEAR_INTERVALS)
        return [index * spacing for index in range(math.ceil(self.low / spacing), math.floor(self.high / spacing) + 1)]


@dataclass
class _Plot:
    """Draws in data coordinates."""

    x_axis: Axis
    y_axis: Axis

    def x(self, value: float) -> float:
        return round(_LEFT + self.x_axis.normalize(value) * (_WIDTH - _LEFT - _RIGHT), 1)

    def y(self, value: float) -> float:
        return round(_HEIGHT - _BOTTOM - self.y_axis.normalize(value) * (_HEIGHT - _TOP - _BOTTOM), 1)

    def draw_axes(self, x_label: str) -> Iterator[str]:
        yield f'<text x="{(_LEFT + _WIDTH - _RIGHT) / 2}" y="{_HEIGHT - 3}" class="mid">{escape(x_label)}</text>'
        for tick in self.y_axis.ticks():
            yield f'<path class="grid" d="M{_LEFT} {self.y(tick)}H{_WIDTH - _RIGHT}"/>'
            yield f'<text x="{_LEFT - 6}" y="{self.y(tick) + 4}" class="end">{format_number(tick)}</text>'
        for tick in self.x_axis.ticks():
            yield f'<text x="{self.x(tick)}" y="{_HEIGHT - _BOTTOM + 16}" class="mid">{format_number(tick)}</text>'

    def draw_span(self, start: float, stop: float) -> str:
        """Shade a range of x, widened to be visible."""
        left, width = self.x(start) - 2, self.x(stop) - self.x(start) + 4
        return f'<rect class="span" x="{left:.1f}" y="{_TOP}" width="{width:.1f}" height="{_HEIGHT - _TOP - _BOTTOM}"/>'

    def draw_series(self, series: Series) -> Iterator[str]:
        yield f'<g class="{series.css_class}">'
        if series.kind == "line":
            points = self._line_points(_downsample(series.points))
            yield f'<polyline points="{points}"><title>{escape(series.name)}</title></polyline>'
        for (x, _), (low, high) in zip(series.points, series.intervals, strict=False):
            yield f'<path class="interval" d="M{self.x(x)} {self.y(low)}V{self.y(high)}"/>'
        if _has_markers(series):
            yield from self._draw_markers(series)
        yield "</g>"

    def _line_points(self, points: Sequence[Point]) -> str:
        """Do what `x` and `y` do for a whole line at once. A page may have tens of thousands of points."""
        xs, ys = zip(*points, strict=True)
        width, height = _WIDTH - _LEFT - _RIGHT, _HEIGHT - _TOP - _BOTTOM
        pairs = zip(self.x_axis.normalize_all(xs), self.y_axis.normalize_all(ys), strict=True)
        return " ".join([f"{_LEFT + x * width:.1f},{_HEIGHT - _BOTTOM - y * height:.1f}" for x, y in pairs])

    def _draw_markers(self, series: Series) -> Iterator[str]:
        for index, (x, y) in enumerate(series.points):
            text = series.tooltips[index] if series.tooltips else f"{series.name}: {format_number(y)}"
            tooltip = f"<title>{escape(text)}</title>"
            if series.kind == "crosses":
                yield f'<path d="M{self.x(x) - 4} {self.y(y) - 4}l8 8m0-8l-8 8">{tooltip}</path>'
            else:
                yield f'<circle cx="{self.x(x)}" cy="{self.y(y)}" r="2.5">{tooltip}</circle>'


def chart(
    title: str,
    all_series: Sequence[Series],
    x_label: str,
    caption: str = "",
    y_axis: Axis | None = None,
    allow_log: bool = False,
    spans: Sequence[Point] = (),
) -> Chart | None:
    """Draw the series, or return None if they have no points. By default the y axis fits the data.

    Each of the `spans` is a range of x to shade.
    """
    all_series = [series for series in all_series if series.points]
    if not all_series:
        return None
    xs = [x for series in all_series for x, _ in series.points]
    if any(series.kind == "line" for series in all_series):
        xs.append(0)  # A time axis starts at 0, even if there is only one point.
    ys = [y for series in all_series for _, y in series.points]
    ys += [bound for series in all_series for interval in series.intervals for bound in interval]

    plot = _Plot(Axis.around(xs), y_axis or Axis.around(ys, allow_log))
    elements = [*plot.draw_axes(x_label), *(plot.draw_span(*span) for span in spans)]
    for series in all_series:
        elements += plot.draw_series(series)
    svg = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">{"".join(elements)}</svg>'
    return Chart(title, caption, svg)


def format_number(value: float) -> str:
    """Return four significant digits, with the suffix k from 10,000 and M from a million."""
    if abs(value) >= 1e6:
        return f"{value / 1e6:.4g}M"
    if abs(value) >= 1e4:
        return f"{value / 1e3:.4g}k"
    return f"{value:.4g}"


def _has_markers(series: Series) -> bool:
    if series.kind != "line" or len(series.points) == 1:
        return True
    return bool(series.intervals) and len(series.points) <= _MAX_LINE_MARKERS


def _downsample(points: Sequence[Point]) -> Sequence[Point]:
    """Average neighbouring points, so that the page stays small for a run of any length."""
    bin_size = math.ceil(len(points) / _MAX_LINE_POINTS)
    if bin_size == 1:
        return points
    bins = (zip(*points[start : start + bin_size], strict=True) for start in range(0, len(points), bin_size))
    return [(statistics.fmean(xs), statistics.fmean(ys)) for xs, ys in bins]
