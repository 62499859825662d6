"""`fetch_data --check`, and the registry entries."""

import hashlib
import lzma
import pickle

import pytest

from faceverify.cli import main
from support.downloads import PUBLISHED_DATASETS


def test_check_validates_ms_celeb_and_insightface_files(fetch_data, tmp_path, capsys):
    for name in ("msceleb", "insightface"):
        with pytest.raises(SystemExit, match="cannot be downloaded automatically"):
            fetch_data(name)
        (tmp_path / "data" / name).mkdir(parents=True)
        with pytest.raises(SystemExit, match="has no"):
            fetch_data(name, "--check")
    (tmp_path / "data/msceleb/faces.tsv").write_text("a\tb\tc\td\te\tf\tg\na\tb\n")
    with pytest.raises(SystemExit, match=r"faces\.tsv:2: expected 6 or 7 tab-separated columns"):
        fetch_data("msceleb", "--check")
    (tmp_path / "data/insightface/train.idx").write_text("0\t0\n1\t40\n")
    (tmp_path / "data/insightface/train.rec").write_bytes(bytes(40))
    with pytest.raises(SystemExit, match=r"train\.idx:2: .* truncated"):
        fetch_data("insightface", "--check")
    (tmp_path / "data/insightface/train.rec").write_bytes(bytes(80))
    fetch_data("insightface", "--check")
    assert "contains 2 records in train.rec" in capsys.readouterr().out
    (tmp_path / "data/insightface/lfw.bin").write_bytes(pickle.dumps(([b"image"] * 40, [True] * 20)))
    with pytest.raises(SystemExit, match=r"has 20 pairs in lfw\.bin, not 6,000"):
        fetch_data("insightface", "--check")


@pytest.mark.parametrize("name_list", ["Top1M_MidList.Name.tsv", "names.TSV"])
def test_check_skips_ms_celeb_name_lists_titles_and_blank_lines(fetch_data, tmp_path, capsys, name_list):
    directory = tmp_path / "data/msceleb"
    directory.mkdir(parents=True)
    (directory / name_list).write_text('m.01\t"Subject A"@en\nm.02\t"Subject B"@en\n')
    with pytest.raises(SystemExit, match=r"no \.tsv file of images"):
        fetch_data("msceleb", "--check")
    (directory / "Faces.TSV").write_bytes(b"Part 1\r\nm.01\tb\tc\td\te\tf\tg\r\n\r\n")
    fetch_data("msceleb", "--check")
    assert "contains 2 leading rows checked in Faces.TSV." in capsys.readouterr().out


def test_check_counts_real_datasets(faces, capsys):
    main(["fetch_data", "orl", "--check", "--folder", str(faces / "orl")])
    assert "contains 400 images, 40 identities." in capsys.readouterr().out
    image_count = len(list((faces / "cfp-mini").rglob("*.jpg")))
    with pytest.raises(
        SystemExit, match=f"{image_count:,} images, not 7,000; 100 identities, not 500; 1,400 FF pairs, not"
    ):
        main(["fetch_data", "cfp", "--check", "--folder", str(faces / "cfp-mini")])


def test_registry_omits_offline_lfw_host():
    assert "vis-www.cs.umass.edu" not in repr(PUBLISHED_DATASETS)
    assert all(file.urls for name in ("lfw", "lfw-funneled") for file in PUBLISHED_DATASETS[name].files)


def test_registry_checksums_match_official_lists(faces):
    for name in ("lfw", "celeba"):
        for file in PUBLISHED_DATASETS[name].files[1:]:
            (path,) = (faces / "lists" / name).glob(f"{file.name}*")
            content = lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
            algorithm, digest = file.checksum.split(":")
            assert hashlib.new(algorithm, content).hexdigest() == digest
