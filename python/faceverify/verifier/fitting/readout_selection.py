"""Selecting fusion, PCA and LMNN by cross-fitting: a step is accepted only if it helps on held-out identities."""

from dataclasses import dataclass, replace
from itertools import combinations, product

import numpy as np
from scipy import special

from faceverify.backends.base import Blobs
from faceverify.config import ReadoutConfig
from faceverify.metric_learning.projection import MAX_LMNN_DIMENSIONS, fit_projection, normalize_rows
from faceverify.verifier.encoder import Readout
from faceverify.verifier.fitting.error_rates import PairScores

FOLD_COUNT = 5
MIN_TEST_IDENTITIES = 15  # with at least two images; with fewer, the t-test has too little power
CONFIDENCE = 0.95
FUSION_WEIGHTS = (ReadoutConfig.alpha, 0.5)
SMALL_PCA_SIZE = 64


@dataclass(frozen=True)
class ReadoutMethod:
    """The hyperparameters of a Readout. `pca` is as in `fit_projection`, or None for no projection."""

    blob_weights: dict[str, float]
    pca: int | None = None
    lmnn: bool = False


@dataclass(frozen=True)
class Trial:
    """An evaluated step, with the true-accept rates on held-out identities without and with it."""

    step: str
    rate_before: float
    rate_after: float
    is_accepted: bool


def has_enough_identities(labels: np.ndarray) -> bool:
    """Return whether `labels` has at least MIN_TEST_IDENTITIES identities with two or more images."""
    return bool(np.sum(np.bincount(labels) > 1) >= MIN_TEST_IDENTITIES)


def cross_fit_readout(
    method: ReadoutMethod, blobs: Blobs, labels: np.ndarray, folds: np.ndarray
) -> tuple[Readout, PairScores]:
    """Return a readout of `method` fitted to `blobs` and `labels`, and the cross-fitted scores of all pairs.

    There is one fit per pair of `folds`, so each pair is scored by a projection fitted on neither of its identities.

    The returned readout is one of those fits. A fit on all identities, or an ensemble of the fits, would have another
    score distribution, and so not the measured rates.
    """
    readout = Readout(method.blob_weights)
    if method.pca is None:
        return readout, PairScores.from_embeddings(readout(blobs), labels)
    fused = readout.fuse_blobs(blobs)
    matrix = np.empty((len(labels), len(labels)), np.float32)
    for held_out_folds in combinations(range(FOLD_COUNT), 2):
        is_held_out = np.isin(folds, held_out_folds)
        projection, _ = fit_projection(fused[~is_held_out], labels[~is_held_out], method.pca, method.lmnn)
        embeddings = normalize_rows(projection(fused[is_held_out]))
        matrix[np.ix_(is_held_out, is_held_out)] = embeddings @ embeddings.T
    return Readout(method.blob_weights, projection), PairScores(matrix, labels)


def select_readout(
    blobs: Blobs, labels: np.ndarray, far: float, rng: np.random.Generator
) -> tuple[Readout, PairScores, list[Trial]]:
    """Return the best readout of `blobs`, its cross-fitted scores, and the trial of each step.

    Fusion, PCA and LMNN are added greedily to the first of `blobs`, and compared at the false-accept rate `far`.
    `labels` are the identities of the images, and `rng` assigns them to folds.
    """
    main_blob, *other_blobs = blobs
    folds = _assign_folds(labels, rng)
    best_method = ReadoutMethod({main_blob: 1.0})
    best_readout, best_scores = cross_fit_readout(best_method, blobs, labels, folds)
    trials = []

    def try_method(step: str, method: ReadoutMethod) -> None:
        nonlocal best_method, best_readout, best_scores
        readout, scores = cross_fit_readout(method, blobs, labels, folds)
        trials.append(run_paired_t_test(step, best_scores, scores, far))
        if trials[-1].is_accepted:
            best_method, best_readout, best_scores = method, readout, scores

    for other_blob, alpha in product(other_blobs, FUSION_WEIGHTS):
        step = f"Fusion: {alpha:g} {other_blob} + {1 - alpha:g} {main_blob}"
        try_method(step, ReadoutMethod({other_blob: alpha, main_blob: 1 - alpha}))
    dimension_count = blobs[main_blob].shape[1]
    rank = int(np.sort(np.bincount(folds))[:-2].sum()) - 1  # of the smallest training split
    large_pca_size = 0 if dimension_count <= MAX_LMNN_DIMENSIONS else min(ReadoutConfig.pca, rank)
    try_method(f"PCA to {large_pca_size}" if large_pca_size else "Centring", replace(best_method, pca=large_pca_size))
    if min(rank, large_pca_size or dimension_count) > SMALL_PCA_SIZE:
        try_method(f"PCA to {SMALL_PCA_SIZE}", replace(best_method, pca=SMALL_PCA_SIZE))
    lmnn_pca_size = large_pca_size if best_method.pca is None else best_method.pca
    try_method("LMNN", replace(best_method, pca=lmnn_pca_size, lmnn=True))
    return best_readout, best_scores, trials


def _assign_folds(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the fold index of each item of `labels`.

    Identities are assigned round-robin in order of image count, to balance the folds. `rng` breaks ties.
    """
    sizes = np.bincount(labels)
    return (np.argsort(np.lexsort([rng.permutation(len(sizes)), sizes])) % FOLD_COUNT)[labels]


def run_paired_t_test(step: str, baseline_scores: PairScores, step_scores: PairScores, far: float) -> Trial:
    """Return the trial of `step`, which compares `step_scores` with `baseline_scores`.

    The step is accepted if a one-sided paired t-test finds a lower mean loss per identity, and the true-accept rate at
    `far` does not decrease.
    """
    losses_before, rate_before = _compute_losses(baseline_scores, far)
    losses_after, rate_after = _compute_losses(step_scores, far)
    gains = losses_before - losses_after
    critical_gain = special.stdtrit(len(gains) - 1, CONFIDENCE) * gains.std(ddof=1) / np.sqrt(len(gains))
    return Trial(step, rate_before, rate_after, bool(gains.mean() > critical_gain and rate_after >= rate_before))


def _compute_losses(scores: PairScores, far: float) -> tuple[np.ndarray, float]:
    """Return the mean loss of each identity's genuine pairs in `scores`, and the true-accept rate at `far`.

    A pair's loss is the logarithm of the false-accept rate at its score, clipped below at `far / 10`. Unlike an error
    count at one threshold, this distinguishes methods on few identities.
    """
    impostor_scores = scores.get_impostor_scores()
    rows, columns = np.nonzero(scores.get_pair_mask(genuine=True))
    pair_fars = 1 - np.searchsorted(impostor_scores, scores.matrix[rows, columns]) / len(impostor_scores)
    labels = np.unique(scores.labels[rows], return_inverse=True)[1]
    losses = np.bincount(labels, np.log(np.maximum(pair_fars, far / 10))) / np.bincount(labels)
    return losses, float(np.mean(pair_fars <= far))
