"""Score a net or its features on CFP's frontal-frontal and frontal-profile folds."""

import argparse
from pathlib import Path

from faceverify.commands.common.scoring_options import add_scoring_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, required=True, metavar="DIR", help="directory with Protocol/ and Data/")
    add_scoring_arguments(parser, default_crops=1)


def run(args: argparse.Namespace) -> None:
    from faceverify.commands.common.evaluation import run_benchmark
    from faceverify.datasets.pair_sets.cfp import read_cfp

    run_benchmark(read_cfp(args.data), args)
