"""Demo data from the user's images: a bounded sample, copied and split by identity."""

import logging
import shutil
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import numpy as np

from caffe.system.atomic_write import atomic_path
from caffe.system.parallel import map_in_threads
from faceverify.datasets.demo.dataset import TEST, TRAIN, DemoDataset, write_jpeg
from faceverify.datasets.image_dataset import ImageDataset
from faceverify.errors import InputError
from faceverify.images import limit_image_size

logger = logging.getLogger(__name__)

MIN_TEST_IDENTITY_COUNT = 6  # for each of three folds: two to score, two to fit LMNN and two to set the threshold
MIN_IDENTITY_COUNT = MIN_TEST_IDENTITY_COUNT + 2
MAX_IDENTITY_COUNT = 300
MAX_IMAGES_PER_IDENTITY = 30
# No identity is added once the sample has this many images or bytes.
TARGET_IMAGE_COUNT = 4000
TARGET_BYTE_COUNT = 1 << 30
MAX_IMAGE_SIDE = 256  # preserves LFW's and CelebA's image sizes, which select their face boxes

type ImageGroups = dict[str, list[str]]  # identity label -> image names


def sample_demo_dataset(source: ImageDataset, directory: Path, rng: np.random.Generator) -> DemoDataset:
    """Copy a sample of `source` to `directory`, and return its description.

    A third of the sampled identities are written to TEST, and the others to TRAIN.
    """
    all_groups: ImageGroups = defaultdict(list)
    for name, label in sorted(source.labels_by_image_name.items()):
        all_groups[label].append(name)
    usable_groups = _select_usable_groups(all_groups, source.path)
    sample = _sample_groups(usable_groups, source.path, rng)
    with atomic_path(directory) as staging_directory:
        copied_groups = _copy_images(sample, source, staging_directory / TRAIN)
        train_groups = _select_usable_groups(copied_groups, source.path)
        for label in copied_groups.keys() - train_groups.keys():
            shutil.rmtree(staging_directory / TRAIN / label)
        labels = _shuffle_names(list(train_groups), rng)
        test_labels = labels[: max(MIN_TEST_IDENTITY_COUNT, len(labels) // 3)]
        test_groups = {label: train_groups.pop(label) for label in test_labels}
        (staging_directory / TEST).mkdir()
        for label in test_labels:
            (staging_directory / TRAIN / label).rename(staging_directory / TEST / label)

    notes = [f"Source {source.path}: {_count_images(all_groups):,} images of {len(all_groups):,} identities."]
    notes += [f"{note.capitalize()}." for note in source.notes]
    if excluded_count := len(all_groups) - len(usable_groups) + len(sample) - len(labels):
        notes.append(f"Identities excluded because they have fewer than two readable images: {excluded_count:,}.")
    if _count_images(sample) < _count_images(usable_groups):
        limits = f"up to {MAX_IMAGES_PER_IDENTITY} from each of the {len(sample):,} largest identities"
        notes.append(f"To bound the running time, sampled {_count_images(sample):,} images: {limits}.")
    if unreadable_count := _count_images(sample) - _count_images(copied_groups):
        notes.append(f"Unreadable images skipped: {unreadable_count:,}.")
    counts = len(train_groups), _count_images(train_groups), len(test_groups), _count_images(test_groups)
    return DemoDataset(directory, *counts, has_cfp_layout=False, notes=notes)


def _count_images(groups: ImageGroups) -> int:
    return sum(map(len, groups.values()))


def _shuffle_names(names: list[str], rng: np.random.Generator) -> list[str]:
    return [names[index] for index in rng.permutation(len(names))]


def _select_usable_groups(groups: ImageGroups, source_path: Path) -> ImageGroups:
    usable_groups = {label: names for label, names in groups.items() if len(names) > 1}
    if len(usable_groups) < MIN_IDENTITY_COUNT:
        requirement = f"at least {MIN_IDENTITY_COUNT} identities, each a subdirectory with two or more readable images"
        raise InputError(f"the demo needs {requirement}, but {source_path} has {len(usable_groups)}")
    return usable_groups


def _sample_groups(groups: ImageGroups, source_path: Path, rng: np.random.Generator) -> ImageGroups:
    sample: ImageGroups = {}
    byte_count = 0
    for label in sorted(_shuffle_names(list(groups), rng), key=lambda label: -len(groups[label]))[:MAX_IDENTITY_COUNT]:
        is_full = _count_images(sample) >= TARGET_IMAGE_COUNT or byte_count >= TARGET_BYTE_COUNT
        if is_full and len(sample) >= 2 * MIN_IDENTITY_COUNT:
            break
        sample[label] = sorted(_shuffle_names(groups[label], rng)[:MAX_IMAGES_PER_IDENTITY])
        byte_count += sum(path.stat().st_size for name in sample[label] if (path := source_path / name).is_file())
    return sample


def _copy_images(groups: ImageGroups, source: ImageDataset, directory: Path) -> ImageGroups:
    """Write the images of `source` in `groups` to `directory` as downscaled JPEG files.

    Return `groups` without the unreadable images. The copies ensure that a large image is decoded only once.
    """
    indices_by_name = {source.get_image_name(index): index for index in range(source.image_count)}

    def copy_image(task: tuple[str, int, str]) -> InputError | None:
        label, number, name = task
        try:
            pixels = limit_image_size(source.load_image(indices_by_name[name]).pixels, MAX_IMAGE_SIDE)
        except InputError as error:
            return error
        write_jpeg(directory / label / f"{number:02d}_{Path(name).stem[:50]}.jpg", pixels)
        return None

    tasks = [(label, number, name) for label, names in groups.items() for number, name in enumerate(names, 1)]
    copied_groups: ImageGroups = defaultdict(list)
    with closing(map_in_threads(copy_image, tasks)) as errors:
        for (label, _, name), error in zip(tasks, errors, strict=True):
            if error:
                logger.warning("Skipped: %s", error)
            else:
                copied_groups[label].append(name)
    return copied_groups
