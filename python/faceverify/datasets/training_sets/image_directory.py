"""Training sets of image files: one subdirectory per identity, or a Caffe list."""

import hashlib
import os
import posixpath
import re
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from tqdm import tqdm

from faceverify.datasets.image_dataset import ImageDataset
from faceverify.datasets.labelled_list import IDENTITY_COLUMN, read_labelled_images
from faceverify.errors import InputError
from faceverify.images import SourceImage, read_image, walk_images
from faceverify.storage.hashing import get_file_signature
from faceverify.storage.text_rows import Row

_PATH_LIKE = re.compile(r"\A\S*[/\\]\S*\Z|\.[a-z]\w{2,3}\Z", re.IGNORECASE)  # not `Created 01/02/2016`
_SPLIT = re.compile(r"(train(ing|val)?|test(ing)?|val(id|idation)?|eval|dev)[ _-]?(set|data|images|\d*)", re.IGNORECASE)


def index_files(kind: str, path: Path, root: Path, images: Iterable[tuple[str, str]]) -> ImageDataset:
    """Return the data set at `path` whose `images` are pairs of a file name under `root` and an identity label."""
    name_buffer = bytearray()
    name_offsets = array("q", [0])
    indices_by_label: dict[str, int] = {}
    identity_indices = array("i")
    digest = hashlib.sha256()
    prefix = f"{root.resolve()}/"
    for name, label in tqdm(images, desc="Listing", unit="image", disable=None, leave=False):
        name_buffer += os.fsencode(name)
        name_offsets.append(len(name_buffer))
        identity_indices.append(indices_by_label.setdefault(label, len(indices_by_label)))
        absolute_path = name if posixpath.isabs(name) else prefix + name
        digest.update(os.fsencode(f"{absolute_path}\0{label}\0{get_file_signature(absolute_path)}\0"))

    def get_image_name(index: int) -> str:
        return os.fsdecode(bytes(name_buffer[name_offsets[index] : name_offsets[index + 1]]))

    def load_image(index: int) -> SourceImage:
        return SourceImage(read_image(root / get_image_name(index)))

    labels, indices = list(indices_by_label), np.asarray(identity_indices)
    return ImageDataset(kind, path, labels, indices, get_image_name, load_image, digest.hexdigest(), image_root=root)


def read_identity_directories(directory: Path) -> ImageDataset:
    """Index the images under `directory`, each labelled with the name of its first-level subdirectory."""
    top_level_count = 0

    def generate_images() -> Iterator[tuple[str, str]]:
        nonlocal top_level_count
        for image in walk_images(directory):
            if "/" in image:
                yield image, image.partition("/")[0]
            else:
                top_level_count += 1

    dataset = index_files("folders", directory, directory, generate_images())
    labels = dataset.identity_labels
    if len(labels) < 2:
        contents = "images only at its top level" if top_level_count else "no images"
        if labels:
            contents = f"images only in {directory / labels[0]}"
        reason = f"{directory} has {contents}; expected a subdirectory for each of two or more identities"
        raise InputError(f"{reason}. For a list or an MS-Celeb TSV, pass the file's path")
    splits = sorted(filter(_SPLIT.fullmatch, labels))
    training_splits = [name for name in splits if name.lower().startswith("train")]
    if training_splits or len(splits) == len(labels):  # Val or Dev alone may be a personal name
        reason = f"{directory} contains data splits ({', '.join(splits)}); expected one subdirectory per identity"
        raise InputError(f"{reason}. Pass the training split, such as {directory / (training_splits or splits)[0]}")
    if top_level_count:
        dataset.notes.append(f"ignored images that are in no identity's subdirectory: {top_level_count:,}")
    return dataset


def read_image_list(path: Path, root: Path) -> ImageDataset:
    """Return the data set of the `image label` rows at `path`, whose image paths are relative to `root`.

    If all images of a directory have one label, the directory's name becomes that label's alias.
    """
    if not root.is_dir():
        raise InputError(f"--root {root} is not a directory")
    duplicate_lines = _find_duplicate_lines(path, root)
    labels_by_directory: dict[str, str] = {}  # "" for a directory with several labels

    def generate_images() -> Iterator[tuple[str, str]]:
        for row, image, label in _read_list_entries(path, root):
            if row.line_number not in duplicate_lines:
                directory = posixpath.dirname(image)
                if labels_by_directory.setdefault(directory, label) != label:
                    labels_by_directory[directory] = ""
                yield image, label

    dataset = index_files("list", path, root, generate_images())
    if not dataset.image_count:
        raise InputError(f"{path} lists no images under {root}; expected rows such as `ada/1.jpg 0`")
    if not any(get_file_signature(root / dataset.get_image_name(index)) for index in range(dataset.image_count)):
        reason = f"none of the images that {path} lists exists, such as {root / dataset.get_image_name(0)}"
        raise InputError(f"{reason}; set --root to the directory that the paths are relative to")
    if duplicate_lines:
        dataset.notes.append(f"ignored duplicate lines: {len(duplicate_lines):,}")
    aliases = {label: posixpath.basename(directory) for directory, label in labels_by_directory.items() if label}
    return replace(dataset, aliases=aliases)


def _read_list_entries(path: Path, root: Path) -> Iterator[tuple[Row, str, str]]:
    def is_image(name: str) -> bool:
        return bool(_PATH_LIKE.search(name)) or os.path.isfile(root / name)  # noqa: PTH113 (the name may be overlong)

    for row, image, label in read_labelled_images(path, IDENTITY_COLUMN, is_image):
        if label < 0:
            raise row.create_error(f"the label is {label}; expected a non-negative integer")
        yield row, posixpath.normpath(image.replace("\\", "/")), str(label)


def _find_duplicate_lines(path: Path, root: Path) -> set[int]:
    """Return the numbers of the lines at `path` that repeat an earlier image under `root`.

    A repeated image could otherwise be in both the training and the validation set.
    """
    hashes = np.sort(array("q", (hash(image) for _, image, _ in _read_list_entries(path, root))))
    repeated_hashes = set(hashes[1:][hashes[1:] == hashes[:-1]].tolist())
    first_entries: dict[str, tuple[int, str]] = {}
    duplicate_lines = set()
    for row, image, label in _read_list_entries(path, root) if repeated_hashes else ():
        if hash(image) in repeated_hashes:
            first_line, first_label = first_entries.setdefault(image, (row.line_number, label))
            if first_label != label:
                raise row.create_error(f"{image} has label {label} here, but {first_label} on line {first_line}")
            if first_line != row.line_number:
                duplicate_lines.add(row.line_number)
    return duplicate_lines
