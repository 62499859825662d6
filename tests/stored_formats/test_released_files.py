"""Files that release 20ec24a wrote still load, and reproduce the values that it computed. See write_archive.py."""

import json
import re
import tarfile
from pathlib import Path

import numpy as np
import pytest

import caffe
import caffe.cli
import faceverify.cli
from caffe.formats.caffemodel import read_data_notes
from caffe.formats.database import write_database
from faceverify import NPDDetector, Verifier
from faceverify.images import read_image
from support.training import read_weights

ARCHIVE = Path(__file__).with_name("20ec24a.tar.xz")
SNAPSHOT_SUFFIXES = {"binary": "", "hdf5": ".h5"}
LMDB_NOTES = Path("train_lmdb/data_notes.txt")


@pytest.fixture(autouse=True)
def extracted_archive(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(filter="data")
    notes = LMDB_NOTES.read_bytes()
    with np.load("lmdb_records.npz") as records:
        write_database("train_lmdb", [(key.encode(), value.tobytes()) for key, value in records.items()])
    LMDB_NOTES.write_bytes(notes)


@pytest.fixture
def expected(extracted_archive):
    return json.loads(Path("expected.json").read_text())


def run_faceverify(command):
    faceverify.cli.main(command.split())


def assert_extraction_matches_stored_features(model, weights):
    run_faceverify(
        f"extract_features --model {model} --weights {weights} --images test --out new.npz --crops 10 "
        "--precision float32"
    )
    with np.load("new.npz") as actual, np.load("features.npz") as stored:
        rows = [stored["paths"].tolist().index(path) for path in actual["paths"]]
        assert len(rows) == 4
        for blob in ("fc6", "fc7"):
            np.testing.assert_allclose(actual[blob], stored[blob][rows], atol=1e-4)


def assert_contains(actual, expected, path="root"):
    """Assert that the JSON value `actual` equals `expected`, except for additional keys in its objects.

    `path` is the key path for failure messages.
    """
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{path} has no key {key!r}"
            assert_contains(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        for index, (actual_item, expected_item) in enumerate(zip(actual, expected, strict=True)):
            assert_contains(actual_item, expected_item, f"{path}[{index}]")
    else:
        assert actual == pytest.approx(expected, abs=1e-6), path


def test_archive_contains_no_absolute_path():
    with tarfile.open(ARCHIVE) as archive:
        contents = {member.name: archive.extractfile(member).read() for member in archive}
    assert [name for name, content in contents.items() if re.search(rb"/(tmp|home|work|root|Users)/", content)] == []


@pytest.mark.parametrize("executor", ["fast", "inspect"])
@pytest.mark.parametrize("snapshot_format", SNAPSHOT_SUFFIXES)
def test_resumed_snapshot_matches_uninterrupted_run(snapshot_format, executor):
    """The stored continuation restores the crops, mirroring, record order and early stopping's best weights."""
    suffix = SNAPSHOT_SUFFIXES[snapshot_format]
    snapshot = f"snapshots/{snapshot_format}_iter_5.solverstate{suffix}"
    caffe.cli.main(f"train -solver {snapshot_format}_solver.prototxt -snapshot {snapshot} -executor {executor}".split())
    final_weights = f"snapshots/{snapshot_format}_iter_10.caffemodel{suffix}"
    actual = read_weights(final_weights)
    with np.load(f"{snapshot_format}_expected_weights.npz") as expected_weights:
        assert actual.keys() == expected_weights.keys()
        for name, array in expected_weights.items():
            np.testing.assert_allclose(actual[name], array, atol=1e-5, err_msg=name)
    assert read_data_notes(final_weights) == LMDB_NOTES.read_bytes()


@pytest.mark.parametrize("snapshot_format", SNAPSHOT_SUFFIXES)
def test_snapshot_contains_lmdb_notes(snapshot_format):
    weights = f"snapshots/{snapshot_format}_iter_5.caffemodel{SNAPSHOT_SUFFIXES[snapshot_format]}"
    assert read_data_notes(weights) == LMDB_NOTES.read_bytes()


def test_snapshot_and_deploy_net_reproduce_stored_features():
    assert_extraction_matches_stored_features("deploy.prototxt", "snapshots/binary_iter_5.caffemodel")


def test_preprocessing_directive_reproduces_stored_features():
    net = caffe.Net("deploy.prototxt", caffe.TEST)
    for name, array in read_weights("snapshots/binary_iter_5.caffemodel").items():
        layer, index = name.split("/")
        if layer in net.params:
            net.params[layer][int(index)].data[...] = array
    net.save("without_notes.caffemodel")
    assert read_data_notes("without_notes.caffemodel") == b""
    assert_extraction_matches_stored_features("deploy.prototxt", "without_notes.caffemodel")


def test_lmdb_notes_propagate_through_training_to_extraction():
    """The LMDB notes specify a non-default cascade and margin, and the deploy net specifies neither."""
    caffe.cli.main(["train", "-solver", "binary_solver.prototxt"])
    directive = '# preprocessing: {"stored_size": 34, "mean": [94, 105, 129], "scale": 0.0078125}'
    Path("plain.prototxt").write_text(re.sub("# preprocessing:.*", directive, Path("deploy.prototxt").read_text()))
    assert_extraction_matches_stored_features("plain.prototxt", "snapshots/binary_iter_5.caffemodel")


def test_features_reproduce_stored_scores():
    run_faceverify("eval_pairs --features features.npz --pairs pairs.txt --pca 8 --no-lmnn --no-report --out new")
    with np.load("new/scores.npz") as actual, np.load("evaluation/scores.npz") as stored:
        for column in ("first", "second", "same", "fold"):
            np.testing.assert_array_equal(actual[column], stored[column])
        for column in ("score", "threshold"):
            np.testing.assert_allclose(actual[column], stored[column], atol=1e-4)


def test_scores_reproduce_stored_metrics():
    run_faceverify("eval_pairs --scores evaluation/scores.npz --no-report --out new")
    actual, stored = (json.loads(Path(name, "metrics.json").read_text()) for name in ("new", "evaluation"))
    assert_contains(actual, stored)


def test_cascade_reproduces_stored_detections(expected):
    detector = NPDDetector("cascade.npz")
    for path, faces in expected["detections"].items():
        np.testing.assert_allclose(detector.detect(read_image(path)), faces, rtol=1e-5, err_msg=path)


@pytest.mark.parametrize("directory", ["verifier_projected", "verifier_plain"])
def test_verifier_reproduces_stored_embeddings_and_results(directory, expected):
    verifier = Verifier.load(directory)
    paths = list(expected["detections"])
    np.testing.assert_allclose(verifier.embed(paths), expected[directory]["embeddings"], atol=1e-4)
    for path, stored in zip(paths[1:], expected[directory]["answers"], strict=True):
        result = verifier.verify(paths[0], path)
        assert result.same == stored["same"]
        assert result.threshold == stored["threshold"]
        assert result.score == pytest.approx(stored["score"], abs=1e-4)
