"""Score a net or its features on a custom pair list, an InsightFace .bin file, or one subdirectory per identity.

Without --pairs, pairs are sampled from the subdirectories of --data, or else from the paths in the features file.
"""

import argparse
from functools import partial
from pathlib import Path

from faceverify.commands.common.extraction import list_extraction_flags
from faceverify.commands.common.scoring_options import add_scoring_arguments, check_scoring_arguments
from faceverify.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", type=Path, metavar="PATH", help="a directory of identities, the root of --pairs' paths, or a .bin")
    add("--pairs", type=Path, metavar="FILE", help="rows of 'image image label [fold]', where 1 means same; or a .bin")
    add("--seed", type=int, default=0, metavar="N", help="random seed for folds and pairs (default: %(default)s)")
    add("--scores", type=Path, metavar="RUN", help="regenerate the outputs from an eval command's scores.npz")
    add_scoring_arguments(parser, default_crops=10)


def run(args: argparse.Namespace) -> None:
    if args.seed < 0:
        raise InputError(f"--seed must be at least 0, not {args.seed}")
    if args.scores:
        _report_saved_scores(args)
    elif bin_paths := [path for path in (args.data, args.pairs) if path and path.suffix.lower() == ".bin"]:
        if args.data and args.pairs:
            raise InputError(f"{bin_paths[0]} contains both images and pairs; pass only one of --data and --pairs")
        args.data = bin_paths[0]
        _score_packed_pairs(args)
    else:
        _score_custom_pairs(args)


def _report_saved_scores(args: argparse.Namespace) -> None:
    from faceverify.commands.common.evaluation import report_results
    from faceverify.evaluation.scores import SCORES_FILE, load_scores
    from faceverify.evaluation.stored_features import check_output_provenance
    from faceverify.report import Photos
    from faceverify.report.evaluation_outputs import check_results_replaceable

    inputs = (args.features, args.data, args.pairs, args.seed, args.keep_training_identities)
    if any(inputs) or list_extraction_flags(args) or (args.alpha, args.pca, args.lmnn) != (None, None, None):
        raise InputError("--scores does not recompute the scores, so it accepts only --out and --no-report")
    results = load_scores(args.scores)
    check_results_replaceable(args.out, {scores.name: scores.first for scores in results})
    check_output_provenance(args.out, results[0].details.get("features", {}))
    names = sorted({name for scores in results for name in (*scores.first.tolist(), *scores.second.tolist())})
    images = Photos(names, crop_note="A scores file contains no images; use --features with --data to show them.")
    scores_path = args.scores / SCORES_FILE if args.scores.is_dir() else args.scores
    is_in_place = (args.out / SCORES_FILE).exists() and scores_path.samefile(args.out / SCORES_FILE)
    report_results(results, args.out, images if args.report else None, write_scores=not is_in_place)


def _score_packed_pairs(args: argparse.Namespace) -> None:
    from faceverify.commands.common.evaluation import run_benchmark
    from faceverify.datasets.pair_sets.insightface import read_packed_pairs

    check_scoring_arguments(args)
    packed_set = read_packed_pairs(args.data)
    run_benchmark([packed_set.pairs], args, packed_set.images)


def _score_custom_pairs(args: argparse.Namespace) -> None:
    import numpy as np

    from faceverify.commands.common.evaluation import run_benchmark
    from faceverify.datasets.pair_sets.pair_list import read_pair_list
    from faceverify.datasets.pair_sets.sampling import sample_pair_set
    from faceverify.storage.features import Features

    check_scoring_arguments(args)
    if args.data and not args.data.is_dir():
        raise InputError(f"--data {args.data} is neither a directory nor a .bin file")
    rng = np.random.default_rng(args.seed)
    features = Features.load(args.features, args.blob) if args.features else None
    if args.pairs:
        pairs = read_pair_list(args.pairs, features.paths if features else args.data, rng)
    else:  # sampling from --data reproduces the pairs of a --model run, whose features cover only the sampled images
        paths = _list_input_images(args.data, args.out) if args.data else []
        pairs = sample_pair_set(features.paths if features and not paths else paths, rng)
    sample_pairs = None if args.pairs else partial(sample_pair_set, rng=rng)
    run_benchmark([pairs], args, features=features, sample_pairs=sample_pairs)


def _list_input_images(image_directory: Path, output_directory: Path) -> list[str]:
    """List the images under `image_directory`, except an earlier run's ROC figure in `output_directory`."""
    from faceverify.images import list_images
    from faceverify.report.evaluation_outputs import FIGURE_FILE

    resolved_directory = image_directory.resolve()
    figure_path = output_directory.resolve() / FIGURE_FILE
    return [image for image in list_images(image_directory) if resolved_directory / image != figure_path]
