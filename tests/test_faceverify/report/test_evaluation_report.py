"""The HTML report of the eval commands."""

import json
import pickle
import shutil
from dataclasses import asdict, replace

import cv2
import numpy as np
import pytest

from faceverify.cli import main
from faceverify.commands.common.evaluation import evaluate_pair_sets
from faceverify.config import Preprocessing
from faceverify.datasets.pair_sets.insightface import read_packed_pairs
from faceverify.datasets.pair_sets.sampling import sample_pair_set
from faceverify.evaluation.config import ScoringConfig
from faceverify.images import list_images, read_image
from faceverify.preprocessing.face_cropper import FaceCropper
from faceverify.report import evaluation_outputs
from faceverify.storage.features import Features
from support.image_datasets import write_image_directory
from support.report_pages import ReportPage

PREPROCESSING = Preprocessing(stored_size=60, detector="none", face_crop="lfw")


def create_features(paths, **provenance):
    vectors = np.random.default_rng(0).normal(size=(len(paths), 8))
    return Features(
        paths, {"fc6": vectors, "fc7": vectors}, {"preprocessing": asdict(PREPROCESSING), "crops": 10} | provenance
    )


@pytest.fixture
def image_directory(tmp_path):
    return write_image_directory(tmp_path / "images", [3] * 8)


@pytest.fixture
def run_eval(tmp_path, image_directory, monkeypatch):
    monkeypatch.setattr(evaluation_outputs, "save_figure", lambda *_: None)  # slow, and tested elsewhere

    def run_eval(*options, features=None):
        file = tmp_path / "features.npz"
        (features or create_features(list_images(image_directory))).save(file)
        main(["eval_pairs", "--out", str(tmp_path / "out"), "--no-lmnn", "--features", str(file), *map(str, options)])
        return ReportPage(page) if (page := tmp_path / "out/report.html").exists() else None

    return run_eval


def list_faces(page):
    names = [alt.removeprefix("The face in ") for alt in page.get_attribute_values("img", "alt")]
    assert names
    return zip(names, page.images, strict=True)


def test_report_matches_metrics_json(run_eval, image_directory, tmp_path):
    page = run_eval("--data", image_directory)
    entry = json.loads((tmp_path / "out/metrics.json").read_text())["pairs"]
    for name, key in (("Accuracy", "accuracy"), ("(EER)", "eer"), ("(AUC)", "auc")):
        low, high = entry[f"{key}_ci95"]
        assert f"{name} {entry[key]:.2%} {low:.2%} to {high:.2%}" in page.text


@pytest.mark.parametrize(("crops", "region"), [(10, np.s_[:]), (1, np.s_[5:55, 5:55]), (2, np.s_[5:55, 5:55])])
def test_report_crops_faces_as_in_extraction(run_eval, image_directory, crops, region):
    page = run_eval(
        "--data", image_directory, features=create_features(list_images(image_directory), crops=crops, input_size=50)
    )
    for name, image in list_faces(page):
        assert cv2.PSNR(image, FaceCropper(PREPROCESSING)(read_image(image_directory / name)).pixels[region]) > 35


@pytest.mark.parametrize(
    ("provenance", "message"),
    [
        ({}, "does not record their preprocessing"),
        ({"preprocessing": 3, "missed": 3, "input_size": "x"}, "does not record their preprocessing"),
        ({"preprocessing": asdict(replace(PREPROCESSING, detector="npd", cascade="0" * 64))}, "cascade"),
    ],
)
def test_report_shows_uncropped_images_without_usable_preprocessing(run_eval, image_directory, provenance, message):
    page = run_eval(
        "--data",
        image_directory,
        features=replace(create_features(list_images(image_directory)), provenance=provenance),
    )
    assert "Images are shown uncropped" in page.text and message in page.text
    assert all(cv2.PSNR(image, read_image(image_directory / name)) > 30 for name, image in list_faces(page))


def test_report_lists_detector_misses_and_duplicates_with_prefixed_feature_paths(run_eval, image_directory):
    shutil.copy(image_directory / "p00/0.png", image_directory / "p05/2.png")
    paths = [f"images/{path}" for path in list_images(image_directory)]
    features = create_features(
        paths, missed=["images/p03/1.png", "unused.png"], face_crops={"detected": 23, "missed": 2}
    )
    features.blobs["fc7"][17] = features.blobs["fc7"][0]
    misses, _, duplicates = run_eval("--data", image_directory, features=features).text.rpartition(
        "Suspected duplicates"
    )
    assert misses.endswith("found no face: 1. Each was cropped to a fixed box instead, and scored. p03/1.png ")
    assert sorted(duplicates.partition("Different identity labels")[2].split()[:2]) == ["p00/0.png", "p05/2.png"]


def test_report_explains_unavailable_images(run_eval, tmp_path, capsys):
    (empty := tmp_path / "empty").mkdir()
    for options, message in (((), "pass --data"), (("--data", empty), "lacks 24 of the 24")):
        page = run_eval(*options)
        assert not page.images and "shows no faces" in page.text and "Worst false accepts" in page.text
        assert message in page.text and message in capsys.readouterr().out
    main(["eval_pairs", "--scores", str(tmp_path / "out"), "--out", str(tmp_path / "again")])
    assert "A scores file contains no images" in ReportPage(tmp_path / "again/report.html").text


def test_report_shows_packed_images(run_eval, image_directory, tmp_path):
    files = [file.read_bytes() for file in sorted(write_image_directory(image_directory, [2] * 40).rglob("[01].png"))]
    (bin_path := tmp_path / "set.bin").write_bytes(pickle.dumps((files, [True, False] * 20)))
    images = read_packed_pairs(bin_path).images
    for name, image in list_faces(run_eval("--data", bin_path, features=create_features(list(images)))):
        assert (
            cv2.PSNR(image, FaceCropper(PREPROCESSING)(cv2.imdecode(np.frombuffer(images[name], "u1"), 1)).pixels) > 35
        )


def test_no_report_option_removes_and_omits_report(run_eval, image_directory, tmp_path):
    assert run_eval() and run_eval("--no-report") is None
    features = create_features(list_images(image_directory))
    pairs = sample_pair_set(features.paths, np.random.default_rng(0))
    evaluate_pair_sets([pairs], features, ScoringConfig(lmnn=False), tmp_path / "b")
    assert sorted(file.name for file in (tmp_path / "b").iterdir()) == ["metrics.json", "scores.npz"]


@pytest.mark.parametrize("options", [(), ("--no-report",)])
def test_eval_preserves_report_of_other_command(run_eval, tmp_path, options):
    (tmp_path / "out").mkdir()
    (report_path := tmp_path / "out/report.html").write_text("report of fit")
    with pytest.raises(SystemExit, match=r"report\.html is not an eval command's output"):
        run_eval(*options)
    assert report_path.read_text() == "report of fit"
