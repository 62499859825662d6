"""`fetch_data` with manually downloaded files and existing directories."""

import os

import pytest

from faceverify.datasets.pair_sets.cacd import build_cacd_pairs
from support.downloads import (
    ARCHIVE,
    PUBLISHED_DATASETS,
    assert_contains_only_lfw,
    create_tar,
    create_zip,
    read_files,
    register_dataset,
)


def test_fetch_verifies_input_file_and_downloads_other_files(server, fetch_data, tmp_path):
    input_path = tmp_path / "lfw (1).tgz"
    input_path.write_bytes(ARCHIVE[:-1])
    with pytest.raises(SystemExit, match=r"lfw \(1\)\.tgz: its .* checksum of lfw\.tgz"):
        fetch_data("lfw", "--from", input_path)
    input_path.write_bytes(ARCHIVE)
    fetch_data("lfw", "--from", input_path)
    assert server.requests == [("/pairs.txt", None)] and input_path.read_bytes() == ARCHIVE
    assert_contains_only_lfw(tmp_path / "data")


def test_fetch_preserves_input_in_download_directory(server, fetch_data, partial_path):
    partial_path.write_bytes(ARCHIVE)
    fetch_data("lfw", "--from", partial_path)
    assert read_files(partial_path.parent) == {"lfw.tgz": ARCHIVE}


def test_fetch_rejects_device_as_input(fetch_data):
    with pytest.raises(SystemExit, match="regular file"):
        fetch_data("orl", "--from", os.devnull)


def test_fetch_accepts_output_inside_input_directory(server, fetch_data, tmp_path):
    (tmp_path / "lfw.tgz").write_bytes(ARCHIVE)
    fetch_data("lfw", "--from", tmp_path)
    fetch_data("lfw", "--from", tmp_path)
    assert (tmp_path / "lfw.tgz").read_bytes() == ARCHIVE
    assert_contains_only_lfw(tmp_path / "data")


def test_fetch_preserves_existing_directory(server, fetch_data, tmp_path):
    (tmp_path / "data/lfw").mkdir(parents=True)
    (tmp_path / "data/lfw/notes.txt").write_bytes(b"user data")
    with pytest.raises(SystemExit, match="already exists and is not a complete copy"):
        fetch_data("lfw")
    assert read_files(tmp_path / "data") == {"lfw/notes.txt": b"user data"} and not server.requests
    (tmp_path / "data/lfw/notes.txt").unlink()
    fetch_data("lfw")
    assert_contains_only_lfw(tmp_path / "data")


def test_fetch_without_checksum_warns_and_checks_layout(fetch_data, tmp_path, capsys):
    (tmp_path / "CACD_VS.tar").write_bytes(
        create_tar({f"CACD_VS/{name}": b"" for name in build_cacd_pairs().images[:3]})
    )
    with pytest.raises(SystemExit, match=r"cacd lacks 7,997 of the 8,000 CACD images, such as CACD_VS/0001_1\.jpg"):
        fetch_data("cacd", "--from", tmp_path / "CACD_VS.tar")
    assert "No checksum is known for CACD_VS.tar" in capsys.readouterr().out
    assert not (tmp_path / "data").exists()


def test_fetch_celeba_prints_terms_and_accepts_input_files(fetch_data, tmp_path, capsys):
    with pytest.raises(SystemExit, match=r"download img_align_celeba\.zip, identity_CelebA\.txt"):
        fetch_data("celeba")
    assert {"non-commercial", PUBLISHED_DATASETS["celeba"].location} <= set(capsys.readouterr().out.split())
    contents = {
        "img_align_celeba.zip": create_zip({f"img_align_celeba/00000{n}.jpg": b"" for n in (1, 2, 3)}),
        "identity_CelebA.txt": b"000001.jpg 7\r\n000002.jpg 7\r\n000003.jpg 9\r\n",
    }
    for name, body in contents.items():
        (tmp_path / name).write_bytes(body)
    register_dataset("celeba", contents, {"images": 3, "identities": 2})
    fetch_data("celeba", "--from", *(tmp_path / name for name in contents))
    (tmp_path / "data/celeba/img_align_celeba/000003.jpg").unlink()
    with pytest.raises(SystemExit, match="has 2 images, not 3; 1 identities, not 2"):
        fetch_data("celeba", "--check")
