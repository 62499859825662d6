"""Caffe's `extract_features` command."""

from pathlib import Path

import pytest

from caffe.commands import extract_features
from caffe.formats.arrays import datum_to_array
from caffe.formats.database import open_database
from caffe.proto import caffe_pb2 as pb
from support.bvlc import run_bvlc
from support.net_runs import assert_close, format_input_layer
from support.training import BODY_TEMPLATE, write_initial_weights, write_net, write_records

MODEL_FILES = ["start.caffemodel", "net.prototxt"]


@pytest.fixture(autouse=True)
def model_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_records()
    write_initial_weights(write_net())


def read_features(path):
    return {key: datum_to_array(pb.Datum.FromString(value)) for key, value in open_database(path).iterate_records()}


@pytest.mark.parametrize("backend", ["lmdb", "leveldb"])
def test_extracted_features_match_bvlc(bvlc_prefix, backend):
    if backend == "leveldb":
        pytest.importorskip("plyvel_next")
    blobs = ["conv", "fc", "label", "loss"]
    expected_paths = [f"expected_{blob}" for blob in blobs]
    run_bvlc(bvlc_prefix, "extract_features", *MODEL_FILES, ",".join(blobs), ",".join(expected_paths), 7, backend)
    extract_features.main([*MODEL_FILES, ",".join(blobs), ",".join(blobs), "7", backend, "CPU"])
    for path, expected_path in zip(blobs, expected_paths, strict=True):
        actual, expected = read_features(path), read_features(expected_path)
        assert list(actual) == list(expected)
        assert_close(list(actual.values()), list(expected.values()), path)
        assert open_database(path).backend == backend.upper()


@pytest.mark.parametrize(
    ("model", "blobs", "databases", "message"),
    [
        ("net.prototxt", "fc,pool", "a", "one distinct path per blob"),
        ("net.prototxt", "fc,pool", "a,./a", "one distinct path per blob"),
        ("net.prototxt", "fc,pool", "a,db", "db exists"),
        ("net.prototxt", "fc,pol", "a,b", 'no blob "pol"'),
        ("deploy.prototxt", "fc", "a", "expected a data layer"),
        ("bad_labels.prototxt", "fc,loss", "a,b", "label 5 is outside the range"),  # in the second batch
    ],
)
def test_extract_features_reports_error_and_creates_no_database(capsys, model, blobs, databases, message):
    Path("deploy.prototxt").write_text(format_input_layer(data=(1, 3, 10, 10), label=(1,)) + BODY_TEMPLATE % "")
    Path("bad_labels.prototxt").write_text(
        Path(write_net("bad_labels.prototxt", batch_size=5)).read_text().replace('"db"', '"bad"')
    )
    write_records("bad", class_count=8)
    original_paths = set(Path().iterdir())
    with pytest.raises(SystemExit) as raised:
        extract_features.main(["start.caffemodel", model, blobs, databases, "3", "lmdb"])
    assert message in f"{raised.value.code}{capsys.readouterr().err}"
    assert set(Path().iterdir()) == original_paths
