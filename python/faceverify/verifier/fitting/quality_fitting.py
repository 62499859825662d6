"""Fitting the quality model, on groups of impostors that share a degradation."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize
from sklearn.utils.extmath import randomized_svd
from tqdm import tqdm

from faceverify.verifier.fitting.calibration import REFERENCE_FAR
from faceverify.verifier.fitting.degradations import OPERATIONS, degrade_faces
from faceverify.verifier.image_quality import QualityModel, compute_features, compute_pair_quality
from faceverify.verifier.thresholds import convert_to_fisher

MAX_GROUP_SIZE = 32
MIN_STRENGTH_COUNT, MAX_STRENGTH_COUNT = 3, 10  # per operation
FOLD_COUNT = 6
MAX_COMPONENT_COUNT = 256
RIDGE = 0.1  # of the mean variance of the components
FULL_QUALITY_FRACTION = 2 / 3  # of the undegraded faces
MIN_FITTED_PAIR_QUALITY = 0.5  # poorer pairs have scores near 1, whose artanh would dominate the margin
MIN_REFERENCE_THRESHOLD = 0.1
MARGIN_SAFETY_FACTOR = 1.3  # the fitted margin keeps the mean rate of all degradations, which some of them exceed
COEFFICIENT_BOUNDS = ([0, 0, -np.inf], np.inf)  # no feature may raise the quality of a face unlike all the fitted ones


class DegradedGroups(NamedTuple):
    """Groups of faces of different identities. All the faces of a group have the same degradation."""

    embeddings: np.ndarray  # (n_groups, group_size, n_dimensions)
    labels: np.ndarray  # (n_groups, group_size)
    operation_indices: np.ndarray  # (n_groups,), of the main operation


def embed_degraded_groups(
    faces: Sequence[np.ndarray],
    labels: np.ndarray,
    embed_faces: Callable[[list[np.ndarray]], np.ndarray],
    rng: np.random.Generator,
) -> DegradedGroups:
    """Return groups of `faces` with distinct `labels`, for every operation at several strengths.

    More `faces` give more strengths, so that `embed_faces` runs on a number in proportion to theirs.
    """
    group_size = min(MAX_GROUP_SIZE, labels.max() + 1)
    strength_count = np.clip(2 * len(faces) // (len(OPERATIONS) * group_size), MIN_STRENGTH_COUNT, MAX_STRENGTH_COUNT)
    operation_indices = np.repeat(np.arange(len(OPERATIONS)), strength_count)
    strengths = np.tile(np.arange(1, strength_count + 1) / strength_count, len(OPERATIONS))
    embeddings, group_labels = [], []
    for index in tqdm(range(len(strengths)), "Fitting quality", unit="group", leave=False, disable=None):
        group_labels.append(rng.choice(labels.max() + 1, group_size, replace=False))
        group = [faces[int(rng.choice(np.flatnonzero(labels == label)))] for label in group_labels[-1]]
        operation = OPERATIONS[index // int(strength_count)]
        embeddings.append(embed_faces(degrade_faces(group, operation, strengths[index], rng)))
    return DegradedGroups(np.array(embeddings), np.array(group_labels), operation_indices)


def fit_quality_model(
    embeddings: np.ndarray, labels: np.ndarray, groups: DegradedGroups, threshold: float
) -> tuple[QualityModel, np.ndarray]:
    """Return the quality model of undegraded `embeddings` with `labels` and of `groups`, and the former's qualities.

    `threshold` is that of good faces at REFERENCE_FAR. The model is cross-fitted: a face's features come from other
    identities and other operations, so the margin holds for degradations that were not simulated.
    """
    features, group_features = _cross_fit_features(embeddings, labels, groups)
    group_size = groups.labels.shape[1]
    centroids = groups.embeddings.mean(axis=1)
    group_scores = (group_size * np.einsum("gnd,gd->gn", groups.embeddings, centroids) - 1) / (group_size - 1)
    mean_impostor_scores = np.append(embeddings @ embeddings.mean(axis=0), group_scores)
    # Two faces that share a component of length c in their unit embeddings have an expected score of c squared.
    shared_lengths = np.sqrt(mean_impostor_scores.clip(0))
    coefficients = optimize.lsq_linear(np.vstack([features, *group_features]), shared_lengths, COEFFICIENT_BOUNDS).x
    offset = min(np.quantile(features @ coefficients, FULL_QUALITY_FRACTION), 0.999)
    coefficients = ((coefficients - [0, 0, offset]) / (1 - offset)).astype(np.float32)

    fisher_threshold = float(convert_to_fisher(threshold))
    group_qualities = 1 - np.clip(group_features @ coefficients, 0, 1)
    model = QualityModel(
        centroids=centroids,
        basis=_fit_basis(embeddings),
        coefficients=coefficients,
        margin=MARGIN_SAFETY_FACTOR * _fit_margin(groups.embeddings, group_qualities, fisher_threshold),
        reference_threshold=max(fisher_threshold, MIN_REFERENCE_THRESHOLD),
    )
    return model, 1 - np.clip(features @ coefficients, 0, 1)


def _cross_fit_features(
    embeddings: np.ndarray, labels: np.ndarray, groups: DegradedGroups
) -> tuple[np.ndarray, np.ndarray]:
    """Return the features of `embeddings` and of the faces in `groups`, fitted without their identities.

    The features of a degraded face are also fitted without the groups of its main operation.
    """
    features = np.empty((len(embeddings), 3))
    group_features = np.empty((*groups.labels.shape, 3))
    for fold in range(FOLD_COUNT):
        is_held_out, is_member_held_out = labels % FOLD_COUNT == fold, groups.labels % FOLD_COUNT == fold
        basis = _fit_basis(embeddings[~is_held_out])
        centroids = groups.embeddings.mean(axis=1, where=~is_member_held_out[..., None])
        features[is_held_out] = compute_features(embeddings[is_held_out], centroids, basis)
        for operation_index in np.unique(groups.operation_indices):
            has_operation = groups.operation_indices == operation_index
            mask = is_member_held_out & has_operation[:, None]
            group_features[mask] = compute_features(groups.embeddings[mask], centroids[~has_operation], basis)
    return features, group_features


def _fit_basis(embeddings: np.ndarray) -> np.ndarray:
    """Return B such that 1 - |Bx|^2 is proportional to x' inverse(S + ridge) x, for the second moments S."""
    component_count = min(MAX_COMPONENT_COUNT, *embeddings.shape)
    _, singular_values, axes = randomized_svd(embeddings, component_count, n_iter=1, random_state=0)
    variances = np.square(singular_values)
    return axes * np.sqrt(variances / (variances + RIDGE * variances.mean()))[:, None]


def _fit_margin(group_embeddings: np.ndarray, group_qualities: np.ndarray, fisher_threshold: float) -> float:
    """Return the lowest margin over `fisher_threshold` that keeps REFERENCE_FAR among the poor pairs within groups.

    If the pairs of quality 1 have a higher rate, the margin keeps that one. Their degradation was not detected, and a
    margin that corrected for it in pairs of almost that quality would be arbitrarily large.
    """
    rows, columns = np.triu_indices(group_qualities.shape[1], 1)
    scores = convert_to_fisher((group_embeddings @ group_embeddings.mT)[:, rows, columns])
    pair_qualities = compute_pair_quality(group_qualities[:, rows], group_qualities[:, columns])
    is_poor = (pair_qualities >= MIN_FITTED_PAIR_QUALITY) & (pair_qualities < 1)
    required_margins = (scores[is_poor] - fisher_threshold) / (1 - pair_qualities[is_poor])
    undetected_far = np.append(scores[pair_qualities == 1] >= fisher_threshold, False).mean()
    return float(np.quantile(np.append(required_margins.clip(0), 0), 1 - max(REFERENCE_FAR, undetected_far)))
