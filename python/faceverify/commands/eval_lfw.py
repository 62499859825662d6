"""Score a net or its features on the folds of Labeled Faces in the Wild."""

import argparse
from pathlib import Path

from faceverify.commands.common.scoring_options import add_scoring_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, required=True, metavar="DIR", help="directory with pairs.txt and lfw/")
    add_scoring_arguments(parser, default_crops=10)


def run(args: argparse.Namespace) -> None:
    from faceverify.commands.common.evaluation import run_benchmark
    from faceverify.datasets.pair_sets.lfw import read_lfw

    run_benchmark([read_lfw(args.data)], args)
