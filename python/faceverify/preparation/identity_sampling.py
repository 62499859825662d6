"""Random sampling of the training identities, among those that have a readable image and are in no test set."""

import itertools
import logging
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from caffe.system.parallel import map_in_processes
from faceverify.datasets.image_dataset import ImageDataset
from faceverify.errors import InputError
from faceverify.preparation.exclusion import Exclusion, ImageLoaders, KnownPhotos, Overlap
from faceverify.storage.journal import Journal

logger = logging.getLogger(__name__)

IMAGES_PER_TASK = 16


class _CheckResult(NamedTuple):
    identity: int
    anchor_image: int | None = None  # a readable image
    duplicate: tuple[int, str] | None = None  # an image, and the path of the test image that it duplicates
    face_match: str | None = None  # the path of a test image of the same person


@dataclass(frozen=True)
class IdentitySample:
    """The sampled identities, and the overlaps and unreadable images found while sampling.

    Each identity has one readable anchor image that is reserved for training, so that no class is empty.
    """

    anchor_images: dict[int, int]  # identity index -> image index
    unreadable_images: list[int]  # of the identities that have no readable image
    overlaps: list[Overlap]


def shuffle_candidates(source: ImageDataset, overlaps: list[Overlap], rng: np.random.Generator) -> list[int]:
    """Return the indices of the identities of `source` that are not in `overlaps`, in random order."""
    labels = source.identity_labels
    excluded_labels = {overlap.person for overlap in overlaps}
    identities = rng.permutation(sorted(range(len(labels)), key=labels.__getitem__)).tolist()
    return [identity for identity in identities if labels[identity] not in excluded_labels]


def select_identities(
    source: ImageDataset,
    candidates: list[int],
    requested_count: int | None,
    exclusion: Exclusion,
    journal: Journal,
    rng: np.random.Generator,
) -> IdentitySample:
    """Select the first `requested_count` of `candidates` that have a readable image and match no test image.

    The images of `exclusion` are compared by duplicate and by face. Later candidates are not read, so a small sample
    of a large set is fast. `journal` makes the search resumable.
    """
    shuffled_images = rng.permutation(np.arange(source.image_count, dtype=np.int32))
    grouped_images = shuffled_images[np.argsort(source.identity_indices[shuffled_images], kind="stable")]
    offsets = np.concatenate([[0], np.bincount(source.identity_indices).cumsum()])

    def get_images(identity: int) -> list[int]:
        return grouped_images[offsets[identity] : offsets[identity + 1]].tolist()

    stored_results = [_CheckResult(*entry) for entry in journal.read_entries()]
    duplicate_results = _check_identities(source, candidates[len(stored_results) :], get_images, exclusion.images)
    new_results = _add_face_matches(source, duplicate_results, get_images, exclusion)
    sample = IdentitySample({}, [], [])
    progress = tqdm(None, "Checking", requested_count or len(candidates), unit="identity", disable=None, leave=False)
    with progress, closing(duplicate_results):
        for index, result in enumerate(itertools.chain(stored_results, new_results)):
            if index >= len(stored_results):
                journal.append_entry(result)
            identity, anchor_image, duplicate, face_match = result
            label = source.identity_labels[identity]
            if duplicate:
                image, original_path = duplicate
                sample.overlaps.append(Overlap(label, "image", source.get_image_name(image), original_path))
            elif anchor_image is None:
                sample.unreadable_images.extend(get_images(identity))
            elif face_match:
                sample.overlaps.append(Overlap(label, "face", source.get_image_name(anchor_image), face_match))
            else:
                sample.anchor_images[identity] = anchor_image
            if not requested_count or identity in sample.anchor_images:
                progress.update()
            if len(sample.anchor_images) == requested_count:
                break
    return sample


def _add_face_matches(
    source: ImageDataset, results: Iterator[_CheckResult], get_images: Callable[[int], list[int]], exclusion: Exclusion
) -> Iterator[_CheckResult]:
    """Yield `results` with their `face_match`. An identity that has a duplicate is not embedded."""

    def create_loaders(result: _CheckResult) -> ImageLoaders:
        images = [] if result.duplicate else sorted(get_images(result.identity))  # sorted: independent of the seed
        return [partial(source.load_image, index) for index in images]

    results, matched_results = itertools.tee(results)
    for result, path in zip(results, exclusion.match_faces(map(create_loaders, matched_results)), strict=True):
        yield result._replace(face_match=str(path) if path else None)


def _check_identities(
    source: ImageDataset, identities: list[int], get_images: Callable[[int], list[int]], test_images: list[Path]
) -> Generator[_CheckResult]:
    test_index = KnownPhotos(test_images) if test_images and identities else None

    def generate_tasks() -> Iterator[tuple[int, list[int]]]:
        for identity in identities:
            images = get_images(identity)
            step = IMAGES_PER_TASK if test_index else len(images)
            yield from ((identity, images[start : start + step]) for start in range(0, len(images), step))

    def check_images(task: tuple[int, list[int]]) -> tuple[_CheckResult, list[str]]:
        identity, images = task
        anchor_image = None
        messages = []
        for index in images:
            try:
                image = source.load_image(index)
            except InputError as error:
                messages.append(str(error))
                continue
            anchor_image = index
            if not test_index:
                break
            if original_path := test_index.original_of(image):
                return _CheckResult(identity, index, (index, str(original_path))), messages
        return _CheckResult(identity, anchor_image), messages

    with closing(map_in_processes(check_images, generate_tasks())) as task_outputs:
        for _, group in itertools.groupby(task_outputs, lambda output: output[0].identity):
            results, message_lists = zip(*group, strict=True)
            result = max(results, key=lambda result: (result.duplicate is not None, result.anchor_image is not None))
            if result.anchor_image is None:  # the LMDB writer reports the corrupt images of the other identities
                for message in itertools.chain(*message_lists):
                    logger.warning("Skipped: %s", message)
            yield result
