"""The keys of every stored format, which are mostly dataclass field names, against the lists in keys/.

Users' files contain these keys, so none may be renamed or removed. For a new key, add one line to its list.
"""

import json
import re
from pathlib import Path

import h5py
import numpy as np
import pytest

import caffe.cli
from caffe.formats.caffemodel import read_data_notes
from caffe.proto import caffe_pb2 as pb
from faceverify.cli import main
from faceverify.config import Preprocessing
from faceverify.detection import load_cascade, save_cascade
from support.experiment_data import write_experiment_data

KEY_DIRECTORY = Path(__file__).with_name("keys")
FORMATS = sorted(path.stem for path in KEY_DIRECTORY.glob("*.txt"))
# Objects whose keys are data, such as file names or hashes. Their keys are listed as "*".
MAPPINGS = {"blobs", "face_crops", "inputs", "nets", "outputs", "read", "steps"}
# Objects that are copies of another format, whose list has their keys. metrics.json includes the scores' `details`.
COPIES = [("preprocessing",), ("readout",), ("LFW", "features"), ("details", "LFW")]
REQUIRED_PREPROCESSING_KEYS = {"cascade", "detector", "face_crop", "margin", "mean", "scale", "stored_size"}


def list_keys(json_value, key_path=()):
    """Return the set of dotted paths of all keys in `json_value`, each prefixed with `key_path`."""
    if isinstance(json_value, list):
        return {key for item in json_value for key in list_keys(item, key_path)}
    if not isinstance(json_value, dict) or any(key_path[-len(suffix) :] == suffix for suffix in COPIES):
        return set()
    keys = set()
    for key, item in json_value.items():
        item_path = (*key_path, "*" if key_path and key_path[-1] in MAPPINGS else key)
        keys.add(".".join(item_path))
        if key_path != ("inputs",):  # a step's inputs are only hashed
            keys |= list_keys(item, item_path)
    return keys


def read_json(path):
    return json.loads(path.read_text())


def read_arrays(path, *json_names):
    with np.load(path) as arrays:
        return {name: json.loads(str(arrays[name])) if name in json_names else None for name in arrays}


def read_hdf5_names(path):
    with h5py.File(path) as file:
        return dict.fromkeys(file)


def parse_labelled_lines(text, prefix=""):
    """Return the `name: value` lines of `text` that start with `prefix`, as a dict."""
    return dict(re.findall(rf"^{prefix}(\w+): (.*)$", text, re.MULTILINE))


def list_protobuf_fields():
    """Return the name, number and type of each field that this project adds to snapshots."""
    fields = [
        *(field for field in pb.NetParameter.DESCRIPTOR.fields if field.number >= 1000),
        *(field for message in (pb.SolverState, pb.Continuation, pb.BestTest) for field in message.DESCRIPTOR.fields),
    ]
    return {f"{field.full_name} number={field.number} type={field.type}": None for field in fields}


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    """A dict from each stored format's name to its parsed content, as the commands write it."""
    root = tmp_path_factory.mktemp("formats")
    data = write_experiment_data(root / "data")
    prepared, evaluation, verifier, reproduction = (root / name for name in ("net", "scores", "verifier", "work"))
    features = root / "features.npz"
    deploy = prepared / "cbvgg_deploy.prototxt"
    weights = root / "snapshot_iter_1.caffemodel.h5"
    model = ["--model", deploy, "--weights", weights]

    def run_faceverify(*arguments):
        main(list(map(str, arguments)))

    shape = ["--input-size", 32, "--width", 0.125, "--fc", 32]
    run_faceverify("prepare_data", data / "train", "--out", prepared, "--exclude", data / "lfw", *shape)
    solver = root / "solver.prototxt"
    solver.write_text(
        f'net: "{prepared / "cbvgg_train_val.prototxt"}" base_lr: 0.001 lr_policy: "fixed" max_iter: 1 random_seed: 0 '
        f'snapshot_format: HDF5 snapshot_prefix: "{root / "snapshot"}"'
    )
    caffe.cli.main(["train", "-solver", str(solver)])
    run_faceverify("extract_features", *model, "--images", data / "lfw", "--out", features, "--crops", 1)
    scoring = ["--pca", 300, "--lmnn", "--no-report"]
    run_faceverify("eval_lfw", "--data", data / "lfw", "--features", features, "--out", evaluation, *scoring)
    run_faceverify("fit", data / "lfw/lfw", *model, "--out", verifier, "--detector", "none", "--no-report")
    identification_options = ["--verifier", verifier, "--out", root / "identification", "--splits", 1]
    run_faceverify("eval_gallery", "--data", data / "lfw/lfw", *identification_options)
    skipped_nets = ["--skip", "vgg", "half", "centre"]
    run_faceverify("reproduce", "--data", data, "--out", reproduction, "--paper", "cbvgg", "--epochs", 1, *skipped_nets)
    save_cascade(load_cascade(), root / "cascade.npz")

    (run_path,) = reproduction.glob("results/cbvgg/*/run.json")
    with_optional_keys = Preprocessing(detector="landmarks", align=True, rgb=True)
    deploy_comments = parse_labelled_lines(deploy.read_text(), prefix="# ")
    return {
        "caffemodel_notes": parse_labelled_lines(read_data_notes(verifier / "weights.caffemodel").decode()),
        "cascade": read_arrays(root / "cascade.npz"),
        "curves_json": list(read_json(run_path.with_name("curves.json")).values()),
        "deploy_comments": deploy_comments,
        "features": read_arrays(features, "provenance"),
        "identification_json": read_json(root / "identification/identification.json"),
        "lmdb_notes": parse_labelled_lines((prepared / "train_lmdb/data_notes.txt").read_text()),
        "metrics_json": read_json(evaluation / "metrics.json"),
        "preparation_json": read_json(prepared / "preparation.json"),
        "preprocessing": json.loads(with_optional_keys.to_json()),
        "readout": json.loads(deploy_comments["readout"]),
        "run_json": read_json(run_path),
        "scores": read_arrays(evaluation / "scores.npz", "details"),
        "snapshot_hdf5": {
            "caffemodel": read_hdf5_names(weights),
            "solverstate": read_hdf5_names(root / "snapshot_iter_1.solverstate.h5"),
        },
        "snapshot_protobuf": list_protobuf_fields(),
        "step_json": list(map(read_json, reproduction.glob("*/*/step.json"))),
        "verifier_directory": dict.fromkeys(path.name for path in verifier.iterdir()),
        "verifier_json": read_json(verifier / "verifier.json"),
    }


def read_listed_keys(format_name):
    return set((KEY_DIRECTORY / f"{format_name}.txt").read_text().splitlines())


@pytest.mark.parametrize("format_name", FORMATS)
def test_stored_format_retains_listed_keys(format_name, documents):
    missing_keys = sorted(read_listed_keys(format_name) - list_keys(documents[format_name]))
    assert not missing_keys, f"{format_name} lost keys that users' files and scripts have: {missing_keys}"


@pytest.mark.parametrize("format_name", FORMATS)
def test_stored_format_has_no_unlisted_keys(format_name, documents):
    new_keys = sorted(list_keys(documents[format_name]) - read_listed_keys(format_name))
    assert not new_keys, f"add these lines to {KEY_DIRECTORY / format_name}.txt: {new_keys}"


def test_key_lists_cover_all_formats(documents):
    assert sorted(documents) == FORMATS


def test_stored_preprocessing_has_required_keys(documents):
    copies = {
        "deploy_comments": json.loads(documents["deploy_comments"]["preprocessing"]),
        "features": documents["features"]["provenance"]["preprocessing"],
        "lmdb_notes": json.loads(documents["lmdb_notes"]["preprocessing"]),
        "preparation_json": documents["preparation_json"]["preprocessing"],
        "verifier_json": documents["verifier_json"]["preprocessing"],
    }
    for format_name, preprocessing in copies.items():
        assert preprocessing.keys() >= REQUIRED_PREPROCESSING_KEYS, format_name
