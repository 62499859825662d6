"""Identity-disjoint cross-validation: nothing is fitted on the pairs, images or identities of the test fold."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from caffe.system.parallel import count_available_cores
from faceverify.datasets.pair_sets.pair_set import PairSet
from faceverify.errors import InputError
from faceverify.evaluation.metrics import find_best_threshold
from faceverify.evaluation.scores import Scores, format_class_counts

HELD_OUT_FRACTION = 0.2  # of the training folds
MIN_CONCURRENT_FOLDS = 3  # fewer folds on one core each are slower than one fold on many cores

type ScoreFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Scorer(Protocol):
    """A method that scores pairs of image indices into one pair set. A higher score means more similar."""

    is_supervised: bool  # whether `fit` uses identity labels, which biases the scores of those identities

    def fit(self, image_indices: np.ndarray, identity_indices: np.ndarray) -> tuple[ScoreFunction, dict[str, Any]]:
        """Fit on the images at `image_indices`, whose labels are `identity_indices`.

        Return the score function and the fit's metadata for metrics.json.
        """

    def prepare_fits(self) -> int:
        """Import the libraries that `fit` uses, and return the number of fits that may run concurrently."""

    def describe_settings(self, fit_source: str) -> dict[str, Any]:
        """Return the scorer's entries for metrics.json. Their `fitted_on` maps each fitted step to `fit_source`."""


@dataclass(frozen=True, eq=False)
class Split:
    """The training data for one test fold."""

    fit_images: np.ndarray  # image indices
    threshold_pairs: np.ndarray  # a mask of the pairs that select the threshold
    genuine_fraction: float  # of all training pairs


def create_split(pairs: PairSet, fold: int, supervised: bool) -> Split:
    """Return the training split of `pairs` for the test fold with the index `fold`.

    If `supervised` is true, the fit and the threshold use disjoint identities.
    """
    training_identities = np.setdiff1d(pairs.identity_indices, pairs.get_identities(pairs.fold == fold))
    is_training = pairs.select_identity_pairs(training_identities)
    if not pairs.has_both_classes(is_training):
        counts = format_class_counts(pairs.same[is_training])
        reason = f"the identities outside fold {fold + 1} have {counts}; fitting needs at least 1 of each"
        raise InputError(f"{pairs.name}: {reason}. Use identity-disjoint folds, or a list without folds")
    images = pairs.get_image_indices(is_training)
    genuine_fraction = float(pairs.same[is_training].mean())
    if not supervised:
        return Split(images, is_training, genuine_fraction)
    held_out = _select_held_out_identities(pairs, fold, is_training)
    fit_images = images[~np.isin(pairs.identity_indices[images], held_out)]
    return Split(fit_images, is_training & pairs.select_identity_pairs(held_out), genuine_fraction)


def _select_held_out_identities(pairs: PairSet, fold: int, is_training: np.ndarray) -> np.ndarray:
    """Return the identities that select the threshold, among those of the pairs in the mask `is_training`.

    They are the identities of the folds after `fold` or, if too few would remain for fitting, a random half.
    """
    identities = pairs.get_identities(is_training)
    held_out_fold_count = max(1, round(HELD_OUT_FRACTION * (pairs.fold_count - 1)))
    next_folds = (fold + 1 + np.arange(held_out_fold_count)) % pairs.fold_count
    held_out = pairs.get_identities(is_training & np.isin(pairs.fold, next_folds))
    is_held_out = is_training & pairs.select_identity_pairs(held_out)
    if len(held_out) <= 0.6 * len(identities) and pairs.has_both_classes(is_held_out):
        return held_out
    rng = np.random.default_rng(fold)
    for _ in range(100):
        held_out = rng.permutation(identities)[: len(identities) // 2]
        if pairs.has_both_classes(is_training & pairs.select_identity_pairs(held_out)):
            return held_out
    reason = f"the {len(identities)} identities outside fold {fold + 1} are too few to fit LMNN and the threshold"
    raise InputError(f"{pairs.name}: {reason} on disjoint subsets. Add identities, or use --no-lmnn")


def check_folds(pairs: PairSet) -> None:
    """Raise InputError unless `pairs` has at least two folds, each with genuine and impostor pairs."""
    if pairs.fold_count < 2:
        raise InputError(f"{pairs.name} has {pairs.fold_count} fold(s); cross-validation needs at least two folds")
    for fold in range(pairs.fold_count):
        if not pairs.has_both_classes(pairs.fold == fold):
            counts = format_class_counts(pairs.same[pairs.fold == fold])
            raise InputError(f"{pairs.name}: fold {fold + 1} needs both genuine and impostor pairs; got {counts}")


def plan_splits(pairs: PairSet, supervised: bool) -> list[Split]:
    """Return `create_split(pairs, fold, supervised)` for every fold.

    Raises InputError if `pairs` cannot be cross-validated.
    """
    check_folds(pairs)
    return [create_split(pairs, fold, supervised) for fold in range(pairs.fold_count)]


def _map_folds[T](evaluate_fold: Callable[[int], T], pairs: PairSet, max_thread_count: int) -> list[T]:
    """Return `evaluate_fold(fold)` for each fold of `pairs`, computed in at most `max_thread_count` threads.

    A third of a fit with LMNN is serial, so concurrent folds on one core each are faster than parallel matrix products.
    """
    folds = range(pairs.fold_count)
    show_progress = partial(tqdm, desc=pairs.name, total=len(folds), unit="fold", leave=False, disable=None)
    core_count = count_available_cores()
    thread_count = min(max_thread_count, core_count)
    if thread_count == 1 or thread_count < min(MIN_CONCURRENT_FOLDS, core_count):
        return list(show_progress(map(evaluate_fold, folds)))
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(thread_count) as pool:
        return list(show_progress(pool.map(evaluate_fold, folds)))


def cross_validate(pairs: PairSet, scorer: Scorer) -> Scores:
    """Score each fold with a fit and a threshold from the other folds.

    Parameters
    ----------
    pairs : PairSet
    scorer : Scorer
        Its image indices refer to `pairs.images`.

    Returns
    -------
    Scores

    Raises
    ------
    InputError
        If `pairs` cannot be split into identity-disjoint training and test data.
    """
    splits = plan_splits(pairs, scorer.is_supervised)
    scores, thresholds = np.empty(len(pairs.same)), np.empty(len(pairs.same))

    def evaluate_fold(fold: int) -> dict[str, Any]:
        """Set the fold's `scores` and `thresholds`, and return the metadata of its fit."""
        split = splits[fold]
        labels = pairs.identity_indices[split.fit_images]
        score_pairs, metadata = scorer.fit(split.fit_images, labels)
        is_test = pairs.fold == fold
        scores[is_test] = score_pairs(pairs.first[is_test], pairs.second[is_test])
        tuning_scores = score_pairs(pairs.first[split.threshold_pairs], pairs.second[split.threshold_pairs])
        tuning_labels = pairs.same[split.threshold_pairs]
        thresholds[is_test] = find_best_threshold(tuning_scores, tuning_labels, split.genuine_fraction)
        counts = {"images": len(labels), "people": len(set(labels)), "threshold_pairs": len(tuning_scores)}
        return counts | metadata

    fits = _map_folds(evaluate_fold, pairs, scorer.prepare_fits())
    fit_source = threshold_source = "the other folds, without the scored fold's people"
    if scorer.is_supervised:
        fit_source += " or the threshold's"
        threshold_source = "people of the other folds, held out from every fit"
    details = scorer.describe_settings(fit_source)
    details["fitted_on"]["threshold"] = threshold_source
    details |= {"people_from": "names" if pairs.has_identity_names else "same-person pairs", "fits": fits}
    first, second = np.array(pairs.images)[[pairs.first, pairs.second]]
    return Scores(pairs.name, first, second, pairs.same, pairs.fold, scores, thresholds, details=details)
