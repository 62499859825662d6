"""The search for test identities by face, with the packaged model on real faces."""

import json
import shutil
from pathlib import Path

import cv2
import pytest

from faceverify import Verifier
from faceverify.cli import main
from faceverify.gallery.identity_search import IMAGES_PER_IDENTITY, group_test_images
from support.image_datasets import run_prepare_data
from support.packed_datasets import read_exclusion_reasons


@pytest.fixture(scope="module")
def data(faces, tmp_path_factory):
    """`train` has five LFW identities and ORL's s2; `test` has other, mirrored images of s2, and ORL's s10."""
    root = tmp_path_factory.mktemp("data")
    directories = [path for path in sorted(faces.glob("lfw-mini/lfw/*")) if len(list(path.iterdir())) > 1]
    for index, directory in enumerate(directories[:5]):
        shutil.copytree(directory, root / f"train/{index}")
    shutil.copytree(faces / "orl/s2", root / "train/5", ignore=shutil.ignore_patterns("[6-9].pgm", "10.pgm"))
    for subject in ("s2", "s10"):
        (root / "test" / subject).mkdir(parents=True)
        for number in range(6, 11):
            image = cv2.imread(faces / f"orl/{subject}/{number}.pgm")
            cv2.imwrite(root / f"test/{subject}/{number}.png", image[:, ::-1])
    return root


def test_prepare_data_excludes_identity_by_face_and_caches_embeddings(data, tmp_path, monkeypatch, capsys):
    image_counts = []
    embed_images = Verifier.embed_images

    def count_images(verifier, images):
        image_counts.append(len(images))
        return embed_images(verifier, images)

    monkeypatch.setattr(Verifier, "embed_images", count_images)
    options = ["--detector", "none", "--exclude", data / "test"]
    assert read_exclusion_reasons(run_prepare_data(data / "train", tmp_path, *options, "--no-face-search")) == {}
    assert not image_counts
    assert read_exclusion_reasons(run_prepare_data(data / "train", tmp_path, *options)) == {"5": "face"}
    assert f"is {data / 'test/s2'}" in capsys.readouterr().out
    assert 0 < sum(image_counts) <= 8 * IMAGES_PER_IDENTITY
    image_counts.clear()
    assert read_exclusion_reasons(run_prepare_data(data / "train", tmp_path, *options, "--seed", "1")) == {"5": "face"}
    assert not image_counts


def test_mine_pairs_excludes_identity_by_face(data, tmp_path):
    options = ["--true-pairs", "--detector", "none", "--input-size", "16", "--exclude", str(data / "test")]
    main(["mine_pairs", str(data / "train"), "--out", str(tmp_path), *options])
    record = json.loads((tmp_path / "preparation.json").read_text())
    assert (record["matched_by_face"], record["people"]) == (["5"], 5)


@pytest.mark.parametrize(
    ("names", "expected_sizes"),
    [
        (["Ada/1", "Ada/2", "Bob/1"], [2, 1]),
        (["CACD_VS/1", "CACD_VS/2"], [1, 1]),
        (["1", "2", "Ada/1", "Ada/2"], [1, 1, 2]),
        (["Ada/1", *(f"party/{index}" for index in range(51))], [1] * 52),
    ],
)
def test_group_test_images_splits_directories_of_several_people(names, expected_sizes):
    assert list(map(len, group_test_images([Path("/test", name) for name in names]))) == expected_sizes
