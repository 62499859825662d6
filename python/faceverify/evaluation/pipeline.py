"""Scoring of one pair set from a features file: fusion, label and size checks, and cross-validation."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from faceverify.datasets.pair_sets.pair_list import INVERTED_LABELS_REMEDY
from faceverify.datasets.pair_sets.pair_set import PairSet
from faceverify.errors import InputError
from faceverify.evaluation.config import ScoringConfig
from faceverify.evaluation.cross_validation import cross_validate, plan_splits
from faceverify.evaluation.metrics import Roc
from faceverify.evaluation.scorers import CosineScorer, PairHeadScorer, fuse_features
from faceverify.evaluation.scores import Scores
from faceverify.storage.features import Features

# Below these sizes, PCA and LMNN scored worse than the plain cosine on subsets of ORL and of CelebA's partition 1.
MIN_FIT_IDENTITIES = 25
MIN_FIT_IMAGES = 200
MIN_IMAGES_PER_DIMENSION = 2  # replaces MIN_FIT_IMAGES for low-dimensional features

MAX_INVERTED_AUC = 0.3
MIN_INVERTED_Z_SCORE = 3  # standard errors below an AUC of 0.5


def score_pair_set(pairs: PairSet, features: Features, config: ScoringConfig) -> Scores:
    """Cross-validate features on a pair set.

    Parameters
    ----------
    pairs : PairSet
    features : Features
        It must include every image of `pairs`.
    config : ScoringConfig
        Its optional steps are skipped if `pairs` is too small to fit them.

    Returns
    -------
    Scores

    Raises
    ------
    InputError
        If features are missing or degenerate, the labels look inverted, or `pairs` cannot be cross-validated.
    """
    vectors = fuse_features(features, pairs.find_feature_rows(features.paths), config.alpha)
    config, skipped_steps = _skip_unfittable_steps(pairs, config, vectors.shape[1])
    cosine_scorer = CosineScorer(vectors, config, features.provenance)
    cosines = cosine_scorer.compute_cosines(None, pairs.first, pairs.second)
    _check_label_polarity(pairs, cosines)
    scorer = PairHeadScorer(vectors, *config.head, features.provenance) if config.head else cosine_scorer
    scores = cross_validate(pairs, scorer)
    details: dict[str, Any] = {"skipped": skipped_steps}
    match operating_point := features.provenance.get("operating_point", {}):
        case {"far": float() as far, "threshold": float() as threshold}:
            details["deployed"] = {
                "far": far,
                "threshold": threshold,
                "false_accepts": float((cosines[~pairs.same] >= threshold).mean()),
                "true_accepts": float((cosines[pairs.same] >= threshold).mean()),
                "is_calibration_set": operating_point.get("is_calibration_set") is True,
            }
    return replace(scores, details=scores.details | details)


def _check_label_polarity(pairs: PairSet, cosines: np.ndarray) -> None:
    """Raise InputError if the genuine pairs have significantly lower `cosines` than the impostor pairs."""
    auc = Roc.from_scores(cosines, pairs.same).auc
    genuine_count, impostor_count = int(pairs.same.sum()), int((~pairs.same).sum())
    standard_error = math.sqrt((len(cosines) + 1) / (12 * genuine_count * impostor_count))  # Mann-Whitney, at AUC 0.5
    if auc < min(MAX_INVERTED_AUC, 0.5 - MIN_INVERTED_Z_SCORE * standard_error):
        evidence = f"the impostor pairs are more similar than the genuine pairs (AUC {auc:.2f})"
        raise InputError(f"{pairs.name}: the labels look inverted, as {evidence}. {INVERTED_LABELS_REMEDY}")


def _skip_unfittable_steps(
    pairs: PairSet, config: ScoringConfig, dimension_count: int
) -> tuple[ScoringConfig, dict[str, str]]:
    """Return `config` without the optional steps that `pairs` is too small to fit, and the reasons by step name.

    `dimension_count` is the number of feature dimensions.
    """
    reasons = {}
    for step in "lmnn", "pca":  # without LMNN no identities are held out, which leaves more for PCA
        is_optional = getattr(config, step) and step in config.optional_steps
        if is_optional and (reason := _describe_missing_data(pairs, config.lmnn, dimension_count)):
            config = replace(config, lmnn=False) if step == "lmnn" else replace(config, pca=0)
            reasons[step] = reason
    return config, reasons


def _describe_missing_data(pairs: PairSet, supervised: bool, dimension_count: int) -> str | None:
    min_image_count = min(MIN_FIT_IMAGES, MIN_IMAGES_PER_DIMENSION * dimension_count)
    requirement = f"it needs {MIN_FIT_IDENTITIES} identities and {min_image_count} images for fitting"
    try:
        splits = plan_splits(pairs, supervised)
    except InputError:
        return f"{requirement}, and separate identities for the threshold"
    identity_count = min(len(set(pairs.identity_indices[split.fit_images])) for split in splits)
    image_count = min(len(split.fit_images) for split in splits)
    if identity_count < MIN_FIT_IDENTITIES or image_count < min_image_count:
        return f"{requirement}, and the smallest training split has {identity_count:,} and {image_count:,}"
    return None
