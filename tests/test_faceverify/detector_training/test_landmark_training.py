"""The landmark net's targets, scenes, decoding and training command."""

import json
import math
import shutil
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

import caffe
from caffe.fast import FastNet
from faceverify import LandmarkDetector
from faceverify.cli import main
from faceverify.config import SHIPPED_LANDMARK_MODEL
from faceverify.datasets.training_sets.formats import open_dataset
from faceverify.detection.landmarks import LandmarkFace, encoding, network
from faceverify.detection.landmarks.faces import create_transform
from faceverify.detector_training.landmarks import negatives, nets, pipeline, scenes
from faceverify.detector_training.landmarks.dataset import compute_sampling_probabilities
from faceverify.errors import InputError
from faceverify.preprocessing.alignment import TEMPLATE_LANDMARKS
from support.bvlc import call_in_bvlc
from support.interrupted_training import interrupt_training_once
from support.training import read_weights

TEMPLATE_FACE = LandmarkFace((14, 5, 84, 108), 1, TEMPLATE_LANDMARKS)
EYE_COLOR, NOSE_COLOR, MOUTH_COLOR = (255, 0, 0), (0, 255, 0), (0, 0, 255)
LANDMARK_COLORS = [EYE_COLOR, EYE_COLOR, NOSE_COLOR, MOUTH_COLOR, MOUTH_COLOR]


def create_face(center, size, degrees):
    transform = create_transform(TEMPLATE_FACE.center, np.array(center), size / 108, math.radians(degrees))
    return TEMPLATE_FACE.apply_transform(transform)


def decode_targets(record):
    maps = (record - np.array(encoding.TARGET_MEANS)[:, None, None]) * encoding.TARGET_SCALE
    return encoding.decode_faces((maps[0] == 1).astype(float), maps[2:], 0.5)


def draw_face(face, shape):
    image = np.zeros(shape, np.uint8)
    for point, color in zip(face.landmarks, LANDMARK_COLORS, strict=True):
        cv2.circle(image, np.rint(point).astype(int).tolist(), round(face.size / 14), color, cv2.FILLED)
    return image


@pytest.mark.parametrize("degrees", [0, 45, 90, 180, -120])
@pytest.mark.parametrize("size", [12, 40, 125])
def test_decode_faces_inverts_encode_targets(size, degrees):
    expected = create_face((63.5, 71.5), size, degrees)  # as far from a cell's centre as possible
    (face,) = decode_targets(encoding.encode_targets([expected], [], 128))
    np.testing.assert_allclose(face.landmarks, expected.landmarks, atol=0.32)
    np.testing.assert_allclose(face.box, expected.box, atol=0.32 + 0.01 * size)
    assert math.cos(face.roll - math.radians(degrees)) > 0.99


def test_decode_faces_separates_adjacent_faces():
    expected = [create_face((30, 60), 30, 0), create_face((56, 60), 30, 0)]
    faces = decode_targets(encoding.encode_targets(expected, [], 128))
    np.testing.assert_allclose(sorted(face.center.tolist() for face in faces), [(30, 60), (56, 60)], atol=0.32)


def test_encode_targets_excludes_ignored_face_from_loss():
    record = encoding.encode_targets([], [create_face((60, 60), 40, 0)], 128)
    assert record[0, 7, 7] * encoding.TARGET_SCALE == encoding.IGNORE_LABEL
    assert not record[1].any()


def test_scene_labels_match_pixels_under_roll_and_mirroring(monkeypatch):
    monkeypatch.setattr(scenes.augmentation, "degrade_image", lambda generator, image, min_face_size: image)
    portrait_face = create_face((90, 110), 110, 0)
    portrait = draw_face(portrait_face, (218, 178, 3))
    composer = scenes.SceneComposer(np.random.default_rng(0), lambda: (portrait, portrait_face))
    matches, roll_quadrants, face_counts = [], set(), set()
    for _ in range(150):
        image, record = composer.compose_scene()
        faces = decode_targets(record)
        face_counts.add(len(faces))
        for face in faces:
            columns, rows = np.rint(face.landmarks).astype(int).clip(0, 127).T
            if face.size > 30:
                matches += (np.abs(image[rows, columns] - LANDMARK_COLORS).max(axis=1) < 100).tolist()
            roll_quadrants.add(round(face.roll / (math.pi / 2)) % 4)
            for left, right in (face.landmarks[:2], face.landmarks[3:]):
                assert (right - left) @ (math.cos(face.roll), math.sin(face.roll)) > 0
    assert np.mean(matches) > 0.85  # the others are occluded
    assert roll_quadrants == {0, 1, 2, 3}
    assert face_counts >= {0, 1, 2, 3}


def test_sampling_probabilities_oversample_profiles():
    profile = TEMPLATE_FACE.apply_transform(np.array([[0.3, 0, 0], [0, 1, 0]]))
    probabilities = compute_sampling_probabilities([TEMPLATE_FACE] * 970 + [profile] * 30)
    assert probabilities[970:].sum() == pytest.approx(0.32)


def locate_drawn_face(model, image):
    """Return the template fitted to the coloured discs that `draw_face` drew in `image`; a stub for the net."""
    centroids = [np.argwhere((image == color).all(axis=2)).mean(axis=0)[::-1] for color in (EYE_COLOR, MOUTH_COLOR)]
    template_centroids = [TEMPLATE_LANDMARKS[:2].mean(axis=0), TEMPLATE_LANDMARKS[3:].mean(axis=0)]
    factor = complex(*(centroids[1] - centroids[0])) / complex(*(template_centroids[1] - template_centroids[0]))
    transform = create_transform(template_centroids[0], centroids[0], abs(factor), np.angle(factor))
    return [TEMPLATE_FACE.apply_transform(transform)]


@pytest.mark.parametrize("degrees", [0, 30, 90, 180])
def test_refinement_uses_upright_crop_and_returns_image_coordinates(monkeypatch, tmp_path, degrees):
    stage_faces = []

    def predict_faces(model, image):
        stage_faces.extend(locate_drawn_face(model, image))
        return stage_faces[-1:]

    monkeypatch.setattr(network, "FastNet", lambda *arguments, **options: None)
    monkeypatch.setattr(network.CaffeModel, "predict_faces", predict_faces)
    expected = create_face((190, 110), 160, degrees)
    (face,) = LandmarkDetector(tmp_path, min_score=0.6).detect(draw_face(expected, (240, 300, 3)))
    np.testing.assert_allclose(face.landmarks, expected.landmarks, atol=1.5)
    assert abs(stage_faces[-1].roll) < 0.05


def test_calibrated_min_score_keeps_unseen_portraits(faces, tmp_path):
    directory = shutil.copytree(SHIPPED_LANDMARK_MODEL, tmp_path / "model")
    (directory / "deploy.prototxt").write_text(str(nets.build_deploy_net()))
    source = open_dataset(faces / "orl")
    pipeline.calibrate_min_score(directory, source, list(range(0, 400, 10)))
    min_score = network.read_min_score(directory)
    assert 0.99 < min_score < 1
    detector = LandmarkDetector(directory)
    assert all(len(detector.detect(source.load_image(index).pixels)) == 1 for index in range(5, 400, 10))


@pytest.mark.parametrize("value", ["high", "0", "1.5", "nan"])
def test_landmark_detector_rejects_invalid_min_score_directive(tmp_path, value):
    path = shutil.copytree(SHIPPED_LANDMARK_MODEL, tmp_path / "model") / "deploy.prototxt"
    path.write_text(f"# min_score: {value}\n{path.read_text()}")
    with pytest.raises(InputError, match=f"min_score.*not '{value}'"):
        LandmarkDetector(path.parent)


def test_landmark_detector_rejects_directory_without_model(tmp_path):
    with pytest.raises(InputError, match=r"deploy\.prototxt"):
        LandmarkDetector(tmp_path)


@pytest.fixture
def arguments(faces, models, tmp_path):
    for identity in range(1, 4):
        shutil.copytree(faces / f"orl/s{identity}", tmp_path / f"portraits/{identity}")
    (tmp_path / "held-out.txt").write_text("2\n")
    options = {
        "faces": tmp_path / "portraits",
        "teacher": models / "yunet/yunet_n_dynamic.onnx",
        "exclude": tmp_path / "held-out.txt",
        "out": tmp_path / "run",
        "scenes": 30,
        "batch-size": 4,
    }
    return ["train_landmarks", *(f"--{name}={value}" for name, value in options.items())]


def test_train_landmarks_writes_loadable_model_and_reuses_scenes(arguments, tmp_path):
    main([*arguments, "--prepare-only"])
    database_path = tmp_path / "run/scenes/images_lmdb/data.mdb"
    modification_time = database_path.stat().st_mtime_ns
    main([*arguments, "--iterations=2"])
    assert database_path.stat().st_mtime_ns == modification_time
    metadata = json.loads((tmp_path / "run/model/training.json").read_text())
    assert (metadata["identity_count"], metadata["image_count"], metadata["iteration_count"]) == (2, 20, 2)
    assert LandmarkDetector(tmp_path / "run/model").detect(np.zeros((90, 200, 3), np.uint8)) == []
    main([*arguments, "--prepare-only", "--seed=1"])
    assert database_path.stat().st_mtime_ns != modification_time


def test_train_landmarks_invalidates_scenes_when_constant_changes(arguments, tmp_path, monkeypatch):
    main([*arguments, "--prepare-only"])
    database_path = tmp_path / "run/scenes/images_lmdb/data.mdb"
    records = database_path.read_bytes()
    monkeypatch.setattr("faceverify.detector_training.landmarks.dataset.SCENES_PER_TASK", 10)
    main([*arguments, "--prepare-only"])
    assert database_path.read_bytes() != records


def test_train_landmarks_archives_model_with_different_options(arguments, tmp_path):
    main([*arguments, "--iterations=1"])
    weights = (tmp_path / "run/model/weights.caffemodel").read_bytes()
    for _ in range(2):
        main([*arguments, "--iterations=2"])
    assert [path.read_bytes() for path in tmp_path.glob("run/earlier-*/weights.caffemodel")] == [weights]


def test_train_landmarks_preserves_unrelated_model_directory(arguments, tmp_path):
    weights_path = tmp_path / "run/model/weights.caffemodel"
    weights_path.parent.mkdir(parents=True)
    weights_path.write_text("other weights")
    with pytest.raises(SystemExit, match="not an earlier result"):
        main([*arguments, "--iterations=2"])
    assert weights_path.read_text() == "other weights"


def test_train_landmarks_resumes_to_uninterrupted_weights(arguments, tmp_path, monkeypatch):
    main([*arguments, "--iterations=4", f"--out={tmp_path / 'uninterrupted'}"])
    iterations = interrupt_training_once(monkeypatch, 2)
    with pytest.raises(SystemExit, match="stopped before iteration 4"):
        main([*arguments, "--iterations=4"])
    main([*arguments, "--iterations=4"])
    assert len(iterations) == 4
    actual, expected = (tmp_path / name / "model/weights.caffemodel" for name in ("run", "uninterrupted"))
    np.testing.assert_equal(read_weights(actual), read_weights(expected))
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == ["model", "scenes"]


def write_background(directory):
    directory.mkdir()
    cv2.imwrite(str(directory / "noise.png"), np.random.default_rng(0).integers(256, size=(90, 120, 3), dtype=np.uint8))
    return f"--backgrounds={directory}"


def test_train_landmarks_fine_tunes_initial_model(arguments, faces, tmp_path):
    options = write_background(tmp_path / "backgrounds"), f"--initial-model={SHIPPED_LANDMARK_MODEL}"
    main([*arguments, *options, "--iterations=1"])
    image = cv2.imread(str(min((faces / "orl/s5").iterdir())))
    actual, expected = (LandmarkDetector(path).detect(image)[0] for path in (tmp_path / "run/model", None))
    assert 0 < np.abs(actual.landmarks - expected.landmarks).max() < 15


def test_train_landmarks_preserves_initial_model_in_output_directory(arguments, tmp_path):
    model_directory = shutil.copytree(SHIPPED_LANDMARK_MODEL, tmp_path / "run/model")
    with pytest.raises(SystemExit, match="is an input"):
        main([*arguments, f"--initial-model={model_directory}", "--iterations=1"])


def test_train_landmarks_rejects_backgrounds_that_all_show_faces(arguments, faces):
    with pytest.raises(SystemExit, match=r"all 10 images of --backgrounds.*show a face"):
        main([*arguments, f"--backgrounds={faces / 'orl/s1'}", "--prepare-only"])


@pytest.mark.parametrize("degrees", [0, 70, 200])
def test_hard_negative_shows_false_detection_upright_without_targets(degrees, monkeypatch):
    detection = create_face((60, 90), 50, degrees)
    monkeypatch.setattr(negatives, "_compose_collage", lambda *_: draw_face(detection, (160, 160, 3)))
    detector = SimpleNamespace(detect=lambda _: [detection])
    image, record = next(negatives.generate_hard_negatives(np.random.default_rng(0), detector, []))
    (face,) = locate_drawn_face(None, image)
    assert abs(face.roll) < 0.3
    assert face.size == pytest.approx(encoding.REFINEMENT_FACE_SIZE, rel=0.25)
    assert not decode_targets(record)


def test_hard_negatives_continue_without_false_detections():
    backgrounds = [np.zeros((1, 1, 3), np.uint8), np.zeros((300, 2, 3), np.uint8)]
    generator = negatives.generate_hard_negatives(
        np.random.default_rng(0), SimpleNamespace(detect=lambda _: []), backgrounds
    )
    assert [next(generator)[0].shape for _ in range(3)] == [(128, 128, 3)] * 3


def run_deploy_net(deploy_path, weights_path, batch):
    net = caffe.Net(deploy_path, caffe.TEST, weights=weights_path)
    net.blobs["data"].reshape(*batch.shape)
    return net.forward(data=batch)


def test_landmark_net_matches_bvlc_caffe(arguments, tmp_path, bvlc_prefix):
    main([*arguments, "--iterations=3"])
    paths = [str(tmp_path / "run/model" / name) for name in (encoding.DEPLOY_FILE_NAME, encoding.WEIGHTS_FILE_NAME)]
    batch = np.random.default_rng(0).normal(size=(1, 3, 96, 160)).astype(np.float32)
    expected = call_in_bvlc(bvlc_prefix, run_deploy_net, *paths, batch)
    actual = FastNet(*paths)(data=batch)
    for name in ("score", "geometry"):
        np.testing.assert_allclose(actual[name].cpu(), expected[name], atol=1e-4)
