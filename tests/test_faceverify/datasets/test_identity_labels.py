"""`--exclude` with a list of the source's identity labels."""

import lzma

import pytest

from faceverify.datasets.identities.labels import read_identity_labels
from faceverify.datasets.training_sets.celeba import TEST_IDENTITIES_PATH
from faceverify.errors import InputError
from support.image_datasets import run_prepare_data, write_named_identities, write_random_image, write_text
from support.packed_datasets import read_class_names, read_exclusion_reasons


@pytest.mark.parametrize(
    "text",
    [
        "7\n12\n19\n",
        "\ufeff7\r\n12\r\n\r\n19",
        "7.0\n012\n19\n",
        "7, 12, 19\n",
        "# overlap\nExperiment 1\n7\n12\n19\n",
        "identity\tbest_cosine\n7\t0.67\n12\t0.63\n19\t1\n",
        "7\t0.67\n12\t0.63\n19\t0.62\n",
        "name;Person ID\nAda King;7\nAlan Kay;12\nBo;19\n",
        "7,looks like Ada\n12,\n19,in CFP\n",
        "7\nAda King\n12\n19\n",
        "7 # Ada\n12\n19\n",
        "No.,CelebA identity\n1,7\n2,12\n3,19\n",
        "cfp_name,celeba_label\nAda,7\nAlan,12\nBo,19\n",
    ],
)
def test_label_reader_accepts_format_variants(tmp_path, text):
    assert read_identity_labels(write_text(tmp_path / "list.txt", text)) == ["7", "12", "19"]


@pytest.mark.parametrize(
    "text", ["Ada King\nAlan Kay\n", "1. Ada King\n2. Alan Kay\n", "10\n2\nAda_King\t1\nAlan_Kay\t3\n", "Ada King,3\n"]
)
def test_label_reader_ignores_name_lists(tmp_path, text):
    assert read_identity_labels(write_text(tmp_path / "list.txt", text)) == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("2024 overlap\n7\n12\n", ":1: the row may be a title"),
        ("cfp_id\tceleba_id\n3\t7\n9\t12\n", ":1: .* column 'cfp_id' or 'celeba_id'"),
        ("rank,celebrity\n1,7\n2,12\n", ":1: the first column has row numbers"),
        ("identity\n7\n2,880\n", ":3: more numbers than the header has columns"),
        ("7-12\n19\n", ":1: expected an identity label .*'7-12'"),
        ("7 12\n19 24\n", ":1: the row has several integers"),
        ("identity\n7\n1.5\n", ":3: column 1 is '1.5'; expected an identity label"),
    ],
)
def test_label_reader_rejects_ambiguous_lists(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_identity_labels(write_text(tmp_path / "list.txt", text))


def test_prepare_data_excludes_listed_labels(tmp_path, capsys):
    source = write_named_identities(tmp_path / "source", ["0007", "0012", "0070", "m.0abc", "m.0abd"])
    labels = write_text(tmp_path / "labels.tsv", "identity\tcosine\n7\t0.67\nm.0abc\t0.5\n999\t0.5\n")
    output_directory = run_prepare_data(source, tmp_path / "out", "--exclude", labels)
    assert read_class_names(output_directory) == ["0012", "0070", "m.0abd"]
    assert read_exclusion_reasons(output_directory) == {"0007": "label", "m.0abc": "label"}
    assert "By identity label: 2" in capsys.readouterr().out


def test_prepare_data_rejects_labels_for_named_identities(tmp_path):
    source = write_named_identities(tmp_path / "source", ["Ada", "Alan"])
    with pytest.raises(SystemExit, match=r"lists identity labels, but the identities .* have names"):
        run_prepare_data(source, tmp_path / "out", "--exclude", str(write_text(tmp_path / "labels.txt", "7\n")))


def test_packaged_identity_list_equals_measured_overlap(faces):
    expected = [line.split("\t")[0] for line in (faces / "lists/celeba/overlap.tsv").read_text().splitlines()[1:]]
    assert read_identity_labels(TEST_IDENTITIES_PATH) == expected
    assert read_identity_labels(faces / "lists/celeba/overlap.tsv") == expected


def test_benchmark_exclusion_removes_known_celeba_identities(faces, tmp_path):
    identity_list = lzma.decompress((faces / "lists/celeba/identity_CelebA.txt.xz").read_bytes()).decode()
    source = tmp_path / "celeba"
    rows = [row for row in map(str.split, identity_list.splitlines()[:182_637]) if row[1] in ("6", "7", "8", "12")]
    for seed, (name, _) in enumerate(rows):
        write_random_image(source / "img_align_celeba" / name, [seed])
    write_text(source / "identity_CelebA.txt", identity_list)
    write_random_image(tmp_path / "lfw/Ada_King/Ada_King_0001.jpg", [1000])
    write_random_image(tmp_path / "other/Ada_King/1.jpg", [1000])
    assert read_class_names(run_prepare_data(source, tmp_path / "out", "--exclude", tmp_path / "lfw")) == ["6", "8"]
    assert len(read_class_names(run_prepare_data(source, tmp_path / "out", "--exclude", tmp_path / "other"))) == 4
