"""Paired differences over folds and seeds, with confidence intervals, for testing the claims of both papers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from faceverify.evaluation.scores import Scores
from faceverify.evaluation.statistics import INTERVAL_QUANTILES, compare_scores
from faceverify.report.text_tables import Estimate


@dataclass(frozen=True)
class Difference:
    """A mean difference with its 95% confidence interval and its mean per seed, as fractions."""

    mean: float
    low: float
    high: float
    by_seed: list[float]

    @property
    def significant_sign(self) -> int:
        """1 if the interval is above zero, -1 if it is below zero, and otherwise 0."""
        return 1 if self.low > 0 else -1 if self.high < 0 else 0

    def to_estimate(self, decimal_count: int) -> Estimate:
        """Return a table cell in percentage points, with `decimal_count` decimals."""
        return Estimate.from_interval(self.mean, (self.low, self.high), f"+z.{decimal_count}f")


def compute_paired_difference(differences: np.ndarray, comparison_count: int = 1) -> Difference:
    """Return the mean of `differences`, of shape (seeds, folds), with the two axes' t intervals added in quadrature.

    This counts the residual noise twice, so it is conservative. `comparison_count` applies the Bonferroni correction.
    """
    quantile = 1 - INTERVAL_QUANTILES[0] / comparison_count
    half_widths = [
        special.stdtrit(len(means) - 1, quantile) * means.std(ddof=1) / np.sqrt(len(means))
        for means in (differences.mean(axis=0), differences.mean(axis=1))
        if len(means) > 1
    ]
    half_width = float(np.linalg.norm(half_widths))
    mean = float(differences.mean())
    return Difference(mean, mean - half_width, mean + half_width, differences.mean(axis=1).tolist())


def stack_fold_metrics(scores_by_seed: Sequence[Scores], metric: str) -> np.ndarray:
    """Return the values of `metric` in `scores_by_seed` as an array of shape (seeds, folds)."""
    return np.array([scores.compute_fold_metrics()[metric] for scores in scores_by_seed])


def compute_difference(
    candidate: Sequence[Scores], reference: Sequence[Scores], metric: str, comparison_count: int = 1
) -> Difference:
    """Return `metric` of `candidate` minus that of `reference`. Both hold one `Scores` per seed, on equal pairs.

    `comparison_count` is the number of comparisons for the Bonferroni correction.
    """
    for pair in zip(candidate, reference, strict=True):
        compare_scores(*pair)  # raises InputError if the pairs differ
    differences = stack_fold_metrics(candidate, metric) - stack_fold_metrics(reference, metric)
    return compute_paired_difference(differences, comparison_count)
