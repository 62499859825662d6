"""The threshold for any false-accept rate. Arithmetic is on artanh of cosines (Fisher's transformation)."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from faceverify.verifier.results import OperatingPoint

MAX_COSINE = 1 - 1e-6
MAX_THRESHOLD = 0.99999  # an image still matches itself


def convert_to_fisher(cosines: ArrayLike) -> np.ndarray:
    return np.arctanh(np.clip(cosines, -MAX_COSINE, MAX_COSINE))


def extrapolate_thresholds(threshold: float, far: float, lower_fars: ArrayLike, impostor_std: float) -> np.ndarray:
    """Return the thresholds for `lower_fars`, given the `threshold` for `far`.

    Each tenfold reduction adds `impostor_std` to the threshold's artanh. Measured tails are heavier than a normal one,
    and slightly lighter than this exponential one.
    """
    fisher_thresholds = convert_to_fisher(threshold) + impostor_std * np.log10(np.divide(far, lower_fars))
    return np.clip(np.tanh(fisher_thresholds), threshold, max(threshold, MAX_THRESHOLD))


def interpolate_thresholds(points: Sequence[OperatingPoint], fars: np.ndarray, impostor_std: float) -> np.ndarray:
    """Return the thresholds for `fars`: linear in their logarithm between `points`, and extrapolated below them."""
    stored_fars, thresholds = zip(*sorted((point.far, point.threshold) for point in points), strict=True)
    extrapolated = extrapolate_thresholds(thresholds[0], stored_fars[0], fars, impostor_std)
    return np.where(fars < stored_fars[0], extrapolated, np.interp(np.log(fars), np.log(stored_fars), thresholds))
