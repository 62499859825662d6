"""CelebA (Liu, Luo, Wang and Tang, ICCV 2015)."""

import bisect
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np

from faceverify.datasets.identities.labels import read_identity_labels
from faceverify.datasets.image_dataset import ImageDataset
from faceverify.datasets.labelled_list import IDENTITY_COLUMN, PARTITION_COLUMN, LabelColumn, read_labelled_images
from faceverify.datasets.training_sets.image_directory import index_files
from faceverify.errors import InputError
from faceverify.images import list_images

IDENTITY_LIST_NAME = "identity_CelebA.txt"
IMAGE_DIRECTORY_NAME = "img_align_celeba"
PARTITIONS = ("train", "val", "test")
LAST_IMAGE_NUMBERS = (162_770, 182_637)  # of the published train and val partitions
# These labels distinguish the published identity list, or a subset of it, from a renumbered list.
PUBLISHED_LABEL_SAMPLE = {"000001": 2880, "025001": 8469, "050001": 7877, "075001": 3480, "100001": 1963}
TEST_IDENTITIES_PATH = Path(__file__).with_name("celeba_test_identities.txt")


def find_identity_list(path: Path) -> Path | None:
    """Return the identity list for `path`, which is that list, CelebA's root or its image directory.

    The published layout has the subdirectories Anno, Eval and Img.
    """
    roots = [path, *path.absolute().parents[:2]] if path.absolute().name == IMAGE_DIRECTORY_NAME else [path]
    candidates = [root / subdirectory / IDENTITY_LIST_NAME for root in roots for subdirectory in ("", "Anno")]
    return next(filter(Path.is_file, [path] if path.name == IDENTITY_LIST_NAME else candidates), None)


def find_image_directory(root: Path) -> Path:
    """Return CelebA's image directory under `root`, or `root` itself if it has none."""
    return next(filter(Path.is_dir, (root / IMAGE_DIRECTORY_NAME, root / "Img" / IMAGE_DIRECTORY_NAME)), root)


def read_celeba(path: Path, identity_list: Path, partitions: Collection[str]) -> ImageDataset:
    """Return the CelebA data set at `path`, limited to the images in `identity_list` and in `partitions`."""
    root = identity_list.parent.parent if identity_list.parent.name == "Anno" else identity_list.parent
    directory = find_image_directory(root if path == identity_list else path)
    labels = read_labels_by_stem(identity_list, IDENTITY_COLUMN)
    existing_images = list_images(directory)
    # Images are matched by stem, as the list names JPEGs and the set is also published as PNGs.
    stems = {image: stem for image in existing_images if (stem := PurePosixPath(image).stem) in labels}
    if not stems:
        raise InputError(f"{directory} has none of the {len(labels):,} images that {identity_list} lists")
    if len(set(stems.values())) < len(stems):
        raise InputError(f"{directory} has several copies of CelebA's images; expected one, in {IMAGE_DIRECTORY_NAME}/")
    partitions_by_stem = _read_partitions(root, stems.values())
    images = [(image, str(labels[stem])) for image, stem in stems.items() if partitions_by_stem[stem] in partitions]
    if not images:
        raise InputError(f"{directory} has no images of the partitions {', '.join(partitions)}; see --partitions")
    ignored_counts = {
        "listed but absent": len(labels) - len(stems),
        "present but not listed": len(existing_images) - len(stems),
        f"outside --partitions {','.join(partitions)}": len(stems) - len(images),
    }
    notes = [f"images {reason}: {count:,}" for reason, count in ignored_counts.items() if count]
    matches = {labels[stem] == label for stem, label in PUBLISHED_LABEL_SAMPLE.items() if stem in labels}
    test_identities = frozenset(read_identity_labels(TEST_IDENTITIES_PATH) if matches == {True} else [])
    partition_indices = np.array([PARTITIONS.index(partitions_by_stem[stems[image]]) for image, _ in images], np.uint8)
    dataset = index_files("celeba", path, directory, images)
    return replace(dataset, notes=notes, test_identities=test_identities, partition_indices=partition_indices)


def _read_partitions(root: Path, stems: Collection[str]) -> dict[str, str]:
    """Return the partition of each of `stems`, from the list under `root` or else from the published numbering."""
    names = ("list_eval_partition.txt", "list_eval_partition.csv")
    path = next(filter(Path.is_file, (root / directory / name for directory in ("", "Eval") for name in names)), None)
    if not path:
        numbers = {stem: int(stem) if stem.isdecimal() else 0 for stem in stems}
        return {stem: PARTITIONS[bisect.bisect_left(LAST_IMAGE_NUMBERS, number)] for stem, number in numbers.items()}
    indices = read_labels_by_stem(path, PARTITION_COLUMN)
    for stem in stems:
        if indices.get(stem) not in range(len(PARTITIONS)):
            raise InputError(f"{path}: image {stem} has partition {indices.get(stem)}; expected 0, 1 or 2")
    return {stem: PARTITIONS[indices[stem]] for stem in stems}


def read_labels_by_stem(path: Path, column: LabelColumn) -> dict[str, int]:
    """Return the values of `column` in the identity or partition list at `path`, by the stem of the image's name."""
    labels: dict[str, int] = {}
    for row, image, label in read_labelled_images(path, column):
        name = image.rpartition("/")[2].rpartition("\\")[2]
        first_label = labels.setdefault(name.rpartition(".")[0] or name, label)
        if first_label != label:
            raise row.create_error(f"{image} is listed with two different {column.name}s, {first_label} and {label}")
    if not labels:
        raise InputError(f"{path} lists no images; expected rows of an image and its {column.name}")
    return labels
