"""The Filter and HDF5Output layers."""

from pathlib import Path

import h5py
import numpy as np
import pytest

import caffe
from caffe.cli import main
from support.bvlc_comparison import assert_same_as_bvlc
from support.net_runs import assert_close, format_input_layer, format_layer, get_net_error, write_net

FILLER = 'weight_filler { type: "gaussian" }'
OUTPUT_LAYER = format_layer("HDF5Output", "x label", "", 'hdf5_output_param { file_name: "output.h5" }')
FILTER_NET = "".join(
    [
        format_input_layer(x=(4, 2, 3, 3), selector=(4, 1)),
        format_layer("Convolution", "x", "features", f"convolution_param {{ num_output: 2 kernel_size: 1 {FILLER} }}"),
        format_layer("Filter", "features selector", "selected"),
        format_layer("Pooling", "selected", "pooled", "pooling_param { kernel_size: 2 }"),
        format_layer("InnerProduct", "pooled", "y", f"inner_product_param {{ num_output: 2 {FILLER} }}"),
    ]
)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_filter_net(path):
    random = np.random.RandomState(0)
    net = caffe.Net(path, caffe.TRAIN)
    for blob in [net.blobs["x"], net.params["Convolution"][0], net.params["InnerProduct"][0]]:
        blob.data[...] = random.normal(size=blob.data.shape)
    results = {}
    for selector in ([1, 0, 0, 2], [1, 1, 1, 1], [0, 0, -1, 0]):
        net.blobs["selector"].data[:, 0] = selector
        net.forward()
        net.backward()
        results["y " + str(selector)] = net.blobs["y"].data.copy()
        results["diff " + str(selector)] = net.blobs["features"].diff.copy()
    return results


def test_filter_with_changing_selection_matches_bvlc(bvlc_prefix, tmp_path):
    loss = format_layer("Reduction", "y", "loss", "reduction_param { operation: SUMSQ } loss_weight: 1")
    assert_same_as_bvlc(bvlc_prefix, run_filter_net, write_net(tmp_path, FILTER_NET + loss))


def test_filter_exports_to_onnx_and_accepts_empty_selection(tmp_path):
    net = caffe.Net(write_net(tmp_path, FILTER_NET), caffe.TEST)
    caffe.to_onnx(net, "net.onnx")
    import onnxruntime  # after an export, which disables its telemetry

    x = np.random.default_rng(0).random((4, 2, 3, 3), np.float32)
    inputs = {"x": x, "selector": np.float32([[0], [3], [0], [1]])}
    assert_close(onnxruntime.InferenceSession("net.onnx").run(None, inputs)[0], net.forward(**inputs)["y"])
    assert net.forward(x=x, selector=np.zeros((4, 1)))["y"].shape == (0, 2)


def test_filter_rejects_selector_with_several_values_per_sample(tmp_path):
    text = format_input_layer(x=(4, 2)) + format_layer("Filter", "x x")
    assert "has shape (4, 2); expected one value per sample" in get_net_error(tmp_path, text)


def run_output_net(path):
    import h5py

    net = caffe.Net(path, caffe.TEST)
    net.forward(x=np.arange(24).reshape(2, 3, 4), label=np.array([5, 7]))
    del net  # BVLC Caffe closes the file
    with h5py.File("output.h5", "r") as file:
        return {name: file[name][()] for name in sorted(file)}


def test_hdf5_output_matches_bvlc(bvlc_prefix, tmp_path):
    path = write_net(tmp_path, format_input_layer(x=(2, 3, 4), label=(2,)) + OUTPUT_LAYER)
    assert assert_same_as_bvlc(bvlc_prefix, run_output_net, path)["data"].shape == (2, 3, 4, 1)


def test_hdf5_output_appends_every_batch_of_caffe_test(tmp_path):
    settings = "dummy_data_param { shape { dim: [2, 3] } shape { dim: 2 } data_filler { value: 4 } }"
    path = write_net(tmp_path, format_layer("DummyData", "", "x label", settings) + OUTPUT_LAYER)
    caffe.Net(path, caffe.TEST).save("net.caffemodel")
    assert not Path("output.h5").exists()
    for _ in range(2):  # the second run replaces the file
        main(["test", "-model", path, "-weights", "net.caffemodel", "-iterations", "3"])
    with h5py.File("output.h5") as file:
        np.testing.assert_array_equal(file["data"], np.full((6, 3, 1, 1), 4))
        assert file["label"].shape == (6, 1, 1, 1)


def test_hdf5_output_rejects_changed_row_shape_and_keeps_earlier_rows(tmp_path):
    net = caffe.Net(write_net(tmp_path, format_input_layer(x=(2, 3), label=(2,)) + OUTPUT_LAYER), caffe.TEST)
    net.forward()
    net.blobs["label"].reshape(2, 2)
    with pytest.raises(caffe.CaffeError, match=r'rows of "label" have shape \(2, 1, 1\)'):
        net.forward()
    with h5py.File("output.h5") as file:
        assert len(file["data"]) == 2
