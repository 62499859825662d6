"""Selection of LMNN's default shrinkage, from the ratio of samples to features and by cross-validation."""

import math
from collections.abc import Callable

import numpy as np
from sklearn.neighbors import NearestNeighbors

# Tuned on synthetic classes in 8 to 128 dimensions, by nearest-neighbour accuracy on unseen classes.
MAX_SHRINKAGE = 10.0
UNREGULARIZED_SAMPLES_PER_FEATURE = 60
CANDIDATE_FACTORS = (1, 0.1, 0)
FOLD_COUNT = 3
SUFFICIENT_HELD_OUT_COUNT = 200  # no further fold is fitted once this many points have been classified
MIN_CLASSES_TO_HOLD_OUT = 15
MIN_Z_SCORE = 2

# (points, labels, shrinkage) -> the fitted linear map
type FitFunction = Callable[[np.ndarray, np.ndarray, float], np.ndarray]


def select_shrinkage(x: np.ndarray, labels: np.ndarray, fit_map: FitFunction) -> float:
    """Return the shrinkage for points `x` with class indices `labels`.

    The ratio of samples to features gives an upper bound. That bound prevents learning where the Euclidean metric is
    inaccurate, as with features in different units. A lower candidate is therefore selected if the map that `fit_map`
    returns for it classifies held-out points significantly better, by McNemar's test.
    """
    is_anchor = np.bincount(labels)[labels] > 1
    ratio = int(is_anchor.sum()) / x.shape[1]
    upper_bound = MAX_SHRINKAGE * max(0.0, 1 - ratio / UNREGULARIZED_SAMPLES_PER_FEATURE)
    if not upper_bound or ratio < 1:  # with fewer samples than features, a lower one always overfits some directions
        return upper_bound
    candidates = [factor * upper_bound for factor in CANDIDATE_FACTORS]
    is_correct = _cross_validate(x[is_anchor], labels[is_anchor], candidates, fit_map)
    best = 0
    for index in range(1, len(candidates)):
        differences = is_correct[index].astype(int) - is_correct[best]
        if differences.sum() > MIN_Z_SCORE * math.sqrt(np.count_nonzero(differences)):
            best = index
    return candidates[best]


def _cross_validate(x: np.ndarray, labels: np.ndarray, candidates: list[float], fit_map: FitFunction) -> np.ndarray:
    """Return a boolean array of shape (n_candidates, n_held_out) of correct 1-nearest-neighbour classifications.

    For each shrinkage in `candidates`, `fit_map` fits a linear map to the training folds of the points `x` and their
    class `labels`. The held-out points are classified after that map.
    """
    classes, labels = np.unique(labels, return_inverse=True)
    holds_out_classes = len(classes) >= MIN_CLASSES_TO_HOLD_OUT  # tests generalisation to unseen classes
    ranks = np.argsort(np.argsort(labels, kind="stable"))
    folds = (labels if holds_out_classes else ranks) % FOLD_COUNT
    is_correct = np.empty((len(candidates), 0), bool)
    for fold in range(FOLD_COUNT):
        if len(classes) < 2 or is_correct.shape[1] >= SUFFICIENT_HELD_OUT_COUNT:
            break
        is_held_out = folds == fold
        results = []
        for shrinkage in candidates:
            points = x @ fit_map(x[~is_held_out], labels[~is_held_out], shrinkage).T
            neighbors = NearestNeighbors(n_neighbors=1).fit(points).kneighbors(return_distance=False)[:, 0]
            results.append((labels[neighbors] == labels)[is_held_out])
        is_correct = np.hstack([is_correct, results])
    return is_correct
