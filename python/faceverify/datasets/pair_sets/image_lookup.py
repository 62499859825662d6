"""Lookup of a pair set's image files."""

import os
import unicodedata
from pathlib import Path

from faceverify.datasets.pair_sets.pair_set import PairSet
from faceverify.errors import InputError
from faceverify.storage.image_names import list_alternative_names


def locate_image(directory: Path, image: str) -> Path:
    """Return the path of `image` under `directory` or, if that is absent, of the same name with another image suffix.

    Alignment tools write a benchmark's images as PNG, while its protocol names JPEG files.
    """
    path = locate_exact_image(directory, image)
    if os.path.lexists(path) or not os.path.isdir(path.parent):  # noqa: PTH112 (see has_exact_image)
        return path
    alternatives = (locate_exact_image(directory, name) for name in list_alternative_names(image))
    return next(filter(os.path.isfile, alternatives), path)


def locate_exact_image(directory: Path, image: str) -> Path:
    """Return the path of the NFC name `image` under `directory`, where macOS may have stored any component as NFD."""
    if image.isascii():
        return directory / image
    path = directory
    for part in Path(image).parts:
        candidates = [path / part, path / unicodedata.normalize("NFD", part)]
        path = next(filter(os.path.exists, candidates), candidates[0])
    return path


def has_image(directory: Path, image: str) -> bool:
    return os.path.isfile(locate_image(directory, image))  # noqa: PTH113 (see has_exact_image)


def has_exact_image(directory: Path, image: str) -> bool:
    return os.path.isfile(locate_exact_image(directory, image))  # noqa: PTH113 (Path raises for an overlong name)


def find_image_root(directory: Path, pairs: PairSet) -> str:
    """Return the prefix under `directory` of the images of `pairs`: `pairs.root`, "" or another subdirectory.

    Raises InputError if an image is missing, or if several subdirectories contain the images.
    """
    if not directory.is_dir():
        raise InputError(f"{directory}: no such directory")
    root = pairs.root
    if root and not has_image(directory, root + pairs.images[0]):
        prefixes = ["", *sorted(f"{entry.name}/" for entry in directory.iterdir())]
        roots = [prefix for prefix in prefixes if has_image(directory, prefix + pairs.images[0])]
        roots = [prefix for prefix in roots if has_exact_image(directory, prefix + pairs.images[0])] or roots
        if len(roots) > 1:
            raise InputError(f"{directory} has {pairs.name} images in both ./{roots[0]} and ./{roots[1]}; remove one")
        root = roots[0] if roots else root
    if missing_paths := [root + image for image in pairs.images if not has_image(directory, root + image)]:
        counts = f"{len(missing_paths):,} of the {len(pairs.images):,}"
        raise InputError(f"{directory} lacks {counts} {pairs.name} images, such as {missing_paths[0]}")
    return root
