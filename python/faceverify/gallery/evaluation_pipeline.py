"""The `eval_gallery` pipeline: embed a directory of people, measure identification rates, and write them."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from caffe.system.atomic_write import atomic_files
from caffe.system.output_guard import check_output
from caffe.system.parallel import map_in_threads
from faceverify.datasets.identities.training_identities import TrainingIdentities, describe_overlap
from faceverify.errors import InputError
from faceverify.gallery.evaluation import (
    IdentificationProtocol,
    check_gallery_size,
    evaluate_identification,
    list_enrollable_identities,
)
from faceverify.gallery.image_groups import embed_groups, list_identity_images
from faceverify.images import read_image
from faceverify.report import plots
from faceverify.report.text_tables import format_aligned_table
from faceverify.storage.provenance import collect_provenance, hash_source_path
from faceverify.verifier import Verifier
from faceverify.verifier.results import check_far, format_percent

RECORD_FILE, FIGURE_FILE = "identification.json", "cmc.png"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvaluationConfig:
    """The settings of `eval_gallery`. `gallery_sizes` of None means half of the identities that can be enrolled."""

    gallery_sizes: Sequence[int] | None
    template_sizes: Sequence[int]
    far: float
    split_count: int
    seed: int
    keep_training_identities: bool

    def create_protocols(self, image_counts: Sequence[int]) -> list[IdentificationProtocol]:
        """Return a protocol per gallery size and template size. Raises InputError if `image_counts` do not suffice."""
        sizes = self.gallery_sizes or [len(list_enrollable_identities(image_counts, max(self.template_sizes))) // 2]
        for size in sizes:
            check_gallery_size(image_counts, size, max(self.template_sizes))
        return [
            IdentificationProtocol(size, template_size, self.far, self.split_count)
            for size in sizes
            for template_size in self.template_sizes
        ]


def evaluate_directory(
    verifier: Verifier, image_directory: Path, output_directory: Path, config: EvaluationConfig
) -> dict[str, Any]:
    """Measure `verifier` on the identities in `image_directory`, and write RECORD_FILE and FIGURE_FILE.

    Returns the content of RECORD_FILE. Raises InputError if there are too few identities for `config`, and OutputError
    if `output_directory` has the results of another model or other images.
    """
    check_far(config.far)
    inputs = {"model_id": verifier.model.model_id, "source_hash": hash_source_path(image_directory)}
    output_names = [*plots.list_figure_files(FIGURE_FILE), RECORD_FILE]
    for name in output_names:
        check_output(output_directory / name, lambda _: _has_result_of_inputs(output_directory, inputs))
    paths_by_name = list_identity_images(image_directory)
    overlap_status = verifier.training_identities.status
    training_names = _find_training_identities(verifier.training_identities, paths_by_name)
    if config.keep_training_identities:
        logger.info(f"Training identities that are scored: {len(training_names):,}")
    else:
        logger.info(describe_overlap(overlap_status, len(training_names)))
        paths_by_name = {name: paths for name, paths in paths_by_name.items() if name not in training_names}
    config.create_protocols(list(map(len, paths_by_name.values())))  # fails before the slow embedding
    groups = list(embed_groups(verifier, paths_by_name))
    errors = [error for group in groups for error in group.errors]
    if errors:
        logger.warning(f"Images without a usable face: {len(errors):,}. The first: {errors[0]}")
    record: dict[str, Any] = collect_provenance("torch") | inputs
    record |= {
        "identities": len(groups),
        "images": sum(map(len, paths_by_name.values())),
        "unusable_images": len(errors),
        "training_overlap": {
            "status": overlap_status,
            "identities": len(training_names),
            "excluded": bool(training_names) and not config.keep_training_identities,
        },
        "seed": config.seed,
        "galleries": [
            evaluate_identification(verifier, groups, protocol, np.random.default_rng(config.seed))
            for protocol in config.create_protocols([len(group.faces) for group in groups])
        ],
    }
    with atomic_files(output_directory, output_names) as staging_directory:
        plots.save_figure(partial(_draw_cmc_curves, record["galleries"]), staging_directory / FIGURE_FILE)
        (staging_directory / RECORD_FILE).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
    return record


def format_rate_table(galleries: Sequence[dict[str, Any]]) -> str:
    """Return a text table with one row for each of the `galleries` of RECORD_FILE."""
    rows = [["People", "Images each", "Rank 1", "Enrolled found", "Strangers named"]]
    for entry in galleries:
        rates = entry["cmc"][0], entry["true_identification_rate"], entry["false_identification_rate"]
        cells = [
            f"{format_percent(rate['value'])} ({format_percent(rate['low'])} to {format_percent(rate['high'])})"
            for rate in rates
        ]
        rows.append([f"{entry['gallery_size']:,}", str(entry["template_size"]), *cells])
    target = format_percent(galleries[0]["far"])
    return f"{format_aligned_table(rows)}\nThe intervals are 95%. The stated rate of naming a stranger is {target}."


def _has_result_of_inputs(directory: Path, inputs: dict[str, str]) -> bool:
    try:
        return inputs.items() <= dict(json.loads((directory / RECORD_FILE).read_bytes())).items()
    except OSError, ValueError, TypeError:
        return False


def _find_training_identities(
    training_identities: TrainingIdentities, paths_by_name: dict[str, list[Path]]
) -> set[str]:
    """Return the names in `paths_by_name` that match `training_identities` by name or by one of their images."""
    if training_identities.status == "unknown":
        return set()

    def is_training_image(path: Path) -> bool:
        try:
            return training_identities.has_image(read_image(path))
        except InputError:  # counted when it is embedded
            return False

    is_match = map_in_threads(lambda paths: any(map(is_training_image, paths)), paths_by_name.values())
    image_matches = {name for name, has_image in zip(paths_by_name, is_match, strict=True) if has_image}
    return image_matches | training_identities.find_names(paths_by_name)


def _draw_cmc_curves(galleries: Sequence[dict[str, Any]]) -> Figure:
    figure, (axes,) = plots.create_panels(1)
    for index, entry in enumerate(galleries):
        ranks = np.arange(1, len(entry["cmc"]) + 1)
        values, lows, highs = ([rate[key] for rate in entry["cmc"]] for key in ("value", "low", "high"))
        label = f"{entry['gallery_size']:,} people, {entry['template_size']} image(s) each"
        axes.plot(ranks, values, marker="o", label=label, **plots.get_line_style(index))
        axes.fill_between(ranks, lows, highs, color=plots.get_color(index), alpha=0.15, linewidth=0)
    axes.set(title="Cumulative match characteristic, with 95% intervals", xlabel="Rank", ylabel="Identification rate")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    plots.add_legend(figure, plots.get_legend_handles([axes]))
    return figure
