"""The CB-VGG paper's Figs. 2 to 4, and the training curves."""

from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from matplotlib.figure import Figure

from faceverify.config import Preprocessing
from faceverify.evaluation.metrics import Roc
from faceverify.evaluation.scores import Scores
from faceverify.experiments.benchmarks import Benchmark
from faceverify.experiments.cbvgg.evaluation import METHOD_TITLES, PAPER_ALPHA
from faceverify.experiments.cbvgg.results import Results
from faceverify.experiments.config import get_net_title
from faceverify.experiments.verdicts import compute_difference, stack_fold_metrics
from faceverify.images import read_image
from faceverify.preprocessing.face_cropper import FaceCropper
from faceverify.report import plots
from faceverify.report.evaluation_summary import SHORT_BENCHMARK_TITLES
from faceverify.report.training_curves import average_points, format_iteration_axis

ROC_FILE, ALPHA_FILE, TRAINING_FILE = "roc.png", "alpha.png", "training.png"
FIGURE_FILES = (ROC_FILE, ALPHA_FILE, TRAINING_FILE)
LINE_STYLES = {"fc7": ":", "fusion": "--", "fusion-lmnn": "-", "fc7-lmnn": "-."}
BORDER_COLORS = {"fusion": "tab:green", "fusion-lmnn": "tab:red", "fc7-lmnn": "tab:red"}  # as in the paper's Fig. 4
EXAMPLES_PER_ERROR_TYPE = 3


def write_figures(results: Results, directory: Path) -> None:
    plots.save_figure(partial(_draw_roc_curves, results), directory / ROC_FILE)
    if results.alpha_sweep:
        plots.save_figure(partial(_draw_alpha_sweep, results), directory / ALPHA_FILE)
    if results.curves:
        plots.save_figure(partial(_draw_training_curves, results), directory / TRAINING_FILE)


def _get_net_color(results: Results, net: str) -> str:
    """Return the colour of `net`, which is the same in all figures of `results`."""
    return plots.get_color(list(results.run["nets"]).index(net))


def _draw_roc_curves(results: Results) -> Figure:
    """Return a figure with the ROC curves of `results` per benchmark, each averaged over folds and seeds."""
    far = np.linspace(0, 1, 501)
    figure, panels = plots.create_panels(len(results.benchmarks))
    for axes, benchmark in zip(panels, results.benchmarks, strict=True):
        curves = []
        for net, method in results.compared_methods:
            rocs = [
                Roc.from_scores(scores.score[mask], scores.same[mask])
                for scores in results.scores[net, method, benchmark]
                for mask in scores.fold_masks
            ]
            style = {"color": _get_net_color(results, net), "linestyle": LINE_STYLES[method], "linewidth": 0.9}
            style["label"] = f"{get_net_title(net)}, {METHOD_TITLES[method]}"
            curves.append((far, np.mean([np.interp(far, roc.far, roc.tar) for roc in rocs], axis=0), style))
        plots.plot_roc_curves(axes, curves, SHORT_BENCHMARK_TITLES[benchmark])
    plots.add_legend(figure, plots.get_legend_handles(panels))
    return figure


def _draw_alpha_sweep(results: Results) -> Figure:
    sweep = results.alpha_sweep
    figure, panels = plots.create_panels(2)
    accuracy_axes, difference_axes = panels
    accuracies = [100 * stack_fold_metrics(scores, "accuracy").mean() for scores in sweep.values()]
    accuracy_axes.plot(list(sweep), accuracies, "o-")
    accuracy_axes.set(title=f"{SHORT_BENCHMARK_TITLES[results.benchmarks[0]]}, without LMNN", ylabel="Accuracy (%)")
    gains = [compute_difference(scores, sweep[PAPER_ALPHA], "accuracy", len(sweep) - 1) for scores in sweep.values()]
    means, upper_bounds = 100 * np.array([(gain.mean, gain.high) for gain in gains]).T
    difference_axes.errorbar(list(sweep), means, upper_bounds - means, fmt="o", capsize=3)
    difference_axes.axhline(0, color="0.4", linewidth=0.8)
    difference_axes.set(title="Simultaneous 95% intervals", ylabel=f"Difference from {PAPER_ALPHA} (points)")
    for axes in panels:
        axes.axvline(PAPER_ALPHA, color="C1", linestyle=":", label="The paper's alpha")
        axes.set_xlabel("Alpha: 0 is fc7 alone, 1 is fc6 alone")
    plots.add_legend(figure, plots.get_legend_handles(panels))
    return figure


def _draw_training_curves(results: Results) -> Figure:
    titles = {"train_loss": "Training loss", "val_loss": "Validation loss", "val_accuracy": "Validation accuracy (%)"}
    figure, panels = plots.create_panels(len(titles), share_x=True)
    for axes, (name, title) in zip(panels, titles.items(), strict=True):
        for net, curves_by_seed in results.curves.items():
            style: dict[str, Any] = {
                "color": _get_net_color(results, net),
                "marker": "" if name == "train_loss" else ".",
            }
            style["label"] = f"{get_net_title(net)} ({results.run['nets'][net]['data']['people']:,} classes)"
            for curves in curves_by_seed:
                points = np.reshape(curves[name], (-1, 2)) * [1, 100 if name == "val_accuracy" else 1]
                axes.plot(*average_points(points).T, **style)
        axes.set_ylabel(title)
        format_iteration_axis(axes)
    plots.add_legend(figure, plots.get_legend_handles(panels))
    return figure


def find_corrected_pairs(baselines: list[Scores], scores: Scores, is_genuine: bool) -> np.ndarray:
    """Return the indices of the pairs that `scores` classifies correctly and all `baselines` misclassify.

    `is_genuine` selects genuine or impostor pairs. They are sorted by descending distance from the threshold.
    """
    is_corrected = scores.is_correct & ~np.any([baseline.is_correct for baseline in baselines], axis=0)
    indices = np.flatnonzero(is_corrected & (scores.same == is_genuine))
    return indices[np.argsort(-np.abs(scores.score - scores.threshold)[indices], kind="stable")]


def write_corrected_pairs(results: Results, benchmark: Benchmark, path: Path) -> None:
    """Write Fig. 4 to `path`: the errors of fc7 in `results` that fusion or LMNN corrects.

    The figure contains face images of `benchmark`, so `path` must be outside the results directory.
    """
    plots.save_figure(partial(_draw_corrected_pairs, results, benchmark), path)


def _draw_corrected_pairs(results: Results, benchmark: Benchmark) -> Figure:
    pairs = benchmark.pair_sets[0]
    cropper = FaceCropper(Preprocessing())
    methods = [method for method in BORDER_COLORS if (results.main_net, method, pairs.name) in results.scores]
    method_scores = [results.scores[results.main_net, method, pairs.name][0] for method in ("fc7", *methods)]
    figure = Figure(figsize=(plots.FIGURE_WIDTH, 0.3 + 0.85 * len(methods)))
    figure.suptitle(f"{SHORT_BENCHMARK_TITLES[pairs.name]} pairs that fc7 misclassifies")
    subfigures = figure.subfigures(len(methods), 2, squeeze=False)
    for row, method in enumerate(methods):
        *baselines, scores = method_scores[: row + 2]
        for column, (is_genuine, error_type) in enumerate([(True, "False rejects"), (False, "False accepts")]):
            corrected_count = len(find_corrected_pairs(baselines[-1:], scores, is_genuine))
            new_count = len(find_corrected_pairs([scores], baselines[-1], is_genuine))
            panel = subfigures[row, column]
            title = f"{error_type}, {METHOD_TITLES[method]}: {corrected_count:,} corrected, {new_count:,} new"
            panel.suptitle(title, fontsize="small")
            examples = panel.subplots(1, EXAMPLES_PER_ERROR_TYPE, subplot_kw={"visible": False})
            for axes, index in zip(examples, find_corrected_pairs(baselines, scores, is_genuine), strict=False):
                paths = (benchmark.image_paths[pairs.root + names[index]] for names in (scores.first, scores.second))
                faces = np.hstack([cropper(read_image(image_path)).pixels for image_path in paths])
                axes.imshow(cv2.cvtColor(faces, cv2.COLOR_BGR2RGB))
                axes.set(xticks=[], yticks=[], visible=True)
                axes.spines[:].set(color=BORDER_COLORS[method], linewidth=1.5)
    return figure
