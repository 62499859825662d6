import sys

import cv2
import numpy as np
import pytest

from caffe.inference import int8
from caffe.proto import caffe_pb2 as pb
from caffe.system import parallel
from caffe.system.runtime import CPU
from faceverify.backends import feature_extractor
from faceverify.cli import main
from faceverify.config import Preprocessing
from faceverify.datasets.identities.training_identities import TrainingIdentities
from faceverify.images import read_image
from faceverify.preprocessing.face_cropper import FaceCropper
from faceverify.storage.features import Features
from support.image_datasets import SMALL_NET, run_pycaffe, write_image_directory, write_random_image

SAVE_RANDOM_WEIGHTS = """
net, rng = caffe.Net('cbvgg_deploy.prototxt', caffe.TEST), np.random.RandomState(0)
for weights, bias in net.params.values():
    weights.data[...] = rng.randn(*weights.data.shape) * (2 / weights.data[0].size) ** 0.5
    bias.data[...] = rng.randn(*bias.data.shape) * 0.05
net.save('random.caffemodel')"""
FEATURES_OF_TEN_CROPS = """
net = caffe.Net('cbvgg_deploy.prototxt', caffe.TEST, weights='random.caffemodel')
crops = (caffe.io.oversample(np.load(sys.argv[1]), (32, 32)) - [94, 105, 129]) / 128
np.savez(sys.argv[2], **net.forward_all(data=crops.transpose(0, 3, 1, 2), blobs=['fc6']))"""


@pytest.fixture(scope="module")
def model_directory(bvlc_prefix, tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    main(["make_nets", "--out", str(directory), *SMALL_NET])
    run_pycaffe(bvlc_prefix, SAVE_RANDOM_WEIGHTS, cwd=directory)
    return directory


@pytest.fixture
def extract_features(model_directory, tmp_path):
    write_image_directory(tmp_path / "images", [3, 3])
    write_random_image(tmp_path / "images/Zoë/lfw.png", seed=1, size=(250, 250))  # the detector finds no face in it

    def extract_features(**options):
        options = {
            "model": model_directory / "cbvgg_deploy.prototxt",
            "weights": model_directory / "random.caffemodel",
            "images": tmp_path / "images",
            "out": tmp_path / "new/features.npz",
            "precision": "float32",
        } | options
        main(["extract_features", *(f"--{name.replace('_', '-')}={value}" for name, value in options.items())])
        return Features.load(options["out"])

    return extract_features


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual.blobs["fc7"] - expected.blobs["fc7"]) / np.linalg.norm(expected.blobs["fc7"])


def test_extract_features_matches_bvlc_pycaffe(extract_features, bvlc_prefix, model_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(feature_extractor, "CPU_BATCHING", (30 * 32 * 32, 2, False))  # queued batches of 3, 3 and 1
    ten_crops, one_crop, two_crops, auto = (
        extract_features(),
        extract_features(crops=1),
        extract_features(crops=2),
        extract_features(precision="auto"),
    )
    assert ten_crops.paths == [
        "Zoë/lfw.png",
        *(f"p0{identity}/{index}.png" for identity in range(2) for index in range(3)),
    ]
    assert ten_crops.provenance["face_crops"] == {"missed": 7}
    faces = [
        FaceCropper(Preprocessing(34, "none"))(read_image(tmp_path / "images" / path)).pixels
        for path in ten_crops.paths
    ]
    np.save(tmp_path / "faces.npy", faces)
    run_pycaffe(
        bvlc_prefix, FEATURES_OF_TEN_CROPS, tmp_path / "faces.npy", tmp_path / "expected.npz", cwd=model_directory
    )
    for layer in ("fc6", "fc7"):
        expected = np.load(tmp_path / "expected.npz")[layer].reshape(7, 10, 16)
        assert expected.std(axis=0).max() > 0.01
        np.testing.assert_allclose(ten_crops.blobs[layer], expected.mean(axis=1), atol=1e-5)
        np.testing.assert_allclose(one_crop.blobs[layer], expected[:, 4], atol=1e-5)
        np.testing.assert_allclose(two_crops.blobs[layer], expected[:, [4, 9]].mean(axis=1), atol=1e-5)
        np.testing.assert_allclose(auto.blobs[layer], expected.mean(axis=1), atol=0.05 * expected.max())


@pytest.mark.skipif(not int8.is_available(CPU), reason="this CPU has no VNNI")
def test_int8_calibrates_on_images_from_entire_set(extract_features, tmp_path, monkeypatch):
    monkeypatch.setattr(feature_extractor, "CPU_BATCHING", (10 * 32 * 32, 2, 0))
    # The first batch, of the mean colour, would give ranges that suit no other image.
    cv2.imwrite(str(tmp_path / "images/Blank.png"), np.full((40, 40, 3), (94, 105, 129), np.uint8))
    exact, quantized = extract_features(detector="none"), extract_features(detector="none", precision="int8")
    assert (quantized.paths[0], quantized.provenance["precision"]) == ("Blank.png", "int8")
    assert 1e-4 < compute_relative_error(quantized, exact) < 0.03


@pytest.mark.skipif(not int8.is_available(CPU), reason="this CPU has no VNNI")
def test_int8_features_are_accurate_with_dark_calibration_sample(extract_features, tmp_path, monkeypatch):
    monkeypatch.setattr(feature_extractor, "CALIBRATION_COUNT_RANGE", (1, 1))
    cv2.imwrite(str(tmp_path / "images/Dark.png"), read_image(tmp_path / "images/p00/0.png") // 8)
    exact, quantized = extract_features(detector="none"), extract_features(detector="none", precision="int8")
    assert quantized.paths[0] == "Dark.png"
    assert compute_relative_error(quantized, exact) < 0.03


def test_int8_precision_falls_back_without_vnni(extract_features, monkeypatch, capsys):
    monkeypatch.setattr(int8, "is_available", lambda device: False)
    auto, requested = (
        extract_features(detector="none", precision="auto"),
        extract_features(detector="none", precision="int8"),
    )
    assert requested.provenance["precision"] == auto.provenance["precision"]
    assert f"only on CPUs with VNNI instructions. Using {auto.provenance['precision']}." in capsys.readouterr().err
    np.testing.assert_array_equal(requested.blobs["fc7"], auto.blobs["fc7"])


def test_extract_features_applies_preprocessing_directive(extract_features, model_directory, tmp_path):
    text = (model_directory / "cbvgg_deploy.prototxt").read_text()
    (tmp_path / "bare.prototxt").write_text(text[text.index("name:") :])
    (tmp_path / "whole.prototxt").write_text(text.replace('"auto"', '"whole"'))
    (tmp_path / "darker.prototxt").write_text(text.replace("[94, 105, 129]", "[194, 205, 229]"))
    default, uncropped = extract_features(), extract_features(face_crop="whole")
    assert (extract_features(model=tmp_path / "darker.prototxt").blobs["fc7"] != default.blobs["fc7"]).any(axis=1).all()
    stated_by_options = extract_features(model=tmp_path / "bare.prototxt", mean="94,105,129", scale=1 / 128)
    np.testing.assert_array_equal(stated_by_options.blobs["fc7"], default.blobs["fc7"])
    np.testing.assert_array_equal(
        extract_features(model=tmp_path / "whole.prototxt").blobs["fc7"], default.blobs["fc7"]
    )
    assert (default.blobs["fc7"] != uncropped.blobs["fc7"]).any(axis=1).tolist() == [True] + [False] * 6


def test_extract_features_preserves_output_after_corrupt_image(extract_features, tmp_path):
    extract_features()
    expected_content = (tmp_path / "new/features.npz").read_bytes()
    (tmp_path / "images/p01/1.png").write_bytes(b"")
    with pytest.raises(SystemExit, match=r"p01/1\.png is corrupt"):
        extract_features()
    assert [path.read_bytes() for path in (tmp_path / "new").iterdir()] == [expected_content]


def test_extract_features_checks_output_before_loading_net(extract_features, tmp_path):
    (tmp_path / "file").write_text("not a net")
    for output_name, cause in [
        ("file/f.npz", "file: Not a directory"),
        ("images", "is a directory"),
        ("file", "is an input"),
    ]:
        with pytest.raises(SystemExit, match=cause):
            extract_features(out=tmp_path / output_name, model=tmp_path / "file")


def test_extract_features_rejects_invalid_inputs(extract_features, model_directory, tmp_path, capsys):
    weights = pb.NetParameter.FromString((model_directory / "random.caffemodel").read_bytes())
    weights.layer[-2].blobs[1].data[0] = np.inf
    (tmp_path / "diverged.caffemodel").write_bytes(weights.SerializeToString())
    del weights.layer[-2]
    (tmp_path / "short.caffemodel").write_bytes(weights.SerializeToString())
    for options, cause in [
        ({"images": model_directory}, "has no images"),
        ({"weights": tmp_path / "absent.caffemodel"}, "absent.caffemodel"),
        ({"weights": tmp_path / "diverged.caffemodel"}, "fc7 is NaN or infinite"),
        ({"weights": tmp_path / "short.caffemodel"}, "fc7"),
    ]:
        with pytest.raises(SystemExit, match=cause):
            extract_features(**options)
    assert "Setting up" not in capsys.readouterr().err  # warnings are logged, but not the layers' setup


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
def test_gpu_batching_in_processes_keeps_features_and_training_overlap(extract_features, tmp_path, monkeypatch):
    training_image = read_image(tmp_path / "images/p01/1.png")
    identities = TrainingIdentities([], tmp_path)
    identities.status = "complete"
    identities.has_image = lambda image: np.array_equal(image, training_image)
    monkeypatch.setattr(TrainingIdentities, "read", lambda weights: identities)
    expected = extract_features(out=tmp_path / "threads.npz")
    monkeypatch.setattr(feature_extractor, "CPU_BATCHING", feature_extractor.GPU_BATCHING)
    monkeypatch.setattr(parallel, "MIN_CORE_COUNT", 1)
    monkeypatch.setattr(parallel, "MIN_ITEM_COUNT", 1)
    monkeypatch.setattr(parallel, "map_in_threads", None)
    actual = extract_features()
    assert compute_relative_error(actual, expected) < 1e-6
    assert actual.provenance["missed"] == expected.provenance["missed"]
    assert actual.in_training_set.tolist() == [path == "p01/1.png" for path in actual.paths]
