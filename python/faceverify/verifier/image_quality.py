"""Face quality, and the margin that it adds to a threshold.

A net embeds all noisy, blurred or occluded faces alike, so their impostor pairs score high. Quality is 1 for a face
like most calibration faces, and falls to 0 as its embedding describes the degradation instead of the identity.
"""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import ArrayLike

from faceverify.config import Preprocessing

MIN_PAIR_QUALITY = 0.7  # a pair below this is never accepted; its threshold would reject almost every genuine pair
MIN_NOVELTY = 1e-4
MEASUREMENT_SIZE = 64
MIN_SHARPNESS = 3.0  # the first percentile of CelebA's validation faces
MIN_NON_BLANK_SHARPNESS = 0.25


@dataclass(frozen=True, eq=False)
class QualityModel:
    """Computes quality from an embedding. It holds averages over many identities, and no individual's embedding.

    Attributes
    ----------
    centroids : ndarray of shape (n_degradations, n_dimensions)
        The mean embedding of the faces with each degradation.
    basis : ndarray of shape (n_components, n_dimensions)
        The principal axes of undegraded embeddings, scaled by their shrinkage factors.
    coefficients : ndarray of shape (3,)
        Of the linear map from `compute_features` to one minus quality.
    margin : float
        The increase of a threshold's artanh at a pair quality of 0. It falls linearly to 0 at a pair quality of 1.
    reference_threshold : float
        The artanh of the threshold that `margin` was measured at. The margin grows in proportion to a higher one.
    """

    centroids: np.ndarray
    basis: np.ndarray
    coefficients: np.ndarray
    margin: float
    reference_threshold: float

    def compute_qualities(self, embeddings: np.ndarray) -> np.ndarray:
        return 1 - np.clip(compute_features(embeddings, self.centroids, self.basis) @ self.coefficients, 0, 1)

    def raise_thresholds(self, fisher_thresholds: np.ndarray, pair_qualities: np.ndarray) -> np.ndarray:
        """Return `fisher_thresholds`, which are artanh of cosines, plus the margins for `pair_qualities`."""
        margins = self.margin * (1 - pair_qualities)
        return fisher_thresholds + margins * np.maximum(1, fisher_thresholds / self.reference_threshold)

    def lower_scores(self, fisher_scores: np.ndarray, pair_qualities: np.ndarray) -> np.ndarray:
        """Return the highest thresholds at which `fisher_scores` are accepted: the inverse of `raise_thresholds`."""
        margins = self.margin * (1 - pair_qualities)
        return np.minimum(fisher_scores - margins, fisher_scores / (1 + margins / self.reference_threshold))


def compute_features(embeddings: np.ndarray, centroids: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Return, for each of `embeddings`, its highest score with `centroids`, its novelty, and 1.

    Novelty is the logarithm of the regularised Mahalanobis distance that `basis` defines. It is high for degradations
    that no centroid represents.
    """
    novelties = np.log(np.maximum(1 - np.square(embeddings @ basis.T).sum(axis=1), MIN_NOVELTY))
    return np.column_stack([(embeddings @ centroids.T).max(axis=1), novelties, np.ones_like(novelties)])


def compute_pair_quality(quality_a: ArrayLike, quality_b: ArrayLike) -> np.ndarray:
    """Return the quality of pairs of faces. It is 1 if either face has quality 1, as they then share no degradation."""
    return 1 - np.sqrt(np.subtract(1, quality_a) * np.subtract(1, quality_b))


def compute_sharpness(face: np.ndarray) -> float:
    """Return the mean absolute difference, in grey levels, between the centre of `face` and its Gaussian blur."""
    full_size = cv2.cvtColor(face, cv2.COLOR_BGR2GRAY).astype(np.float32)
    grey = cv2.resize(full_size, (MEASUREMENT_SIZE, MEASUREMENT_SIZE), interpolation=cv2.INTER_AREA)
    center = slice(MEASUREMENT_SIZE // 4, -MEASUREMENT_SIZE // 4)
    return float(np.abs(grey - cv2.GaussianBlur(grey, (0, 0), 1))[center, center].mean())


def get_min_sharpness(preprocessing: Preprocessing) -> float:
    """Return the sharpness below which a verifier without a QualityModel gives a face quality 0 instead of 1.

    MIN_SHARPNESS was measured on detected faces, so without a detector the limit rejects only blank images.
    """
    return MIN_NON_BLANK_SHARPNESS if preprocessing.detector == "none" else MIN_SHARPNESS
