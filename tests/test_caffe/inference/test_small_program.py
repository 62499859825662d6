"""The interpreter of small nets, against layer-by-layer execution and BVLC Caffe."""

import copy
import random

import numpy as np
import pytest

import caffe
from caffe.inference import deferred, small_program
from support.bvlc import call_in_bvlc
from support.deploy_nets import compute_all_blobs, format_conv, format_pool, save_random_weights
from support.net_runs import assert_close, format_input_layer, format_layer, write_net

ACTIVATIONS = [
    ("ReLU", ""), ("ReLU", "relu_param { negative_slope: -0.5 }"), ("PReLU", ""),
    ("PReLU", "prelu_param { channel_shared: true }"), ("Dropout", ""),
]  # fmt: skip
CHAIN = format_input_layer(x=(1, 3, 6, 6)) + format_conv("a", "x") + format_layer("ReLU", "a", "a")
CHAIN += format_pool("b", "a") + format_conv("c", "b", 1, pad=0) + format_layer("Softmax", "c", "y")


@pytest.fixture
def interpreted_passes(monkeypatch):
    """Use the interpreter from the first pass, and return a list with one item per pass that it ran."""
    passes, run_steps = [], small_program.run_steps
    monkeypatch.setattr(deferred, "SMALL_PROGRAM_DELAY", 0)
    monkeypatch.setattr(small_program, "run_steps", lambda *arguments: passes.append(run_steps(*arguments)))
    return passes


def load_nets(tmp_path, text):
    """Return two nets with the same weights. The second runs layer by layer."""
    model = write_net(tmp_path, text)
    save_random_weights(model, tmp_path / "weights")
    net, eager_net = (caffe.Net(model, tmp_path / "weights", caffe.TEST) for _ in range(2))
    eager_net.after_forward(lambda index: None)
    return net, eager_net


def format_random_net(rng):
    shape = rng.randint(1, 3), rng.choice([1, 3, 17]), rng.randint(5, 9), rng.randint(5, 9)
    layers = [format_input_layer(x=shape)]
    bottom = "x"
    for index in range(rng.randint(1, 3)):
        top = f"blob{index}"
        if rng.random() < 0.4:
            kernel_size = rng.randint(1, 3) if index == 0 else 3
            pad = rng.randrange(kernel_size) if index == 0 else 1
            layers.append(format_pool(top, bottom, kernel_size, rng.randint(1, kernel_size), pad))
            if index == 0 and rng.random() < 0.5:  # later, a ReLU comes from the preceding convolution
                layers.append(format_layer("ReLU", top, top))
        else:
            geometry = rng.choice(
                ["kernel_size: 1", "kernel_size: 3 pad: 2 dilation: 2", "kernel_h: 1 kernel_w: 3 pad_w: 1"]
            )
            if index == 0:
                geometry = rng.choice([geometry, "kernel_size: 3", "kernel_size: 4 pad: 1"])
            settings = f"num_output: {rng.choice([1, 16, 19])} stride: {rng.randint(1, 2)} {geometry}"
            layers.append(format_layer("Convolution", bottom, top, f"convolution_param {{ {settings} }}", top))
            if rng.random() < 0.5:
                layers.append(format_layer("BatchNorm", top, top, name=f"norm{index}"))
            layer_type, settings = rng.choice(ACTIVATIONS)
            layers.append(format_layer(layer_type, top, top, settings, f"activation{index}"))
        bottom = top
    settings = f"inner_product_param {{ num_output: 18 transpose: {rng.random() < 0.5} }}"
    layers += [format_layer("InnerProduct", bottom, "fc", settings), format_layer("Softmax", "fc", "classes")]
    return "".join([*layers, format_layer("Softmax", bottom, "map", name="map")])


@pytest.mark.parametrize("seed", range(40))
def test_random_net_matches_layer_by_layer_execution(tmp_path, interpreted_passes, seed):
    net, eager_net = load_nets(tmp_path, format_random_net(random.Random(seed)))
    x = np.random.default_rng(seed).normal(size=net.blobs["x"].shape)
    for current_net in (net, eager_net):
        current_net.forward(x=x)
    assert len(interpreted_passes) == 1
    for name, blob in reversed(net.blobs.items()):
        assert_close(blob.data, eager_net.blobs[name].data, name)


@pytest.mark.parametrize(("name", "size"), [("det1", 12), ("det2", 24)])
def test_mtcnn_matches_bvlc(models, bvlc_prefix, tmp_path, interpreted_passes, name, size):
    model = write_net(tmp_path, (models / f"caffe/mtcnn/{name}.prototxt").read_text().replace('"data"', '"x"'))
    x = np.random.default_rng(0).uniform(-1, 1, (1, 3, size, size))
    jobs = [(model, str(models / f"caffe/mtcnn/{name}.caffemodel"), x)]
    (actual,), (expected,) = compute_all_blobs(jobs), call_in_bvlc(bvlc_prefix, compute_all_blobs, jobs)
    assert len(interpreted_passes) == 1
    for blob_name, values in expected.items():
        assert_close(actual[blob_name], values, blob_name)


def test_forward_sees_edits_reshapes_and_live_views(tmp_path, interpreted_passes):
    def run_script(net):
        rng = np.random.default_rng(0)
        observations = []
        for shape in [(1, 3, 6, 6), (1, 3, 6, 6), (2, 3, 9, 4), (64, 3, 64, 64), (1, 3, 2, 2), (1, 3, 2, 2)]:
            net.blobs["x"].reshape(*shape)
            output_view = net.forward(x=rng.normal(size=shape))["y"]
            input_view = net.blobs["x"].data
            input_view *= 2
            observations += [output_view.copy(), net.blobs["b"].data.copy()]  # "b" is that of the unedited input
            net.params["c"][0].data[0] += 0.1
            net.forward()
            observations.append(output_view.copy())
            del input_view
            observations.append(copy.deepcopy(net).forward(x=np.ones(shape))["y"])
        return observations

    for actual, expected in zip(*map(run_script, load_nets(tmp_path, CHAIN)), strict=True):
        assert_close(actual, expected)
    assert len(interpreted_passes) == 15  # all but those of the large batch


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_non_finite_input_propagates_as_in_layer_by_layer_execution(tmp_path, interpreted_passes, value):
    x = np.ones((1, 3, 6, 6))
    x[0, 1, 0, 0] = value
    actual, expected = (net.forward(["b"], x=x) for net in load_nets(tmp_path, CHAIN))
    assert interpreted_passes
    for name in ("b", "y"):
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-5)


def test_interpreter_starts_after_delay(tmp_path, interpreted_passes, monkeypatch):
    monkeypatch.setattr(deferred, "SMALL_PROGRAM_DELAY", 3)
    net, _ = load_nets(tmp_path, CHAIN)
    for _ in range(5):
        net.forward()
    assert len(interpreted_passes) == 2
