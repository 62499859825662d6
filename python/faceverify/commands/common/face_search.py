"""The option that controls the search for test identities by face, in the commands that take `--exclude`."""

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from faceverify.preparation.exclusion import FaceMatcher


def add_face_search_argument(parser: argparse.ArgumentParser) -> None:
    description = "do not search for the test identities with the compact model; other images of them may then remain"
    parser.add_argument("--no-face-search", action="store_true", help=description)


def create_face_matcher(args: argparse.Namespace, test_sets: Iterable[Path]) -> FaceMatcher | None:
    """Return a matcher that caches in `args.out`; None if `args` disables it or none of `test_sets` is a directory."""
    if args.no_face_search or not any(map(Path.is_dir, test_sets)):
        return None
    from faceverify.gallery.identity_search import IdentitySearch

    return IdentitySearch(args.out)
