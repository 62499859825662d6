"""The steps that the eval commands share: feature extraction, scoring and output."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from caffe.system.atomic_write import create_writable_directory
from caffe.system.output_guard import check_output, protect_inputs
from faceverify.commands.common.extraction import create_extractor, get_weights_path
from faceverify.commands.common.scoring_options import check_scoring_arguments, parse_scoring_config
from faceverify.datasets.pair_sets.image_lookup import find_image_root, locate_image
from faceverify.datasets.pair_sets.pair_set import PairSet
from faceverify.errors import InputError
from faceverify.evaluation import stored_features
from faceverify.evaluation.config import ScoringConfig
from faceverify.evaluation.cross_validation import check_folds, plan_splits
from faceverify.evaluation.pipeline import score_pair_set
from faceverify.evaluation.scores import SCORES_FILE, Scores
from faceverify.evaluation.statistics import summarize_scores
from faceverify.evaluation.stored_features import FEATURES_FILE, is_replaceable_by_evaluation
from faceverify.evaluation.training_overlap import PairSampler, exclude_training_identities
from faceverify.images import read_image
from faceverify.report import REPORT_FILE, Photos
from faceverify.report.evaluation_content import ImageSource, collect_report_images, decode_packed_image
from faceverify.report.evaluation_outputs import FIGURE_FILE, METRICS_FILE, check_results_replaceable, write_results
from faceverify.report.evaluation_summary import format_summary_table
from faceverify.storage.features import Features, add_image_digests


def run_benchmark(
    pair_sets: Sequence[PairSet],
    args: argparse.Namespace,
    packed_images: dict[str, bytes] | None = None,
    features: Features | None = None,
    sample_pairs: PairSampler | None = None,
) -> None:
    """Score `pair_sets` with the features of `args.features`, or of a model on the images in `args.data`.

    `packed_images` is the content of `--data` if that is a .bin file. `features` is `--features` if the caller has
    loaded it. `sample_pairs` is the function that sampled the pair set, if any.
    """
    check_scoring_arguments(args)
    check_results_replaceable(args.out, {pairs.name: pairs.images for pairs in pair_sets})
    if args.features:
        features = features or Features.load(args.features, args.blob)
        config = parse_scoring_config(args, features.readout)
        stored_features.check_output_features(args.out, args.features)
        if args.data and not packed_images:  # the names of packed images include their digests
            for pairs in pair_sets:
                stored_features.check_image_digests(features, args.features, pairs, args.data)
    else:
        features, config = _extract_features(pair_sets, args, packed_images)
    exclude = partial(exclude_training_identities, sample_pairs=sample_pairs, count_only=args.keep_training_identities)
    image_source = ImageSource(args.data, packed_images, args.cascade) if args.report else None
    evaluate_pair_sets(pair_sets, features, config, args.out, exclude, image_source, save_features=not args.features)


def _extract_features(
    pair_sets: Sequence[PairSet], args: argparse.Namespace, packed_images: dict[str, bytes] | None
) -> tuple[Features, ScoringConfig]:
    """Return the features of the images in `pair_sets`, and the scoring configuration for the model in `args`.

    The pair sets and the output directory are validated first. `packed_images` is the content of a .bin file, or None.
    """
    for pairs in pair_sets:
        plan_splits(pairs, supervised=bool(args.lmnn))
    _create_output_directory(args.out)
    paths = {} if packed_images else _locate_images(pair_sets, args.data)
    protect_inputs(paths.values())
    weights = get_weights_path(args)
    is_replaceable = partial(is_replaceable_by_evaluation, weights=weights, source=args.data, pair_sets=pair_sets)
    check_output(args.out / FEATURES_FILE, is_replaceable)
    extractor = create_extractor(args)
    config = parse_scoring_config(args, extractor.readout, extractor.pair_head_paths)
    if packed_images:
        features = extractor(args.data, list(packed_images), partial(decode_packed_image, args.data, packed_images))
    else:
        features = extractor(args.data, list(paths), lambda name: read_image(paths[name]))
        features = add_image_digests(features, paths.values())
    return features, config


def _locate_images(pair_sets: Sequence[PairSet], data_directory: Path) -> dict[str, Path]:
    names: set[str] = set()
    for pairs in pair_sets:
        root = find_image_root(data_directory, pairs)
        names.update(root + image for image in pairs.images)
    return {name: locate_image(data_directory, name) for name in sorted(names)}


def evaluate_pair_sets(
    pair_sets: Sequence[PairSet],
    features: Features,
    config: ScoringConfig,
    output_directory: Path,
    select_pairs: Callable[[PairSet, Features], tuple[PairSet, dict[str, Any]]] = exclude_training_identities,
    image_source: ImageSource | None = None,
    save_features: bool = False,
) -> dict[str, Any]:
    """Score `pair_sets`, write the results to `output_directory`, and return the content of metrics.json.

    `select_pairs` returns the pairs to score and their `training_overlap` entry. The HTML report is written only with
    `image_source`, and `features` only with `save_features`. Raises InputError for invalid input.
    """
    check_results_replaceable(output_directory, {pairs.name: pairs.images for pairs in pair_sets})
    for pairs in pair_sets:
        check_folds(pairs)
    selections = [select_pairs(pairs, features) for pairs in pair_sets]
    _create_output_directory(output_directory)
    # Without earlier results to invalidate, the features are saved first, so that they survive a scoring error.
    if save_features and not (output_directory / METRICS_FILE).exists():
        features.save(output_directory / FEATURES_FILE)
        print(f"Features: {output_directory / FEATURES_FILE}", flush=True)
        save_features = False
    results = []
    for pairs, overlap in selections:
        scores = score_pair_set(pairs, features, config)
        results.append(replace(scores, details=scores.details | {"training_overlap": overlap}))
    scored_sets = [pairs for pairs, _ in selections]
    images = collect_report_images(scored_sets, features, config.alpha, image_source) if image_source else None
    return report_results(results, output_directory, images, features if save_features else None)


def report_results(
    results: Sequence[Scores],
    output_directory: Path,
    images: Photos | None,
    features: Features | None = None,
    write_scores: bool = True,
) -> dict[str, Any]:
    """Print a summary of `results`, write them to `output_directory`, and return the content of metrics.json.

    The HTML report is written if `images` is set, the features file if `features` is set, and scores.npz if
    `write_scores` is true.
    """
    metrics = {scores.name: summarize_scores(scores) for scores in results}
    print(format_summary_table(metrics))
    archive_directory = write_results(output_directory, results, metrics, images, features, write_scores=write_scores)
    if archive_directory:
        print(f"The earlier results were from different features, and were archived in {archive_directory}")
    if features:
        print(f"Features: {output_directory / FEATURES_FILE}")
    if images:
        note = "contains face images" if images.crop else f"no faces. {images.crop_note}"
        print(f"Report:  {output_directory / REPORT_FILE} ({note})")
    for label, name in ("Metrics:", METRICS_FILE), ("Scores:", SCORES_FILE), ("Figure:", FIGURE_FILE):
        print(f"{label:8} {output_directory / name}")
    return metrics


def _create_output_directory(path: Path) -> None:
    try:
        create_writable_directory(path)
    except OSError as error:
        raise InputError(f"{path} is not a writable directory: {error.strerror}") from None
