"""Tests that the fillers and Dropout have the same distributions as in BVLC Caffe."""

import numpy as np
import pytest
from scipy.stats import ks_2samp

import caffe
from caffe.layer_types.fillers import FILLERS
from support.bvlc import call_in_bvlc
from support.net_runs import assert_close, format_input_layer, format_layer, write_net

RANDOM_FILLERS = [
    'type: "uniform"', 'type: "uniform" min: -3 max: -1', 'type: "gaussian"', 'type: "gaussian" mean: 2 std: 0.01',
    'type: "gaussian" sparse: 15', 'type: "positive_unitball"', 'type: "xavier"', 'type: "msra"',
    *(f'type: "{name}" variance_norm: {norm}' for name in ("xavier", "msra") for norm in ("FAN_OUT", "AVERAGE")),
]  # fmt: skip
# Bottoms and settings of the layers that take a filler. Each generates at least 20,000 values.
FILLED_LAYERS = {
    "Convolution": ("x", "convolution_param {{ num_output: 100 kernel_size: 3 group: 2 weight_filler {{ {} }} }}"),
    "Deconvolution": ("x", "convolution_param {{ num_output: 200 kernel_size: 2 weight_filler {{ {} }} }}"),
    "InnerProduct": ("x", "inner_product_param {{ num_output: 50 weight_filler {{ {} }} }}"),
    "DummyData": ("", "dummy_data_param {{ shape {{ dim: [50, 400] }} data_filler {{ {} }} }}"),
}


def get_initial_values(path):
    """Return each layer's first parameter, or its top if it has none, by layer name, for the net at `path`."""
    caffe.set_random_seed(1)
    net = caffe.Net(path, caffe.TRAIN)
    net.forward()
    names = net._layer_names[2:]  # after the input and its split
    return {name: (net.params[name][0] if name in net.params else net.blobs[name]).data.copy() for name in names}


def run_fillers_in_both_caffes(prefix, directory, layers):
    text = format_input_layer(x=(1, 48, 3, 3))
    for name, (layer_type, bottoms, settings) in layers.items():
        text += format_layer(layer_type, bottoms, name, settings, name)
    path = write_net(directory, text)
    return get_initial_values(path), call_in_bvlc(prefix, get_initial_values, path)


def test_random_fillers_match_bvlc_distributions(bvlc_prefix, tmp_path):
    layers = {
        f"{layer_type} {filler}".replace('"', "").replace(" ", "_"): (layer_type, bottoms, settings.format(filler))
        for layer_type, (bottoms, settings) in FILLED_LAYERS.items()
        for filler in RANDOM_FILLERS
    }
    actual, expected = run_fillers_in_both_caffes(bvlc_prefix, tmp_path, layers)
    for name in layers:
        assert actual[name].shape == expected[name].shape, name
        assert ks_2samp(actual[name].ravel(), expected[name].ravel(), method="asymp").statistic < 0.025, name
        assert actual[name].std() == pytest.approx(expected[name].std(), rel=0.06), name
        if "unitball" in name:
            assert_close(actual[name].reshape(len(actual[name]), -1).sum(1), np.ones(len(actual[name])))


def test_bilinear_filler_matches_bvlc(bvlc_prefix, tmp_path):
    settings = 'convolution_param {{ num_output: 2 kernel_size: {} weight_filler {{ type: "bilinear" }} }}'
    layers = {f"k{size}": ("Deconvolution", "x", settings.format(size)) for size in (*range(1, 10), 16)}
    actual, expected = run_fillers_in_both_caffes(bvlc_prefix, tmp_path, layers)
    for name in layers:
        assert_close(actual[name], expected[name], name)


def test_filler_cases_cover_all_fillers():
    tested_elsewhere = {
        "constant",
        "bilinear",
        "gaussian_unitball",
    }  # BVLC Caffe lacks the last; see test_face_heads.py
    assert set(FILLERS) == tested_elsewhere | {filler.split('"')[1] for filler in RANDOM_FILLERS}


def run_dropout_twice(path):
    caffe.set_random_seed(1)
    net = caffe.Net(path, caffe.TRAIN)
    passes = []
    for _ in range(2):
        net.blobs["x"].data[...] = 3
        top = net.forward()[net.outputs[0]].copy()
        net.blobs[net.outputs[0]].diff[...] = 6
        passes.append((top, net.backward()["x"].copy()))
    return passes


@pytest.mark.parametrize(("settings", "top"), [("", "x"), ("dropout_param { dropout_ratio: 0.2 }", "y")])
def test_dropout_matches_bvlc_distribution(bvlc_prefix, tmp_path, settings, top):
    text = format_input_layer(x=(100, 400)) + format_layer("Dropout", "x", top, settings)
    path = write_net(tmp_path, f"force_backward: true {text}")
    (first, diff), (second, _) = run_dropout_twice(path)
    (expected, _), (expected_second, _) = call_in_bvlc(bvlc_prefix, run_dropout_twice, path)
    assert_close(np.unique(first), np.unique(expected))
    assert_close(diff, 2 * first)
    assert first.mean() == pytest.approx(expected.mean(), rel=0.03)
    assert (first == second).mean() == pytest.approx((expected == expected_second).mean(), abs=0.015)
