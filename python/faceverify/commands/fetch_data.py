"""Download and unpack a data set, print where to obtain it, or check an existing copy.

A download is verified by its checksum, and resumes when the command is repeated.
"""

import argparse
from pathlib import Path

from faceverify.datasets.registry import DATASETS
from faceverify.errors import InputError

OUTPUT_ARGUMENTS = ("out", "folder")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", type=str.lower, choices=DATASETS, metavar="NAME", help="one of %(choices)s")
    output_group = parser.add_mutually_exclusive_group()
    output_group.add_argument("--out", type=Path, default="data", metavar="DIR", help="parent of NAME/ (default: data)")
    output_group.add_argument("--folder", type=Path, metavar="DIR", help="data set directory, instead of OUT/NAME")
    action_group = parser.add_mutually_exclusive_group()
    input_help = "manually downloaded files, or a directory that contains them"
    action_group.add_argument(
        "--from", dest="input_paths", type=Path, nargs="+", action="extend", default=[], metavar="FILE", help=input_help
    )
    action_group.add_argument("--check", action="store_true", help="only verify the directory's layout and counts")


def run(args: argparse.Namespace) -> None:
    from faceverify.datasets.download.layout_check import check_layout
    from faceverify.datasets.download.pipeline import fetch_dataset

    spec = DATASETS[args.name]
    directory = (args.folder or args.out / args.name).absolute()
    print(f"{spec.title}\nCredit: {spec.credit}\nTerms:  {spec.terms}\nSource: {spec.location}", flush=True)
    if args.check and not directory.is_dir():
        raise InputError(f"{directory}: no such directory; pass the location of the copy to --folder")
    summary = check_layout(spec, directory) if args.check else fetch_dataset(spec, directory, args.input_paths)
    print(f"{directory} contains {summary}.")
