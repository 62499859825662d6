"""Summary statistics, 95% confidence intervals and paired comparisons of scores."""

from typing import Any

import numpy as np
from scipy import special

from faceverify.errors import InputError
from faceverify.evaluation.metrics import Roc
from faceverify.evaluation.scores import Scores

REPORTED_FARS = (0.1, 0.01, 0.001, 0.0001)
INTERVAL_QUANTILES = (0.025, 0.975)
BOOTSTRAP_SAMPLE_COUNT = 4000


def summarize_scores(scores: Scores) -> dict[str, Any]:
    """Return the entry of metrics.json for `scores`: means, intervals, per-fold values and `scores.details`."""
    fold_metrics = scores.compute_fold_metrics()
    summary: dict[str, Any] = {}
    for name, values in fold_metrics.items():
        low, high = compute_mean_interval(values)
        if name == "accuracy":  # folds can agree by chance, so the interval is at least the binomial one
            binomial_low, binomial_high = compute_proportion_interval(values.mean(), len(scores.same))
            low, high = min(low, binomial_low), max(high, binomial_high)
        summary[name] = float(values.mean())
        summary[f"{name}_std"] = float(values.std(ddof=1))
        summary[f"{name}_ci95"] = [max(low, 0.0), min(high, 1.0)]
    roc = Roc.from_scores(scores.score, scores.same)
    fars = [far for far in REPORTED_FARS if far * np.sum(~scores.same) >= 1]
    summary["tar_at_far"] = {str(far): roc.get_tar_at_far(far) for far in fars}
    summary["tar_at_far_ci95"] = {str(far): compute_tar_interval(scores, far, np.random.default_rng(0)) for far in fars}
    summary["pairs"] = len(scores.same)
    fold_metrics["threshold"] = np.array([scores.threshold[mask][0] for mask in scores.fold_masks])
    summary["folds"] = {name: values.tolist() for name, values in fold_metrics.items()}
    return summary | scores.details


def compute_mean_interval(values: np.ndarray) -> tuple[float, float]:
    """Return Student's t interval for the mean of `values`."""
    half_width = special.stdtrit(len(values) - 1, INTERVAL_QUANTILES[1]) * values.std(ddof=1) / np.sqrt(len(values))
    return float(values.mean() - half_width), float(values.mean() + half_width)


def compute_proportion_interval(proportion: float, trial_count: int) -> tuple[float, float]:
    """Return the 95% Clopper-Pearson interval for a success rate of `proportion` in `trial_count` trials."""
    success_count = round(proportion * trial_count)
    failure_count = trial_count - success_count
    low = special.betaincinv(success_count, failure_count + 1, INTERVAL_QUANTILES[0]) if success_count else 0
    high = special.betaincinv(success_count + 1, failure_count, INTERVAL_QUANTILES[1]) if failure_count else 1
    return float(low), float(high)


def compute_tar_interval(scores: Scores, far: float, rng: np.random.Generator) -> list[float]:
    """Return a 95% bootstrap interval over the pairs of `scores` for the true-accept rate at `far`.

    The samples are drawn from `rng`. The interval includes the uncertainty of the threshold.
    """
    genuine_scores, impostor_scores = np.sort(scores.score[scores.same]), np.sort(scores.score[~scores.same])[::-1]
    max_false_accepts = int(far * len(impostor_scores))
    # The k-th of n uniform order statistics follows Beta(k, n + 1 - k), so no resample has to be drawn or sorted.
    quantiles = rng.beta(max_false_accepts + 1, len(impostor_scores) - max_false_accepts, BOOTSTRAP_SAMPLE_COUNT)
    max_rejected_scores = impostor_scores[(len(impostor_scores) * quantiles).astype(int)]
    reject_counts = np.searchsorted(genuine_scores, max_rejected_scores, side="right")
    # The Jeffreys prior gives a non-zero width at rates of 0 and 1.
    rates = rng.beta(len(genuine_scores) - reject_counts + 0.5, reject_counts + 0.5)
    low, high = np.quantile(rates, INTERVAL_QUANTILES)
    observed_rate = np.mean(genuine_scores > impostor_scores[max_false_accepts])
    return [float(min(low, observed_rate)), float(max(high, observed_rate))]


def compare_scores(scores_a: Scores, scores_b: Scores) -> dict[str, Any]:
    """Return each metric's difference `scores_b` - `scores_a` with its interval over folds, and McNemar's exact test.

    Raises InputError unless `scores_a` and `scores_b` have the same image pairs, labels and folds.
    """
    columns = ("first", "second", "same", "fold")
    order_a, order_b = (np.lexsort([getattr(scores, column) for column in columns]) for scores in (scores_a, scores_b))
    for column in columns:
        if not np.array_equal(getattr(scores_a, column)[order_a], getattr(scores_b, column)[order_b]):
            reason = f"their {column!r} arrays differ ({len(order_a):,} and {len(order_b):,} pairs)"
            raise InputError(f"{scores_a.name}: the runs cannot be paired, as {reason}; expected identical arrays")
    folds_a, folds_b = scores_a.compute_fold_metrics(), scores_b.compute_fold_metrics()
    result: dict[str, Any] = {
        name: {
            "a": float(folds_a[name].mean()),
            "b": float(folds_b[name].mean()),
            "difference": float(np.mean(folds_b[name] - folds_a[name])),
            "difference_ci95": list(compute_mean_interval(folds_b[name] - folds_a[name])),
        }
        for name in folds_a
    }
    is_correct_a, is_correct_b = scores_a.is_correct[order_a], scores_b.is_correct[order_b]
    only_a_count, only_b_count = int(np.sum(is_correct_a & ~is_correct_b)), int(np.sum(is_correct_b & ~is_correct_a))
    p_value = min(1.0, 2 * float(special.bdtr(min(only_a_count, only_b_count), only_a_count + only_b_count, 0.5)))
    return result | {"only_a_right": only_a_count, "only_b_right": only_b_count, "mcnemar_p": p_value}
