"""The options that the eval commands share. This module imports no numerical library."""

import argparse
from pathlib import Path

from faceverify.commands.common.extraction import add_extraction_arguments, check_model_arguments, list_extraction_flags
from faceverify.config import ReadoutConfig
from faceverify.errors import InputError
from faceverify.evaluation.config import ScoringConfig


def add_scoring_arguments(parser: argparse.ArgumentParser, default_crops: int) -> None:
    """Add the input, output and scoring options to `parser`.

    `default_crops` is the crop count for a model that specifies none.
    """
    add = parser.add_argument
    add("--features", type=Path, metavar="FILE", help="an output of extract_features, instead of a model")
    add("--out", type=Path, required=True, metavar="DIR", help="output directory for the report, metrics and scores")
    add("--no-report", dest="report", action="store_false", help="omit report.html, which contains face images")
    format_default = "(default: the model's own; {} for VGG and CB-VGG)".format
    add("--alpha", type=float, metavar="A", help=f"weight of fc6; fc7 has 1 - A {format_default(ScoringConfig.alpha)}")
    add("--pca", type=int, metavar="N", help=f"PCA dimensions; 0 disables PCA {format_default(ScoringConfig.pca)}")
    add("--lmnn", action=argparse.BooleanOptionalAction, help=f"metric learning {format_default('on')}")
    add("--keep-training-identities", action="store_true", help="score training identities too; overstates accuracy")
    add_extraction_arguments(parser, default_crops)


def check_scoring_arguments(args: argparse.Namespace) -> None:
    """Raise InputError unless `args` name one source of features and have valid values. No file is read."""
    if args.alpha is not None and not 0 <= args.alpha <= 1:
        raise InputError(f"--alpha must be between 0 and 1, not {args.alpha}")
    if args.pca is not None and args.pca < 0:
        raise InputError(f"--pca must be a number of dimensions, or 0 for no PCA, not {args.pca}")
    if args.features:
        if flags := [flag for flag in list_extraction_flags(args) if flag != "--blob"]:
            raise InputError(f"--features are already extracted, so {', '.join(flags)} cannot apply")
        return
    check_model_arguments(args, alternative="--features, or ")
    if not args.data:
        raise InputError(f"{'--verifier' if args.verifier else '--model'} needs --data, the image directory")


def parse_scoring_config(
    args: argparse.Namespace, readout: ReadoutConfig, pair_head_paths: tuple[Path, Path] | None = None
) -> ScoringConfig:
    """Return the scoring configuration of `readout`, overridden by --alpha, --pca and --lmnn in `args`.

    `pair_head_paths` is the deploy prototxt and caffemodel of a net with a pair-scoring head, or None. Raises
    InputError for an option that does not apply to the model.
    """
    if pair_head_paths:
        if args.alpha or args.pca or args.lmnn:
            raise InputError(f"{pair_head_paths[0]} scores pairs itself, so --alpha, --pca and --lmnn cannot apply")
        return ScoringConfig(alpha=0, pca=0, lmnn=False, head=pair_head_paths)
    if args.alpha and len(readout.blobs) == 1:
        raise InputError(f"--alpha weighs two blobs, but the embedding has only one: {readout.blobs[0]}")
    return ScoringConfig(
        alpha=readout.alpha if args.alpha is None else args.alpha,
        pca=readout.pca if args.pca is None else args.pca,
        lmnn=readout.lmnn if args.lmnn is None else args.lmnn,
        optional_steps=frozenset(step for step in ("pca", "lmnn") if getattr(args, step) is None),
    )
