"""Writing of a CB-VGG results directory. Its tables and figures are computed from the stored measurements only."""

import json
import logging
import shutil
from dataclasses import asdict
from pathlib import Path

from caffe.system.atomic_write import atomic_files, atomic_path, write_text
from caffe.system.temporary_files import recover_directory
from faceverify.errors import InputError
from faceverify.experiments.benchmarks import Benchmark
from faceverify.experiments.cbvgg import figures
from faceverify.experiments.cbvgg.claims import evaluate_claims
from faceverify.experiments.cbvgg.results import DATA_NAMES, RUN_FILE, Results, Run, load_results, save_results
from faceverify.experiments.cbvgg.tables import TABLE_STEMS, build_tables, build_verdict_table, format_page
from faceverify.report.plots import check_figures_replaceable, list_figure_files
from faceverify.report.text_tables import list_table_files, write_tables
from faceverify.storage.output_directory import find_archive_path

logger = logging.getLogger(__name__)

PAGE_FILE, METRICS_FILE, VERDICTS_FILE = "README.md", "metrics.json", "verdicts.json"
REPORT_FILES = (
    METRICS_FILE,
    VERDICTS_FILE,
    *list_figure_files(*figures.FIGURE_FILES),
    *list_table_files(TABLE_STEMS),
    PAGE_FILE,
)


def check_results_directory(directory: Path) -> None:
    """Raise InputError if `directory` has files that `reproduce` did not write."""
    recover_directory(directory)
    if any(directory.glob("[!.]*")) and not (directory / RUN_FILE).is_file():
        raise InputError(f"{directory} is not empty and has no {RUN_FILE} of reproduce; choose another --results")
    check_figures_replaceable(directory, *figures.FIGURE_FILES)


def _has_other_run(directory: Path, run: Run) -> bool:
    """Return whether `directory` has results from other data or settings than those of `run`."""
    try:
        return set(json.loads((directory / RUN_FILE).read_bytes())["steps"]) != run.steps_by_path.keys()
    except FileNotFoundError:
        return False
    except ValueError, KeyError, TypeError:
        return True


def write_results(run: Run, directory: Path, benchmark: Benchmark, corrected_pairs_path: Path) -> None:
    """Write the measurements and the report of `run` atomically to `directory`, archiving those of a different run.

    Fig. 4 contains face images of `benchmark`, so it is written outside the directory, to `corrected_pairs_path`.
    """
    names = (*DATA_NAMES, *REPORT_FILES, RUN_FILE)
    with atomic_files(directory, names) as staging_directory:
        save_results(run, staging_directory)
        results = load_results(staging_directory)
        summary = _write_report_files(results, staging_directory)
        if _has_other_run(directory, run):
            archive_path = find_archive_path(directory)
            with atomic_path(archive_path) as temporary_path:
                temporary_path.mkdir()
                for path in filter(Path.exists, (directory / name for name in names)):
                    (shutil.copytree if path.is_dir() else shutil.copy2)(path, temporary_path / path.name)
            logger.info(f"Moved the results from other data or settings in {directory} to {archive_path}")
    logger.info(f"\n{summary}\n\nTables and figures: {directory / PAGE_FILE}")
    figures.write_corrected_pairs(results, benchmark, corrected_pairs_path)
    logger.info(f"Corrected pairs (Fig. 4; it shows faces, so do not publish it): {corrected_pairs_path}")


def rebuild_report(directory: Path) -> None:
    """Replace the tables and figures in `directory` by those of its stored measurements."""
    results = load_results(directory)
    check_figures_replaceable(directory, *figures.FIGURE_FILES)
    with atomic_files(directory, REPORT_FILES) as staging_directory:
        summary = _write_report_files(results, staging_directory)
    logger.info(f"\n{summary}\n\nTables and figures: {directory / PAGE_FILE}")


def _write_report_files(results: Results, directory: Path) -> str:
    """Write the REPORT_FILES of `results` to `directory`, and return the verdict table as Markdown."""
    verdicts = evaluate_claims(results)
    metrics = [
        {"net": net, "method": method, "benchmark": benchmark, "seed": seed}
        | {name: float(fold_values.mean()) for name, fold_values in scores.compute_fold_metrics().items()}
        for (net, method, benchmark), scores_by_seed in results.scores.items()
        for seed, scores in zip(results.run["seeds"], scores_by_seed, strict=True)
    ]
    for name, entries in ((METRICS_FILE, metrics), (VERDICTS_FILE, map(asdict, verdicts))):
        write_text(directory / name, "[\n" + ",\n".join(map(json.dumps, entries)) + "\n]\n")
    figures.write_figures(results, directory)
    write_text(directory / PAGE_FILE, format_page(results, verdicts))
    write_tables(build_tables(results, verdicts), directory)
    return build_verdict_table(verdicts).format_markdown()
