"""Tests of weight loading by layer name."""

from unittest import mock

import numpy as np
import pytest
from google.protobuf.message import DecodeError

import caffe
from caffe.formats import wire
from caffe.formats.arrays import blob_to_array
from caffe.formats.caffemodel import read_caffemodel
from caffe.proto import caffe_pb2 as pb
from support.bvlc import call_in_bvlc
from support.net_runs import format_input_layer, format_layer, write_net

WEIGHTS, BIAS = np.arange(6.0).reshape(2, 3), np.array([7.0, 8])


def format_inner_product(name):
    settings = "inner_product_param { num_output: 2 weight_filler { value: 9 } }"
    return format_layer("InnerProduct", "x", f"{name}_top", settings, name)


def create_blob(array):
    return pb.BlobProto(shape=pb.BlobShape(dim=array.shape), data=array.ravel())


PARAMETERS = [create_blob(WEIGHTS), create_blob(BIAS)]


def create_legacy_blob(array):
    axes = dict(zip(("width", "height", "channels", "num"), (*array.shape[::-1], 1, 1, 1), strict=False))
    return pb.BlobProto(data=array.ravel(), **axes)


def create_model(**layers):
    return pb.NetParameter(layer=[pb.LayerParameter(name=name, blobs=blobs) for name, blobs in layers.items()])


def load_parameters(prototxt, caffemodels):
    nets = [caffe.Net(prototxt, caffe.TEST, weights=path) for path in caffemodels]
    return [[blob.data.tolist() for layer in net.layers for blob in layer.blobs] for net in nets]


def write_message(path, message):
    path.write_bytes(message.SerializeToString())
    return str(path)


@pytest.fixture
def prototxt(tmp_path):
    return write_net(tmp_path, format_input_layer(x=(1, 3)) + format_inner_product("a") + format_inner_product("b"))


def test_legacy_and_current_caffemodels_match_bvlc(bvlc_prefix, prototxt, tmp_path):
    legacy = [create_legacy_blob(WEIGHTS), create_legacy_blob(BIAS)]
    doubles = [pb.BlobProto(shape=pb.BlobShape(dim=x.shape), double_data=x.ravel()) for x in (WEIGHTS, BIAS)]
    duplicate_layers = create_model(a=PARAMETERS)
    duplicate_layers.MergeFrom(create_model(a=[create_blob(-WEIGHTS), create_blob(-BIAS)]))
    models = [
        create_model(extra=[create_blob(BIAS)], b=PARAMETERS),
        create_model(a=legacy, b=doubles),
        pb.NetParameter(input=["x"], layers=[pb.V1LayerParameter(name="a", type="INNER_PRODUCT", blobs=legacy)]),
        duplicate_layers,
    ]
    paths = [write_message(tmp_path / f"{index}.caffemodel", message) for index, message in enumerate(models)]
    assert load_parameters(prototxt, paths) == call_in_bvlc(bvlc_prefix, load_parameters, prototxt, paths)


@pytest.mark.parametrize("max_fields", [wire.MAX_FIELDS, 2, 1])
def test_read_caffemodel_matches_protobuf_on_corrupt_files(tmp_path, monkeypatch, max_fields):
    monkeypatch.setattr(wire, "MAX_FIELDS", max_fields)
    net = create_model(a=[create_blob(WEIGHTS), create_legacy_blob(BIAS)])
    net.layers.add(name="b", blobs=[create_legacy_blob(WEIGHTS)])
    intact, random, rejection_count = net.SerializeToString(), np.random.default_rng(0), 0
    any_name = mock.MagicMock(__contains__=lambda *_: True)
    for _ in range(300):
        content = bytearray(intact[: random.integers(1, 4 * len(intact))])
        content[random.integers(len(content))] ^= 1 << random.integers(8)
        (tmp_path / "weights").write_bytes(content)
        try:
            stored = pb.StoredNet.FromString(bytes(content))
            layers = [layer for layer in (*stored.layer, *stored.layers) if layer.blobs]
            expected = {layer.name.decode(errors="replace"): list(map(blob_to_array, layer.blobs)) for layer in layers}
        except DecodeError, caffe.CaffeError:
            expected = None
        try:
            layers = read_caffemodel(tmp_path / "weights", any_name).items()
            actual = {name: [blob.data for blob in blobs.values()] for name, blobs in layers}
        except caffe.CaffeError:
            actual = None
            rejection_count += 1
        np.testing.assert_equal(actual, expected)
    assert 50 < rejection_count < 250


def test_copy_from_reports_loaded_missing_and_unused_layers(prototxt, tmp_path):
    path = write_message(tmp_path / "weights", create_model(extra=[create_blob(BIAS)], relu=[], b=PARAMETERS))
    report = caffe.Net(prototxt, caffe.TEST).copy_from(path)
    assert (report.loaded, report.missing, report.unused) == (["b"], ["a"], ["extra"])


@pytest.mark.parametrize("arrays", [[WEIGHTS], [WEIGHTS, BIAS, BIAS], [WEIGHTS.T, BIAS], [WEIGHTS, BIAS[None]]])
def test_copy_from_rejects_mismatched_parameters_atomically(prototxt, tmp_path, arrays):
    path = write_message(tmp_path / "weights", create_model(a=PARAMETERS, b=map(create_blob, arrays)))
    net = caffe.Net(prototxt, caffe.TEST)
    with pytest.raises(caffe.CaffeError, match='layer "b"'):
        net.copy_from(path)
    assert (net.params["a"][0].data == 9).all()


def test_infogain_loss_reads_matrix_from_file(tmp_path):
    source = write_message(tmp_path / "matrix", create_legacy_blob(np.array([[1.0, 2], [3, 4]])))
    text = format_input_layer(x=(1, 2), label=(1,))
    text += format_layer("InfogainLoss", "x label", "y", f'infogain_loss_param {{ source: "{source}" }}')
    net = caffe.Net(write_net(tmp_path, text), caffe.TEST)
    assert net.forward(x=np.zeros((1, 2)), label=np.ones(1))["y"] == pytest.approx(7 * np.log(2))


def test_net_loads_weights_of_non_utf8_layer_names(tmp_path):
    text = """input: "x" input_shape { dim: [1, 2] } layer { name: "ABCD" type: "InnerProduct" bottom: "x" top: "y"
        inner_product_param { num_output: 1 bias_filler { value: 7 } } }"""
    model, weights = tmp_path / "net.prototxt", tmp_path / "net.caffemodel"
    model.write_text(text)
    caffe.Net(model, caffe.TEST).save(weights)
    name = "人脸".encode("gbk")
    model.write_bytes(text.replace("7", "0").encode().replace(b"ABCD", name))
    weights.write_bytes(weights.read_bytes().replace(b"ABCD", name))
    assert caffe.Net(model, weights, caffe.TEST).forward()["y"] == 7
