"""The comparison of any number of evaluations: their metrics and paired tests, one table and one ROC figure."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.figure import Figure

from faceverify.errors import InputError
from faceverify.evaluation.metrics import Roc
from faceverify.evaluation.scores import Scores
from faceverify.evaluation.statistics import compare_scores, summarize_scores
from faceverify.report import plots
from faceverify.report.evaluation_summary import METRIC_TITLES, SHORT_BENCHMARK_TITLES, TABLE_FARS
from faceverify.report.text_tables import Cell, Estimate, TextTable

SUMMARY_KEYS = (*(f"{name}{suffix}" for name in METRIC_TITLES for suffix in ("", "_std", "_ci95")), "tar_at_far")

type ScoresByLabel = dict[str, Scores]


def group_by_benchmark(runs: Sequence[tuple[str, Sequence[Scores]]]) -> dict[str, ScoresByLabel]:
    """Return the scores of `runs`, which are (label, scores) pairs, by benchmark and then by label.

    Raises InputError if a label occurs twice on one benchmark, or if there are several runs and no two share one.
    """
    benchmarks: dict[str, ScoresByLabel] = {}
    for label, results in runs:
        for scores in results:
            if label in benchmarks.setdefault(scores.name, {}):
                raise InputError(f"two runs on {scores.name} have the label {label!r}; expected distinct --labels")
            benchmarks[scores.name][label] = scores
    if len(runs) > 1 and all(len(group) == 1 for group in benchmarks.values()):
        contents = (f"{label} has {', '.join(scores.name for scores in results)}" for label, results in runs)
        raise InputError(f"no common benchmark: {' and '.join(contents)}")
    return benchmarks


def compare_runs(scores_by_label: ScoresByLabel) -> list[dict[str, Any]]:
    """Return the label and the metrics of each run on one benchmark.

    Every run but the first also has `comparison`: its `compare_scores` with the first, and `mcnemar_p_holm`.
    Raises InputError if the runs have different pairs.
    """
    (reference_label, reference), *_ = scores_by_label.items()
    entries: list[dict[str, Any]] = []
    for label, scores in scores_by_label.items():
        summary = summarize_scores(scores)
        entries.append({"label": label} | {key: summary[key] for key in SUMMARY_KEYS})
        if label != reference_label:
            try:
                entries[-1]["comparison"] = compare_scores(reference, scores)
            except InputError as error:
                raise InputError(f"{reference_label} and {label}, on {error}") from None
    comparisons = [entry["comparison"] for entry in entries[1:]]
    p_values = adjust_p_values([comparison["mcnemar_p"] for comparison in comparisons])
    for comparison, p_value in zip(comparisons, p_values, strict=True):
        comparison["mcnemar_p_holm"] = p_value
    return entries


def adjust_p_values(p_values: Sequence[float]) -> list[float]:
    """Return `p_values` after Holm's step-down correction for multiple comparisons."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.sort(p_values) * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1).tolist()


def build_comparison_table(entries_by_benchmark: dict[str, list[dict[str, Any]]]) -> TextTable:
    """Return a table with a row per benchmark and run, from the results of `compare_runs` by benchmark."""
    all_entries = [entry for entries in entries_by_benchmark.values() for entry in entries]
    fars = [far for far in TABLE_FARS if all(far in entry["tar_at_far"] for entry in all_entries)]
    header = ["Benchmark", "Run", *METRIC_TITLES.values(), *(f"TAR@{100 * float(far):g}%" for far in fars)]
    notes = ["In percent; ± is the standard deviation over folds. TAR is the true-accept rate at a false-accept rate."]
    if any("comparison" in entry for entry in all_entries):
        header += ["Accuracy gain", "p"]
        notes.append("Gains are over each benchmark's first run, with paired 95% intervals over folds.")
        notes.append("p is from McNemar's exact test, with Holm's correction for the runs of a benchmark.")
    rows = []
    for benchmark, entries in entries_by_benchmark.items():
        for entry in entries:
            cells: list[Cell] = [SHORT_BENCHMARK_TITLES.get(benchmark, benchmark), entry["label"]]
            cells += [Estimate.from_deviation(entry[name], entry[f"{name}_std"]) for name in METRIC_TITLES]
            cells += [Estimate(f"{tar:.2f}", {"": tar}) for tar in (100 * entry["tar_at_far"][far] for far in fars)]
            if comparison := entry.get("comparison"):
                accuracy, p_value = comparison["accuracy"], comparison["mcnemar_p_holm"]
                cells.append(Estimate.from_interval(accuracy["difference"], accuracy["difference_ci95"], "+z.2f"))
                cells.append(Estimate("<0.001" if p_value < 0.001 else f"{p_value:.3f}", {"": p_value}))
            rows.append(cells + [""] * (len(header) - len(cells)))
    return TextTable(header, rows, notes, is_grouped=True)


def draw_comparison_roc(benchmarks: dict[str, ScoresByLabel]) -> Figure:
    """Return a figure with a panel for each of `benchmarks`: every run's ROC, on a logarithmic false-accept axis."""
    labels = dict.fromkeys(label for group in benchmarks.values() for label in group)
    styles = {label: plots.get_line_style(index) for index, label in enumerate(labels)}
    figure, panels = plots.create_panels(len(benchmarks))
    handles: dict[str, Artist] = {}
    for axes, (name, group) in zip(panels, benchmarks.items(), strict=True):
        rocs = {label: Roc.from_scores(scores.score, scores.same) for label, scores in group.items()}
        curves = [(roc.far, roc.tar, styles[label]) for label, roc in rocs.items()]
        title = plots.BENCHMARK_TITLES.get(name, name)
        plots.plot_roc_curves(axes, curves, title, plots.compute_min_far(group.values()))
        handles |= zip(group, axes.lines, strict=False)
    plots.add_legend(figure, handles | plots.get_legend_handles(panels))
    return figure
