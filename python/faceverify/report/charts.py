"""Geometry of the report's ROC, DET and histogram charts in SVG user units. `charts.html.jinja` renders it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike
from scipy import special

from faceverify.evaluation.metrics import Roc
from faceverify.report.content import Result

WIDTH, HEIGHT = 270, 240  # of the plot area
CHARACTER_WIDTH = 7
MAX_BIN_COUNT = 50
EPSILON = 1e-12  # keeps the probit of a rate of 1 finite


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    tick_labels: dict[float, str]
    transform: Callable[[np.ndarray], np.ndarray] = np.positive

    def normalize_values(self, values: ArrayLike) -> np.ndarray:
        """Map `values` to fractions of the axis length. Values below `low` map to 0."""
        low, high = self.transform(np.array([self.low, self.high]))
        return (self.transform(np.maximum(np.asarray(values, dtype=float), self.low)) - low) / (high - low)

    def compute_ticks(self, length: int, is_horizontal: bool) -> list[tuple[float, str]]:
        """Return (offset, label) for each tick on an axis of `length` SVG units.

        A label is "" if it would overlap another. If `is_horizontal`, the overlap depends on the label's length.
        """
        ticks = []
        limit = np.inf
        for value, label in sorted(self.tick_labels.items(), reverse=True):
            if self.low <= value <= self.high:
                offset = round(float(self.normalize_values(value)) * length, 1)
                half_width = CHARACTER_WIDTH * ((len(label) + 1) / 2 if is_horizontal else 1)
                has_space = offset + half_width <= limit
                ticks.append((offset, label if has_space else ""))
                limit = offset - half_width if has_space else limit
        return ticks


@dataclass(frozen=True)
class Chart:
    x: Axis
    y: Axis
    paths: dict[str, str]  # CSS class -> SVG path data, in drawing order
    point: tuple[float, float] | None = None  # the operating point


def build_roc_chart(roc: Roc, result: Result, far: float, frr: float) -> Chart:
    """Return the chart of `roc`, the curve of `result`, with the operating point (`far`, 1 - `frr`).

    The false-accept axis is logarithmic.
    """
    decades = _list_decades(int(np.sum(~result.same)))
    x = Axis("False-accept rate, %", decades[-1], 1, _format_percent_labels([1, *decades]), np.log)
    y = Axis("True-accept rate, %", 0, 1, _format_percent_labels(np.linspace(0, 1, 6)))
    chance_rates = np.geomspace(x.low, 1, 60)
    paths = {"guide": _format_path(x, y, chance_rates, chance_rates), "curve": _format_path(x, y, roc.far, roc.tar)}
    return Chart(x, y, paths, _locate_point(x, y, far, 1 - frr))


def build_det_chart(roc: Roc, result: Result, far: float, frr: float) -> Chart:
    """Return the detection error trade-off chart of `roc`, the curve of `result`, on probit axes.

    (`far`, `frr`) is the operating point.
    """
    x = _build_probit_axis("False-accept rate, %", int(np.sum(~result.same)))
    y = _build_probit_axis("False-reject rate, %", int(np.sum(result.same)))
    diagonal = [max(x.low, y.low), 0.9]
    paths = {"guide": _format_path(x, y, diagonal, diagonal), "curve": _format_path(x, y, roc.far, 1 - roc.tar)}
    return Chart(x, y, paths, _locate_point(x, y, far, frr) if max(far, frr) <= 0.9 else None)


def build_histogram_chart(result: Result) -> Chart:
    """Return the chart of the genuine and impostor score histograms of `result`.

    The chart also marks the median and the range of the thresholds.
    """
    min_score, max_score = float(result.score.min()), float(result.score.max())
    # A threshold far from every score would compress the histograms, so it stays outside the plot area.
    lower_limit, upper_limit = 2 * min_score - max_score, 2 * max_score - min_score
    thresholds = np.quantile(result.threshold, [0, 0.5, 1], method="lower").clip(lower_limit - 1, upper_limit + 1)
    low = max(min(min_score, thresholds[0]), lower_limit)
    high = min(max(max_score, thresholds[2]), upper_limit)
    class_scores = {"different": result.score[~result.same], "same": result.score[result.same]}
    bin_count = int(np.clip(2 * np.sqrt(min(map(len, class_scores.values()))), 12, MAX_BIN_COUNT))
    margin = (high - low) / 30 or 0.5
    edges = np.linspace(low - margin, high + margin, bin_count + 1)
    histograms = {name: np.histogram(scores, edges)[0] / len(scores) for name, scores in class_scores.items()}
    top = 1.08 * max(histogram.max() for histogram in histograms.values())
    x_ticks = MaxNLocator(6, steps=[1, 2, 2.5, 5, 10]).tick_values(low, high)
    y_ticks = MaxNLocator(5, steps=[1, 2, 5]).tick_values(0, top)
    x = Axis("Score", edges[0], edges[-1], {tick: f"{round(tick, 12) + 0:g}" for tick in map(float, x_ticks)})
    y = Axis("Pairs of the class, %", 0, top, _format_percent_labels(y_ticks))
    paths = {"band": _format_path(x, y, thresholds[[0, 0, 2, 2]], [0, top, top, 0])}
    for name, histogram in histograms.items():
        paths[name] = _format_path(x, y, edges.repeat(2), np.pad(histogram.repeat(2), 1))
    return Chart(x, y, paths | {"threshold": _format_path(x, y, thresholds[[1, 1]], [0, top])})


def _build_probit_axis(title: str, pair_count: int) -> Axis:
    decades = _list_decades(pair_count)
    labels = _format_percent_labels([0.9, 0.5, 0.25, *decades])
    return Axis(title, decades[-1], 0.9, labels, lambda rates: special.ndtri(np.minimum(rates, 1 - EPSILON)))


def _list_decades(pair_count: int) -> list[float]:
    """Return the powers of ten from 0.1 to the first that is below 1 / `pair_count`, and at least down to 0.01."""
    return [10.0**-power for power in range(1, max(2, len(str(pair_count))) + 1)]


def _format_percent_labels(rates: Iterable[float]) -> dict[float, str]:
    return {rate: np.format_float_positional(100 * rate, precision=10, trim="-") for rate in rates}


def _locate_point(x_axis: Axis, y_axis: Axis, x_value: float, y_value: float) -> tuple[float, float]:
    left, top = x_axis.normalize_values(x_value) * WIDTH, (1 - y_axis.normalize_values(y_value)) * HEIGHT
    return round(float(left), 1), round(float(top), 1)


def _format_path(x_axis: Axis, y_axis: Axis, x_values: ArrayLike, y_values: ArrayLike) -> str:
    """Return SVG path data for the points (`x_values`, `y_values`) on `x_axis` and `y_axis`.

    Coordinates are rounded to 0.5 and consecutive duplicates are removed, which bounds the size for any pair count.
    """
    coordinates = x_axis.normalize_values(x_values) * WIDTH, (1 - y_axis.normalize_values(y_values)) * HEIGHT
    points = np.round(2 * np.column_stack(coordinates)) / 2
    is_distinct = np.concatenate([[True], np.diff(points, axis=0).any(axis=1)])
    return "M" + " ".join(f"{left:g},{top:g}" for left, top in points[is_distinct].tolist())
