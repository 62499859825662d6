"""`faceverify fit` and `export`, on synthetic identities and small nets."""

import json
import shutil
import signal

import cv2
import numpy as np
import pytest

import caffe
from faceverify.config import MEAN_COLOR
from faceverify.detection.landmarks import LandmarkDetector
from faceverify.errors import InputError
from faceverify.images import read_image
from faceverify.preprocessing.alignment import align_face
from faceverify.verifier import NoFaceError, Verifier
from faceverify.verifier.fitting import face_dataset, pipeline, training
from support.image_datasets import run_pycaffe
from support.verifier_data import (
    PIXEL_FLAGS,
    get_exit_status,
    measure_accept_rates,
    run_fit,
    write_foreign_net,
    write_identities,
)


@pytest.fixture(scope="module")
def net_options(tmp_path_factory):
    return [*write_foreign_net(tmp_path_factory.mktemp("net")), *PIXEL_FLAGS]


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    return write_identities(tmp_path_factory.mktemp("images"), 60, 5)


@pytest.fixture(scope="module")
def unseen_images(tmp_path_factory):
    return sorted(write_identities(tmp_path_factory.mktemp("unseen"), 200, 3, first_label=500).glob("*/*"))


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory, net_options, image_directory):
    return run_fit(
        image_directory, tmp_path_factory.mktemp("fitted") / "model", *net_options, "--far", "2%", report=True
    )


def read_manifest(model_directory):
    return json.loads((model_directory / "verifier.json").read_text())


def test_fit_improves_scores_of_unseen_identities_within_reported_intervals(
    model_directory, net_options, image_directory, unseen_images, tmp_path
):
    verifier = Verifier.load(model_directory)
    point = verifier.operating_point()
    false_accept_rate, true_accept_rate = measure_accept_rates(verifier, unseen_images)
    assert point.far == 0.02 and point.confirmed
    assert point.false_accepts.low <= false_accept_rate <= point.false_accepts.high
    assert (
        point.true_accepts.low <= true_accept_rate
    )  # one sample; test_calibration.py measures the coverage of both bounds
    assert "LMNN" in read_manifest(model_directory)["facts"]["kept"]
    calibrated_only = Verifier.load(
        run_fit(image_directory, tmp_path / "plain", *net_options, "--far", "0.02", "--calibrate-only")
    )
    assert calibrated_only.model.readout.projection is None and calibrated_only.model.readout.blob_weights == {"fc7": 1}
    assert true_accept_rate > measure_accept_rates(calibrated_only, unseen_images)[1] + 0.05


def test_model_directory_is_relocatable_and_has_no_identity_names(
    model_directory, net_options, image_directory, unseen_images, tmp_path
):
    copied_directory = shutil.copytree(model_directory, tmp_path / "Zoë's model")
    assert "False-accept rate" in (copied_directory / "report.html").read_text()
    (copied_directory / "report.html").unlink()
    assert np.array_equal(
        Verifier.load(copied_directory).embed(unseen_images[:3]),
        Verifier.load(model_directory).embed(unseen_images[:3]),
    )
    text = (copied_directory / "verifier.json").read_text() + (copied_directory / "deploy.prototxt").read_text()
    assert not any(
        private_text in text for private_text in ("p001", str(image_directory), str(net_options[1].parent), "fc8")
    )


@pytest.mark.parametrize(
    ("name", "corrupt_content", "message"),
    [
        ("verifier.json", lambda data: data.replace(b'version": 2', b'version": 3'), "version 3.*upgrade"),
        ("verifier.json", lambda data: data[:-40], "corrupt"),
        ("verifier.json", lambda data: data.replace(b'"blobs"', b'"other"'), "'blobs' is missing"),
        ("verifier.json", lambda _: b"[]", "corrupt"),
        ("weights.caffemodel", lambda data: data[:-1] + bytes([data[-1] ^ 1]), "weights.caffemodel.*checksum"),
        ("projection.npz", lambda data: data + b" ", "projection.npz.*checksum"),
        ("deploy.prototxt", None, "deploy.prototxt is missing"),
        ("verifier.json", None, "not a verifier"),
    ],
)
def test_load_rejects_corrupt_directory_or_newer_format_version(
    model_directory, tmp_path, name, corrupt_content, message
):
    file = shutil.copytree(model_directory, tmp_path / "model") / name
    file.write_bytes(corrupt_content(file.read_bytes())) if corrupt_content else file.unlink()
    with pytest.raises(InputError, match=message):
        Verifier.load(file.parent)


def test_fit_replaces_only_earlier_fit_atomically(net_options, tmp_path, monkeypatch):
    source = write_identities(tmp_path / "images", 3, 2)
    output_directory = tmp_path / "out"
    assert "would be deleted" in get_exit_status("fit", source, "--out", source, *net_options)
    run_fit(source, output_directory, *net_options)
    assert read_manifest(run_fit(source, output_directory, *net_options, "--far", "0.1"))["default_far"] == 0.1

    def raise_disk_full(*_):
        raise OSError("the disk is full")

    monkeypatch.setattr(pipeline, "write_report", raise_disk_full)
    assert "the disk is full" in get_exit_status("fit", source, "--out", output_directory, *net_options)
    assert Verifier.load(output_directory).model.far == 0.1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["images", "out"]
    (output_directory / "notes.txt").touch()
    assert "notes.txt is not an output of fit" in get_exit_status(
        "fit", source, "--out", output_directory, *net_options
    )


def test_fit_skips_unreadable_and_duplicate_images(net_options, tmp_path, capsys):
    source = write_identities(tmp_path / "images", 5, 3)
    (source / "notes.txt").write_text("not an image")
    (source / "p000/broken.jpg").write_bytes(b"not an image")
    shutil.copy(source / "p000/0.png", source / "loose.png")
    shutil.copy(source / "p001/0.png", source / "p001/again.png")
    cv2.imwrite(str(source / "p003/theirs.jpg"), cv2.resize(read_image(source / "p002/0.png"), (96, 96)))
    metadata = read_manifest(run_fit(source, tmp_path / "out", *net_options))["facts"]
    assert metadata["calibrated_on"] == {"photos": 14, "people": 5}
    output = capsys.readouterr().out
    for message in "unreadable: 1", "near-duplicate: 1", "several identities: 2", "5 identities could not confirm":
        assert message in output


def test_fit_reports_duplicate_identities(net_options, tmp_path, capsys):
    source = write_identities(tmp_path / "images", 4, 8)
    write_identities(source, 1, 8, first_label=4, glare=0)
    (source / "twin").mkdir()
    for image_path in sorted(source.glob("p004/*"))[:4]:
        image_path.rename(source / "twin" / image_path.name)
    run_fit(source, tmp_path / "out", *net_options)
    assert "like one identity: p004 and twin" in capsys.readouterr().out


def test_fit_without_genuine_pairs_has_no_true_accept_rate(net_options, tmp_path, capsys):
    output_directory = run_fit(
        write_identities(tmp_path / "images", 40, 1), tmp_path / "out", *net_options, report=True
    )
    assert Verifier.load(output_directory).operating_point().true_accepts is None
    assert "No identity has two images" in capsys.readouterr().out


def test_fit_samples_large_directory_across_identities(net_options, image_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(face_dataset, "MAX_SCORED_IMAGES", 100)
    monkeypatch.setattr(face_dataset, "MAX_SCORED_IMAGES_PER_IDENTITY", 4)
    metadata = read_manifest(run_fit(image_directory, tmp_path / "out", *net_options, "--calibrate-only"))["facts"]
    assert metadata["calibrated_on"] == {"photos": 100, "people": 25}


def test_fit_rejects_invalid_arguments(net_options, tmp_path, monkeypatch):
    single_identity, two_identities = write_identities(tmp_path / "one", 1, 3), write_identities(tmp_path / "two", 2, 2)
    for arguments, message in [
        ([single_identity, *net_options], "two or more identities"),
        ([single_identity / "p000", *net_options], "or pass --siamese"),
        ([single_identity / "p000/0.png", *net_options], "is an image; expected a directory"),
        ([tmp_path / "absent", *net_options], "no such directory"),
        ([two_identities, *net_options, "--detector", "npd"], "no face found: 4"),
        ([two_identities, *net_options, "--far", "70%"], "such as 0.01 for 1%"),
        ([two_identities, *net_options[:4]], "pass --mean and --scale"),
        ([two_identities, *net_options[:2]], "together"),
        ([two_identities, *net_options, "--blob", "fc9"], 'no blob "fc9"'),
        ([two_identities, "--from-scratch", "--detector", "none"], "at least 4 identities"),
        ([two_identities, "--siamese", "--detector", "none"], "at least 20 usable images"),
    ]:
        assert message in get_exit_status("fit", *arguments, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    assert "cannot be the working directory" in get_exit_status("fit", two_identities, *net_options, "--out", ".")


def test_interrupted_fit_leaves_no_files(net_options, tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "calibrate_candidate", lambda *_: signal.default_int_handler(signal.SIGINT, None))
    assert (
        get_exit_status("fit", write_identities(tmp_path / "images", 2, 2), *net_options, "--out", tmp_path / "out")
        == 130
    )
    assert [path.name for path in tmp_path.iterdir()] == ["images"]


def test_verify_without_detector_rejects_blank_images(model_directory, unseen_images):
    verifier = Verifier.load(model_directory)
    blank = np.zeros((32, 32, 3), np.uint8)
    with pytest.raises(InputError, match="too dark"):
        verifier.verify(blank, blank + 1)
    results = verifier.try_pairs(zip(unseen_images, unseen_images, strict=True))
    answers = [result for result in results if not isinstance(result, InputError)]
    assert len(answers) > 0.98 * len(results) and all(answer.same for answer in answers)
    assert np.mean([not answer.notes for answer in answers]) > 0.6  # by design, a third have a quality below 1


@pytest.mark.parametrize(
    ("shape", "name", "options", "preprocess"),
    [
        ((3, 16, 16), "VGG_FACE_16_layers", [], lambda bgr: bgr - [93.594, 104.7624, 129.1863]),
        ((3, 16, 12), "tall", [*PIXEL_FLAGS, "--rgb"], lambda bgr: (bgr - [100, 110, 120])[:, 2:14, ::-1] * 0.02),
        (
            (1, 15, 16),
            "grey",
            ["--mean", "0", "--scale", "0.01"],
            lambda bgr: bgr[:15] @ [[1.14], [5.87], [2.99]] / 1e3,
        ),
    ],
)
def test_fit_adapts_input_of_third_party_net(tmp_path, shape, name, options, preprocess):
    net_options = write_foreign_net(tmp_path, shape, name)
    source = write_identities(tmp_path / "images", 2, 2)
    verifier = Verifier.load(run_fit(source, tmp_path / "out", *net_options, *options))
    image_path = source / "p000/0.png"
    face = verifier.crop(image_path).astype(float)
    views = np.stack([preprocess(view).transpose(2, 0, 1) for view in (face, face[:, ::-1])])
    original = caffe.Net(str(net_options[1]), caffe.TEST, weights=str(net_options[3]))
    expected = original.forward_all(data=views, blobs=["fc7"])["fc7"].mean(axis=0)
    assert verifier.embed([image_path])[0] == pytest.approx(expected / np.linalg.norm(expected), abs=1e-5)


def test_fit_accepts_fine_tuning_only_if_it_improves_scores(net_options, image_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "FINE_TUNING_LEARNING_RATE", 3e-3)
    metadata = read_manifest(run_fit(image_directory, tmp_path / "improved", *net_options, "--epochs", 25))["facts"]
    assert "Fine-tuning" in metadata["kept"]
    assert metadata["trained_on"] == metadata["calibrated_on"] == {"photos": 150, "people": 30}
    monkeypatch.setattr(training, "FINE_TUNING_LEARNING_RATE", 1.0)
    metadata = read_manifest(run_fit(image_directory, tmp_path / "diverged", *net_options, "--epochs", 1))["facts"]
    assert "Fine-tuning" not in metadata["kept"] and metadata["trained_on"] is None
    assert metadata["calibrated_on"]["people"] == 60


def test_fit_from_scratch_trains_on_half_of_identities(tmp_path):
    source = write_identities(tmp_path / "images", 6, 4)
    output_directory = run_fit(source, tmp_path / "out", "--from-scratch", "--epochs", 4, "--detector", "none")
    metadata = read_manifest(output_directory)["facts"]
    assert metadata["trained_on"] == metadata["calibrated_on"] == {"photos": 12, "people": 3}
    assert Verifier.load(output_directory).embed([source / "p000/0.png"]).shape == (1, 256)


@pytest.mark.parametrize(("options", "stored_size"), [([], 112), (["--epochs", 1], 68)])
def test_unlabelled_fit_confirms_no_rate(tmp_path, capsys, options, stored_size):
    source = write_identities(tmp_path / "images", 12, 4)
    output_directory = run_fit(source, tmp_path / "out", "--siamese", *options, "--detector", "none", report=True)
    assert "With no labels, no error rate is confirmed" in capsys.readouterr().out
    assert read_manifest(output_directory)["facts"]["supervision"].startswith("no identity labels")
    verifier = Verifier.load(output_directory)
    assert verifier.model.net.preprocessing.stored_size == stored_size
    assert not any(point.confirmed for point in verifier.model.operating_points)
    assert verifier.verify(source / "p000/0.png", source / "p000/0.png").same


@pytest.fixture(scope="module")
def export_case(model_directory, unseen_images, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("exported")
    verifier = Verifier.load(model_directory)
    assert get_exit_status("export", "--verifier", model_directory, "--out", output_directory) == 0
    faces = np.float32([verifier.crop(image_path).transpose(2, 0, 1) for image_path in unseen_images[:5]])
    return output_directory, faces, verifier.embed(unseen_images[:5])


def test_onnx_export_matches_verifier_embeddings(export_case, model_directory):
    import onnxruntime  # the export has turned its telemetry off

    output_directory, faces, expected = export_case
    assert sorted(path.suffix for path in output_directory.iterdir()) == [".caffemodel", ".onnx", ".prototxt"]
    session = onnxruntime.InferenceSession(output_directory / "verifier.onnx")
    assert session.run(["embedding"], {"face": faces})[0] == pytest.approx(expected, abs=1e-5)
    thresholds = json.loads(session.get_modelmeta().custom_metadata_map["thresholds"])
    assert thresholds["0.02"] == Verifier.load(model_directory).operating_point().threshold


def test_caffe_export_matches_verifier_embeddings_in_bvlc(export_case, bvlc_prefix, tmp_path):
    output_directory, faces, expected = export_case
    np.save(tmp_path / "faces.npy", faces)
    script = """
net = caffe.Net(sys.argv[1] + "/verifier.prototxt", caffe.TEST, weights=sys.argv[1] + "/verifier.caffemodel")
faces = np.load("faces.npy")
net.blobs["face"].reshape(*faces.shape)
np.save("rows.npy", net.forward(face=faces)["embedding"])
"""
    run_pycaffe(bvlc_prefix, script, output_directory, cwd=tmp_path)
    assert np.load(tmp_path / "rows.npy") == pytest.approx(expected, abs=1e-5)


def test_extract_features_reads_directives_of_fitted_and_exported_nets(tmp_path):
    source = write_identities(tmp_path / "images", 2, 2)
    options = [*write_foreign_net(tmp_path), *PIXEL_FLAGS, "--rgb", "--blob", "fc6"]
    verifier = Verifier.load(run_fit(source, tmp_path / "model", *options))
    assert get_exit_status("export", "--verifier", tmp_path / "model", "--out", tmp_path, "--format", "caffe") == 0
    for deploy, weights, blob in [
        ("model/deploy.prototxt", "model/weights.caffemodel", "fc6"),
        ("verifier.prototxt", "verifier.caffemodel", "embedding"),
    ]:
        files = ["--model", tmp_path / deploy, "--weights", tmp_path / weights, "--out", tmp_path / f"{blob}.npz"]
        assert get_exit_status("extract_features", *files, "--images", source, "--precision", "float32") == 0
        embeddings = np.load(tmp_path / f"{blob}.npz")[blob]
        expected = verifier.embed(sorted(source.glob("*/*")))
        assert embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("initial_model", ["named", "scratch", "siamese"])
def test_aligned_fit_stores_landmark_model(faces, models, tmp_path, initial_model):
    source = tmp_path / "images"
    for number in range(1, 5):
        shutil.copytree(faces / f"orl/s{number}", source / f"s{number}")
    landmark_model = shutil.copy(next(models.glob("yunet/*.onnx")), tmp_path / "yunet.onnx")
    options = {
        "named": [*write_foreign_net(tmp_path, (3, 112, 112))[:4], *PIXEL_FLAGS],
        "scratch": ["--from-scratch", "--epochs", 0.2],
        "siamese": ["--siamese"],
    }[initial_model]
    run_fit(source, tmp_path / "model", *options, "--align", "--landmark-model", landmark_model, report=True)
    detector = LandmarkDetector(landmark_model)
    landmark_model.unlink()
    verifier = Verifier.load(tmp_path / "model")
    image = read_image(source / "s1/1.pgm")
    expected = align_face(image, detector.find_main_face(image)[0].landmarks, verifier.input_size, MEAN_COLOR)
    assert np.abs(verifier.crop(image).astype(int) - expected).mean() < 0.5
    assert verifier.verify(image, image).same
    with pytest.raises(NoFaceError):
        verifier.embed([np.zeros_like(image)])
