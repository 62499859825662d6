"""`fit` excludes a model's training identities from its calibration, and records those that it fits on."""

import json
import shutil

import cv2
import pytest

import caffe.cli
from faceverify.datasets.identities.training_identities import TrainingIdentities
from faceverify.images import read_image
from faceverify.verifier import Verifier
from faceverify.verifier.fitting import training
from support.image_datasets import run_prepare_data
from support.verifier_data import PIXEL_FLAGS, get_exit_status, run_fit, write_foreign_net, write_identities


def train_model(source, directory):
    """Train a net in `directory` on `source` for one iteration, and return the `fit` options that select it."""
    run_prepare_data(source, directory, "--detector", "none")
    solver = directory / "short_solver.prototxt"
    solver.write_text(
        f'net: "{directory / "cbvgg_train_val.prototxt"}" base_lr: 0.001 lr_policy: "fixed" max_iter: 1 '
        f'random_seed: 0 snapshot_prefix: "{directory / "short"}"'
    )
    caffe.cli.main(["train", "-solver", str(solver)])
    return ["--model", directory / "cbvgg_deploy.prototxt", "--weights", directory / "short_iter_1.caffemodel"]


def read_fit_metadata(model_directory):
    return json.loads((model_directory / "verifier.json").read_text())["facts"]


def find_recorded_identities(training_identities, source):
    return {path.parent.name for path in source.glob("*/*") if training_identities.has_image(read_image(path))}


@pytest.fixture(scope="module")
def training_set(tmp_path_factory):
    source = write_identities(tmp_path_factory.mktemp("training"), 6, 3)
    (source / "p005").rename(source / "Ada_King")
    return source


@pytest.fixture(scope="module")
def model_options(training_set, tmp_path_factory):
    return train_model(training_set, tmp_path_factory.mktemp("prepared"))


def test_fit_rejects_calibration_on_training_set(training_set, model_options, tmp_path):
    message = get_exit_status("fit", training_set, *model_options, "--out", tmp_path / "out")
    assert "Identities excluded because the model was trained on them: 6." in message
    assert "pass images of other identities" in message
    assert not (tmp_path / "out").exists()


def test_fit_excludes_training_identities_by_image_and_by_name(training_set, model_options, tmp_path, capsys):
    source = write_identities(tmp_path / "images", 7, 3, first_label=100)
    shutil.copytree(training_set / "p000", source / "renamed")
    cv2.imwrite(
        str(source / "p100/resaved.jpg"), read_image(training_set / "p001/0.png"), [cv2.IMWRITE_JPEG_QUALITY, 100]
    )
    (source / "p101").rename(source / "King, Ada")
    (source / "p102").rename(source / "p002")  # the generic label of a training identity, with other images
    metadata = read_fit_metadata(run_fit(source, tmp_path / "out", *model_options, report=True))
    assert metadata["calibrated_on"] == {"photos": 15, "people": 5}
    assert (metadata["overlap_status"], metadata["excluded_identities"]) == ("complete", 3)
    assert "Identities excluded because the model was trained on them: 3." in capsys.readouterr().out
    assert "was trained on them: 3." in (tmp_path / "out/report.html").read_text()
    assert len(find_recorded_identities(Verifier.load(tmp_path / "out").training_identities, training_set)) == 6


def test_fit_on_orl_calibrates_only_on_unseen_identities(faces, tmp_path):
    (tmp_path / "thirty").mkdir()
    for number in range(1, 31):
        (tmp_path / f"thirty/s{number}").symlink_to(faces / f"orl/s{number}")
    options = train_model(tmp_path / "thirty", tmp_path / "prepared")
    metadata = read_fit_metadata(run_fit(faces / "orl", tmp_path / "out", *options))
    assert (metadata["calibrated_on"]["people"], metadata["excluded_identities"]) == (10, 30)


def test_fit_reports_unchecked_overlap(tmp_path, capsys):
    source = write_identities(tmp_path / "images", 3, 2)
    metadata = read_fit_metadata(run_fit(source, tmp_path / "out", *write_foreign_net(tmp_path), *PIXEL_FLAGS))
    assert metadata["overlap_status"] == "unknown"
    assert "Overlap with the training data was not checked" in capsys.readouterr().out


def test_fit_from_scratch_records_only_training_identities(tmp_path):
    source = write_identities(tmp_path / "images", 6, 4)
    verifier = Verifier.load(run_fit(source, tmp_path / "out", "--from-scratch", "--epochs", 1, "--detector", "none"))
    assert verifier.training_identities.status == "complete"
    assert len(find_recorded_identities(verifier.training_identities, source)) == 3


def test_fit_and_export_record_fine_tuning_and_projection_identities(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "FINE_TUNING_LEARNING_RATE", 3e-3)
    source = write_identities(tmp_path / "images", 60, 5)
    options = [*write_foreign_net(tmp_path), *PIXEL_FLAGS]
    tuned = run_fit(source, tmp_path / "tuned", *options, "--epochs", 25)
    weights_identities = TrainingIdentities.read(tuned / "weights.caffemodel")
    assert weights_identities.status == "partial"
    assert len(find_recorded_identities(weights_identities, source)) == 30

    projected = run_fit(source, tmp_path / "projected", *options)
    assert len(find_recorded_identities(Verifier.load(projected).training_identities, source)) == 60
    assert get_exit_status("export", "--verifier", projected, "--out", tmp_path / "exported", "--format", "caffe") == 0
    exported = TrainingIdentities.read(tmp_path / "exported/verifier.caffemodel")
    assert len(find_recorded_identities(exported, source)) == 60
