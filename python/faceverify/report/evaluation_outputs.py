"""Output files of the eval commands: metrics, scores, features, ROC figure and HTML report."""

import json
import shutil
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from caffe.system.atomic_write import atomic_files
from faceverify.errors import InputError
from faceverify.evaluation.scores import SCORES_FILE, Scores, load_scores, save_scores
from faceverify.evaluation.stored_features import FEATURES_FILE
from faceverify.report import REPORT_FILE, Photos, write_report
from faceverify.report.evaluation_content import build_evaluation_report
from faceverify.report.plots import check_figures_replaceable, draw_roc, list_figure_files, save_figure
from faceverify.storage.features import Features
from faceverify.storage.output_directory import find_archive_path

METRICS_FILE = "metrics.json"
FIGURE_FILE = "roc.png"
_FOREIGN_FILE = "is not an eval command's output, and would be overwritten; choose another --out"


def check_results_replaceable(directory: Path, images_by_benchmark: Mapping[str, Iterable[str]]) -> None:
    """Raise InputError if `directory` has output files that are not results of the benchmarks to be scored.

    `images_by_benchmark` maps each benchmark name to its image names. The images are compared too, because all custom
    pair sets have the same name.
    """
    if (path := directory / METRICS_FILE).is_file():
        try:
            stored_names = list(dict(json.loads(path.read_bytes())))
        except (ValueError, TypeError) as error:
            raise InputError(f"{path} {_FOREIGN_FILE} (expected a JSON object: {error})") from None
        if other_names := [name for name in stored_names if name not in images_by_benchmark]:
            raise InputError(f"{directory} contains the results of {', '.join(other_names)}; choose another --out")
    elif paths := [directory / name for name in (REPORT_FILE, FIGURE_FILE) if (directory / name).exists()]:
        raise InputError(f"{paths[0]} {_FOREIGN_FILE} (the directory has no {METRICS_FILE})")
    check_figures_replaceable(directory, FIGURE_FILE)
    for scores in load_scores(directory) if (directory / SCORES_FILE).is_file() else []:
        if {*scores.first, *scores.second}.isdisjoint(images_by_benchmark.get(scores.name, ())):
            raise InputError(f"{directory} contains the results of {scores.name} on other images; choose another --out")


def _has_results_of_other_weights(directory: Path, metrics_text: str) -> bool:
    """Return whether the results in `directory` differ from `metrics_text` and may be from different weights."""
    if not all((directory / name).is_file() for name in (SCORES_FILE, METRICS_FILE)):
        return False
    stored_text = (directory / METRICS_FILE).read_text(encoding="utf-8")
    digests = {
        benchmark.get("features", {}).get("weights_sha256")
        for text in (stored_text, metrics_text)
        for benchmark in json.loads(text).values()
    }
    return stored_text != metrics_text and (None in digests or len(digests) > 1)


def write_results(
    output_directory: Path,
    results: Sequence[Scores],
    metrics: dict[str, dict[str, Any]],
    images: Photos | None,
    features: Features | None,
    write_scores: bool,
) -> Path | None:
    """Write `results` and `metrics` atomically to `output_directory`, with the ROC figure.

    The HTML report is written if `images` is set, features.npz if `features` is set, and scores.npz if `write_scores`
    is true. Earlier results of different weights are archived. Return the archive directory, or None.
    """
    metrics_text = json.dumps(metrics, indent=2) + "\n"
    archive_path = find_archive_path(output_directory)
    needs_archive = write_scores and _has_results_of_other_weights(output_directory, metrics_text)
    archived_names = [SCORES_FILE, METRICS_FILE] if needs_archive else []
    names = [name for name, is_written in ((FEATURES_FILE, features), (SCORES_FILE, write_scores)) if is_written]
    names += [f"{archive_path.name}/{name}" for name in archived_names]
    names += [REPORT_FILE, *list_figure_files(FIGURE_FILE), METRICS_FILE]
    with atomic_files(output_directory, names) as staging_directory:
        for name in archived_names:
            (staging_directory / archive_path.name).mkdir(exist_ok=True)
            shutil.copyfile(output_directory / name, staging_directory / archive_path.name / name)
        if features:
            features.save(staging_directory / FEATURES_FILE)
        if write_scores:
            save_scores(staging_directory / SCORES_FILE, results)
        (staging_directory / METRICS_FILE).write_text(metrics_text, encoding="utf-8")
        save_figure(partial(draw_roc, results), staging_directory / FIGURE_FILE)
        if images:
            write_report(build_evaluation_report(results, metrics, images), staging_directory / REPORT_FILE)
    return archive_path if needs_archive else None
