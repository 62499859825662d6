"""Detection of duplicate images: the most similar pairs by embedding or score are compared by their pixels."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from faceverify.datasets.identities.duplicates import compute_thumbnails, is_duplicate
from faceverify.report.content import Photos, Result

MAX_CANDIDATES = 60
MAX_EXAMPLES = 9
MAX_CONSECUTIVE_MISMATCHES = 12  # the search stops after this many candidates in a row that are not duplicates
PROJECTION_DIMENSIONS = 64
MAX_COMPARISONS = 1 << 27  # enough for an exhaustive search of 11,000 images
BLOCK_SIZE = 256


@dataclass(frozen=True)
class DuplicatePair:
    first_index: int
    second_index: int
    is_same_identity: bool | None  # None without identity labels


@dataclass(frozen=True)
class DuplicateSummary:
    checked_count: int
    duplicate_count: int
    examples: list[DuplicatePair]


def find_duplicates(
    images: Photos, results: Sequence[Result], get_crop: Callable[[str], np.ndarray | None]
) -> DuplicateSummary:
    """Return a summary of the duplicates among the most similar pairs of `images`.

    Similarity is that of `images.vectors`, or else the scores in `results`. `get_crop` returns the pixels for an image
    name, or None. Examples with conflicting identity labels are listed first.
    """
    candidates = _find_top_scored_pairs(results) if images.vectors is None else _find_nearest_pairs(images.vectors)
    labels = images.people
    duplicates = []
    checked_count = mismatch_count = 0
    for first, second in candidates:
        first_crop, second_crop = get_crop(images.names[first]), get_crop(images.names[second])
        if first_crop is None or second_crop is None:
            continue
        checked_count += 1
        mismatch_count += 1
        if is_duplicate(compute_thumbnails(first_crop)[0], compute_thumbnails(second_crop)[0]):
            mismatch_count = 0
            is_same_identity = None if labels is None else bool(labels[first] == labels[second])
            duplicates.append(DuplicatePair(first, second, is_same_identity))
        if mismatch_count == MAX_CONSECUTIVE_MISMATCHES:
            break
    duplicates.sort(key=lambda pair: pair.is_same_identity is not False)
    return DuplicateSummary(checked_count, len(duplicates), duplicates[:MAX_EXAMPLES])


def _find_top_scored_pairs(results: Sequence[Result]) -> Iterable[tuple[int, int]]:
    scored_pairs = [
        (result.score[index], *sorted((int(result.first[index]), int(result.second[index]))))
        for result in results
        for index in np.argsort(-result.score)[:MAX_CANDIDATES]
    ]
    pairs = dict.fromkeys((first, second) for _, first, second in sorted(scored_pairs, reverse=True) if first != second)
    return list(pairs)[:MAX_CANDIDATES]


def _find_nearest_pairs(vectors: np.ndarray) -> Iterable[tuple[int, int]]:
    """Return the index pairs of the most similar rows of `vectors`, up to MAX_CANDIDATES.

    If an exhaustive search would exceed MAX_COMPARISONS, only neighbours along one axis are compared.
    """
    if len(vectors) < 2:
        return []
    points = vectors.astype(np.float32, copy=False)
    if points.shape[1] > PROJECTION_DIMENSIONS:
        points = points @ np.random.default_rng(0).standard_normal((points.shape[1], PROJECTION_DIMENSIONS), np.float32)
    points = points - points.mean(axis=0)
    points /= np.maximum(np.linalg.norm(points, axis=1, keepdims=True), np.finfo(np.float32).tiny)
    order = np.argsort(points[:, 0], kind="stable")
    points = points[order]
    window_size = max(2 * BLOCK_SIZE, MAX_COMPARISONS // len(points))
    neighbors, similarities = np.empty(len(points), np.intp), np.empty(len(points))
    for start in range(0, len(points), BLOCK_SIZE):
        block = slice(start, start + BLOCK_SIZE)
        cosines = points[block] @ points[start : start + window_size].T
        cosines[np.tril_indices(len(cosines))] = -np.inf  # count each pair once
        neighbors[block], similarities[block] = start + cosines.argmax(axis=1), cosines.max(axis=1)
    top_indices = np.argsort(-similarities[:-1], kind="stable")[:MAX_CANDIDATES]
    return zip(order[top_indices].tolist(), order[neighbors[top_indices]].tolist(), strict=True)
