"""Fingerprints of training identities: matching, the stored format, and the commands that record them."""

import hashlib
import signal
from pathlib import Path

import cv2
import numpy as np
import pytest

import caffe
from caffe.formats.database import FINGERPRINTS_FILE
from caffe.formats.fingerprints import UNKNOWN_DATA
from faceverify.cli import main
from faceverify.datasets.identities import training_identities
from faceverify.datasets.identities.fingerprints import compute_image_fingerprint
from faceverify.datasets.identities.training_identities import TrainingIdentities, encode_fingerprints
from faceverify.errors import InputError
from faceverify.images import read_image
from faceverify.preparation import lmdb_writer
from support.image_datasets import run_prepare_data, write_image_directory, write_random_image

ORIGIN = Path("weights.caffemodel")


def encode_dataset(images=(), labels=()):
    fingerprints = np.array([compute_image_fingerprint(image) for image in images], np.uint64)
    return encode_fingerprints(fingerprints, np.arange(len(fingerprints)), labels)


def record_identities(images=(), labels=()):
    return TrainingIdentities([encode_dataset(images, labels)], ORIGIN)


def reencode_as_jpeg(image, quality):
    return cv2.imdecode(cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1], cv2.IMREAD_COLOR)


def test_has_image_matches_only_copies(faces):
    images = [read_image(path) for path in sorted(faces.glob("lfw-mini/lfw/*/*"))[:400]]
    recorded = record_identities(images[::2])
    assert all(map(recorded.has_image, images[::2]))
    assert not any(map(recorded.has_image, images[1::2]))
    for make_copy in (
        lambda image: reencode_as_jpeg(image, 60),
        lambda image: cv2.resize(image, (125, 125), interpolation=cv2.INTER_AREA),
        lambda image: cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY), cv2.COLOR_GRAY2BGR),
    ):
        assert np.mean([recorded.has_image(make_copy(image)) for image in images[::2]]) >= 0.98


def test_has_image_rejects_similar_images_of_other_identities(faces):
    training_images, unseen = (
        [read_image(path) for number in numbers for path in faces.glob(f"orl/s{number}/*.pgm")]
        for numbers in (range(1, 31), range(31, 41))
    )
    assert len(unseen) == 100
    assert not any(map(record_identities(training_images).has_image, unseen))


@pytest.mark.parametrize("shape", [(50, 40, 3), (1, 1, 3)])
def test_has_image_rejects_blank_images(shape):
    blank = np.full(shape, 90, np.uint8)
    assert not record_identities([blank]).has_image(blank)


@pytest.mark.parametrize(
    ("training_name", "query_name"),
    [
        ("Ada_King", "ada king"),
        ("Ada_King", "King, Ada"),
        ("AdaKing", "0007_Ada-King"),
        ("Zoë Saldaña", "Zoe_Saldana"),
        ("Jean-Paul Sartre", "Jean_Paul_Sartre"),
        ("Ada King (mathematician)", "ADA.KING"),
        ("山田太郎", "山田 太郎"),
        ("m.0107_f", "m.0107_f"),
    ],
)
def test_find_names_matches_spelling_variants(training_name, query_name):
    assert record_identities(labels=[training_name]).find_names([query_name, "Grace_Hopper", "m.0107_g"]) == {
        query_name
    }


@pytest.mark.parametrize(
    "labels",
    [
        ["s1", "s2"],
        ["001", "10177"],
        ["alice", "bob"],
        ["person_a", "Subject One", "New folder", "id_0001", "n000002"],
        ["lab_member_1", "lab_member_2"],
    ],
)
def test_encoding_omits_generic_labels(labels):
    assert encode_dataset(labels=labels) == encode_dataset()
    assert not record_identities(labels=labels).find_names(labels)


def test_find_names_rejects_unrelated_names(faces):
    names = [line.split()[0] for line in (faces / "lists/lfw/people.txt").read_text().splitlines() if "_" in line]
    assert len(names) > 5000
    # LFW has this identity twice; the other directory is Chyung_Dai-chul.
    assert record_identities(labels=names[::2]).find_names(names[1::2]) == {"Dai_Chul_Chyung"}


def test_name_fingerprints_are_salted_and_truncated(tmp_path):
    contents = [
        encode_dataset([read_image(write_random_image(tmp_path / "a.png", seed))], ["Ada King"]) for seed in (0, 1)
    ]
    first, second = (int.from_bytes(content[-8:], "little") for content in contents)
    assert first != second
    assert max(first, second) < 2**23


def test_find_overlap_marks_all_images_of_matched_identity():
    labels = ["s1", "s1", "s2", "Ada King", "s3"]
    mask = record_identities(labels=["Ada_King", "s2"]).find_overlap(labels, [False, True, False, False, False])
    assert mask.tolist() == [True, True, False, True, False]


def test_encoding_samples_large_sets_over_all_identities(monkeypatch):
    monkeypatch.setattr(training_identities, "MAX_IMAGE_COUNT", 100)
    identity_indices = np.repeat(np.arange(11), [1000] * 10 + [2])
    fingerprints = np.arange(1, len(identity_indices) + 1, dtype=np.uint64)
    stored = np.frombuffer(encode_fingerprints(fingerprints, identity_indices, []), "<u8", offset=len(encode_dataset()))
    assert np.bincount(identity_indices[stored - 1]).tolist() == [9] * 10 + [2]


def test_stored_format_is_stable():
    image = np.frombuffer(hashlib.shake_128(b"image").digest(48 * 40 * 3), np.uint8).reshape(48, 40, 3)
    expected = "4656494401001700cf2f6e2d217134194363aef384aef5d3010000000100000069183574602d123a10ac620000000000"
    assert encode_dataset([image], ["Zoë King"]).hex() == expected


def test_status_reports_unrecorded_training_data():
    entry_lists = [[encode_dataset()], [UNKNOWN_DATA, encode_dataset()], [UNKNOWN_DATA], [b"of another program"], []]
    statuses = [TrainingIdentities(entries, ORIGIN).status for entries in entry_lists]
    assert statuses == ["complete", "partial", "unknown", "unknown", "unknown"]


def test_decoding_rejects_corrupt_or_newer_fingerprints():
    content = encode_dataset(labels=["Ada King"])
    for length in range(4, len(content)):
        with pytest.raises(InputError, match=r"weights.caffemodel: the training fingerprints are corrupt"):
            TrainingIdentities([content[:length]], ORIGIN)
    with pytest.raises(InputError, match=r"format version 2.*upgrade"):
        TrainingIdentities([content[:4] + b"\2" + content[5:]], ORIGIN)


def test_prepare_data_records_identities_in_weights(tmp_path):
    source = write_image_directory(tmp_path / "images", [3, 3, 3])
    (source / "p00").rename(source / "Ada_King")
    output_directory = run_prepare_data(source, tmp_path / "data", "--detector", "none")
    caffe.Net(str(output_directory / "cbvgg_train_val.prototxt"), caffe.TRAIN).save(tmp_path / "weights")
    recorded = TrainingIdentities.read(tmp_path / "weights")
    assert recorded.status == "complete"
    assert [recorded.has_image(read_image(path)) for path in source.glob("*/*")] == [True] * 9
    assert not recorded.has_image(read_image(write_random_image(tmp_path / "other.png", seed=99)))
    assert recorded.find_names(["Ada King", "p01"]) == {"Ada King"}
    assert b"king" not in (output_directory / "train_lmdb" / FINGERPRINTS_FILE).read_bytes().lower()


def test_mine_pairs_records_training_images(tmp_path):
    source = write_image_directory(tmp_path / "images", [4] * 6)
    main(["mine_pairs", str(source), "--unlabelled", "--out", str(tmp_path / "out"), "--detector", "none"])
    (path,) = tmp_path.glob(f"out/**/{FINGERPRINTS_FILE}")
    recorded = TrainingIdentities([path.read_bytes()], path)
    assert [recorded.has_image(read_image(path)) for path in source.glob("*/*")] == [True] * 24


def test_resumed_preparation_reproduces_fingerprints(tmp_path, monkeypatch, capsys):
    source = write_image_directory(tmp_path / "images", [4] * 3)
    expected = (
        run_prepare_data(source, tmp_path / "uninterrupted", "--detector", "none") / "train_lmdb" / FINGERPRINTS_FILE
    )
    with monkeypatch.context() as patch:
        patch.setattr(lmdb_writer, "encode_fingerprints", lambda *_: signal.default_int_handler(signal.SIGINT, None))
        with pytest.raises(SystemExit):
            run_prepare_data(source, tmp_path / "resumed", "--detector", "none")
    resumed = run_prepare_data(source, tmp_path / "resumed", "--detector", "none") / "train_lmdb" / FINGERPRINTS_FILE
    assert "Resuming train_lmdb" in capsys.readouterr().out
    assert resumed.read_bytes() == expected.read_bytes()


def test_prepare_data_records_names_from_table(tmp_path):
    source = write_image_directory(tmp_path / "images", [3] * 3)
    (tmp_path / "names.tsv").write_text("p00\tAda King\np01\tGrace Hopper\n")
    (tmp_path / "excluded.txt").write_text("Grace Hopper\n")
    options = ["--names", str(tmp_path / "names.tsv"), "--exclude", str(tmp_path / "excluded.txt")]
    path = (
        run_prepare_data(source, tmp_path / "data", "--detector", "none", *options) / "train_lmdb" / FINGERPRINTS_FILE
    )
    assert TrainingIdentities([path.read_bytes()], path).find_names(["Ada_King", "Grace_Hopper"]) == {"Ada_King"}
