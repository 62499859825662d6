"""Identification rates and their intervals, against scikit-learn and known rates."""

import numpy as np
import pytest
from sklearn.metrics import top_k_accuracy_score

from faceverify.errors import InputError
from faceverify.gallery import evaluation
from faceverify.gallery.evaluation import IdentificationProtocol, compute_ranks, evaluate_identification, summarize_rate
from faceverify.gallery.image_groups import FaceGroup
from faceverify.metric_learning.projection import normalize_rows
from support.gallery_data import UniformVerifier, create_embeddings, create_face


def create_groups(identity_count, noise, error_count=0):
    rng = np.random.default_rng(0)
    return [
        FaceGroup(
            name=str(identity),
            faces=list(map(create_face, normalize_rows(center + noise * create_embeddings(rng, 4)))),
            errors=[InputError("no face")] * error_count,
        )
        for identity, center in enumerate(create_embeddings(rng, identity_count))
    ]


def evaluate_groups(groups, gallery_size, template_size):
    protocol = IdentificationProtocol(gallery_size, template_size, far=0.1, split_count=3)
    return evaluate_identification(UniformVerifier(), groups, protocol, np.random.default_rng(0))


def test_compute_ranks_matches_scikit_learn(monkeypatch):
    monkeypatch.setattr(evaluation, "SCORES_PER_BLOCK", 70)
    rng = np.random.default_rng(0)
    gallery, probes, mates = create_embeddings(rng, 10), create_embeddings(rng, 200), rng.integers(10, size=200)
    ranks = compute_ranks(probes, gallery, mates)
    for k in (1, 3, 9):
        assert np.mean(ranks <= k) == top_k_accuracy_score(mates, probes @ gallery.T, k=k)


def test_unrelated_images_give_chance_rates():
    result = evaluate_groups(create_groups(300, noise=1000), gallery_size=50, template_size=1)
    assert [rate["value"] for rate in result["cmc"]] == pytest.approx(np.arange(1, 21) / 50, abs=0.06)
    assert result["false_identification_rate"]["value"] == pytest.approx(0.1, abs=0.02)
    assert result["misidentification_rate"]["value"] == pytest.approx(0.1, abs=0.04)
    assert result["true_identification_rate"]["value"] < 0.02


def test_unusable_images_of_enrolled_identities_count_as_misses():
    result = evaluate_groups(create_groups(20, noise=0.1, error_count=1), gallery_size=10, template_size=2)
    assert [rate["value"] for rate in (result["true_identification_rate"], *result["cmc"])] == [
        pytest.approx(2 / 3)
    ] * 11


@pytest.mark.parametrize(("gallery_size", "template_size"), [(9, 1), (2, 4), (0, 1)])
def test_evaluation_rejects_too_few_identities_or_images(gallery_size, template_size):
    with pytest.raises(InputError, match="others as strangers"):
        evaluate_groups(create_groups(10, noise=1), gallery_size, template_size)


@pytest.mark.parametrize(("rate", "concentration"), [(0.01, 0.01), (0.01, 1), (0.01, 100), (0.8, 1)])
def test_interval_covers_rate_of_clustered_events(rate, concentration):
    rng = np.random.default_rng(0)
    probe_counts = rng.integers(1, 20, 200)
    covered_count = 0
    for _ in range(300):
        identity_rates = rng.beta(rate * concentration, (1 - rate) * concentration, len(probe_counts))
        summary = summarize_rate(5 * rng.binomial(probe_counts, identity_rates), probe_counts, np.full(200, 5))
        covered_count += summary["low"] <= rate <= summary["high"]
    assert covered_count >= 0.9 * 300
