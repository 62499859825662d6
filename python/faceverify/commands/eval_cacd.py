"""Score a net or its features on the cross-age pairs of CACD-VS."""

import argparse
from pathlib import Path

from faceverify.commands.common.scoring_options import add_scoring_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, metavar="DIR", help="directory with CACD_VS/; optional with --features")
    add_scoring_arguments(parser, default_crops=10)


def run(args: argparse.Namespace) -> None:
    from faceverify.commands.common.evaluation import run_benchmark
    from faceverify.datasets.pair_sets.cacd import build_cacd_pairs

    run_benchmark([build_cacd_pairs()], args)
