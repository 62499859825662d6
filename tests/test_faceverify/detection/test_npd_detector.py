"""The NPD detector with the packaged cascade, on real images and on invalid input."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

from caffe.system import jit
from faceverify.detection import NPDDetector
from faceverify.detection.boxes import compute_max_iou
from faceverify.errors import InputError
from faceverify.images import read_image

LFW_FACE = np.array([70.0, 78, 113])  # the 620-tree model's median box


@pytest.fixture(scope="module")
def detector():
    return NPDDetector()


@pytest.fixture(scope="module")
def lfw_images(faces):
    return [read_image(min(directory.iterdir())) for directory in sorted((faces / "lfw-mini/lfw").iterdir())[::8]]


def compute_iou(face, square):
    return compute_max_iou(np.array([face[:3]], float), np.array([square], float))[0]


def paste_image(image, scale, x, y, canvas):
    image = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    canvas[y : y + len(image), x : x + len(image)] = image
    return LFW_FACE * scale + [x, y, 0]


def test_detect_finds_shifted_and_scaled_faces(detector, lfw_images, models):
    reference = NPDDetector(models / "npd/liao/1226model")  # confirms background faces, which LFW does not label
    rng = np.random.default_rng(0)
    detected_count = false_positive_count = 0
    for image in lfw_images:
        canvas = np.full((480, 640, 3), 120, np.uint8)
        scale = rng.uniform(0.6, 1.8)
        square = paste_image(image, scale, *rng.integers([639 - 250 * scale, 479 - 250 * scale]), canvas)
        faces = detector.detect(canvas)
        unmatched = [face for face in faces if compute_iou(face, square) < 0.5]
        detected_count += len(unmatched) < len(faces)
        false_positive_count += sum(
            reference.main_face(canvas[y : y + h, x : x + w]) is None for x, y, w, h, _ in unmatched
        )
    assert detected_count >= 0.95 * len(lfw_images)
    assert false_positive_count <= 0.1 * len(lfw_images)


def test_main_face_finds_tight_crops(detector, faces):
    for pattern in "orl/s*/1.pgm", "cfp-mini/Data/Images/*/frontal/01.jpg":
        images = [read_image(path) for path in sorted(faces.glob(pattern))[:40]]
        sides = [face.side / image.shape[1] for image in images if (face := detector.main_face(image))]
        assert len(sides) >= 0.95 * len(images) > 0
        assert min(sides) > 0.5


@pytest.mark.parametrize("name", [None, "wincle/620model", "liao/1226model", "liao/model_frontal.mat"])
def test_main_face_framing_is_consistent_across_cascades(models, lfw_images, name):
    detector = NPDDetector(name and models / "npd" / name, min_face=70)
    squares = [face[:3] for face in map(detector.main_face, lfw_images[:40]) if face]
    assert compute_iou(np.median(squares, axis=0), LFW_FACE) > 0.85


def test_main_face_prefers_large_central_faces(detector, lfw_images):
    canvas = np.full((400, 1000, 3), 120, np.uint8)
    central = paste_image(lfw_images[0], 1, 375, 75, canvas)
    paste_image(lfw_images[0], 1.2, 0, 0, canvas)
    face = detector.main_face(canvas)
    assert compute_iou(face, central) > 0.6
    assert face.faces_found == 2
    canvas[:] = 120
    paste_image(lfw_images[0], 0.5, 440, 140, canvas)
    large = paste_image(lfw_images[0], 1.5, 60, 10, canvas)
    assert compute_iou(detector.main_face(canvas), large) > 0.6


def test_detect_limits_downscaling_by_min_face(detector, lfw_images):
    canvas = np.full((3000, 4000, 3), 120, np.uint8)
    large, small = paste_image(lfw_images[0], 7, 2100, 900, canvas), paste_image(lfw_images[0], 2, 300, 200, canvas)
    (face,) = detector.detect(canvas)
    assert compute_iou(face, large) > 0.7
    faces = sorted(NPDDetector(min_face=180).detect(canvas))
    assert [compute_iou(face, square) > 0.7 for face, square in zip(faces, [small, large], strict=True)] == [True, True]


@pytest.mark.parametrize("scale", [1, 2.2])
def test_main_face_finds_small_face_in_large_image(detector, lfw_images, scale):
    canvas = np.full((3000, 4000, 3), 120, np.uint8)
    square = paste_image(lfw_images[0], scale, 1700, 1000, canvas)
    assert compute_iou(detector.main_face(canvas), square) > 0.6
    assert NPDDetector(min_face=375).main_face(canvas) is None


def test_main_face_fallback_scan_rejects_small_false_positives(detector, faces):
    images = [read_image(path)[::-1] for path in sorted(faces.glob("orl/s*/1.pgm"))[:20]]  # flipped vertically
    main_faces = [
        detector.main_face(cv2.resize(image, None, fx=9, fy=9, interpolation=cv2.INTER_CUBIC)) for image in images
    ]
    assert main_faces.count(None) >= 10
    assert all(face.side > 92 * 9 / 8 for face in main_faces if face)


@pytest.mark.parametrize(("x", "y", "is_inside"), [(-40, 0, False), (0, 80, False), (180, 0, False), (160, -20, True)])
def test_main_face_requires_center_inside_image(detector, monkeypatch, x, y, is_inside):
    monkeypatch.setattr(detector, "_find_faces", lambda *_: np.array([[x, y, 60, 500.0]]))
    assert (detector.main_face(np.zeros((100, 200), np.uint8)) is not None) == is_inside


def test_detect_is_invariant_to_channels_and_memory_layout(detector, lfw_images):
    image = lfw_images[0]
    gray = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
    expected = detector.detect(image)
    assert [type(value) for value in expected[0]] == [int, int, int, int, float]
    read_only = np.frombuffer(gray.tobytes(), np.uint8).reshape(gray.shape)
    alpha, reversed_view = cv2.cvtColor(image, cv2.COLOR_BGR2BGRA), image[..., ::-1].copy()[..., ::-1]
    for variant in gray, gray[..., None], np.asfortranarray(gray), read_only, alpha, reversed_view:
        assert detector.detect(variant) == expected


def test_detector_is_thread_safe(lfw_images):
    detector = NPDDetector(threads=2)
    with ThreadPoolExecutor(6) as executor:
        assert list(executor.map(detector.detect, lfw_images[:30])) == list(
            map(NPDDetector(threads=1).detect, lfw_images[:30])
        )


@pytest.mark.parametrize("shape", [(1, 1), (1, 5000), (23, 23), (24, 24), (3000, 30), (250, 250), (700, 900)])
def test_detect_finds_no_face_in_blank_or_noise_images(detector, shape):
    noise = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    for image in noise, np.zeros_like(noise), np.full_like(noise, 255):
        assert detector.detect(image) == []
        assert detector.main_face(image) is None


def test_main_face_returns_none_when_min_face_exceeds_image():
    for min_face in 500, 1e6, np.inf:
        assert NPDDetector(min_face=min_face).main_face(np.zeros((99, 99), np.uint8)) is None


def test_detector_rejects_invalid_arguments(detector):
    arrays = [np.zeros(shape, np.uint8) for shape in [(9,), (0, 9, 3), (3, 50, 50), (1, 50, 50, 3)]]
    for image in None, "image.jpg", np.zeros((50, 50, 3)), *arrays:
        with pytest.raises(InputError, match=r"expected .*uint8"):
            detector.detect(image)
    for name, value in ("min_face", 0.2), ("min_score", np.nan), ("threads", 0):
        with pytest.raises(InputError, match=name):
            NPDDetector(**{name: value})


@pytest.mark.skipif(sys.platform != "linux", reason="the user cache directory is platform-specific")
@pytest.mark.parametrize("home_is_writable", [True, False])
def test_compile_kernel_runs_in_read_only_install(tmp_path, home_is_writable):
    shutil.copy(jit.__file__, tmp_path)
    (tmp_path / "job.py").write_text("from jit import compile_kernel\nprint(compile_kernel()(lambda: 7)())")
    (tmp_path / "__pycache__").touch()  # unlike permissions, a regular file at this path also blocks root
    (tmp_path / "home").mkdir() if home_is_writable else (tmp_path / "home").touch()
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("NUMBA", "XDG"))}
    environment["HOME"] = str(tmp_path / "home")
    assert subprocess.check_output([sys.executable, tmp_path / "job.py"], env=environment, text=True) == "7\n"
    assert bool(list(tmp_path.rglob("*.nbi"))) == home_is_writable
