"""The training curves of several runs, as CSV and as a figure."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator

from caffe.formats.log_parser import LEARNING_RATE, TEST, TOTAL_LOSS, TRAIN
from faceverify.backends.training_log import TrainingLog
from faceverify.errors import InputError
from faceverify.report import plots
from faceverify.report.text_tables import format_csv

logger = logging.getLogger(__name__)

TOTAL_LOSS_PANEL = f"total {TOTAL_LOSS}"
PANEL_TITLES = {"loss": "Loss", "accuracy": "Accuracy", TOTAL_LOSS_PANEL: "Total loss", LEARNING_RATE: "Learning rate"}
MAX_OUTPUT_COUNT = 12
SMOOTHED_POINT_COUNT = 50  # a training curve with over twice as many values is drawn as this many means
MAX_MARKER_COUNT = 30
MIN_LOG_RATIO = 20  # of the largest to the smallest learning rate or loss, for a logarithmic axis
TEST_MARKERS = "os^Dv"
TIME_UNITS = {"h": 3600, "min": 60, "s": 1}


def format_curves_csv(runs: Mapping[str, TrainingLog]) -> str:
    """Return a CSV table with a row per run and logged iteration, and a column per tag. `runs` is keyed by label."""
    tags = list(dict.fromkeys(tag for log in runs.values() for tag in log.curves))
    tags.sort(key=lambda tag: ("/" in tag, not tag.startswith(TRAIN), tag.partition("/")[0]))
    rows = (
        [label, iteration, log.seconds.get(iteration), *(log.curves.get(tag, {}).get(iteration) for tag in tags)]
        for label, log in runs.items()
        for iteration in sorted(set().union(*log.curves.values()))
    )
    return format_csv([["run", "iteration", "seconds", *tags]]) + format_csv(rows)


def draw_training_curves(runs: Mapping[str, TrainingLog], names: Sequence[str] = (), by_time: bool = False) -> Figure:
    """Draw one panel per output, with its training and test curves. Several runs get separate panels for the two.

    Parameters
    ----------
    runs : mapping of str to TrainingLog
        By label.
    names : sequence of str
        The outputs to draw, "total loss" or "lr". The default is the scalar outputs and the learning rate.
    by_time : bool
        Whether the horizontal axis is the training time instead of the iteration.

    Returns
    -------
    Figure

    Raises
    ------
    InputError
        If one of `names` is in no log, or `by_time` is set for a log without timestamps.
    """
    logs = list(runs.values())
    panels = _assign_tags_to_panels(logs, _select_outputs(logs, names))
    time_unit = _choose_time_unit(runs) if by_time else None
    figure, all_axes = plots.create_panels(len(panels), share_x=True)
    net_styles: dict[str, dict[str, Any]] = {}
    for axes, (title, tags) in zip(all_axes, panels.items(), strict=True):
        for (run_index, log), tag in itertools.product(enumerate(logs), tags):
            if curve := log.curves.get(tag):
                points = np.array(list(curve.items()))
                if time_unit:
                    points[:, 0] = (
                        np.interp(points[:, 0], *np.array(list(log.seconds.items())).T) / TIME_UNITS[time_unit]
                    )
                net, _ = _split_tag(tag)
                style = net_styles.setdefault(net, _get_net_style(net, is_only_run=len(logs) == 1))
                is_noisy = net == TRAIN and tag != LEARNING_RATE
                _plot_curve(axes, points, {"color": plots.get_color(run_index)} | style, is_noisy)
        axes.set_ylabel(plots.escape_math(title))
        _scale_value_axis(axes, _split_tag(tags[0])[1], logs)
    for axes in all_axes:
        if time_unit:
            axes.set_xlabel(f"Training time ({time_unit})")
        else:
            format_iteration_axis(axes)
    plots.add_legend(figure, _create_legend_handles(list(runs), net_styles))
    return figure


def format_iteration_axis(axes: Axes) -> None:
    """Give the horizontal axis of `axes` few enough ticks for six-digit iterations, with thousands as in 20k."""
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10], integer=True))
    is_long = axes.get_xlim()[1] >= 5000
    axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{x / 1000:g}k" if is_long and x else f"{x:g}"))
    axes.set_xlabel("Iteration")


def average_points(points: np.ndarray) -> np.ndarray:
    """Return at most SMOOTHED_POINT_COUNT means of consecutive `points`, an array of shape (count, 2)."""
    return np.reshape(
        [part.mean(axis=0) for part in np.array_split(points, SMOOTHED_POINT_COUNT) if len(part)], (-1, 2)
    )


def _split_tag(tag: str) -> tuple[str, str]:
    """Return the net's prefix and the panel's name for `tag`."""
    net, _, name = tag.partition("/")
    return (net, name) if name else (TRAIN, TOTAL_LOSS_PANEL if tag == TOTAL_LOSS else tag)


def _select_outputs(logs: Sequence[TrainingLog], requested_names: Sequence[str]) -> list[str]:
    available = dict.fromkeys(_split_tag(tag)[1] for log in logs for tag in log.curves)
    scalar_names = [name for name in available if not name.endswith("]") and f"{name}[1]" not in available]
    if unknown_names := [name for name in requested_names if name not in available]:
        raise InputError(f"the logs have no output {unknown_names[0]!r}; their scalar outputs are {scalar_names[:50]}")
    if requested_names:
        return list(dict.fromkeys(requested_names))
    if all(len(log.loss_tags) == 1 for log in logs):  # the total would repeat that loss
        scalar_names = [name for name in scalar_names if name != TOTAL_LOSS_PANEL]
    loss_names = {_split_tag(tag)[1] for log in logs for tag in log.loss_tags}
    scalar_names.sort(key=lambda name: (name != TOTAL_LOSS_PANEL, name not in loss_names, name == LEARNING_RATE))
    if omitted_names := scalar_names[MAX_OUTPUT_COUNT:]:
        logger.warning(f"The figure omits {len(omitted_names)} outputs, such as {omitted_names[0]}; see --outputs")
    return scalar_names[:MAX_OUTPUT_COUNT] or list(available)[:MAX_OUTPUT_COUNT]


def _assign_tags_to_panels(logs: Sequence[TrainingLog], names: Sequence[str]) -> dict[str, list[str]]:
    """Return the tags of each panel for the outputs `names`, by title. Several `logs` get separate test panels."""
    tags = dict.fromkeys(tag for log in logs for tag in log.curves)
    panels: dict[str, list[str]] = {}
    for name in names:
        for tag in sorted((tag for tag in tags if _split_tag(tag)[1] == name), key=lambda tag: tag.startswith(TEST)):
            title = PANEL_TITLES.get(name, name)
            if len(logs) > 1 and name != LEARNING_RATE:
                title = f"{'Test' if tag.startswith(TEST) else 'Training'} {name}"
            panels.setdefault(title, []).append(tag)
    return panels


def _create_legend_handles(labels: Sequence[str], net_styles: Mapping[str, dict[str, Any]]) -> dict[str, Artist]:
    """Return a line for each of the run `labels` if there are several, and for each net that shares a panel."""
    has_several_tests = len(net_styles.keys() - {TRAIN}) > 1
    handles: dict[str, Artist] = {}
    if len(labels) > 1:
        handles = {label: Line2D([], [], color=plots.get_color(index)) for index, label in enumerate(labels)}
    for net in sorted(net_styles, key=lambda net: (net != TRAIN, net)):
        test_title = f"Test net {net.removeprefix(TEST) or 0}" if has_several_tests else "Test"
        if len(labels) == 1 or (has_several_tests and net != TRAIN):
            style: dict[str, Any] = {"color": "0.3"} | net_styles[net]
            handles["Training" if net == TRAIN else test_title] = Line2D([], [], **style)
    return handles


def _choose_time_unit(runs: Mapping[str, TrainingLog]) -> str:
    """Return the key of TIME_UNITS that suits the longest of `runs`."""
    if labels := [label for label, log in runs.items() if not log.seconds]:
        raise InputError(f"the log of {labels[0]} has no timestamps, so it cannot be drawn against time")
    duration = max(max(log.seconds.values()) for log in runs.values())
    return next((unit for unit, seconds in TIME_UNITS.items() if duration >= 2 * seconds), "s")


def _get_net_style(net: str, is_only_run: bool) -> dict[str, Any]:
    """Return the line style of the net with the tag prefix `net`. Colours distinguish nets only if `is_only_run`."""
    if net == TRAIN:
        return {"color": plots.get_color(0)} if is_only_run else {}
    index = int(net.removeprefix(TEST) or 0)
    style: dict[str, Any] = {"linestyle": "--", "marker": TEST_MARKERS[index % len(TEST_MARKERS)]}
    return style | {"color": plots.get_color(index + 1)} if is_only_run else style


def _plot_curve(axes: Axes, points: np.ndarray, style: dict[str, Any], is_noisy: bool) -> None:
    if is_noisy and len(points) > 2 * SMOOTHED_POINT_COUNT:
        axes.plot(*points.T, color=style["color"], alpha=0.2, linewidth=0.5, zorder=1)
        points = average_points(points)
    if len(points) == 1:
        style = {"marker": "."} | style
    axes.plot(*points.T, markevery=-(-len(points) // MAX_MARKER_COUNT), **style)


def _scale_value_axis(axes: Axes, name: str, logs: Sequence[TrainingLog]) -> None:
    """Make the vertical axis of the output `name` logarithmic, for a rate or a loss of `logs` with a wide range."""
    is_loss = name == TOTAL_LOSS_PANEL or any(f"{TRAIN}/{name}" in log.loss_tags for log in logs)
    low, high = axes.dataLim.intervaly
    if (is_loss or name == LEARNING_RATE) and low > 0 and high >= MIN_LOG_RATIO * low:
        axes.set_yscale("log")
    elif name == LEARNING_RATE and high > 0:
        axes.set_ylim(0, 1.1 * high)
