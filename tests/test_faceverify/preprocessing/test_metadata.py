"""Storage of the preprocessing settings with a model, and their use in inference."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest

import caffe
from caffe.cli import main as caffe_main
from caffe.formats.caffemodel import read_data_notes
from caffe.formats.database import NOTES_FILE
from faceverify.cli import main
from faceverify.config import Preprocessing
from faceverify.detection import MainFace
from faceverify.images import read_image
from faceverify.preprocessing.face_cropper import FaceCropper
from faceverify.storage.features import Features
from support.bvlc import run_bvlc
from support.image_datasets import SMALL_NET, run_prepare_data


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, faces):
    monkeypatch.chdir(tmp_path)
    for identity in ("s1", "s2"):
        shutil.copytree(faces / "orl" / identity, Path("images", identity), copy_function=shutil.copyfile)
    main(["make_nets", "--out", "generic", *SMALL_NET])


def train_net(*options, solver_line=""):
    run_prepare_data("images", "data", "--epochs", "1", *options)
    Path("solver").write_text(Path("data/cbvgg_solver.prototxt").read_text() + solver_line)
    caffe_main(["train", "-solver", "solver"])
    return next(Path("data/snapshots").glob("*.caffemodel*"))


def run_extraction(model, weights, *options):
    files = ["--model", f"{model}/cbvgg_deploy.prototxt", "--weights", weights, "--images", "images", "--out", "f.npz"]
    main(["extract_features", *map(str, [*files, *options])])
    return Features.load("f.npz").provenance


@pytest.mark.parametrize("solver_line", ["", "snapshot_format: HDF5"])
@pytest.mark.parametrize(
    "options", [[], ["--margin", "1.7"], ["--detector", "none"], ["--face-crop", "lfw"]], ids=" ".join
)
def test_extraction_uses_preprocessing_recorded_in_weights(options, solver_line, capsys):
    weights = train_net(*options, solver_line=solver_line)
    record = json.loads(Path("data/preparation.json").read_text())
    for model in ("data", "generic"):
        provenance = run_extraction(model, weights, *(options if "--face-crop" in options else []))
        assert (provenance["preprocessing"], provenance["face_crops"]) == (
            record["preprocessing"],
            record["face_crops"],
        )
    assert ("detected" in provenance["face_crops"]) == (options[:1] in ([], ["--margin"]))
    assert "the options change" not in capsys.readouterr().err


def test_bvlc_weights_use_deploy_net_preprocessing(bvlc_prefix):
    weights = train_net("--margin", "1.7")
    Path("solver").write_text(
        'net: "data/cbvgg_train_val.prototxt" lr_policy: "fixed" max_iter: 1 snapshot_prefix: "real"'
    )
    run_bvlc(bvlc_prefix, "caffe", "train", "-solver", "solver", "-weights", weights)
    margins = [
        run_extraction(model, "real_iter_1.caffemodel")["preprocessing"]["margin"] for model in ("data", "generic")
    ]
    assert margins == [1.7, 1.3]


@pytest.mark.parametrize("solver_line", ["", "snapshot_format: HDF5"])
def test_bvlc_backend_embeds_notes_in_snapshots(bvlc_prefix, solver_line):
    run_prepare_data("images", "data", "--margin", "1.7")
    Path("data/val_lmdb", NOTES_FILE).write_text("not those of training")
    unrelated_path = Path("a[1]_iter_9.caffemodel")
    unrelated_path.write_bytes(b"another run's")
    solver = 'net: "data/cbvgg_train_val.prototxt" lr_policy: "fixed" max_iter: 2 snapshot: 1 snapshot_prefix: "a[1]" '
    Path("solver").write_text(solver + solver_line)
    main(["train", "--solver=solver", "--backend=bvlc"])
    first, last = sorted(Path().glob("*_iter_[12].caffemodel*"))
    main(["train", "--solver=solver", "--backend=bvlc", f"--snapshot={next(Path().glob('*_1.solverstate*'))}"])
    assert read_data_notes(first) == read_data_notes(last) == Path("data/train_lmdb", NOTES_FILE).read_bytes()
    assert run_extraction("generic", last)["preprocessing"]["margin"] == 1.7
    assert unrelated_path.read_bytes() == b"another run's"


def test_explicit_face_crop_applies_only_to_training_set(capsys):
    weights = train_net("--face-crop", "lfw")
    assert run_extraction("generic", weights)["face_crops"] == {"whole": 20}
    assert "the training set had --face-crop lfw; these images get auto" in capsys.readouterr().err
    assert run_extraction("data", weights, "--face-crop", "celeba")["face_crops"] == {"celeba": 20}
    assert "Note" not in capsys.readouterr().err


def test_records_list_missed_images_and_count_multiple_faces(capsys):
    face = read_image("images/s1/1.pgm")
    cv2.imwrite("images/s1/two.png", np.hstack([face, face]))
    for name in ("s1/blank.png", "s2/blank.png"):
        cv2.imwrite(f"images/{name}", np.zeros_like(face))
    provenance = run_extraction("data", train_net())
    for record in (provenance, json.loads(Path("data/preparation.json").read_text())):
        assert (record["missed"], record["several_faces"]) == (["s1/blank.png", "s2/blank.png"], 1)
    assert capsys.readouterr().out.count("largest central one was taken: 1.") == 2


def test_custom_cascade_is_stored_with_model(models, capsys):
    cascade = models / "npd/wincle/620model"
    weights = train_net("--cascade", cascade)
    expected = json.loads(Path("data/preparation.json").read_text())["preprocessing"]
    assert run_extraction("data", weights)["preprocessing"] == expected
    with pytest.raises(SystemExit, match="another cascade"):
        run_extraction("generic", weights)
    assert run_extraction("generic", weights, "--cascade", cascade)["preprocessing"] == expected
    assert "the options change" not in capsys.readouterr().err
    assert run_extraction("data", weights, "--detector", "none")["face_crops"] == {"whole": 20}
    assert "the options change detector" in capsys.readouterr().err


@pytest.mark.parametrize("size", [0, 1, 127, 128, 129, 8192])
def test_training_and_saving_preserve_data_notes(size):
    run_prepare_data("images", "data", "--epochs", "1")
    notes = np.random.default_rng(size).bytes(size)
    Path("data/train_lmdb", NOTES_FILE).write_bytes(notes)
    caffe.Net("data/cbvgg_train_val.prototxt", caffe.TRAIN).save("trained")
    caffe.Net("data/cbvgg_deploy.prototxt", "trained", caffe.TEST).save("saved again")
    assert read_data_notes("trained") == read_data_notes("saved again") == notes


def test_crop_replicates_border_outside_image(monkeypatch):
    image = read_image("images/s1/1.pgm")
    rng = np.random.default_rng(0)
    padded = np.pad(image, [(300, 300), (300, 300), (0, 0)], mode="edge")
    cropper = FaceCropper(Preprocessing(stored_size=120, margin=1.5))
    for x, y in rng.integers(-150, 150, (40, 2)).tolist():
        monkeypatch.setattr(cropper.detector, "rank_faces", lambda _, x=x, y=y: ([MainFace(x, y, 80, 1, 1)], []))
        np.testing.assert_array_equal(cropper(image).pixels, padded[y + 280 : y + 400, x + 280 : x + 400])
