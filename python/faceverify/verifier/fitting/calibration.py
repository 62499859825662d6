"""Choosing a threshold for every false-accept rate."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import special

from faceverify.verifier.fitting.error_rates import PairScores
from faceverify.verifier.results import STANDARD_FARS, OperatingPoint, Rate, get_operating_point
from faceverify.verifier.thresholds import MAX_THRESHOLD, convert_to_fisher, extrapolate_thresholds

MAX_INTERVAL_RATIO = 3  # a rate is confirmed if its interval's upper bound is at most this multiple of it
CANDIDATE_COUNT = 500  # candidate thresholds, at geometrically spaced ranks of the impostor scores
EPSILON = np.float32(1e-6)  # above the float32 rounding error of a cosine
STANDARD_ERROR_MULTIPLIER = 3.0  # the safety margin on the mean impostor score
STD_CONFIDENCE = 0.9
REFERENCE_FAR = 0.01  # the margins for look-alikes and for quality are measured at this rate
LOOKALIKE_FRACTION = 0.2  # of the other identities


class Calibration(NamedTuple):
    """Operating points by ascending rate, and the standard deviation of artanh of the impostor scores."""

    operating_points: Sequence[OperatingPoint]
    impostor_std: float


def compute_lookalike_margin(scores: PairScores) -> float:
    """Return the increase of a threshold's artanh that keeps REFERENCE_FAR among impostors who look alike.

    An identity's look-alikes are the LOOKALIKE_FRACTION of the others with the highest mean score. They stand for a
    population of one sex, age and ethnicity, or from one camera.
    """
    identity_scores = scores.compute_identity_scores()
    np.fill_diagonal(identity_scores, -np.inf)
    is_lookalike = identity_scores >= np.quantile(identity_scores, 1 - LOOKALIKE_FRACTION, axis=1, keepdims=True)
    lookalike_scores = scores.matrix[is_lookalike[np.ix_(scores.labels, scores.labels)]]
    hard, overall = (
        np.quantile(values, 1 - REFERENCE_FAR) for values in (lookalike_scores, scores.get_impostor_scores())
    )
    return max(0.0, float(convert_to_fisher(hard) - convert_to_fisher(overall)))


def calibrate_thresholds(
    scores: PairScores, far: float, prior: Calibration | None, is_labelled: bool = True, margin: float = 0
) -> Calibration:
    """Return the calibration of `scores`, with operating points for `far` and STANDARD_FARS.

    `prior` is a calibration of the same embedding on a larger set, or None. `is_labelled` is whether the images have
    identity labels.

    A rate's threshold is the lowest whose measured rate does not exceed it and whose interval is within
    MAX_INTERVAL_RATIO, with `margin` added to its artanh. If there is none, it is extrapolated. Without labels, the
    intervals are invalid and no rate is confirmed.
    """
    fars = np.array(sorted({*STANDARD_FARS, far}))
    impostor_scores = scores.get_impostor_scores()[::-1]
    pair_count = len(impostor_scores)
    ranks = np.append(np.geomspace(1, pair_count / 2 + 1, CANDIDATE_COUNT) - 1, fars * pair_count).astype(int)
    candidates = impostor_scores[np.unique(ranks)] + EPSILON
    candidate_rates = scores.compute_false_accept_rates(candidates)
    rates, upper_bounds = np.array([(rate.value, rate.high) for rate in candidate_rates]).T
    limits = np.minimum(MAX_INTERVAL_RATIO * fars, (1 + fars) / 2)  # a limit of 100% would confirm any threshold
    is_valid = (rates <= fars[:, None]) & (upper_bounds <= limits[:, None])
    is_supported = is_valid.any(axis=1)
    fisher_scores = convert_to_fisher(impostor_scores)
    mean, std = float(fisher_scores.mean(dtype=float)), float(fisher_scores.std(dtype=float))
    thresholds = np.where(is_valid, candidates, np.inf).min(axis=1)
    if margin:
        thresholds = np.tanh(convert_to_fisher(thresholds) + margin)
    extrapolated = _estimate_normal_thresholds(fars, mean, std, scores.labels, prior)
    if is_supported.any():  # the highest scores of a large set are mostly labelling errors, so they set no minimum
        lowest = is_supported.argmax()
        extrapolated = np.maximum(extrapolated, extrapolate_thresholds(thresholds[lowest], fars[lowest], fars, std))
    else:
        extrapolated = np.maximum(extrapolated, candidates[0])
    thresholds = np.where(is_supported, thresholds, extrapolated).astype(np.float32)
    columns = fars.tolist(), thresholds.tolist(), (is_supported & is_labelled).tolist()
    return Calibration(tuple(map(OperatingPoint, *columns, *_measure_rates(scores, thresholds))), std)


def remeasure_rates(points: Sequence[OperatingPoint], scores: PairScores) -> tuple[OperatingPoint, ...]:
    """Return `points` with the rates that their thresholds have on `scores`."""
    rows = zip(
        points, *_measure_rates(scores, np.array([point.threshold for point in points], np.float32)), strict=True
    )
    return tuple(replace(point, false_accepts=far, true_accepts=tar) for point, far, tar in rows)


def _measure_rates(scores: PairScores, thresholds: np.ndarray) -> tuple[Sequence[Rate], Sequence[Rate | None]]:
    """Return the false-accept and the true-accept rates of `scores` at `thresholds`."""
    true_accepts: Sequence[Rate | None] = scores.compute_true_accept_rates(thresholds) or [None] * len(thresholds)
    return scores.compute_false_accept_rates(thresholds), true_accepts


def _estimate_normal_thresholds(
    fars: np.ndarray, mean: float, std: float, labels: np.ndarray, prior: Calibration | None
) -> np.ndarray:
    """Return a threshold for each of `fars`, from a normal distribution of artanh scores with `mean` and `std`.

    The thresholds include a margin for the estimation error, which depends on the identity count of `labels`. They are
    at least the thresholds of `prior`.

    The mean of `prior` is not used, as identities captured in similar conditions have higher impostor scores.
    """
    identity_count = labels.max() + 1
    if prior:
        std = max(std, prior.impostor_std)
    else:
        degrees_of_freedom = min(identity_count * (identity_count - 1) // 2, len(labels) - 1)
        std = std * np.sqrt(degrees_of_freedom / special.chdtri(degrees_of_freedom, STD_CONFIDENCE)) or np.inf
    z_scores = STANDARD_ERROR_MULTIPLIER / np.sqrt(identity_count / 2) - special.ndtri(fars)
    thresholds = np.minimum(np.tanh(mean + std * z_scores), MAX_THRESHOLD)
    if prior:
        return np.maximum(thresholds, [get_operating_point(prior.operating_points, far).threshold for far in fars])
    return thresholds
