"""The exported detector, settings and program, compared with `Verifier`."""

import json
import subprocess
import sys
from dataclasses import replace
from itertools import combinations_with_replacement

import cv2
import numpy as np
import pytest

import caffe
from faceverify import LandmarkDetector, Verifier
from faceverify.detection.landmarks import encoding
from faceverify.detector_training.landmarks.nets import build_deploy_net
from faceverify.errors import InputError
from faceverify.images import read_image
from faceverify.preprocessing.alignment import TEMPLATE_LANDMARKS
from faceverify.verifier import standalone
from faceverify.verifier.model_directory import read_model
from faceverify.verifier.pipeline_export import write_pipeline
from support.verifier_data import PIXEL_FLAGS, get_exit_status, run_fit, write_foreign_net

# Runs a program with every import of this project and of its other dependencies failing.
ISOLATED_RUN = """
import runpy, sys
sys.modules.update(dict.fromkeys(["torch", "caffe", "faceverify", "PIL", "scipy", "sklearn", "onnx", "numba"]))
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture(scope="module")
def images(faces):
    """Portraits, tight crops, degraded images, and large images with an off-centre face or two faces."""
    portraits = [read_image(path) for path in sorted(faces.glob("lfw-mini/lfw/*/*.jpg"))[:8]]
    off_center = np.pad(portraits[0], [(0, 250), (0, 400), (0, 0)])
    degraded = [portraits[2] // 6, cv2.GaussianBlur(portraits[3], (0, 0), 3), np.zeros((50, 70, 3), np.uint8)]
    resized = [cv2.resize(portraits[4], (900, 900)), read_image(faces / "orl/s1/1.pgm")]
    bystander = cv2.resize(portraits[5], (500, 500))
    bystander[:130, :130] = cv2.resize(portraits[6][40:210, 40:210], (130, 130))
    return [*portraits, off_center, off_center[:, :-20], np.hstack(portraits[:2]), bystander, *degraded, *resized]


@pytest.fixture(scope="module")
def export_root(faces, models, tmp_path_factory):
    """A directory with `model`, an aligned verifier with a quality model, and its export in `exported`."""
    root = tmp_path_factory.mktemp("export")
    for number in range(1, 21):
        (root / f"images/s{number}").mkdir(parents=True)
        for name in "1.pgm", "2.pgm":
            (root / f"images/s{number}" / name).symlink_to(faces / f"orl/s{number}" / name)
    options = [*write_foreign_net(root, (3, 32, 32))[:4], *PIXEL_FLAGS, "--calibrate-only", "--far", "10%"]
    run_fit(root / "images", root / "model", *options, "--align", "--landmark-model", next(models.glob("yunet/*.onnx")))
    assert get_exit_status("export", "--verifier", root / "model", "--out", root / "exported", "--format", "onnx") == 0
    return root


def test_exported_verifier_makes_same_decisions(export_root, images):
    verifier, exported = Verifier.load(export_root / "model"), standalone.ExportedVerifier(export_root / "exported")
    face_pairs = []
    for image, expected in zip(images, verifier.embed_images(images), strict=True):
        if isinstance(expected, InputError):
            with pytest.raises(ValueError, match="no face"):
                exported.embed_image(image)
            continue
        face = exported.embed_image(image)
        assert face.embedding == pytest.approx(expected.embedding, abs=1e-3)
        assert (face.quality, face.ambiguity) == (
            pytest.approx(expected.quality, abs=1e-2),
            expected.sighting.ambiguity,
        )
        face_pairs.append((expected, face._replace(quality=expected.quality)))
    outcomes = set()
    for (expected_a, a), (expected_b, b) in combinations_with_replacement(face_pairs, 2):
        (expected,) = verifier.try_pairs([(expected_a, expected_b)])
        if isinstance(expected, InputError):
            with pytest.raises(ValueError, match=r"too degraded|bystander"):
                exported.verify(a, b)
            outcomes.add("refused")
        else:
            assert exported.verify(a, b) == pytest.approx((expected.same, expected.score, expected.threshold), abs=1e-3)
            outcomes |= {expected.same, "raised" if expected.quality_margin else "not raised"}
    assert outcomes == {True, False, "refused", "raised", "not raised"}


def test_exported_program_runs_without_other_libraries(export_root):
    image = export_root / "images/s1/1.pgm"
    command = [sys.executable, "-c", ISOLATED_RUN, export_root / "exported/verify.py", image]
    process = subprocess.run([*command, image, "0.1%"], capture_output=True, text=True, check=True)
    assert json.loads(process.stdout)["same"] is True
    assert subprocess.run([*command, export_root / "absent.jpg"], capture_output=True, check=False).returncode == 2


def test_exported_program_names_cause_of_error(export_root, monkeypatch, capsys):
    monkeypatch.setattr(standalone, "__file__", str(export_root / "exported/verify.py"))
    image, text_file = str(export_root / "images/s1/1.pgm"), str(export_root / "exported/pipeline.json")
    for arguments, message in ([image, image, "0.5"], "did you mean 0.5%"), ([image, text_file], "json is corrupt"):
        assert standalone.main(arguments) == 2
        assert message in capsys.readouterr().out


def write_random_landmark_model(directory):
    """Write a landmark net whose scores and geometry vary with the image, around those of a tilted template face."""
    directory.mkdir()
    (directory / encoding.DEPLOY_FILE_NAME).write_text(str(build_deploy_net()))
    net = caffe.Net(str(directory / encoding.DEPLOY_FILE_NAME), caffe.TEST)
    rng = np.random.default_rng(0)
    for name, blobs in net.params.items():
        for blob in blobs:
            fan_in = blob.data.size / len(blob.data)
            blob.data[...] = rng.normal(0, fan_in**-0.5, blob.data.shape) if blob.data.ndim == 4 else 1
        if name.startswith("bn"):
            blobs[0].data[...] = 0
        elif name.startswith("scale"):
            blobs[1].data[...] = 0
    offsets = (TEMPLATE_LANDMARKS - 64) @ [[0.6, 0.2], [-0.2, 0.6]] / encoding.LENGTH_UNIT
    net.params["geometry"][1].data[...] = [0, 0, *offsets.ravel(), 0.3, 0.5]
    net.params["logit"][1].data[...] = 0.6
    net.save(directory / encoding.WEIGHTS_FILE_NAME)
    return directory


def test_exported_detector_matches_landmark_net(export_root, images, tmp_path):
    model = read_model(export_root / "model")
    landmark_model = write_random_landmark_model(tmp_path / "landmarks")
    write_pipeline(replace(model, net=replace(model.net, landmark_model=landmark_model)), tmp_path, "origin")
    settings = json.loads((tmp_path / "pipeline.json").read_text())["detector"]
    exported, detector = standalone.Detector(tmp_path / "detector.onnx", settings), LandmarkDetector(landmark_model)
    for image in images[-1], images[0][60:160, 20:], cv2.resize(images[0], (330, 60)):
        expected = np.array([face.landmarks @ [1, 1j] for face in detector.detect(image)])
        assert len(expected)
        assert np.array([face.points[1:] for face in exported.detect_faces(image)]) == pytest.approx(expected, abs=0.1)
