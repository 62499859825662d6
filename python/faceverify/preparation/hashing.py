"""Cache keys for prepared data, computed from file contents so that a cache remains valid after a copy."""

import os

from faceverify.datasets.identities import duplicates
from faceverify.datasets.image_dataset import ImageDataset
from faceverify.preparation import identity_sampling, lmdb_writer
from faceverify.preparation.exclusion import Exclusion
from faceverify.preprocessing.face_cropper import hash_crop_constants
from faceverify.storage.hashing import compute_cache_key, hash_constants, hash_files, hash_json


def hash_source(source: ImageDataset) -> str:
    """Return a hash of the images of `source`, in order, with their identities."""
    if source.image_root is None:
        paths = [str(source.path), str(source.path.with_suffix(".idx"))]
    else:
        names = map(source.get_image_name, range(source.image_count))
        paths = [os.path.join(source.image_root, name) for name in names]  # noqa: PTH118 (a Path per image is slow)
    return hash_json([source.kind, hash_files(paths), source.identity_labels, source.identity_indices.tolist()])


def hash_exclusion(exclusion: Exclusion) -> str:
    """Return a hash of the names, identity labels and images in `exclusion`, and of its face matcher."""
    inputs: list[object] = [sorted(exclusion.names), sorted(exclusion.labels), hash_files(exclusion.images)]
    if exclusion.face_matcher:
        inputs += [exclusion.face_matcher.fingerprint, list(map(len, exclusion.image_sets))]
    return hash_json(inputs)


def hash_preparation_constants() -> str:
    """Return a hash of the constants in the code that selects, crops and stores training images."""
    return compute_cache_key(hash_crop_constants(), hash_constants(lmdb_writer, duplicates, identity_sampling))
