"""The labels of the runs in a table or a legend."""

import argparse
import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from faceverify.errors import InputError


def add_labels_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--labels", nargs="+", metavar="TEXT", help="one per path (default: where the paths differ)")


def get_labels(paths: Sequence[Path], labels: Sequence[str] | None) -> list[str]:
    """Return `labels`, or else `paths` without the leading and trailing components and the suffix that they share.

    Raises InputError unless `labels` is None or has one item per path.
    """
    if labels and len(labels) != len(paths):
        raise InputError(f"--labels has {len(labels)} values; expected {len(paths)}, one per path")
    if not labels:
        parts = [Path(os.path.abspath(path)).parts for path in paths]  # noqa: PTH100 (a link keeps its own name)
        for index, remainder in ((0, slice(1, None)), (-1, slice(-1))):
            while min(map(len, parts)) > 1 and len({path_parts[index] for path_parts in parts}) == 1:
                parts = [path_parts[remainder] for path_parts in parts]
        labels = [Path(*path_parts).as_posix() for path_parts in parts]
        if len({path.suffix for path in paths}) == 1 and paths[0].suffix[1:].isalpha() and paths[0].is_file():
            labels = [label.removesuffix(paths[0].suffix) for label in labels]
    return [os.fsencode(label).decode(errors="replace") for label in labels]  # a file name may not be UTF-8


def number_duplicates(labels: Iterable[str]) -> list[str]:
    """Return `labels`, with a suffix such as " (2)" on each that repeats an earlier one."""
    unique_labels: list[str] = []
    for label in labels:
        candidates = itertools.chain([label], (f"{label} ({number})" for number in itertools.count(2)))
        unique_labels.append(next(candidate for candidate in candidates if candidate not in unique_labels))
    return unique_labels
