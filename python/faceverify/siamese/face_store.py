"""The face sets X and Y, cropped once and stored as PNG files for ImageData lists."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from caffe.formats.fingerprints import UNKNOWN_DATA
from faceverify.config import Preprocessing
from faceverify.datasets.identities.fingerprints import compute_image_fingerprint
from faceverify.datasets.identities.training_identities import encode_fingerprints
from faceverify.datasets.training_sets.formats import open_dataset
from faceverify.errors import InputError
from faceverify.images import SourceImage, read_image
from faceverify.models.siamese_config import LARGE_CROP_SIZE
from faceverify.preparation.exclusion import Exclusion, KnownPhotos
from faceverify.preprocessing.crop_faces import CropStatistics, crop_faces
from faceverify.preprocessing.face_cropper import CroppedFace, FaceCropper

PASSTHROUGH_CROPPER = FaceCropper(Preprocessing(LARGE_CROP_SIZE, "none", face_crop="whole"))  # for stored crops
MIN_IMAGES_PER_SET = 4  # in X and in Y; an unsplit set needs twice as many


@dataclass(frozen=True)
class ImageEntry:
    """An image of set X or Y. `identity` is None if the source is unlabelled."""

    name: str
    in_x: bool
    identity: str | None
    load: Callable[[], SourceImage]

    def crop_face(self, cropper: FaceCropper) -> np.ndarray:
        image = self.load()
        return cropper(image.pixels, image.has_arbitrary_size, image.annotated_face).pixels


@dataclass(frozen=True)
class FaceStore:
    """Stored face crops. The crop of `entries[i]` is the file `file_names[i]`; entries of X precede those of Y."""

    entries: list[ImageEntry]
    file_names: list[str]
    metadata: dict[str, Any]
    fingerprints: bytes = UNKNOWN_DATA  # of the source images and the identity labels

    @property
    def x_count(self) -> int:
        return sum(entry.in_x for entry in self.entries)

    @property
    def is_labelled(self) -> bool:
        return self.entries[0].identity is not None

    @property
    def identity_indices(self) -> np.ndarray:
        """The identity index of every face. Each unlabelled face has a unique index."""
        return np.unique([entry.identity or entry.name for entry in self.entries], return_inverse=True)[1]


def create_file_entries(directory: Path, names: Sequence[str], prefix: str = "", in_x: bool = True) -> list[ImageEntry]:
    return [ImageEntry(prefix + name, in_x, None, partial(load_image_file, directory / name)) for name in names]


def load_image_file(path: Path) -> SourceImage:
    return SourceImage(read_image(path))


def split_labelled_source(
    path: Path, partitions: Sequence[str] | None, min_images: int, exclusion: Exclusion, rng: np.random.Generator
) -> list[ImageEntry]:
    """Assign the identities of the data set at `path` to X and Y with `rng`. Return entries sorted by set and name.

    Only identities in `partitions` that have at least `min_images` images and are not in `exclusion` are used.
    """
    dataset = open_dataset(path, partitions=partitions)
    excluded_labels = {overlap.person for overlap in exclusion.find_listed_identities(dataset)}
    image_counts = zip(dataset.identity_labels, np.bincount(dataset.identity_indices), strict=True)
    labels = sorted(label for label, count in image_counts if count >= min_images and label not in excluded_labels)
    if len(labels) < 2 and min_images > 1:
        raise InputError(f"{path}: {len(labels)} identities have {min_images} or more images; expected at least 2")
    in_x = dict(zip(labels, (rng.permutation(len(labels)) % 2 == 0).tolist(), strict=True))
    entries = (
        ImageEntry(dataset.get_image_name(index), in_x[label], label, partial(dataset.load_image, index))
        for index, identity_index in enumerate(dataset.identity_indices)
        if (label := dataset.identity_labels[identity_index]) in in_x
    )
    return sorted(entries, key=lambda entry: (not entry.in_x, entry.name))


def remove_face_matches(entries: list[ImageEntry], exclusion: Exclusion) -> tuple[list[ImageEntry], list[str]]:
    """Return `entries` without the identities that `exclusion` matches by face, and the labels of those.

    An unlabelled image is an identity of its own, whose label is its name.
    """
    loaders_by_label: dict[str, list[Callable[[], SourceImage]]] = {}
    for entry in entries:
        loaders_by_label.setdefault(entry.identity or entry.name, []).append(entry.load)
    matches = exclusion.match_faces(loaders_by_label.values())
    labels = set(itertools.compress(loaders_by_label, matches))
    return [entry for entry in entries if (entry.identity or entry.name) not in labels], sorted(labels)


def store_faces(
    entries: list[ImageEntry], cropper: FaceCropper, test_images: KnownPhotos | None, directory: Path, is_split: bool
) -> FaceStore:
    """Crop the faces of `entries` with `cropper` into `directory`, and return the store.

    Unreadable images are skipped. A duplicate of one of `test_images` is removed with all images of its identity. If
    `is_split` is false, Y is empty.
    """
    _check_set_sizes(entries, is_split)
    directory.mkdir(parents=True, exist_ok=True)
    indices = range(len(entries))
    file_names = [f"{index:07d}.png" for index in indices]  # source names can reveal identities

    def store_face(index: int, image: SourceImage, face: CroppedFace) -> int | None:
        """Store `face` and return the fingerprint of `image`, or return None if `image` duplicates a test image."""
        if test_images and test_images.original_of(image):
            return None
        write_face(directory / file_names[index], face.pixels)
        return compute_image_fingerprint(image.pixels)

    options = {"return_pixels": False, "use_processes": True}
    results = list(crop_faces(indices, lambda index: entries[index].load(), cropper, store_face, **options))
    duplicates = [entries[index] for index, face, fingerprint in results if face and fingerprint is None]
    excluded_identities = {entry.identity for entry in duplicates} - {None}
    statistics = CropStatistics()
    stored_indices, image_fingerprints = [], []
    for index, face, fingerprint in results:
        if face is None:
            statistics.add_face(entries[index].name, None)
        elif fingerprint is not None and entries[index].identity not in excluded_identities:
            statistics.add_face(entries[index].name, face)
            stored_indices.append(index)
            image_fingerprints.append(fingerprint)
        else:
            (directory / file_names[index]).unlink(missing_ok=True)
    stored_entries = [entries[index] for index in stored_indices]
    _check_set_sizes(stored_entries, is_split)

    identities = {entry.identity for entry in stored_entries if entry.identity}
    metadata = {
        "x_images": sum(entry.in_x for entry in stored_entries),
        "y_images": sum(not entry.in_x for entry in stored_entries),
        "people": len(identities) or None,
        "kept_apart_by": "identity labels" if identities else "the two folders" if is_split else None,
        "copies_of_test_images": [entry.name for entry in duplicates],
        "people_left_out_for_copies": len(excluded_identities),
        "skipped": statistics.skipped_names,
        **statistics.to_dict(),
    }
    store = FaceStore(stored_entries, [file_names[index] for index in stored_indices], metadata)
    fingerprints = encode_fingerprints(np.array(image_fingerprints, np.uint64), store.identity_indices, identities)
    return replace(store, fingerprints=fingerprints)


def write_face(path: Path, pixels: np.ndarray) -> None:
    path.write_bytes(cv2.imencode(".png", pixels)[1].tobytes())


def _check_set_sizes(entries: list[ImageEntry], is_split: bool) -> None:
    x_count = sum(entry.in_x for entry in entries)
    y_count = len(entries) - x_count
    if not is_split and x_count < 2 * MIN_IMAGES_PER_SET:
        raise InputError(f"X has {x_count:,} usable images; pair mining needs at least {2 * MIN_IMAGES_PER_SET}")
    if is_split and min(x_count, y_count) < MIN_IMAGES_PER_SET:
        raise InputError(f"X has {x_count:,} usable images and Y has {y_count:,}; the minimum is {MIN_IMAGES_PER_SET}")
