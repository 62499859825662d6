"""Misclassified pairs, and detection of label noise that is distinct from a net's ordinary errors."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from scipy import special

from faceverify.report.content import Result

MAX_ERROR_EXAMPLES = 9
MAX_EXAMPLES_PER_IMAGE = 2  # so that one bad image does not fill the list
MAX_SEARCHED_ERRORS = 10_000

MAX_MISLABELLED_EXAMPLES = 6
MIN_Z_SCORE = 3.0
SCALE_QUANTILE = 0.85  # estimates a class's standard deviation; label noise must be rarer than 1 - this
MIN_GENUINE_PAIRS_PER_IMAGE = 4
MIN_AGREEMENT = 0.8


@dataclass(frozen=True)
class ScoredPair:
    first_index: int
    second_index: int
    is_genuine: bool
    score: float
    threshold: float

    @classmethod
    def from_result(cls, result: Result, index: int, is_swapped: bool = False) -> ScoredPair:
        images = int(result.first[index]), int(result.second[index])
        first, second = images[::-1] if is_swapped else images
        return cls(first, second, bool(result.same[index]), float(result.score[index]), float(result.thresholds[index]))


@dataclass(frozen=True)
class ErrorSummary:
    """The misclassification count and examples of either the genuine or the impostor pairs."""

    error_count: int
    pair_count: int
    examples: list[ScoredPair]

    @property
    def error_rate(self) -> float:
        return self.error_count / self.pair_count


def summarize_errors(result: Result, is_genuine: bool) -> ErrorSummary:
    """Return the false rejects of `result` if `is_genuine`, and otherwise its false accepts.

    The examples are the errors with the largest distance between score and threshold.
    """
    is_in_class = result.same == is_genuine
    error_indices = np.flatnonzero(is_in_class & ((result.score >= result.threshold) != is_genuine))
    image_counts: Counter[int] = Counter()
    examples: dict[frozenset[int], ScoredPair] = {}  # a pair list may contain a pair twice
    for index in _sort_pairs_by_margin(result, error_indices)[:MAX_SEARCHED_ERRORS]:
        images = frozenset((result.first[index], result.second[index]))
        if images not in examples and all(image_counts[image] < MAX_EXAMPLES_PER_IMAGE for image in images):
            image_counts.update(images)
            examples[images] = ScoredPair.from_result(result, index)
        if len(examples) == MAX_ERROR_EXAMPLES:
            break
    return ErrorSummary(len(error_indices), int(is_in_class.sum()), list(examples.values()))


def _sort_pairs_by_margin(result: Result, indices: np.ndarray) -> np.ndarray:
    """Return the pair `indices` into `result`, sorted by descending distance between score and threshold."""
    return indices[np.argsort(-np.abs(result.score[indices] - result.thresholds[indices]), kind="stable")]


def find_mislabelled_pairs(result: Result) -> np.ndarray | None:
    """Return the indices of the probably mislabelled pairs of `result`.

    Return None if there are none and the class distributions overlap too much for outlier detection.
    """
    outlier_masks = [mask for label in (True, False) if (mask := _find_score_outliers(result, label)) is not None]
    indices = np.flatnonzero(np.any([*outlier_masks, _find_outlier_image_pairs(result)], axis=0))
    return indices if outlier_masks or len(indices) else None


def _find_score_outliers(result: Result, is_genuine: bool) -> np.ndarray | None:
    """Return a mask of the outliers of one class of `result` that reach the other class's interquartile range.

    `is_genuine` selects the class. Return None if the other class's median would not be an outlier.
    """
    is_in_class = result.same == is_genuine
    scores = -result.score if is_genuine else result.score  # increasing towards the other class
    median, tail = np.quantile(scores[is_in_class], [0.5, SCALE_QUANTILE])
    standard_deviation = (tail - median) / special.ndtri(SCALE_QUANTILE)  # one-sided, as the scores are skewed
    other_quartile, other_median = np.quantile(scores[~is_in_class], [0.25, 0.5])
    if other_median <= median + MIN_Z_SCORE * standard_deviation:
        return None
    z_score = max(MIN_Z_SCORE, -special.ndtri(1 / is_in_class.sum()))  # about one pair exceeds this by chance
    return is_in_class & (scores > median + z_score * standard_deviation) & (scores >= other_quartile)


def _find_outlier_image_pairs(result: Result) -> np.ndarray:
    """Return a mask of the low-scoring genuine pairs of `result` that contain an outlier image.

    An outlier image has impostor-level scores with the other images of its identity, whose other pairs are accepted.
    """
    is_low = result.same & (result.score < np.minimum(result.threshold, np.quantile(result.score[~result.same], 0.75)))
    indices = np.flatnonzero(result.same)
    if is_low[indices].mean() > 1 - SCALE_QUANTILE:  # too frequent for label noise
        return np.zeros_like(is_low)
    # Each genuine pair is listed twice, once for each of its images.
    images = np.concatenate([result.first[indices], result.second[indices]])
    partners = np.roll(images, len(indices))
    indices = np.tile(indices, 2)
    is_accepted = result.score[indices] >= result.thresholds[indices]
    pair_counts, accept_counts = np.bincount(images), np.bincount(images, is_accepted)
    is_outlier = pair_counts >= MIN_GENUINE_PAIRS_PER_IMAGE
    is_outlier &= np.bincount(images, is_low[indices]) >= MIN_AGREEMENT * pair_counts
    partner_pair_counts = np.bincount(images, pair_counts[partners] - 1)
    partner_accept_counts = np.bincount(images, accept_counts[partners] - is_accepted)
    is_outlier &= (partner_pair_counts > 0) & (partner_accept_counts >= MIN_AGREEMENT * partner_pair_counts)
    return is_low & (np.bincount(indices, is_outlier[images], minlength=len(is_low)) > 0)


def select_mislabelled_examples(result: Result, indices: np.ndarray) -> list[tuple[ScoredPair, int]]:
    """Greedily select the images that occur in the most mislabelled pairs of `result`, which are at `indices`.

    Return, per image, its pair with the largest margin, in which it is `first_index`, and its pair count.
    """
    examples: list[tuple[ScoredPair, int]] = []
    indices = _sort_pairs_by_margin(result, indices)
    while len(indices) and len(examples) < MAX_MISLABELLED_EXAMPLES:
        pairs = np.column_stack([result.first[indices], result.second[indices]])
        image = pairs.flat[np.bincount(pairs.ravel())[pairs].argmax()]
        has_image = (pairs == image).any(axis=1)
        index = indices[has_image.argmax()]
        examples.append((ScoredPair.from_result(result, index, result.first[index] != image), int(has_image.sum())))
        indices = indices[~has_image]
    return examples
