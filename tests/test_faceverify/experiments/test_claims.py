"""Paired differences, CB-VGG's verdicts, the cost model and the recorded CB-VGG results."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from caffe.core.graph import Graph
from caffe.formats.upgrade import read_net
from faceverify.config import NetShape
from faceverify.errors import InputError
from faceverify.evaluation.scores import Scores
from faceverify.experiments.cbvgg.claims import CONTRADICTED, INCONCLUSIVE, SUPPORTED, evaluate_claims
from faceverify.experiments.cbvgg.evaluation import SWEEP_METHODS
from faceverify.experiments.cbvgg.figures import find_corrected_pairs
from faceverify.experiments.cbvgg.results import Results, load_results
from faceverify.experiments.cbvgg.tables import format_page
from faceverify.experiments.cbvgg.training import compute_scale_schedule
from faceverify.experiments.config import SCALES
from faceverify.experiments.cost import compute_cbvgg_size, compute_encoder_size
from faceverify.experiments.verdicts import compute_paired_difference
from faceverify.models.siamese_config import EncoderShape

ROOT = Path(__file__).parents[3]
PAIR_INDICES = np.arange(2000)
IS_GENUINE = PAIR_INDICES % 2 == 0


def create_scores(separation, seed=0):
    values = np.random.default_rng(seed).normal(np.where(IS_GENUINE, separation, -separation))
    names = PAIR_INDICES.astype(str)
    return Scores("LFW", names, names, IS_GENUINE, PAIR_INDICES // 200, values, np.zeros(len(names)), {})


def create_results(separations, seed_count=1):
    """Return synthetic Results with `seed_count` seeds.

    `separations` maps (net, method) to a class separation that overrides the default of 1.
    """
    keys = [("cbvgg", method) for method in SWEEP_METHODS] + [(net, "fc7") for net in ("vgg", "half", "centre")]
    scores = {
        (*key, "LFW"): [create_scores(separations.get(key, 1), seed) for seed in range(seed_count)] for key in keys
    }
    return Results({"nets": {"cbvgg": {}}}, {}, scores)


@pytest.mark.parametrize(("comparison_count", "level"), [(1, 0.95), (5, 0.99)])
def test_paired_difference_equals_t_interval_for_one_seed(comparison_count, level):
    differences = np.random.default_rng(0).normal(0.01, 0.02, (1, 10))
    actual = compute_paired_difference(differences, comparison_count)
    assert (actual.low, actual.high) == pytest.approx(stats.ttest_1samp(differences[0], 0).confidence_interval(level))


def test_paired_difference_adds_seed_and_fold_half_widths_in_quadrature():
    actual = compute_paired_difference(np.add.outer([-1.0, 0, 1], [1, 3] * 5))
    assert (actual.mean, actual.high - actual.mean) == pytest.approx((2, np.hypot(4.303 / 3**0.5, 2.262 / 3)), rel=1e-3)


@pytest.mark.parametrize(("seed_std", "fold_std"), [(3, 0), (0, 3), (1, 1), (0, 0)])
def test_paired_difference_interval_has_nominal_coverage(seed_std, fold_std):
    rng = np.random.default_rng(0)
    trials = (
        rng.normal(0, seed_std, (600, 3, 1)) + rng.normal(0, fold_std, (600, 1, 10)) + rng.normal(size=(600, 3, 10))
    )
    assert (
        np.mean([difference.low < 0 < difference.high for difference in map(compute_paired_difference, trials)]) > 0.93
    )


@pytest.mark.parametrize("seed_count", [1, 3])
def test_evaluate_claims_uses_matching_comparison_per_claim(seed_count):
    separations = {
        ("vgg", "fc7"): 0.5,
        ("centre", "fc7"): 1.5,
        ("cbvgg", "fusion-lmnn"): 1.5,
        ("cbvgg", "alpha-0.5"): 1.5,
    }
    verdicts = evaluate_claims(create_results(separations, seed_count))
    assert {verdict.claim: verdict.verdict for verdict in verdicts} == {
        "The branch helps": SUPPORTED,
        "Fusion helps": INCONCLUSIVE,
        "fc7 should outweigh fc6": CONTRADICTED,
        "LMNN helps": SUPPORTED,
        "More data helps": INCONCLUSIVE,
        "Crops help": CONTRADICTED,
        "0.15 is the best alpha": CONTRADICTED,
    }
    assert verdicts[0].accuracy.mean == pytest.approx(stats.norm.cdf(1) - stats.norm.cdf(0.5), abs=0.02)
    assert verdicts[0].eer.high < 0
    assert verdicts[-1].comparison.startswith("0.15 - 0.5,")
    flagged_claims = [verdict.claim for verdict in verdicts if verdict.training_noise_unknown]
    assert flagged_claims == (["The branch helps", "More data helps", "Crops help"] if seed_count == 1 else [])


@pytest.mark.parametrize(("worse_method", "expected"), [("alpha-0.75", INCONCLUSIVE), ("alpha-0.5", SUPPORTED)])
def test_fc7_weight_claim_is_tested_against_equal_weights(worse_method, expected):
    verdicts = evaluate_claims(create_results({("cbvgg", worse_method): 0.5}))
    assert next(verdict.verdict for verdict in verdicts if verdict.claim == "fc7 should outweigh fc6") == expected


def test_best_alpha_claim_requires_gain_over_all_other_alphas():
    separations = {("cbvgg", "fusion"): 1.5}
    assert evaluate_claims(create_results(separations))[-1].verdict == SUPPORTED
    assert evaluate_claims(create_results(separations | {("cbvgg", "alpha-0.2"): 1.5}))[-1].verdict == INCONCLUSIVE


def test_evaluate_claims_rejects_scores_of_different_pairs():
    results = create_results({})
    results.scores["vgg", "fc7", "LFW"] = [replace(create_scores(1), first=(PAIR_INDICES + 1).astype(str))]
    with pytest.raises(InputError, match="cannot be paired"):
        evaluate_claims(results)


def test_find_corrected_pairs_returns_errors_of_all_baselines_by_margin():
    fc7, fusion, lmnn = (create_scores(1, seed) for seed in range(3))
    indices = [
        index
        for index in PAIR_INDICES[IS_GENUINE]
        if max(fc7.score[index], fusion.score[index]) < 0 <= lmnn.score[index]
    ]
    expected = sorted(indices, key=lambda index: -lmnn.score[index])
    assert find_corrected_pairs([fc7, fusion], lmnn, is_genuine=True).tolist() == expected


def test_paper_scale_has_published_settings():
    scale = SCALES["paper"]
    schedule = compute_scale_schedule(scale, {"people": 29_731, "train_images": 2_170_000, "val_images": 120_000})
    assert (schedule.batch_size, schedule.iterations, schedule.drops) == (120, 300_000, (100_000, 200_000))
    assert not schedule.draws_at_random
    assert (scale.shape, scale.people) == (NetShape(), NetShape.classes)


def test_cost_model_counts_weights_of_generated_nets():
    for net, size in (("cbvgg", compute_cbvgg_size(NetShape())), ("autoencoder", compute_encoder_size(EncoderShape()))):
        graph = Graph(read_net(ROOT / f"prototxt/{net}_deploy.prototxt"))
        assert size.weight_count == pytest.approx(graph.parameters.element_count, rel=2e-4)  # biases are not counted


def test_recorded_page_matches_recorded_scores():
    directory = ROOT / "results/cbvgg/small"
    results = load_results(directory)
    verdicts = evaluate_claims(results)
    assert format_page(results, verdicts) == (directory / "README.md").read_text(encoding="utf-8")
    stored_verdicts = json.loads((directory / "verdicts.json").read_text())
    assert [entry["verdict"] for entry in stored_verdicts] == [verdict.verdict for verdict in verdicts]
