"""Confident pairs and their clusters, against naive loops."""

import itertools

import numpy as np
import pytest
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from faceverify.metric_learning import clustering
from faceverify.metric_learning.clustering import cluster_pairs, compute_cluster_statistics, find_confident_pairs


def create_vectors(seed, noise):
    rng = np.random.default_rng(seed)
    identities = np.arange(300) // 3
    return rng.normal(size=(100, 64))[identities] + noise * rng.normal(size=(300, 64)), identities


@pytest.mark.parametrize("seed", range(3))
def test_confident_pairs_match_naive_loops(seed):
    vectors, _ = create_vectors(seed, noise=1.2)
    points = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    cosines = points @ points.T
    np.fill_diagonal(cosines, -2)
    order = np.argsort(-cosines, axis=1)
    background = np.take_along_axis(cosines, order[:, [19, 29, 39, 49]], axis=1)
    unit = np.mean(background[:, 0] - background[:, 3])
    confidences = {
        (first, second): (cosines[first, second] - background[[first, second]].mean()) / unit
        for first, second in itertools.combinations(range(300), 2)
        if second in order[first, :5] and first in order[second, :5]
    }
    ranking = sorted(confidences, key=confidences.get, reverse=True)
    expected = [pair for pair in ranking if confidences[pair] >= 4.5]
    assert 0 < len(expected) < 400 < len(ranking)
    assert np.array_equal(find_confident_pairs(vectors, 5, min_pair_count=0), expected)
    assert np.array_equal(find_confident_pairs(vectors, 5, min_pair_count=400), ranking[:400])


def test_no_pair_is_confident_without_identities():
    assert not len(find_confident_pairs(np.random.default_rng(0).normal(size=(500, 8)), 10, min_pair_count=0))


def test_zero_rows_are_in_no_pair():
    vectors = np.array([[0, 0], [1, 0], [0, 0], [1, 0.1], [-1, 0]])
    assert find_confident_pairs(vectors, 1, min_pair_count=5).tolist() == [[1, 3]]
    assert not len(find_confident_pairs(vectors[:3], 1, min_pair_count=5))


@pytest.mark.parametrize("seed", range(3))
def test_small_clusters_are_connected_components(seed):
    pairs = np.random.default_rng(seed).integers(60, size=(25, 2))
    components = connected_components(coo_array((np.ones(25), pairs.T), shape=(60, 60)), directed=False)[1]
    indices = cluster_pairs(pairs, 60)
    assert np.array_equal(indices < 0, np.bincount(components)[components] == 1)
    is_clustered = indices >= 0
    assert len(set(zip(indices[is_clustered], components[is_clustered], strict=True))) == indices.max() + 1
    assert len(set(components[is_clustered])) == len(set(indices[is_clustered])) == indices.max() + 1


def test_later_pair_is_skipped_if_cluster_would_exceed_limit(monkeypatch):
    monkeypatch.setattr(clustering, "MAX_CLUSTER_SIZE", 3)
    assert cluster_pairs(np.array([[0, 1], [2, 3], [1, 2], [3, 4], [4, 5]]), 6).tolist() == [0, 0, 1, 1, 1, -1]


def test_cluster_statistics_match_hand_computed_values():
    statistics = compute_cluster_statistics(np.array([0, 0, 0, 1, 1, -1]), np.array([7, 7, 8, 9, 9, 9]))
    assert statistics == {"clusters": 2, "coverage": pytest.approx(5 / 6), "purity": pytest.approx(3 / 5)}
