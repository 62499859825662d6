"""Compare evaluations of the same pairs: one table with paired tests against the first, and one ROC figure."""

import argparse
import json
from functools import partial
from pathlib import Path

from faceverify.commands.common.run_labels import add_labels_argument, get_labels, number_duplicates

OUTPUT_STEM = "comparison"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", type=Path, nargs="+", metavar="RUN", help="an eval command's output directory, or its scores.npz")
    add_labels_argument(parser)
    add("--out", type=Path, metavar="DIR", help="write the table (CSV, LaTeX) and the ROC figure (PNG, PDF, SVG) here")
    add("--json", action="store_true", help="print JSON instead of a table")


def run(args: argparse.Namespace) -> None:
    from faceverify.evaluation.scores import load_scores
    from faceverify.report import comparison, plots
    from faceverify.report.evaluation_summary import format_comparison_table
    from faceverify.report.text_tables import list_table_files, write_tables
    from faceverify.storage.derived_outputs import stage_derived_outputs

    labels = get_labels(args.runs, args.labels)
    if not args.labels:  # equal --labels can name one model on several benchmarks
        labels = number_duplicates(labels)
    benchmarks = comparison.group_by_benchmark(list(zip(labels, map(load_scores, args.runs), strict=True)))
    entries = {name: comparison.compare_runs(group) for name, group in benchmarks.items()}
    table = comparison.build_comparison_table(entries)
    file_names = [*list_table_files([OUTPUT_STEM]), *plots.list_figure_files(f"{OUTPUT_STEM}.png")]
    if args.out:
        with stage_derived_outputs(args.out, file_names, args.runs) as directory:
            write_tables({OUTPUT_STEM: table}, directory)
            plots.save_figure(partial(comparison.draw_comparison_roc, benchmarks), directory / f"{OUTPUT_STEM}.png")
    is_pair = len(args.runs) == 2
    pair_tests = {name: runs[1]["comparison"] for name, runs in entries.items() if is_pair and len(runs) == 2}
    if args.json:
        names = pair_tests or entries
        print(json.dumps({name: pair_tests.get(name, {}) | {"runs": entries[name]} for name in names}, indent=2))
        return
    print(table.format_text())
    if pair_tests:
        print(f"\nA: {args.runs[0]}\nB: {args.runs[1]}\n\n{format_comparison_table(pair_tests)}")
    if args.out:
        print(f"\nWrote {', '.join(file_names)} to {args.out}")
