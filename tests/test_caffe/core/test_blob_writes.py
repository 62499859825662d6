"""Writes through NumPy views of blobs have the same effects as in BVLC Caffe."""

import gc
import threading
from pathlib import Path

import lmdb
import numpy as np
import pytest

import caffe
from support.bvlc import call_in_bvlc
from support.training import write_net, write_records

PYTHON_LAYERS = """import caffe

class Placeholder(caffe.Layer):
    def setup(self, bottom, top): top[0].reshape(1, 2)
    def reshape(self, bottom, top): pass
    def forward(self, bottom, top): pass

class DataDependentShape(caffe.Layer):
    def setup(self, bottom, top): pass
    def reshape(self, bottom, top): top[0].reshape(1, max(1, int(bottom[0].data.sum())))
"""


def run_blob_writes():
    import sys

    sys.path.insert(0, ".")

    def format_layer(name, layer_type, bottoms="", settings="", top=None):
        connections = "".join(f' bottom: "{bottom}"' for bottom in bottoms)
        return f'layer {{ name: "{name}" type: "{layer_type}" {connections} top: "{top or name}" {settings} }}'

    def format_dense(name, bottom):
        settings = "inner_product_param { num_output: 2 weight_filler { value: 1 } }"
        return format_layer(name, "InnerProduct", bottom, settings)

    def format_python_layer(name, layer_type, bottoms=""):
        return format_layer(name, "Python", bottoms, f'python_param {{ module: "placeholders" layer: "{layer_type}" }}')

    def build_net(*layers, **inputs):
        with open("net.prototxt", "w") as file:  # noqa: PTH123
            file.write("force_backward: true " + "".join(layers))
        net = caffe.Net("net.prototxt", caffe.TEST)
        for name, values in inputs.items():
            net.blobs[name].data[...] = values
        return net

    x, ones = format_layer("x", "Input", settings="input_param { shape { dim: 1 dim: 2 } }"), np.ones((1, 2))
    results = {}
    for name, middle_layers in {
        "split": [format_dense("b", "a"), format_dense("c", "a")],
        "reshape": [
            format_layer("r", "Reshape", "a", "reshape_param { shape { dim: 1 dim: 2 dim: 1 } }"),
            format_dense("b", "r"),
        ],
        "flatten": [format_layer("r", "Flatten", "a"), format_dense("b", "r")],
    }.items():
        net = build_net(x, format_dense("a", "x"), *middle_layers, x=1)
        net.forward()
        net.blobs["a"].data[...] = 10
        results[name] = net.forward(start="b")["b"].copy()
    net = build_net(x, format_dense("b", "x"), format_dense("c", "x"))
    net.forward()
    results["split input"] = net.forward(start="b", x=5 * ones)["c"].copy()

    label = format_layer("l", "Input", settings="input_param { shape { dim: 1 } }")
    net = build_net(x, label, format_layer("loss", "SoftmaxWithLoss", "xl"))
    net.forward()
    net.blobs["l"].data[...] = 1
    results["label"] = net.backward()["x"].copy()
    for name in ("weights", "bottom", "live view"):
        relu = format_layer("relu", "ReLU", "a", top="a")
        net = build_net(x, format_dense("a", "x"), relu, format_dense("b", "a"), x=1)
        view = net.blobs["x"].data if name == "live view" else None
        net.forward()
        (net.params["a"][0].data if name == "weights" else net.blobs["x"].data if view is None else view)[...] = 3
        results[name] = np.append(net.backward(b=ones)["x"], net.params["a"][0].diff)
    net = build_net(x, format_dense("a", "x"))
    net.forward()
    net.blobs["x"].reshape(3, 2)
    net.reshape()
    net.blobs["a"].diff[...] = 1
    results["reshaped"] = net.backward()["x"].copy()

    net = build_net(format_python_layer("x", "Placeholder"), format_dense("a", "x"), x=2)
    results["placeholder"] = net.forward()["a"].copy()
    net = build_net(x, format_python_layer("p", "DataDependentShape", "x"), x=[3, 1])
    net.reshape()
    results["shape from data"] = net.blobs["p"].data.shape
    sys.path.pop(0)
    return results


@pytest.fixture(autouse=True)
def _work_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_blob_writes_match_bvlc(bvlc_prefix):
    Path("placeholders.py").write_text(PYTHON_LAYERS)
    np.testing.assert_equal(run_blob_writes(), call_in_bvlc(bvlc_prefix, run_blob_writes))


def test_backward_replay_reuses_dropout_mask_and_preserves_statistics():
    write_records()
    extra_layers = """layer { name: "bn" type: "BatchNorm" bottom: "pool" top: "normal" }
        layer { name: "drop" type: "Dropout" bottom: "normal" top: "dropped" }
        layer { name: "more" type: "Reduction" bottom: "dropped" top: "more" loss_weight: 1 }"""
    net = caffe.Net(write_net(extra_layers=extra_layers), caffe.TRAIN)
    net.forward()
    keep_mask = net.blobs["dropped"].data != 0
    for name in ("pool", "normal"):
        net.blobs[name].data[...] += 1
    net.backward()
    np.testing.assert_array_equal(net.blobs["normal"].diff, 2 * keep_mask)
    assert net.params["bn"][2].data == 1


def test_lmdb_opens_while_net_reads_it():
    write_records()
    with lmdb.open("db", readonly=True) as before:
        net = caffe.Net(write_net(), caffe.TEST)
        assert before.stat()["entries"] == 23
    with lmdb.open("db", readonly=True) as after:
        assert after.stat()["entries"] == 23
    assert np.isfinite(net.forward()["loss"])


def test_prefetch_threads_exit_when_net_is_deleted():
    write_records()
    before = set(threading.enumerate())
    gc.disable()
    try:
        net = caffe.Net(write_net(), caffe.TEST)
        net.forward()
        threads = set(threading.enumerate()) - before
        del net
        for thread in threads:
            thread.join(30)
    finally:
        gc.enable()
    assert threads and not any(thread.is_alive() for thread in threads)
