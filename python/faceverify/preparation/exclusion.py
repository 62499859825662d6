"""Exclusion of test identities from a training set, by identity label, name, duplicate image and face."""

import logging
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from tqdm import tqdm

from caffe.system.parallel import map_in_threads
from faceverify.datasets.identities.duplicates import QUERY_BOX_SCALES, DuplicateFinder, compute_thumbnails
from faceverify.datasets.identities.labels import parse_label, read_identity_labels
from faceverify.datasets.identities.names import CFP_NAMES, list_identity_names, normalize_name, read_name_list
from faceverify.datasets.image_dataset import ImageDataset
from faceverify.errors import InputError
from faceverify.images import SourceImage, list_images, read_image
from faceverify.storage.hashing import compute_cache_key, get_file_signature

logger = logging.getLogger(__name__)

_BENCHMARK_IMAGE = re.compile(r"/([^/]+)/\1_\d{4}\.\w+$|/\d{3}/(frontal|profile)/\d\d\.\w+$")  # LFW's, CFP's

type ImageLoaders = Sequence[Callable[[], SourceImage]]  # of one identity


class FaceMatcher(Protocol):
    """A search for test identities by face. It needs a verifier, so `faceverify.gallery` implements it."""

    fingerprint: str  # a hash of its model and settings

    def match_identities(
        self, test_sets: Sequence[Sequence[Path]], identities: Iterable[ImageLoaders]
    ) -> Iterator[Path | None]:
        """Yield, lazily for each of `identities`, an image of the same person in `test_sets`, or None."""


@dataclass(frozen=True)
class Overlap:
    """An excluded identity. The field names are keys in preparation.json."""

    person: str  # the identity label
    reason: str  # "label", "name", "image" or "face"
    found: str  # that label, name or image in the training set
    matches: str  # its counterpart in the test set


@dataclass(frozen=True)
class Exclusion:
    """The names, identity labels and images of the test sets in `--exclude`."""

    names: dict[str, str]  # normalised name -> its original spelling and path
    labels: dict[str, Path]  # canonical identity label -> the list that contains it
    image_sets: list[list[Path]]  # one per directory
    face_matcher: FaceMatcher | None  # None if there are no images
    fingerprint: str
    entries_by_list: dict[Path, tuple[list[str], list[str]]]  # the normalised names and the labels of each list file

    @classmethod
    def read(cls, paths: Sequence[Path], face_matcher: FaceMatcher | None = None) -> Exclusion:
        """Return the exclusion for `paths`, which are image directories or list files.

        Without `face_matcher`, identities are not matched by face.
        Raises InputError if a path contains no name, identity label or image.
        """
        names: dict[str, str] = {}
        labels: dict[str, Path] = {}
        image_sets = []
        entries_by_list = {}
        for path in paths:
            raw_names, path_images = (read_name_list(path), []) if path.is_file() else _read_test_directory(path)
            path_names = {key: f"{name} in {path}" for name in raw_names if (key := normalize_name(name))}
            path_labels = read_identity_labels(path) if path.is_file() else []
            if not (path_names or path_labels or path_images):
                raise InputError(f"--exclude {path} contains no names, images or identity labels")
            if path.is_file():
                entries_by_list[path] = list(path_names), path_labels
            names = path_names | names
            labels = dict.fromkeys(path_labels, path) | labels
            if path_images:
                image_sets.append(path_images)
        face_matcher = face_matcher if image_sets else None
        signatures = [(str(image), get_file_signature(image)) for images in image_sets for image in images]
        matcher_inputs = [face_matcher.fingerprint, list(map(len, image_sets))] if face_matcher else []
        fingerprint = compute_cache_key(signatures, sorted(labels), *matcher_inputs)
        return cls(names, labels, image_sets, face_matcher, fingerprint, entries_by_list)

    @property
    def images(self) -> list[Path]:
        return [image for images in self.image_sets for image in images]

    def match_faces(self, identities: Iterable[ImageLoaders]) -> Iterator[Path | None]:
        """Yield, lazily for each of `identities`, a test image of the same person, or None."""
        if self.face_matcher:
            return self.face_matcher.match_identities(self.image_sets, identities)
        return (None for _ in identities)

    def find_listed_identities(self, source: ImageDataset, names_path: Path | None = None) -> list[Overlap]:
        """Return one overlap per identity of `source` that matches by label or name.

        `names_path` is the name table of `--names`.
        """
        overlaps = [*(self.find_name_matches(source, names_path) or []), *self._find_label_matches(source)]
        self._check_lists(source, names_path)
        return list({overlap.person: overlap for overlap in overlaps}.values())

    def _check_lists(self, source: ImageDataset, names_path: Path | None) -> None:
        """Log a warning for each list that matches no identity of `source` or of the table at `names_path`.

        Raises InputError if a list has identity labels and `source` has only names.
        """
        if not self.entries_by_list or not source.identity_labels:
            return
        example = source.identity_labels[0]
        source_labels = set(map(parse_label, source.identity_labels)) - {None}
        source_names = {normalize_name(name) for _, name in list_identity_names(source, names_path)} - {""}
        for path, (names, labels) in self.entries_by_list.items():
            if source_names.intersection(names) or source_labels.intersection(labels):
                continue
            if labels and not source_labels:
                reason = f"the identities in {source.path} have names such as {example!r}"
                raise InputError(f"--exclude {path} lists identity labels, but {reason}; list their names instead")
            list_contents = f"identity labels such as {labels[0]}" if labels else "names"
            source_contents = f"labels such as {example!r}" if labels or source_names else "no names"
            reason = f"It lists {list_contents}; the identities in {source.path} have {source_contents}"
            logger.warning(f"Warning: --exclude {path} excludes no identity. {reason}.")

    def _find_label_matches(self, source: ImageDataset) -> list[Overlap]:
        origins = {label: f"listed in {path}" for label, path in self.labels.items()}
        if source.test_identities and any(_BENCHMARK_IMAGE.search(f"/{image.as_posix()}") for image in self.images):
            origins = dict.fromkeys(source.test_identities, "a known identity of LFW or CFP") | origins
        matches = ((label, origins.get(parse_label(label) or "")) for label in source.identity_labels)
        return [Overlap(label, "label", label, origin) for label, origin in matches if origin]

    def find_name_matches(self, source: ImageDataset, names_path: Path | None) -> list[Overlap] | None:
        """Return the identities of `source` that match by name, or None if neither it nor `names_path` has names."""
        overlaps = {}
        has_names = False
        for label, name in list_identity_names(source, names_path):
            key = normalize_name(name)
            has_names |= bool(key)
            if key in self.names:
                overlaps[label] = Overlap(label, "name", name, self.names[key])
        if self.names and not (has_names or self.labels or self.images):
            remedy = "pass them with --names, or exclude a directory of test images"
            raise InputError(f"--exclude lists only names, but the identities in {source.path} have no names; {remedy}")
        return list(overlaps.values()) if has_names else None


def _read_test_directory(directory: Path) -> tuple[list[str], list[Path]]:
    """Return the names and images under `directory`. The names are in CFP's list, or else those of subdirectories."""
    images = list_images(directory)
    name_lists = {directory / CFP_NAMES, directory / "Data" / CFP_NAMES}
    names = set()
    for subdirectory in {posixpath.dirname(image) for image in images}:
        name_list = (directory.resolve() / subdirectory).parent.parent.parent / CFP_NAMES  # beside Images/001/frontal
        if name_list.is_file():
            name_lists.add(name_list)
        else:
            names.update(subdirectory.split("/"))
    for name_list in filter(Path.is_file, name_lists):
        names.update(read_name_list(name_list))
    return sorted(names), [directory / image for image in images]


class KnownPhotos:
    """A near-duplicate index of test images.

    Parameters
    ----------
    images : list of Path
        The image files. Unreadable ones are skipped with a warning.

    Raises
    ------
    InputError
        If none of `images` is readable.
    """

    def __init__(self, images: list[Path]) -> None:
        thumbnails = []
        self._paths: list[Path] = []  # one per thumbnail
        with closing(map_in_threads(_read_thumbnails, images)) as results:
            progress = tqdm(results, "Reading test images", len(images), leave=False, unit="image", disable=None)
            for path, result in zip(images, progress, strict=True):
                if isinstance(result, str):
                    logger.warning("Not compared: %s", result)
                else:
                    thumbnails += result
                    self._paths += [path] * len(result)
        if not thumbnails:
            raise InputError(f"none of the {len(images):,} images under --exclude is readable")
        self._finder = DuplicateFinder(thumbnails)

    def original_of(self, image: SourceImage) -> Path | None:
        """Find the indexed image of which `image` is a re-encoded, resized or slightly re-cropped copy.

        Parameters
        ----------
        image : faceverify.images.SourceImage
            The query. Its annotated face, if any, is also compared.

        Returns
        -------
        Path or None
            The path of the original, or None if no indexed image matches.
        """
        regions = [image.pixels] if image.annotated_face is None else [image.pixels, image.annotated_face]
        for region in regions:
            for thumbnail in compute_thumbnails(region, QUERY_BOX_SCALES):
                if (index := self._finder.find_duplicate(thumbnail)) is not None:
                    return self._paths[index]
        return None


def _read_thumbnails(path: Path) -> list[np.ndarray] | str:
    """Return the thumbnails of the image at `path`, or the error message if it is unreadable."""
    try:
        return compute_thumbnails(read_image(path))
    except InputError as error:
        return str(error)
