"""The compact net's prototxts, and the bundled model that was trained from them."""

import re
from pathlib import Path

import numpy as np

from caffe.cli import main as caffe_main
from caffe.formats.upgrade import read_net
from faceverify import Verifier
from faceverify.datasets.pair_sets.lfw import read_lfw
from faceverify.evaluation.metrics import Roc
from faceverify.preprocessing.transforms import normalize_pixels
from faceverify.storage.hashing import compute_sha256
from faceverify.verifier.model_directory import COMPACT_DIRECTORY, DEPLOY_FILE, WEIGHTS_FILE
from support.bvlc import call_in_bvlc
from support.image_datasets import read_records, run_prepare_data

PROTOTXT_DIRECTORY = Path(__file__).parents[3] / "prototxt" / "extended" / "aligned"


def test_compact_model_is_small_and_matches_card_checksum():
    assert sum(file.stat().st_size for file in COMPACT_DIRECTORY.iterdir()) <= 30_000_000
    assert compute_sha256(COMPACT_DIRECTORY / WEIGHTS_FILE) in (COMPACT_DIRECTORY.parent / "CARD.md").read_text()


def test_compact_model_matches_checked_in_deploy_net():
    assert (
        read_net(COMPACT_DIRECTORY / DEPLOY_FILE).layer
        == read_net(PROTOTXT_DIRECTORY / "compact_deploy.prototxt").layer
    )


def compute_fc7(deploy, weights, input_batch):
    net = caffe.Net(deploy, caffe.TEST, weights=weights)  # noqa: F821
    net.blobs["data"].reshape(*input_batch.shape)
    return net.forward(data=input_batch)["fc7"]


def test_compact_model_embeddings_match_bvlc(bvlc_prefix, faces):
    verifier = Verifier.load()
    image_paths = sorted((faces / "lfw-mini").rglob("*.jpg"))[:6]
    crops = normalize_pixels(np.stack([verifier.crop(path) for path in image_paths]), verifier.model.net.preprocessing)
    data = np.concatenate([crops, crops[:, :, ::-1]]).transpose(0, 3, 1, 2).copy()
    files = str(PROTOTXT_DIRECTORY / "compact_deploy.prototxt"), str(COMPACT_DIRECTORY / WEIGHTS_FILE)
    embeddings = call_in_bvlc(bvlc_prefix, compute_fc7, *files, data).reshape(2, len(image_paths), -1).sum(0)
    np.testing.assert_allclose(
        verifier.embed(image_paths), embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True), atol=1e-4
    )


def test_compact_model_has_low_eer_on_lfw(faces):
    pairs = read_lfw(faces / "lfw-mini")
    embeddings = Verifier.load().embed([faces / "lfw-mini/lfw" / image for image in pairs.images], on_no_face="center")
    assert Roc.from_scores((embeddings[pairs.first] * embeddings[pairs.second]).sum(1), pairs.same).eer < 0.03


def test_compact_solver_reaches_validation_accuracy_on_orl(faces, tmp_path, capsys):
    options = ["--people", "10", "--detector", "none", "--epochs", "20", "--batch-size", "20", "--val-share", "0.2"]
    output_directory = run_prepare_data(faces / "orl", tmp_path / "out", *options)
    assert len(read_records(output_directory / "val_lmdb")) == 20
    caffe_main(["train", "-solver", str(output_directory / "compact_solver.prototxt")])
    assert float(re.findall(r"accuracy = (\S+)", capsys.readouterr().err)[-1]) >= 0.8  # chance level is 0.1
