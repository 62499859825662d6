"""Train a small CB-VGG and score it, showing each command.

The faces are synthetic unless --data is set. The test identities are excluded from training.
"""

import argparse
import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from faceverify.commands.common.options import add_seed_argument, build_range_parser
from faceverify.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", type=Path, metavar="DIR", help="images, in one subdirectory per identity; never modified")
    add("--out", type=Path, default="output/demo", metavar="DIR", help="gets a subdirectory (default: %(default)s)")
    iterations_help = "approximate number of training batches (default: %(default)s)"
    add("--iterations", type=build_range_parser(int, 10, 30_000), default=3000, metavar="N", help=iterations_help)
    add_seed_argument(parser, "random seed of the faces, the split and training")


def run(args: argparse.Namespace) -> None:
    import numpy as np

    from faceverify.commands.common.demo_steps import run_demo_steps
    from faceverify.datasets.demo.sampling import sample_demo_dataset
    from faceverify.datasets.demo.synthetic import generate_synthetic_dataset
    from faceverify.datasets.training_sets.formats import open_dataset

    data_directory = args.data and args.data.expanduser()  # make does not expand DATA=~/images
    if data_directory and args.out.resolve().is_relative_to(data_directory.resolve()):
        raise InputError(f"--out {args.out} is inside the read-only --data {data_directory}; choose another --out")
    source = open_dataset(data_directory) if data_directory else None
    rng = np.random.default_rng(args.seed)
    with _create_run_directory(args.out, "photos" if source else "synthetic") as run_directory:
        face_directory = run_directory / "faces"
        action = "Copy and split the images" if source else "Render synthetic faces"
        print(f"[1/5] {action} into {face_directory}", flush=True)
        if source:
            dataset = sample_demo_dataset(source, face_directory, rng)
        else:
            dataset = generate_synthetic_dataset(face_directory, rng)
        print(dataset.describe())
        run_demo_steps(dataset, run_directory, args.iterations, args.seed)


@contextmanager
def _create_run_directory(parent_directory: Path, prefix: str) -> Iterator[Path]:
    """Create and yield the directory `prefix`-N in `parent_directory`, where N is the lowest unused number.

    The directory is removed on exit if it is empty.
    """
    if parent_directory.exists() and not parent_directory.is_dir():
        raise InputError(f"{parent_directory} is a file; --out must be a directory")
    parent_directory.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        directory = parent_directory / f"{prefix}-{number}"
        with suppress(FileExistsError):
            directory.mkdir()
            break
    try:
        yield directory
    finally:
        with suppress(OSError):
            directory.rmdir()
