import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.datasets import load_wine
from sklearn.utils.estimator_checks import check_estimator

from faceverify import LMNN
from faceverify.metric_learning.lmnn import lbfgs, objective

FIT_METRIC_LEARN = """
import metric_learn, numpy as np
model = metric_learn.LMNN(n_neighbors=3, init="identity", learn_rate=1e-5, max_iter=500, convergence_tol=1e-6)
np.save("expected.npy", model.fit(np.load("x.npy"), np.load("y.npy")).components_)
"""


def sample_clusters(sizes, feature_count=5, noise=0.7, seed=0):
    rng = np.random.default_rng(seed)
    y = np.repeat(np.arange(len(sizes)), sizes)
    return rng.normal(size=(len(sizes), feature_count))[y] + noise * rng.normal(size=(len(y), feature_count)), y


def compute_reference_loss(x, y, transform):
    """Return Eq. 2 and its gradient at `transform` for points `x` with labels `y`, computed per triplet."""
    input_distances, distances = (cdist(z, z, "sqeuclidean") for z in (x, x @ transform.T))
    loss = 0.0
    weights = np.zeros_like(input_distances)
    for i in range(len(x)):
        for j in [j for j in np.argsort(input_distances[i]) if y[j] == y[i] and j != i][:3]:
            loss += distances[i, j]
            weights[i, j] += 1
            for impostor in np.flatnonzero((y != y[i]) & (distances[i] < distances[i, j] + 1)):
                loss += 1 + distances[i, j] - distances[i, impostor]
                weights[i, j] += 1
                weights[i, impostor] -= 1
    differences = x[:, None] - x
    return loss, 2 * transform @ np.einsum("ij,ija,ijb->ab", weights, differences, differences)


@pytest.mark.parametrize("seed", range(3))
def test_objective_matches_reference_implementation(seed, monkeypatch):
    monkeypatch.setattr(objective, "BLOCK_SIZE", 7)
    x, y = sample_clusters([1, 9, 2, 3, 1, 12, 4], seed=seed)
    transform = np.random.default_rng(seed).normal(size=(5, 5)).astype(np.float32) / 2
    problem = objective.Objective(x.astype(np.float32), y, 3)
    exact, active = problem.search_impostors(transform)
    loss, gradient = problem.compute_loss_and_gradient(transform, active)
    expected, expected_gradient = compute_reference_loss(x, y, transform)
    assert [exact, loss] == pytest.approx([expected, expected], rel=1e-5)
    assert np.linalg.norm(gradient - expected_gradient) < 1e-4 * np.linalg.norm(expected_gradient)


def test_lmnn_matches_metric_learn_library(tmp_path):
    if not os.environ.get("METRIC_LEARN"):
        pytest.skip("set METRIC_LEARN to the output directory of scripts/install-metric-learn")
    x, y = sample_clusters([10] * 12, feature_count=8)
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "y.npy", y)
    python = Path(os.environ["METRIC_LEARN"]).resolve() / "bin/python"
    subprocess.run([python, "-c", FIT_METRIC_LEARN], cwd=tmp_path, check=True)
    expected = np.load(tmp_path / "expected.npy")
    actual = LMNN(shrinkage=0).fit(x, y).components_
    assert compute_reference_loss(x, y, actual)[0] == pytest.approx(compute_reference_loss(x, y, expected)[0], rel=1e-3)
    assert np.linalg.norm(actual.T @ actual - expected.T @ expected) < 0.05 * np.linalg.norm(expected.T @ expected)


def test_lmnn_with_sampled_impostors_approximates_exact_optimum(monkeypatch):
    x, y = sample_clusters([6] * 100, noise=1.0)
    exact = LMNN().fit(x, y)
    monkeypatch.setattr(objective, "MAX_ACTIVE_PAIRS", 1)
    assert LMNN().fit(x, y).objective_ == pytest.approx(exact.objective_, rel=0.01)


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_lmnn_is_invariant_to_scale_and_offset(scale):
    x, y = sample_clusters([8] * 6)
    transformed = (x + 1000) * scale
    assert compute_reference_loss(transformed, y, LMNN().fit(transformed, y).components_)[0] == pytest.approx(
        LMNN().fit(x, y).objective_, rel=1e-3
    )


def test_lmnn_counts_small_classes_and_excludes_self_neighbors():
    x, y = sample_clusters([1, 2, 3, 4, 1, 6])
    x[y == 3] = x[y == 3][0]
    model = LMNN().fit(x, y)
    assert (model.n_singletons_, model.n_small_classes_) == (2, 2)
    problem = objective.Objective(x.astype(np.float32), y, 3)
    assert not (problem.targets == problem.anchors[:, None]).any()


@pytest.mark.parametrize(("sizes", "noise"), [([5, 5], 1e-4), ([5, 5], 0), ([9], 1), ([1] * 9, 1)])
def test_lmnn_map_is_nondegenerate_without_impostors_or_targets(sizes, noise):
    x, y = sample_clusters(sizes, noise=noise)
    assert cdist(*[LMNN().fit_transform(x, y)] * 2).max() > 0.9


def compute_1nn_accuracy(x, y):
    distances = cdist(x, x, "sqeuclidean")
    np.fill_diagonal(distances, np.inf)
    return np.mean(y[distances.argmin(axis=1)] == y)


def test_auto_shrinkage_prevents_overfitting_in_high_dimensions():
    """The Euclidean metric is optimal for isotropic noise, so any large change is overfitting."""
    x, y = sample_clusters([5] * 139, feature_count=512, noise=2.2, seed=1)
    unseen_x, unseen_y = sample_clusters([4] * 100, feature_count=512, noise=2.2, seed=2)
    baseline = compute_1nn_accuracy(unseen_x, unseen_y)
    assert compute_1nn_accuracy(LMNN().fit(x, y).transform(unseen_x), unseen_y) > baseline - 0.1
    unregularized = LMNN(shrinkage=0, max_iter=20).fit(x, y)
    assert compute_1nn_accuracy(unregularized.transform(unseen_x), unseen_y) < baseline - 0.4


def test_auto_shrinkage_suppresses_noisy_dimensions_with_few_samples():
    noise = np.repeat([4, 0.7], [8, 56])
    x, y = sample_clusters([5] * 18, feature_count=64, noise=noise, seed=1)
    unseen_x, unseen_y = sample_clusters([4] * 100, feature_count=64, noise=noise, seed=2)
    baseline = compute_1nn_accuracy(unseen_x, unseen_y)
    assert compute_1nn_accuracy(LMNN().fit(x, y).transform(unseen_x), unseen_y) > baseline + 0.2


def test_auto_shrinkage_learns_feature_scales():
    """Check the accuracy on UCI's wine data, where Weinberger and Saul's LMNN outperforms the Euclidean metric."""
    x, y = load_wine(return_X_y=True)
    model = LMNN().fit(x[::2], y[::2])
    assert compute_1nn_accuracy(x[1::2], y[1::2]) < 0.75
    assert compute_1nn_accuracy(model.transform(x[1::2]), y[1::2]) > 0.88


def test_auto_shrinkage_suppresses_dominant_noise_dimensions():
    noise = np.repeat([10, 0.1], [4, 4])
    x, y = sample_clusters([10] * 20, feature_count=8, noise=noise, seed=1)
    unseen_x, unseen_y = sample_clusters([4] * 50, feature_count=8, noise=noise, seed=2)
    assert compute_1nn_accuracy(unseen_x, unseen_y) < 0.1
    assert compute_1nn_accuracy(LMNN().fit(x, y).transform(unseen_x), unseen_y) > 0.8


@pytest.mark.parametrize(("sizes", "expected"), [([6] * 2, 9), ([6] * 2 + [1] * 200, 9), ([6] * 10, 5), ([6] * 30, 0)])
def test_auto_shrinkage_decreases_with_samples_per_feature(sizes, expected):
    x, y = sample_clusters(sizes, feature_count=2)
    model = LMNN().fit(x, y)
    assert model.shrinkage_ == pytest.approx(expected)
    assert model.components_ == pytest.approx(LMNN(shrinkage=expected).fit(x, y).components_)


@pytest.mark.parametrize("shrinkage", ["Auto", -1, np.nan, np.inf])
def test_lmnn_rejects_invalid_shrinkage(shrinkage):
    with pytest.raises(ValueError, match="shrinkage must be"):
        LMNN(shrinkage=shrinkage).fit(*sample_clusters([4, 4]))


def test_n_iter_counts_lbfgs_steps():
    assert LMNN(max_iter=3).fit(*sample_clusters([8] * 6)).n_iter_ == 3
    assert LMNN().fit(*sample_clusters([5, 5], noise=0)).n_iter_ == 0  # the loss starts at zero


def test_lbfgs_counts_only_steps_that_decrease_loss():
    def compute_hinge_loss(point):
        return max(0.0, float(point[0, 0]) - 0.95), (point > 0.95).astype(np.float32)

    start = np.ones((1, 1), np.float32)
    point, step_count = lbfgs.LBFGS(np.eye(1, dtype=np.float32)).minimize_loss(compute_hinge_loss, start, max_steps=10)
    assert (compute_hinge_loss(point)[0], step_count) == (0, 1)


def test_lmnn_passes_scikit_learn_estimator_checks():
    check_estimator(LMNN(max_iter=8), on_skip=None)
