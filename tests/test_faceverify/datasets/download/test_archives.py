"""Archive extraction."""

import stat
import zipfile

import pytest

from faceverify.datasets.download import archives
from faceverify.errors import InputError
from support.downloads import ARCHIVE, HTML_PAGE, LFW_IMAGES, create_tar, create_zip, read_files, register_dataset


def create_zip_with_link():
    link = zipfile.ZipInfo("link")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    return create_zip({link: b"elsewhere"})


@pytest.mark.parametrize(
    ("archive", "message"),
    [
        *(
            (create_archive({name: b"x"}), "outside")
            for create_archive in (create_tar, create_zip)
            for name in ("a/../../b", "..\\b", "C:b")
        ),
        *((create_tar({"a": (kind, "b")}), "link or a device") for kind in (b"1", b"2", b"3", b"6")),
        (create_zip_with_link(), "link or a device"),
        (create_tar({"a": b"x", "a/b": b"y"}), "collides"),
        (create_zip({"a": bytes(300_000)}), "over the limit"),
        (create_tar({"a": bytes(300_000)}, "w:gz"), "over the limit"),
        (create_zip(dict.fromkeys(map(str, range(21)), b"")), "over the limit"),
        (ARCHIVE[:-2000], "not a valid"),
        (create_zip(LFW_IMAGES)[:-100], "not a valid"),
        (HTML_PAGE, "not a valid"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_extract_archive_rejects_unsafe_and_corrupt_archives(tmp_path, monkeypatch, archive, message):
    monkeypatch.setattr(archives, "MAX_BYTES", 200_000)
    monkeypatch.setattr(archives, "MAX_ENTRIES", 20)
    (tmp_path / "archive").write_bytes(archive)
    with pytest.raises(InputError, match=message):
        archives.extract_archive(tmp_path / "archive", tmp_path / "out")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["archive", "out"]


@pytest.mark.parametrize("create_archive", [create_tar, create_zip])
def test_extract_archive_rejects_absolute_path(tmp_path, create_archive):
    (tmp_path / "archive").write_bytes(create_archive({str(tmp_path / "escaped"): b"x"}))
    with pytest.raises(InputError, match="outside"):
        archives.extract_archive(tmp_path / "archive", tmp_path / "out")
    assert not (tmp_path / "escaped").exists()


@pytest.mark.parametrize("wrapper", ["", "./", "orl_faces/", "a/b/"])
def test_extraction_removes_wrapper_directories_and_macos_metadata(fetch_data, tmp_path, wrapper):
    files = {"s1/1.pgm": b"a", "s2/1.pgm": b"b"}
    metadata_files = {"__MACOSX/s1/._1.pgm": b"", ".DS_Store": b""}
    body = create_zip({wrapper + name: files[name] for name in files} | metadata_files)
    (tmp_path / "att_faces.zip").write_bytes(body)
    register_dataset("orl", {"att_faces.zip": body}, {"images": 2, "identities": 2})
    fetch_data("orl", "--from", tmp_path)
    assert read_files(tmp_path / "data/orl") == files
