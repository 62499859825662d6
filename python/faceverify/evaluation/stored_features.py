"""Consistency checks of a features file against its images and the results in the same directory."""

import filecmp
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from caffe.system.parallel import map_in_threads
from faceverify.datasets.pair_sets.image_lookup import find_image_root, has_image, locate_image
from faceverify.datasets.pair_sets.pair_set import PairSet, normalize_path
from faceverify.errors import InputError
from faceverify.evaluation.scorers import describe_features
from faceverify.evaluation.scores import SCORES_FILE, load_scores
from faceverify.storage.features import Features, compute_image_digest, read_provenance
from faceverify.storage.hashing import compute_sha256
from faceverify.storage.provenance import hash_source_path

FEATURES_FILE = "features.npz"


def check_image_digests(features: Features, features_path: Path, pairs: PairSet, image_directory: Path) -> None:
    """Raise InputError if an image of `pairs` under `image_directory` differs from its digest in `features`.

    Missing images and features without digests are accepted, as scoring needs only the features.
    """
    if (digests := features.image_digests) is None:
        return
    root = pairs.root
    with suppress(InputError):
        root = find_image_root(image_directory, pairs)

    def find_mismatch(image_and_row: tuple[str, int]) -> Path | None:
        image, row = image_and_row
        extracted_name = normalize_path(features.paths[row])  # distinguishes copies of a benchmark
        name = next((name for name in (extracted_name, root + image) if has_image(image_directory, name)), None)
        path = locate_image(image_directory, name) if name else None
        return path if path and compute_image_digest(path) != int(digests[row]) else None

    rows = pairs.find_feature_rows(features.paths).tolist()
    if mismatches := list(filter(None, map_in_threads(find_mismatch, zip(pairs.images, rows, strict=True)))):
        images = f"{len(mismatches):,} of the {len(rows):,} {pairs.name} images"
        reason = f"the content of {images} differs, such as {mismatches[0]}"
        raise InputError(f"{features_path} was extracted from other images: {reason}. Extract the features again")


def is_replaceable_by_evaluation(path: Path, weights: Path, source: Path, pair_sets: Sequence[PairSet]) -> bool:
    """Return whether the features at `path` were extracted by an eval command with `weights` from `source`.

    The result is False if the file has more images than both `pair_sets` and the stored scores use. Such a file comes
    from extract_features, and replacing it would delete the features of the additional images.
    """
    earlier_source = _read_image_source(path, weights)
    source = source.resolve()
    # --data may be a benchmark's root directory or its image directory.
    if not earlier_source or not (earlier_source.is_relative_to(source) or source.is_relative_to(earlier_source)):
        return False
    used_count = len({image for pairs in pair_sets for image in pairs.images})
    if path.with_name(SCORES_FILE).is_file():
        earlier_images = {image for scores in load_scores(path.parent) for image in (*scores.first, *scores.second)}
        used_count = max(used_count, len(earlier_images))
    return sum(read_provenance(path).get("face_crops", {}).values()) <= used_count


def is_extracted_from(path: Path, weights: Path, source: Path) -> bool:
    """Return whether `path` is a features file whose provenance names `weights` and the images in `source`."""
    return _read_image_source(path, weights) == source.resolve()


def _read_image_source(path: Path, weights: Path) -> Path | None:
    """Return the image source path in the provenance of `path`, or None unless it is a features file of `weights`."""
    try:
        provenance = read_provenance(path)
    except InputError, OSError:
        return None
    if Path(str(provenance.get("weights"))).resolve() != weights.resolve():
        return None
    # A relative path may have named other weights, in another working directory.
    path_hash = hash_source_path(weights)
    is_same_path = provenance.get("weights_path_hash", path_hash) == path_hash
    if not is_same_path and provenance.get("weights_sha256") != compute_sha256(weights):
        return None
    return Path(str(provenance.get("images"))).resolve()


def check_output_features(output_directory: Path, features_path: Path) -> None:
    """Raise InputError if `output_directory` has a features file that differs from `features_path`."""
    path = output_directory / FEATURES_FILE
    if path.is_file() and not (path.samefile(features_path) or filecmp.cmp(path, features_path, shallow=False)):
        raise InputError(f"{path} contains another run's features, not those of {features_path}; choose another --out")


def check_output_provenance(output_directory: Path, provenance: dict[str, Any]) -> None:
    """Raise InputError if the features file in `output_directory` differs from the `provenance` in metrics.json."""
    path = output_directory / FEATURES_FILE
    if path.is_file() and provenance != describe_features(read_provenance(path))["features"]:
        raise InputError(f"{path} contains another run's features, not those of the scores; choose another --out")
