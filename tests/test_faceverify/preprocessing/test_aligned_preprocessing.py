"""Alignment and the landmark detector in the preprocessing path, from prepare_data to evaluation."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest

from caffe.cli import main as caffe_main
from faceverify import LandmarkDetector
from faceverify.cli import main
from faceverify.config import ModelOptions, Preprocessing
from faceverify.images import list_images, read_image
from faceverify.models.model_spec import describe_model
from faceverify.preprocessing.face_cropper import FaceCropper
from faceverify.preprocessing.transforms import extract_test_crops
from faceverify.storage.features import Features
from support.image_datasets import read_records, run_prepare_data, write_image_directory

# InsightFace's arcface_dst.
TEMPLATE = np.array(
    [(38.2946, 51.6963), (73.5318, 51.5014), (56.0252, 71.7366), (41.5493, 92.3655), (70.7299, 92.2041)]
)


@pytest.fixture
def yunet_path(models):
    return models / "yunet/yunet_n_dynamic.onnx"


@pytest.fixture
def image_directory(faces, tmp_path):
    for identity in ("s1", "s2"):
        shutil.copytree(faces / "orl" / identity, tmp_path / "images" / identity, copy_function=shutil.copyfile)
    cv2.imwrite(str(tmp_path / "images/s1/blank.png"), np.zeros((60, 30, 3), np.uint8))
    return tmp_path / "images"


def create_aligned_preprocessing(input_size, detector="landmarks"):
    return Preprocessing.for_input(input_size).apply_overrides({"align": True, "detector": detector}, input_size)


def test_aligned_records_match_template(image_directory, yunet_path, tmp_path):
    options = ["--align", f"--landmark-model={yunet_path}", "--input-size=112"]
    output_directory = run_prepare_data(image_directory, tmp_path / "data", *options)
    records = read_records(output_directory / "train_lmdb") + read_records(output_directory / "val_lmdb")
    pixels_by_name = {name: pixels for name, _, pixels in records}
    assert len(pixels_by_name) == 21
    missed = pixels_by_name.pop("s1/blank.png")
    assert (missed.shape, missed[60, 60].tolist(), missed[60, 10].tolist()) == ((120, 120, 3), [0] * 3, [94, 105, 129])
    detector = LandmarkDetector(yunet_path)
    for name, pixels in pixels_by_name.items():
        image = read_image(image_directory / name)
        x, y = detector.find_main_face(image)[0].landmarks.T
        ones, zeros = np.ones(5), np.zeros(5)
        design = np.vstack([np.column_stack([x, -y, ones, zeros]), np.column_stack([y, x, zeros, ones])])
        a, b, shift_x, shift_y = np.linalg.lstsq(design, TEMPLATE.T.ravel())[0]
        transform = np.array([[a, -b, shift_x], [b, a, shift_y]])
        expected = cv2.warpAffine(image, transform, (112, 112), borderValue=(94, 105, 129))
        assert cv2.PSNR(extract_test_crops(pixels, 112, 1)[0], expected) > 40
    record = json.loads((output_directory / "preparation.json").read_text())
    assert (record["face_crops"], record["missed"]) == ({"detected": 20, "missed": 1}, ["s1/blank.png"])


def test_extraction_uses_recorded_alignment_with_any_landmark_model(image_directory, yunet_path, tmp_path, capsys):
    data = run_prepare_data(
        image_directory, tmp_path / "data", "--align", f"--landmark-model={yunet_path}", "--epochs=1"
    )
    caffe_main(["train", f"-solver={data}/cbvgg_solver.prototxt"])
    weights = next(data.glob("snapshots/*.caffemodel"))
    unaligned = run_prepare_data(image_directory, tmp_path / "unaligned", "--detector=none")
    other_model = tmp_path / "other.onnx"
    other_model.write_bytes(yunet_path.read_bytes() + b"\x32\x01x")  # a doc_string, which changes its checksum
    files = [f"--model={unaligned}/cbvgg_deploy.prototxt", f"--weights={weights}", f"--landmark-model={other_model}"]
    main(["extract_features", *files, f"--images={image_directory}", f"--out={tmp_path}/features.npz"])
    provenance = Features.load(tmp_path / "features.npz").provenance
    assert provenance["preprocessing"] == json.loads((data / "preparation.json").read_text())["preprocessing"]
    assert (provenance["preprocessing"]["align"], provenance["face_crops"]) == (True, {"detected": 20, "missed": 1})
    assert "Note" not in capsys.readouterr().err


@pytest.mark.parametrize("input_size", [32, 48, 80, 96, 112, 160])
def test_preprocessing_leaves_aligned_image_unchanged(input_size):
    image = np.random.default_rng(0).integers(0, 256, (input_size, input_size, 3), np.uint8)
    face = FaceCropper(create_aligned_preprocessing(input_size, detector="none"))(image)
    assert len(face.pixels) > input_size
    np.testing.assert_array_equal(extract_test_crops(face.pixels, input_size, 1)[0], image)


def test_fixed_box_aligns_lfw_faces_to_template(faces, yunet_path):
    cropper, detector = FaceCropper(create_aligned_preprocessing(112, detector="none")), LandmarkDetector(yunet_path)
    images = [read_image(faces / "lfw-mini" / path) for path in list_images(faces / "lfw-mini")[::30]]
    crops = [extract_test_crops(cropper(image).pixels, 112, 1)[0] for image in images]
    landmarks = np.median([detector.find_main_face(crop)[0].landmarks for crop in crops], axis=0)
    np.testing.assert_allclose(landmarks, TEMPLATE, atol=4)


def test_landmark_boxes_match_npd_boxes(faces, yunet_path):
    npd, landmarks = (
        FaceCropper(Preprocessing(detector=name), landmark_model=yunet_path) for name in ("npd", "landmarks")
    )
    images = [read_image(faces / "lfw-mini" / path) for path in list_images(faces / "lfw-mini")[::30]]
    boxes = [(npd(image).box, landmarks(image).box) for image in images]
    differences = [np.subtract(first[:3], second[:3]) / first.side for first, second in boxes if first and second]
    assert len(differences) > 25
    np.testing.assert_allclose(np.median(differences, axis=0), 0, atol=0.08)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, ("landmarks", True, 34 / 32)),
        ({"detector": "none"}, ("none", True, 34 / 32)),
        ({"detector": "npd"}, ("npd", False, 1.3)),
    ],
)
def test_model_trained_on_aligned_images_aligns_new_images(tmp_path, overrides, expected):
    data = run_prepare_data(
        write_image_directory(tmp_path / "images", [2, 2]), tmp_path / "data", "--align", "--detector=none"
    )
    (tmp_path / "weights").touch()
    model = describe_model(data / "vgg_deploy.prototxt", tmp_path / "weights", ModelOptions(overrides))
    assert (model.preprocessing.detector, model.preprocessing.align, model.preprocessing.margin) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--align", "--detector=npd"], "--align needs landmarks"),
        (["--align", "--cascade=file"], "--align needs landmarks"),
        (["--align", "--margin=1.5"], "--margin cannot apply to aligned faces"),
        (["--landmark-model=file", "--detector=none"], "--landmark-model cannot apply to --detector none"),
        (["--cascade=file", "--detector=landmarks"], "--cascade cannot apply to --detector"),
        (["--align", "--landmark-model=absent.onnx"], "absent.onnx"),
    ],
)
def test_prepare_data_rejects_conflicting_crop_options(tmp_path, options, message):
    with pytest.raises(SystemExit, match=message):
        run_prepare_data(write_image_directory(tmp_path / "images", [2, 2]), tmp_path / "data", *options)
    assert not Path(tmp_path, "data").exists()
