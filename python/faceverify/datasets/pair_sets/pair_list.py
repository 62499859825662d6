"""The pair lists of `verify --pairs` and `eval_pairs --pairs`: rows of two images, a label and a fold."""

import logging
import posixpath
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from faceverify.datasets.pair_sets import pair_set
from faceverify.datasets.pair_sets.image_lookup import has_exact_image, locate_exact_image
from faceverify.datasets.pair_sets.pair_set import CUSTOM_SET_NAME, Pair, PairSet, normalize_path
from faceverify.datasets.pair_sets.pair_table import has_record_shape, parse_labelled_pairs, parse_pair_table
from faceverify.datasets.pair_sets.sampling import assign_folds
from faceverify.errors import InputError
from faceverify.storage.text_rows import Row, read_rows

logger = logging.getLogger(__name__)

MAX_LABEL_NOISE_FRACTION = 0.05  # of the pairs that may contradict the directories or the other labels
MIN_CONTRADICTION_COUNT = 5
INVERTED_LABELS_REMEDY = "1 must mean the same person, and 0 different people; swap the labels"


def read_image_pairs(path: Path, root: Path) -> list[tuple[Path, Path]]:
    """Read the image columns of a pair list.

    Parameters
    ----------
    path : Path
        The list file.
    root : Path
        The directory that its paths are relative to.

    Returns
    -------
    list of (Path, Path)
        Missing images are included, so that the result of their pair can report them.

    Raises
    ------
    InputError
        If a row does not have two images, or none of the images exists.
    """
    has_image = cache(partial(has_exact_image, root))
    table = parse_pair_table(path, list(read_rows(path)), has_image, "image image")
    records = table.records
    if not any(has_image(record.first) or has_image(record.second) for record in records):
        remedy = "set --root to the directory that the paths are relative to"
        raise InputError(f"none of the images that {path} lists exists, such as {root / records[0].first}; {remedy}")
    for row in table.header_rows:
        if has_record_shape(row, records[0].cells, table.image_columns):
            message = f"skipped as a header, as it has no image suffix and no existing image: {row.text[:200]!r}"
            logger.warning("%s", row.create_error(message))
    return [(locate_exact_image(root, record.first), locate_exact_image(root, record.second)) for record in records]


def read_pair_list(path: Path, images: Sequence[str] | Path, rng: np.random.Generator) -> PairSet:
    """Read a labelled pair list.

    Parameters
    ----------
    path : Path
        The list file.
    images : sequence of str, or Path
        The paths in a features file, or the directory that the list's paths are relative to.
    rng : numpy.random.Generator
        Assigns the folds if the list has no fold column.

    Returns
    -------
    PairSet

    Raises
    ------
    InputError
        If a row is malformed, an image is missing, or the labels look inverted.
    """
    rows = list(read_rows(path))
    if isinstance(images, Path):
        has_image = cache(partial(has_exact_image, images))
    else:
        feature_paths = set(map(normalize_path, images))
        sample_cells = {normalize_path(cell) for row in rows[:100] for cell in row.cells}
        map_path = pair_set.create_path_mapper(CUSTOM_SET_NAME, sample_cells, feature_paths)
        has_image = cache(lambda image: map_path(image) in feature_paths)
    table = parse_pair_table(path, rows, has_image, "image image label [fold]")
    pairs, has_folds = parse_labelled_pairs(table)
    for row, _, *pair_images in table.records:
        for image in pair_images:
            if has_image(image):
                continue
            if isinstance(images, Path):
                raise row.create_error(f"{images} has no {image}")
            example = min(feature_paths, default=None)
            raise row.create_error(f"the features file has no {map_path(image)}; example of its paths: {example}")
    indexed_pairs = _infer_identities(pairs, [record.row for record in table.records])
    return indexed_pairs if has_folds else assign_folds(indexed_pairs, rng)


def _infer_identities(pairs: list[Pair], rows: list[Row]) -> PairSet:
    """Return `pairs` as a PairSet with inferred identities. Warnings cite the corresponding `rows`.

    If nearly all labels agree with the images' directories, an identity is a set of directories that genuine pairs
    connect. Otherwise it is a connected component of the genuine pairs.
    """
    indexed_pairs = PairSet.from_pairs(CUSTOM_SET_NAME, pairs, posixpath.dirname)
    directory_indices = indexed_pairs.identity_indices
    first, second = directory_indices[indexed_pairs.first], directory_indices[indexed_pairs.second]
    is_genuine = indexed_pairs.same
    is_conflicting = (first == second) != is_genuine
    for mask in (is_genuine, ~is_genuine):
        if is_conflicting[mask].sum() > max(1, MAX_LABEL_NOISE_FRACTION * mask.sum()):
            _check_label_structure(indexed_pairs, first == second)
            return PairSet.from_pairs(CUSTOM_SET_NAME, pairs, get_identity=None)
    if not is_conflicting.any():
        return indexed_pairs
    conflict = f"the label disagrees with the directories (conflicting rows: {is_conflicting.sum():,})"
    effect = "It is scored unchanged; for fitting, images in one directory or in a genuine pair count as one identity"
    logger.warning("%s", rows[is_conflicting.argmax()].create_error(f"{conflict}. {effect}"))
    components = pair_set.find_connected_components(directory_indices.max() + 1, first[is_genuine], second[is_genuine])
    return replace(indexed_pairs, identity_indices=components[directory_indices])


def _check_label_structure(pairs: PairSet, is_in_one_directory: np.ndarray) -> None:
    """Raise InputError if only the inverted labels agree with the mask `is_in_one_directory`, or with each other."""
    if 0 < is_in_one_directory.mean() < 1 and np.mean(is_in_one_directory == pairs.same) <= MAX_LABEL_NOISE_FRACTION:
        evidence = "pairs within one directory are labelled impostor, and the others genuine"
        raise InputError(f"the labels look inverted: {evidence}. {INVERTED_LABELS_REMEDY}")
    original, inverted = _find_contradictions(pairs, pairs.same), _find_contradictions(pairs, ~pairs.same)
    has_evidence = original.sum() >= MIN_CONTRADICTION_COUNT and len(inverted) >= MIN_CONTRADICTION_COUNT
    if has_evidence and original.mean() > 0.5 and inverted.mean() <= MAX_LABEL_NOISE_FRACTION:
        counts = f"{original.sum():,} of the {len(original):,} impostor pairs"
        evidence = f"genuine pairs connect the images of {counts}, and the inverted labels are consistent"
        raise InputError(f"the labels look inverted: {evidence}. {INVERTED_LABELS_REMEDY}")


def _find_contradictions(pairs: PairSet, is_genuine: np.ndarray) -> np.ndarray:
    """Return, for each pair outside the mask `is_genuine`, whether a chain of genuine pairs connects its images."""
    first, second = pairs.first, pairs.second
    components = pair_set.find_connected_components(len(pairs.images), first[is_genuine], second[is_genuine])
    return components[first[~is_genuine]] == components[second[~is_genuine]]
