"""Turn training logs into a CSV table and a figure of their curves.

The logs are from this project's Caffe or from BVLC's, and need not be finished. A log that resumed from another's
snapshot continues that run.
"""

import argparse
from functools import partial
from pathlib import Path

from faceverify.commands.common.run_labels import add_labels_argument, get_labels, number_duplicates

CSV_FILE, FIGURE_FILE = "training.csv", "training.png"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("logs", type=Path, nargs="+", metavar="LOG", help="the stderr of `caffe train`, or a file of its -log_dir")
    add_labels_argument(parser)
    add("--outputs", nargs="+", default=[], metavar="NAME", help="outputs to draw, lr or 'total loss' (default: all)")
    add("--x-axis", choices=("iteration", "time"), default="iteration", help="(default: %(default)s)")
    add("--out", type=Path, default="output/training", metavar="DIR", help="output directory (default: %(default)s)")


def run(args: argparse.Namespace) -> None:
    from faceverify.backends.training_log import read_training_runs
    from faceverify.report.plots import list_figure_files, save_figure
    from faceverify.report.training_curves import draw_training_curves, format_curves_csv
    from faceverify.storage.derived_outputs import stage_derived_outputs

    paths = list({path.resolve(): path for path in args.logs}.values())  # caffe.INFO links to another of the logs
    logs = read_training_runs(paths)
    labelled_paths = args.logs if args.labels else list(dict.fromkeys(path for path, _ in logs))
    labels = dict(zip(labelled_paths, get_labels(labelled_paths, args.labels), strict=True))
    run_labels = number_duplicates(labels[path] for path, _ in logs)
    runs = {label: log for label, (_, log) in zip(run_labels, logs, strict=True)}
    for label, log in runs.items():
        status = "finished" if log.is_finished else "not finished"
        print(f"{label}: iterations {log.first_iteration:,} to {log.iteration:,}, {status}")
    file_names = [CSV_FILE, *list_figure_files(FIGURE_FILE)]
    with stage_derived_outputs(args.out, file_names, paths) as directory:
        (directory / CSV_FILE).write_text(format_curves_csv(runs), encoding="utf-8", newline="")
        save_figure(partial(draw_training_curves, runs, args.outputs, args.x_axis == "time"), directory / FIGURE_FILE)
    print(f"Wrote {', '.join(file_names)} to {args.out}")
