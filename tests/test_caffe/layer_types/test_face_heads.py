"""The heads of NormFace, AM-Softmax and ArcFace against naive loops, including the forks' inexact gradients."""

import math

import numpy as np
import pytest

import caffe
from support.net_runs import assert_close, format_layer, run_forward_backward, write_net

LABELS = np.array([0, 2, 1, 2, 3, 0])
TRUE_CLASSES = np.arange(len(LABELS)), LABELS


@pytest.fixture
def cosines(rng):
    cosines = rng.uniform(-1, 1, (len(LABELS), 4))
    cosines[TRUE_CLASSES] = [-0.95, -0.2, 0.3, 0.36, 0.9, 0.05]
    return cosines


@pytest.mark.parametrize("phase", [caffe.TRAIN, caffe.TEST])
def test_normalized_inner_product_uses_unit_rows_and_their_plain_gradient(build_net, rng, phase):
    x = rng.normal(size=(3, 4))
    settings = "inner_product_param { num_output: 5 normalize: true bias_term: false }"
    net = build_net("InnerProduct", settings, phase=phase, x=x)
    (weights,) = net.params["tested"]
    original = weights.data.copy()
    unit = original / np.linalg.norm(original, axis=1, keepdims=True)
    (diff,) = run_forward_backward(net, rng)
    assert_close(net.blobs["y"].data, x @ unit.T)
    assert_close(net.blobs["x"].diff, diff @ unit)
    assert_close(weights.diff, diff.T @ x)
    assert_close(weights.data, unit if phase == caffe.TRAIN else original)


def test_second_bottom_replaces_the_weights(build_net, rng):
    x, rows = rng.normal(size=(3, 4)), rng.normal(size=(5, 4))
    for layer_type, settings, expected in [
        ("InnerProduct", "inner_product_param { bias_term: false }", x @ rows.T),
        ("InnerDistance", "", ((x[:, None] - rows) ** 2).sum(2)),
        ("InnerDistance", 'inner_distance_param { distance_type: "L1" }', np.abs(x[:, None] - rows).sum(2)),
    ]:
        assert_close(build_net(layer_type, settings, x=x, rows=rows[..., None, None]).forward()["y"], expected)


def test_scale_clamps_its_stored_factor(build_net, rng):
    net = build_net("Scale", "scale_param { min_value: 0.5 max_value: 2 }", x=np.ones((1, 3)))
    (factor,) = net.params["tested"]
    factor.data[...] = [0, 1, 3]
    (diff,) = run_forward_backward(net, rng)
    assert factor.data.tolist() == net.blobs["y"].data[0].tolist() == [0.5, 1, 2]
    assert_close(factor.diff, diff[0])


def test_parameter_layer_fills_unit_rows(tmp_path):
    settings = 'parameter_param { shape { dim: [3, 50] } blob_filler { type: "gaussian_unitball" } }'
    rows = caffe.Net(write_net(tmp_path, format_layer("Parameter", "", "y", settings)), caffe.TRAIN).forward()["y"]
    assert_close(np.linalg.norm(rows, axis=1), np.ones(3))
    assert rows.min() < 0


def test_accuracy_with_min_is_better_counts_smallest_scores(build_net):
    inputs = {"x": np.array([[1, 2], [4, 3], [5, 6]]), "label": np.array([0, 1, 1])}
    assert_close(build_net("Accuracy", "accuracy_param { min_is_better: true }", **inputs).forward()["y"], 2 / 3)


@pytest.mark.parametrize(
    ("settings", "phase", "biases"),
    [
        ("bias: -0.35", caffe.TRAIN, [-0.35, -0.35]),
        ("bias: -0.35 transform_test: true", caffe.TEST, [0]),
        ("bias_base: 0 bias_gamma: -0.1 iteration: 1 bias_min: -0.25", caffe.TRAIN, [-0.1, -0.2, -0.25]),
    ],
)
def test_label_specific_add_lowers_large_true_cosines(build_net, cosines, settings, phase, biases):
    net = build_net(
        "LabelSpecificAdd", f"label_specific_add_param {{ {settings} }}", "y z", phase, x=cosines, label=LABELS
    )
    for bias in biases:
        expected = cosines.copy()
        expected[TRUE_CLASSES] = [cosine + bias if cosine > -bias else cosine for cosine in cosines[TRUE_CLASSES]]
        tops = net.forward()
        assert_close(tops["y"], expected)
        assert_close(tops["z"], [bias])


def apply_arcface_margin(cosine):
    angle = math.acos(cosine) + 0.5
    return math.cos(angle) if angle < math.pi else cosine - 0.5 * math.sin(0.5)


@pytest.mark.parametrize(
    ("layer_type", "apply_margin"),
    [("CosinAddm", apply_arcface_margin), ("CombinedMargin", lambda x: math.cos(4 * math.acos(x) + 0.5) - 0.35)],
)
def test_angular_margins_match_formulas_and_have_finite_gradients(build_net, rng, cosines, layer_type, apply_margin):
    cosines[-1, LABELS[-1]] = 1.000001  # as from rounding
    net = build_net(layer_type, "", x=cosines, label=LABELS)
    run_forward_backward(net, rng)
    cosines[TRUE_CLASSES] = [apply_margin(min(cosine, 1)) for cosine in cosines[TRUE_CLASSES]]
    assert_close(net.blobs["y"].data, cosines)
    assert np.isfinite(net.blobs["x"].diff).all()


def assert_agent_loss(net, loss, statistics, gradient):
    net.forward()
    net.backward()
    assert_close(net.blobs["y"].data, loss / len(LABELS))
    assert_close(net.blobs["z"].data, statistics / [len(LABELS), 3 * len(LABELS)])
    assert_close(net.blobs["x"].diff, gradient / len(LABELS))


def test_general_contrastive_loss_matches_loops(build_net, cosines):
    distances = 2 - 2 * cosines
    settings = (
        "positive_margin: 0.5 negative_margin: 2 positive_weight: 2 negative_weight: 3 positive_outlier_thresh: 2"
    )
    net = build_net(
        "GeneralContrastiveLoss", f"general_contrastive_loss_param {{ {settings} }}", "y z", x=distances, label=LABELS
    )
    statistics, gradient = np.zeros(2), np.zeros_like(distances)
    for (sample, label), distance in np.ndenumerate(distances):
        if label == LABELS[sample]:
            statistics[0] += min(2, max(0, distance - 0.5))
            gradient[sample, label] = 2 * (0.5 < distance < 2)
        elif distance < 2:
            statistics[1] += 2 - distance
            gradient[sample, label] = -3
    assert_agent_loss(net, statistics @ [2, 3], statistics, gradient)


@pytest.mark.parametrize("variant", ["", "hardest_only: true", "add_center_loss: false", "positive_first: true"])
def test_general_triplet_loss_matches_loops(build_net, cosines, variant):
    distances = 2 - 2 * cosines
    settings = f"margin: 0.1 positive_weight: 2 negative_weight: 3 positive_upper_bound: 2 {variant}"
    net = build_net(
        "GeneralTripletLoss", f"general_triplet_loss_param {{ {settings} }}", "y z", x=distances, label=LABELS
    )
    loss, gradient = 0, np.zeros_like(distances)
    for sample, (row, label) in enumerate(zip(distances, LABELS, strict=True)):
        violations = [other for other in np.argsort(row) if other != label and row[other] < row[label] + 0.1]
        if "positive_first" in variant and row[label] > 2:
            violations = []
        for other in violations[: 1 if "hardest_only" in variant else None]:
            loss += 3 * (row[label] + 0.1 - row[other])
            gradient[sample, other] = -3
        gradient[sample, label] = 2 if violations or "add_center_loss" not in variant else 0
    positive_sum = distances[TRUE_CLASSES].sum()
    assert_agent_loss(net, loss, np.array([positive_sum, distances.sum() - positive_sum]), gradient)
