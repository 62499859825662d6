"""Rates, intervals and thresholds, compared with naive loops and with simulated populations."""

from itertools import combinations

import numpy as np
import pytest
from scipy import stats

from faceverify.metric_learning.projection import Projection, normalize_rows
from faceverify.verifier.fitting import readout_selection
from faceverify.verifier.fitting.calibration import MAX_INTERVAL_RATIO, calibrate_thresholds
from faceverify.verifier.fitting.error_rates import PairScores
from faceverify.verifier.results import STANDARD_FARS, format_percent, get_operating_point


def simulate_scores(rng, identity_count, image_count=5, common_offset=0.0):
    """Return simulated pair scores for `identity_count` identities with `image_count` images each, sampled with `rng`.

    The identities are clustered, so their false accepts are correlated. The noise level varies by identity.
    """
    cluster_centres = np.random.default_rng(0).normal(size=(12, 24))
    centres = (
        rng.normal(size=(identity_count, 24))
        + 0.7 * cluster_centres[rng.integers(12, size=identity_count)]
        + common_offset
    )
    labels = np.repeat(np.arange(identity_count), rng.integers(2, 2 * image_count - 1, identity_count))
    noise = rng.lognormal(-0.7, 0.4, identity_count)[labels, None] * rng.normal(size=(len(labels), 24))
    return PairScores.from_embeddings(normalize_rows((centres[labels] + noise).astype(np.float32)), labels)


def build_accept_rate_function(scores, genuine):
    sorted_scores = np.sort(scores.matrix[scores.get_pair_mask(genuine)])
    return lambda threshold: 1 - np.searchsorted(sorted_scores, np.float32(threshold)) / len(sorted_scores)


@pytest.fixture(scope="module")
def population_rates():
    scores = simulate_scores(np.random.default_rng(1), 900)
    return build_accept_rate_function(scores, False), build_accept_rate_function(scores, True)


def test_pair_scores_rates_match_naive_loops():
    scores = simulate_scores(np.random.default_rng(0), 7)
    thresholds = np.float32([0.1, 0.5, 0.8])
    for genuine, rates in (
        (False, scores.compute_false_accept_rates(thresholds)),
        (True, scores.compute_true_accept_rates(thresholds)),
    ):
        pairs = combinations(range(len(scores.labels)), 2)
        expected_scores = [scores.matrix[i, j] for i, j in pairs if (scores.labels[i] == scores.labels[j]) == genuine]
        assert [rate.value for rate in rates] == pytest.approx(
            [np.mean(expected_scores >= threshold) for threshold in thresholds]
        )


def test_zero_error_bound_depends_on_identity_count():
    labels = np.repeat(np.arange(20), 30)
    scores = PairScores(np.float32(labels[:, None] == labels), labels)
    (false_accepts,), (true_accepts,) = (
        scores.compute_false_accept_rates(np.array([0.5])),
        scores.compute_true_accept_rates(np.array([0.5])),
    )
    assert (false_accepts.value, false_accepts.low, true_accepts.value, true_accepts.high) == (0, 0, 1, 1)
    assert false_accepts.high == pytest.approx(stats.binomtest(0, 190).proportion_ci().high, rel=0.02)
    assert true_accepts.low == pytest.approx(stats.binomtest(20, 20).proportion_ci().low, rel=0.02)


@pytest.mark.parametrize("identity_count", [20, 60])
def test_intervals_cover_rates_of_unseen_identities(population_rates, identity_count):
    rng = np.random.default_rng(identity_count)
    covered, naive_covered = [], []
    for _ in range(60):
        scores, unseen_scores = simulate_scores(rng, identity_count), simulate_scores(rng, identity_count)
        point = get_operating_point(calibrate_thresholds(scores, 0.03, None).operating_points, 0.03)
        false_accepts, true_accepts, threshold = point.false_accepts, point.true_accepts, point.threshold
        covered.append(
            [
                false_accepts.low <= rate(threshold) <= false_accepts.high
                for rate in (population_rates[0], build_accept_rate_function(unseen_scores, False))
            ]
            + [
                true_accepts.low <= rate(threshold) <= true_accepts.high
                for rate in (population_rates[1], build_accept_rate_function(unseen_scores, True))
            ]
        )
        pairs = int(scores.get_pair_mask(False).sum())
        low, high = stats.binomtest(round(false_accepts.value * pairs), pairs).proportion_ci()
        naive_covered.append(low <= population_rates[0](threshold) <= high)
    assert np.mean(covered, axis=0).min() >= 0.93
    assert np.mean(naive_covered) < 0.7  # an interval that treats pairs as independent fails on this population


def test_calibration_reaches_target_far_with_many_identities(population_rates):
    points, _ = calibrate_thresholds(simulate_scores(np.random.default_rng(2), 300), 0.004, None)
    assert [point.far for point in points] == sorted([*STANDARD_FARS, 0.004])
    assert np.all(np.diff([point.threshold for point in points]) <= 0)
    for far in 0.004, 0.01, 0.1:
        point = get_operating_point(points, far)
        assert point.confirmed and point.false_accepts.value == pytest.approx(far, rel=0.01)
        assert (
            far / 1.5
            < point.false_accepts.low
            < population_rates[0](point.threshold)
            < point.false_accepts.high
            < 1.5 * far
        )
    assert all(point.false_accepts.high <= MAX_INTERVAL_RATIO * point.far for point in points if point.confirmed)
    assert not get_operating_point(points, 1e-5).confirmed
    assert get_operating_point(points, 0.0049).far == 0.004


@pytest.mark.parametrize("identity_count", [2, 4, 10])
def test_calibration_is_conservative_with_few_similar_identities(identity_count):
    rng = np.random.default_rng(3)
    prior = calibrate_thresholds(simulate_scores(rng, 100), 0.01, None)
    compute_far = build_accept_rate_function(simulate_scores(rng, 300, common_offset=1.0), False)
    assert (
        compute_far(get_operating_point(prior.operating_points, 0.01).threshold) > 0.1
    )  # the prior's threshold alone is too low
    points = [
        get_operating_point(
            calibrate_thresholds(simulate_scores(rng, identity_count, common_offset=1.0), 0.01, prior).operating_points,
            0.01,
        )
        for _ in range(30)
    ]
    assert not any(point.confirmed for point in points)
    assert np.mean([compute_far(point.threshold) <= 0.01 for point in points]) >= 0.9


def test_extrapolated_thresholds_ignore_one_mislabelled_pair():
    scores = simulate_scores(np.random.default_rng(0), 100)
    expected = get_operating_point(calibrate_thresholds(scores, 0.01, None).operating_points, 1e-5)
    scores.matrix[0, -1] = scores.matrix[-1, 0] = 0.9999
    point = get_operating_point(calibrate_thresholds(scores, 0.01, None).operating_points, 1e-5)
    assert not point.confirmed and point.threshold == pytest.approx(expected.threshold, abs=0.01)


def test_calibration_of_one_pair_without_prior_returns_threshold_near_one():
    points, _ = calibrate_thresholds(PairScores(np.float32([[1, 0.2], [0.2, 1]]), np.arange(2)), 0.01, None)
    assert 0.999 < get_operating_point(points, 0.01).threshold < 1


def test_calibration_confirms_no_rate_with_two_identities():
    assert not any(
        point.confirmed
        for point in calibrate_thresholds(simulate_scores(np.random.default_rng(0), 2), 0.01, None).operating_points
    )


def test_cross_fit_projection_has_measured_false_accept_rate():
    """Check the returned projection: an ensemble of the ten fits has nearly twice the false-accept rate."""
    rng = np.random.default_rng(0)
    spectrum = np.arange(1, 257) ** -0.4
    rates = []

    def sample_blobs(identity_count, image_count):
        labels = np.repeat(np.arange(identity_count), image_count)
        rows = rng.normal(size=(identity_count, 256))[labels] + rng.normal(size=(len(labels), 256))
        return {"fc7": np.float32(rows * spectrum)}, labels

    unseen_blobs, unseen_labels = sample_blobs(200, 2)
    for _ in range(8):
        blobs, labels = sample_blobs(30, 5)
        readout, scores = readout_selection.cross_fit_readout(
            readout_selection.ReadoutMethod({"fc7": 1.0}, pca=64), blobs, labels, labels % 5
        )
        threshold = np.quantile(scores.get_impostor_scores(), 0.99)
        rates.append(
            build_accept_rate_function(PairScores.from_embeddings(readout(unseen_blobs), unseen_labels), False)(
                threshold
            )
        )
    assert np.mean(rates) == pytest.approx(0.01, rel=0.2)


def test_intervals_cover_rates_of_cross_fit_lmnn():
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(30), 4)
    covered, errors = [], []
    noise = np.repeat([2, 0.6], [3, 9])  # a few directions that LMNN can learn to shrink

    def sample_blobs():
        return {"fc7": np.float32(rng.normal(size=(30, 12))[labels] + noise * rng.normal(size=(120, 12)))}

    for _ in range(40):
        readout, scores = readout_selection.cross_fit_readout(
            readout_selection.ReadoutMethod({"fc7": 1.0}, 0, True), sample_blobs(), labels, labels % 5
        )
        point, unseen_scores = (
            get_operating_point(calibrate_thresholds(scores, 0.03, None).operating_points, 0.03),
            PairScores.from_embeddings(readout(sample_blobs()), labels),
        )
        false_accepts, true_accepts = (
            build_accept_rate_function(unseen_scores, genuine)(point.threshold) for genuine in (False, True)
        )
        pairs = (point.false_accepts, false_accepts), (point.true_accepts, true_accepts)
        covered.append([reported.low <= rate <= reported.high for reported, rate in pairs])
        errors.append(true_accepts - point.true_accepts.value)
    assert np.mean(covered, axis=0).min() >= 0.9
    assert abs(np.mean(errors)) < 0.025


def test_calibration_does_not_exceed_far_with_tied_scores():
    labels = np.arange(200)
    matrix = np.float32(np.add.outer(labels, labels) % 4 == 0) / 2
    assert all(
        point.false_accepts.value <= point.far
        for point in calibrate_thresholds(PairScores(matrix, labels), 0.01, None).operating_points
    )


def test_cross_fit_scores_pairs_only_with_held_out_identities(monkeypatch):
    labels = np.repeat(np.arange(20), 3)

    def fit_projection(vectors, training_labels, pca, lmnn):
        """Return a projection that maps the identities in `training_labels` to zero, and all others to one point."""
        return Projection(np.zeros(20, np.float32), np.float32([~np.isin(np.arange(20), training_labels)])), {}

    monkeypatch.setattr(readout_selection, "fit_projection", fit_projection)
    method, blobs = (
        readout_selection.ReadoutMethod({"one_hot": 1.0}, pca=0),
        {"one_hot": np.eye(20, dtype=np.float32)[labels]},
    )
    assert (readout_selection.cross_fit_readout(method, blobs, labels, labels % 5)[1].matrix == 1).all()


def test_select_readout_accepts_only_improving_steps():
    rng = np.random.default_rng(4)
    labels = np.repeat(np.arange(40), 5)
    clean = np.float32(rng.normal(size=(40, 32))[labels] + rng.normal(size=(200, 32)))
    noise = np.float32(rng.normal(0, 4, clean.shape))
    readout, _, trials = readout_selection.select_readout({"fc7": clean, "fc6": noise}, labels, 0.01, rng)
    assert trials and not any(trial.is_accepted for trial in trials)
    assert readout.blob_weights == {"fc7": 1} and readout.projection is None
    readout, _, _ = readout_selection.select_readout(
        {"fc7": clean + noise / 3, "fc6": clean - noise / 3}, labels, 0.01, rng
    )
    assert readout.blob_weights == {"fc6": 0.5, "fc7": 0.5}


def test_format_percent_rounds_to_significant_digits():
    assert [format_percent(x) for x in (0, 1e-6, 0.01, 0.01234, 0.8762, 1)] == [
        "0%",
        "0.0001%",
        "1%",
        "1.2%",
        "87.6%",
        "100%",
    ]
