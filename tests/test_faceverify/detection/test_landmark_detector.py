"""The landmark detector on real images."""

from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

from faceverify import LandmarkDetector
from faceverify.config import SHIPPED_LANDMARK_MODEL
from faceverify.detection.landmarks.yunet import YuNetModel
from faceverify.errors import InputError
from faceverify.images import read_image
from faceverify.storage.hashing import compute_sha256

LFW_EYES = np.array([(103, 114), (147, 114)])  # in the data set's mean image


@pytest.fixture(scope="module", params=["packaged", "yunet"])
def detector(models, request):
    return LandmarkDetector(models / "yunet/yunet_n_dynamic.onnx" if request.param == "yunet" else None)


@pytest.fixture(scope="module")
def lfw_images(faces):
    return [read_image(min(directory.iterdir())) for directory in sorted((faces / "lfw-mini/lfw").iterdir())[::40]]


@pytest.mark.parametrize("scale", [0.3, 1, 8])
def test_landmark_detector_locates_eyes_at_any_scale(detector, lfw_images, scale):
    images = [cv2.resize(image, None, fx=scale, fy=scale) for image in lfw_images]
    eyes = [detector.find_main_face(image)[0].landmarks[:2] / scale for image in images]
    np.testing.assert_allclose(np.median(eyes, axis=0), LFW_EYES, atol=4)


@pytest.mark.parametrize("pattern", ["orl/*/1.*", "cfp-mini/Data/Images/*/profile/01.jpg"])
def test_landmark_detector_finds_tight_crops(detector, faces, pattern):
    paths = sorted(faces.glob(pattern))[:20]
    assert len(paths) == 20
    for path in paths:
        image = read_image(path)
        face, _ = detector.find_main_face(image)
        assert face.size > 0.5 * max(image.shape), path


def test_find_main_face_prefers_largest_central_face(detector, lfw_images):
    portrait = lfw_images[0][40:210, 50:200]
    image = np.full((900, 1400, 3), 90, np.uint8)
    image[280:620, 550:850] = cv2.resize(portrait, (300, 340))
    image[:374, :330] = cv2.resize(portrait, (330, 374))
    image[700:785, 1200:1275] = cv2.resize(portrait, (75, 85))
    face, face_count = detector.find_main_face(image)
    assert face_count == 3
    np.testing.assert_allclose(face.center, (700, 450), atol=30)
    scores = [face.score for face in detector.detect(image)]
    assert scores == sorted(scores, reverse=True)


@pytest.mark.parametrize("shape", [(200, 300, 3), (200, 300), (50, 50, 4), (5, 4000, 3)])
def test_find_main_face_returns_none_for_blank_image(detector, shape):
    assert detector.find_main_face(np.zeros(shape, np.uint8)) == (None, 0)


def test_find_main_face_accepts_path(detector, faces):
    path = faces / "orl/s1/1.pgm"
    assert detector.find_main_face(path)[0].box == detector.detect(read_image(path))[0].box


def test_landmark_detector_is_thread_safe(detector, lfw_images):
    images = [image[: 250 - 20 * (index % 4)] for index, image in enumerate(lfw_images)]
    expected = [detector.detect(image)[0].landmarks for image in images]
    with ThreadPoolExecutor(4) as executor:
        actual = [faces[0].landmarks for faces in executor.map(detector.detect, images)]
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("detector", ["yunet"], indirect=True)
def test_yunet_reuses_network_within_thread(detector, lfw_images, monkeypatch):
    monkeypatch.setattr(YuNetModel, "_create_network", lambda self: pytest.fail("the network was created again"))
    assert detector.detect(lfw_images[0])


@pytest.mark.parametrize("content", [None, b"", b"not a model"])
def test_landmark_detector_rejects_invalid_model_file(tmp_path, content):
    model_path = tmp_path / "model.onnx"
    if content is not None:
        model_path.write_bytes(content)
    with pytest.raises(InputError, match=r"model\.onnx"):
        LandmarkDetector(model_path)


def test_packaged_landmark_model_matches_card_checksum():
    card = SHIPPED_LANDMARK_MODEL.with_name("CARD.md").read_text()
    assert compute_sha256(SHIPPED_LANDMARK_MODEL / "weights.caffemodel") in card
