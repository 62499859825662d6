"""The style and the file formats of all Matplotlib figures, and the ROC figures."""

import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from caffe.system.atomic_write import atomic_files
from faceverify.errors import InputError
from faceverify.evaluation.metrics import Roc
from faceverify.evaluation.scores import Scores

BENCHMARK_TITLES = {"FF": "CFP frontal-frontal", "FP": "CFP frontal-profile", "CACD": "CACD-VS", "pairs": "Pairs"}
FIGURE_WIDTH = 6.5  # inches: a page's text width, so that the fonts keep their size
DPI = 200
CREATOR = "faceverify"
# Without dates, equal figures give identical files.
FORMAT_METADATA: dict[str, dict[str, Any]] = {
    ".png": {},
    ".pdf": {"Creator": CREATOR, "CreationDate": None},
    ".svg": {"Creator": CREATOR, "Date": None},
}
# Okabe and Ito's palette for colour-blind readers, then further colours for many runs.
COLORS: tuple[str, ...] = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
COLORS += ("#882255", "#999933", "#332288", "#8C564B", "#44DDAA", "#AA44FF")
LINE_STYLES = ("-", "--", "-.", ":")
STYLE: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": 9,
    "axes.grid": True,
    "axes.prop_cycle": cycler(color=COLORS),
    "grid.alpha": 0.3,
    "legend.frameon": False,
    "lines.linewidth": 1.2,
    "lines.markersize": 3.5,
    "figure.constrained_layout.use": True,
    "pdf.fonttype": 42,  # publishers reject the default Type 3 fonts
    "svg.hashsalt": CREATOR,
}
LEGEND_LINE_LENGTH = 112  # characters that fit in FIGURE_WIDTH
LEGEND_HANDLE_LENGTH = 9  # characters
LEGEND_ROW_HEIGHT = 0.18  # inches

type RocCurve = tuple[np.ndarray, np.ndarray, dict[str, Any]]


def list_figure_files(*png_names: str) -> list[str]:
    """Return the names of the files that `save_figure` writes for each of `png_names`."""
    return [name.removesuffix(".png") + suffix for name in png_names for suffix in FORMAT_METADATA]


def check_figures_replaceable(directory: Path, *png_names: str) -> None:
    """Raise InputError if a PDF or SVG file beside one of `png_names` in `directory` is not from `save_figure`."""
    for path in (directory / name for name in list_figure_files(*png_names) if name not in png_names):
        if path.is_file() and CREATOR.encode() not in path.read_bytes():
            raise InputError(f"{path} was not written by faceverify, and would be overwritten; move or rename it")


def save_figure(draw_figure: Callable[[], Figure], png_path: Path) -> None:
    """Call `draw_figure` under STYLE, and write its result atomically to `png_path`, and as PDF and SVG beside it."""
    names = list_figure_files(png_path.name)
    with matplotlib.rc_context(STYLE), atomic_files(png_path.parent, names) as staging_directory:
        figure = draw_figure()
        for name, metadata in zip(names, FORMAT_METADATA.values(), strict=True):
            figure.savefig(staging_directory / name, dpi=DPI, metadata=metadata)
            figure.set_layout_engine("none")  # the other formats reuse the layout


def create_panels(panel_count: int, share_x: bool = False) -> tuple[Figure, list[Axes]]:
    """Return a figure of FIGURE_WIDTH, and its `panel_count` axes in rows of up to three, optionally with `share_x`."""
    column_count = 2 if panel_count == 4 else min(panel_count, 3)
    row_count = -(-panel_count // column_count)
    figure = Figure(figsize=(FIGURE_WIDTH, row_count * {1: 3.6, 2: 2.6, 3: 2.2}[column_count]))
    for index in range(panel_count):
        figure.add_subplot(row_count, column_count, index + 1, sharex=figure.axes[0] if share_x and index else None)
    return figure, figure.axes


def add_legend(figure: Figure, handles: Mapping[str, Artist]) -> None:
    """Add a legend of `handles`, by their literal labels, below the panels of `figure`, which grows by its height."""
    labels = [textwrap.fill(label, LEGEND_LINE_LENGTH * 3 // 4) for label in handles]
    max_column_count = max(1, LEGEND_LINE_LENGTH // (max(map(len, labels)) + LEGEND_HANDLE_LENGTH))
    row_count = -(-len(handles) // max_column_count)
    line_count = row_count + sum(label.count("\n") for label in labels)
    figure.set_figheight(figure.get_figheight() + LEGEND_ROW_HEIGHT * line_count)
    column_count = -(-len(handles) // row_count)
    figure.legend(handles.values(), map(escape_math, labels), loc="outside lower center", ncols=column_count)


def get_legend_handles(panels: Iterable[Axes]) -> dict[str, Artist]:
    """Return the labelled artists of `panels`, by label."""
    return {label: handle for axes in panels for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}


def escape_math(text: str) -> str:
    """Return `text` so that Matplotlib draws it literally."""
    return text.replace("$", r"\$")


def get_color(index: int) -> str:
    return COLORS[index % len(COLORS)]


def get_line_style(index: int) -> dict[str, Any]:
    """Return the colour and the dashes of the curve `index`. Neighbours differ in both, for greyscale printing."""
    return {"color": get_color(index), "linestyle": LINE_STYLES[index % len(LINE_STYLES)]}


def compute_min_far(results: Iterable[Scores]) -> float:
    """Return the lowest positive false-accept rate that one of `results` can measure, or 0.1 if that is lower."""
    return min(0.1, 1 / max(int(np.sum(~scores.same)) for scores in results))


def plot_roc_curves(axes: Axes, curves: Iterable[RocCurve], title: str, min_far: float | None = None) -> None:
    """Plot ROC curves and the chance line, with the axes in percent.

    Parameters
    ----------
    axes : matplotlib.axes.Axes
    curves : iterable of (far, tar, style)
        The false-accept and true-accept rates as fractions, and keyword arguments of `Axes.plot`.
    title : str
    min_far : float, optional
        The lower limit of a logarithmic false-accept axis. By default the axis is linear.
    """
    for far, tar, style in curves:
        axes.plot(far, tar, **style)
    chance_rates = np.geomspace((min_far or 0.1) / 100, 1, 200)
    axes.plot(chance_rates, chance_rates, color="0.5", linestyle=":", linewidth=0.8, label="Chance")
    axes.set(title=escape_math(title), xlabel="False-accept rate (%)", ylabel="True-accept rate (%)", ylim=(0, 1.01))
    axes.set(xscale="log" if min_far else "linear", xlim=(min_far or -0.01, 1))
    if min_far:
        axes.xaxis.set_major_locator(LogLocator(numticks=8))
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter(FuncFormatter(lambda rate, _: f"{100 * rate:g}"))
        axis.set_minor_formatter(NullFormatter())


def draw_roc(results: Sequence[Scores]) -> Figure:
    """Return a figure with the pooled and per-fold ROC curves of `results`, on a linear and a logarithmic axis."""
    fold_curves: list[RocCurve] = []
    pooled_curves: list[RocCurve] = []
    for index, scores in enumerate(results):
        for mask in scores.fold_masks:
            roc = Roc.from_scores(scores.score[mask], scores.same[mask])
            fold_curves.append((roc.far, roc.tar, {"color": f"C{index}", "alpha": 0.2, "linewidth": 0.5}))
        means = {name: values.mean() for name, values in scores.compute_fold_metrics().items()}
        label = f"{BENCHMARK_TITLES.get(scores.name, scores.name)}: EER {means['eer']:.2%}, AUC {means['auc']:.2%}"
        roc = Roc.from_scores(scores.score, scores.same)
        pooled_curves.append((roc.far, roc.tar, get_line_style(index) | {"label": label}))
    figure, (linear_axes, log_axes) = create_panels(2)
    plot_roc_curves(linear_axes, fold_curves + pooled_curves, "All pairs (thin lines: single folds)")
    plot_roc_curves(log_axes, pooled_curves, "Low false-accept rates", compute_min_far(results))
    add_legend(figure, get_legend_handles([linear_axes]))
    return figure
