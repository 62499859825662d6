"""Every list format is parsed identically in all its variants, or rejected with a specific error."""

import csv
import io
import pickle
import random

import numpy as np
import pytest

from faceverify.datasets.identities.labels import read_identity_labels
from faceverify.datasets.identities.names import read_name_list
from faceverify.datasets.labelled_list import IDENTITY_COLUMN, read_labelled_images
from faceverify.datasets.pair_sets import cfp, lfw
from faceverify.datasets.pair_sets.image_lookup import find_image_root, locate_image
from faceverify.datasets.pair_sets.insightface import read_packed_pairs
from faceverify.datasets.pair_sets.pair_list import read_image_pairs, read_pair_list
from faceverify.datasets.training_sets.celeba import read_labels_by_stem
from faceverify.datasets.training_sets.formats import open_dataset
from faceverify.errors import InputError
from support.image_datasets import write_text

IMAGES = [f"{identity}/{index}.jpg" for identity in "abcd" for index in (1, 2)]
PAIRS = [
    ["a/1.jpg", "a/2.jpg", "1", "1"],
    ["a/1.jpg", "b/2.jpg", "0", "1"],
    ["c/1.jpg", "c/2.jpg", "1", "2"],
    ["c/2.jpg", "d/1.jpg", "0", "2"],
]
LFW_ROWS = [["2", "1"], ["A", "1", "2"], ["A", "1", "B", "3"], ["C", "1", "2"], ["C", "2", "D", "1"]]


def create_images(directory, names):
    for name in names:
        write_text(directory / name, "")


def format_csv(rows, **options):
    buffer = io.StringIO()
    csv.writer(buffer, **options).writerows(rows)
    return buffer.getvalue()


def format_plain_text(rows):
    return "".join(" ".join(row) + "\n" for row in rows)


def list_pairs(pair_set):
    columns = zip(pair_set.first, pair_set.second, pair_set.same, pair_set.fold, strict=True)
    return [[pair_set.images[a], pair_set.images[b], str(int(same)), str(fold + 1)] for a, b, same, fold in columns]


def read_eval_pairs(path):
    return list_pairs(read_pair_list(path, IMAGES, np.random.default_rng(0)))


def read_verify_pairs(path):
    create_images(path.parent, IMAGES)
    pairs = read_image_pairs(path, path.parent)
    return [[image.as_posix().removeprefix(f"{path.parent.as_posix()}/") for image in pair] for pair in pairs]


def read_lfw_pairs(path):
    return list_pairs(lfw.read_lfw(path.parent))


def read_cfp_pairs(path):
    for label in ("same", "diff"):
        write_text(path.parent / f"FF/01/{label}.txt", "").write_bytes(path.read_bytes())
    index = {"F": {number: f"image {number}" for number in range(1, 9)}}
    return [list(pair[:2]) for pair in cfp.read_cfp_pairs(path.parent / "FF", index) if pair.same]


def read_image_labels(path):
    return [(image, label) for _, image, label in read_labelled_images(path, IDENTITY_COLUMN)]


# The reader, a header, the rows, and the expected result.
FORMATS = {
    "eval_pairs": (read_eval_pairs, ["image1", "image2", "label", "fold"], PAIRS, PAIRS),
    "verify": (read_verify_pairs, ["image1", "image2"], [row[:2] for row in PAIRS], [row[:2] for row in PAIRS]),
    "lfw": (
        read_lfw_pairs,
        ["name", "imagenum1", "name2", "imagenum2"],
        LFW_ROWS,
        [
            ["A/A_0001.jpg", "A/A_0002.jpg", "1", "1"],
            ["A/A_0001.jpg", "B/B_0003.jpg", "0", "1"],
            ["C/C_0001.jpg", "C/C_0002.jpg", "1", "2"],
            ["C/C_0002.jpg", "D/D_0001.jpg", "0", "2"],
        ],
    ),
    "cfp pairs": (
        read_cfp_pairs,
        ["image1", "image2"],
        [["1", "7"], ["2", "8"], ["3", "4"]],
        [["image 1", "image 7"], ["image 2", "image 8"], ["image 3", "image 4"]],
    ),
    "cfp index": (
        cfp.read_cfp_index,
        ["number", "path"],
        [["1", "../Data/Images/001/frontal/01.jpg"], ["2", "../Data/Images/001/frontal/02.jpg"]],
        {1: "001/frontal/01.jpg", 2: "001/frontal/02.jpg"},
    ),
    "celeba": (
        lambda path: read_labels_by_stem(path, IDENTITY_COLUMN),
        ["image_id", "identity"],
        [["000001.jpg", "2880"], ["000002.jpg", "7"], ["000003.jpg", "7"]],
        {"000001": 2880, "000002": 7, "000003": 7},
    ),
    "image list": (
        read_image_labels,
        ["path", "label"],
        [["a/1.jpg", "0"], ["b/1.png", "12"]],
        [("a/1.jpg", 0), ("b/1.png", 12)],
    ),
    "identity labels": (read_identity_labels, ["identity"], [["7"], ["12"], ["19"]], ["7", "12", "19"]),
}


def insert_note_column(header, rows, column):
    """Return `header` and `rows` with a `note` column at index `column`, empty in all rows but the last."""
    notes = ["note", *[""] * (len(rows) - 1), 'blurred; "check", please']
    return [[*row[:column], note, *row[column:]] for row, note in zip([header, *rows], notes, strict=True)]


VARIANTS = {
    "plain": lambda header, rows: format_plain_text(rows),
    "title with a number": lambda header, rows: "Experiment 1\n" + format_plain_text(rows),
    "long title": lambda header, rows: "Face test 1\nRun 2 of 3, 2016/01/02\n\n" + format_plain_text([header, *rows]),
    "title with a date": lambda header, rows: "Created 01/02/2016 10\n" + format_plain_text(rows),
    "title with a suffix": lambda header, rows: "All .jpg files 2016\n" + format_plain_text(rows),
    "aligned with tabs": lambda header, rows: "".join(
        ("\t" * (1 + i % 2)).join(row) + "\n" for i, row in enumerate(rows)
    ),
    "end-of-file character": lambda header, rows: format_csv(rows) + "\x1a",
    "padded title": lambda header, rows: format_csv([["Experiment 1", "", ""], [""] * 3, header, *rows]),
    "header": lambda header, rows: format_csv([header, *rows]),
    "excel": lambda header, rows: "\ufeffsep=;\r\n" + format_csv([header, *rows, ["", ""]], delimiter=";"),
    "quoted tabs": lambda header, rows: format_csv([header, *rows], delimiter="\t", quoting=csv.QUOTE_ALL),
    "trailing delimiter": lambda header, rows: format_csv([[*row, ""] for row in rows], lineterminator="\r"),
    "floats": lambda header, rows: format_csv([[c + ".0" if c.isdecimal() else c for c in row] for row in rows]),
    "last note column": lambda header, rows: format_csv(insert_note_column(header, rows, 9)),
    "first note column": lambda header, rows: format_csv(insert_note_column(header, rows, 0)),
    "pandas index": lambda header, rows: format_csv([["", *header], *([i, *row] for i, row in enumerate(rows))]),
}


@pytest.mark.parametrize(
    ("format_name", "variant"),
    [
        (format_name, variant)
        for format_name in FORMATS
        for variant in VARIANTS
        if format_name != "lfw" or variant not in ("first note column", "pandas index")  # its rows are not a table
    ],
)
def test_readers_accept_format_variants(tmp_path, format_name, variant):
    read, header, rows, expected = FORMATS[format_name]
    assert read(write_text(tmp_path / "pairs.txt", VARIANTS[variant](header, rows))) == expected


@pytest.mark.parametrize("format_name", ["eval_pairs", "cfp index", "celeba", "image list"])
def test_readers_accept_reversed_named_columns(tmp_path, format_name):
    read, header, rows, expected = FORMATS[format_name]
    if format_name == "eval_pairs":
        expected = [[second, first, *rest] for first, second, *rest in expected]
    assert read(write_text(tmp_path / "list", format_csv(row[::-1] for row in [header, *rows]))) == expected


@pytest.mark.parametrize("column", range(5))
@pytest.mark.parametrize("has_header", [False, True])
def test_sparse_note_column_does_not_shift_pair_columns(tmp_path, column, has_header):
    rows = insert_note_column(FORMATS["eval_pairs"][1], PAIRS, column)
    assert read_eval_pairs(write_text(tmp_path / "p.csv", format_csv(rows if has_header else rows[1:]))) == PAIRS


@pytest.mark.parametrize(
    "names", [["x.avif", "y.avif"], ["x.cr2", "y.cr2"], ["x/1", "y/1"], ["x.HEIC", "y"], ["x.heif2", "y.dng"]]
)
@pytest.mark.parametrize("delimiter", " ,")
def test_pair_reader_retains_first_pair_of_missing_images(tmp_path, names, delimiter):
    path = write_text(tmp_path / "p.csv", format_csv([names, PAIRS[0][:2]], delimiter=delimiter))
    assert read_verify_pairs(path) == [names, PAIRS[0][:2]]
    write_text(path, format_csv([[*names, "1", "1"], *PAIRS], delimiter=delimiter))
    with pytest.raises(InputError, match=f"p.csv:1: the features file has no {names[0]}"):
        read_eval_pairs(path)


@pytest.mark.parametrize(("first_row", "is_reported"), [("img001,img002", True), ("Image 1,image_path_2", False)])
def test_pair_reader_warns_of_header_that_resembles_pair(tmp_path, caplog, first_row, is_reported):
    path = write_text(tmp_path / "p.csv", f"{first_row}\na/1.jpg,a/2.jpg\n")
    assert read_verify_pairs(path) == [["a/1.jpg", "a/2.jpg"]]
    assert ("p.csv:1: skipped as a header" in caplog.text) == is_reported


@pytest.mark.parametrize("title", ["Pairs for a/1.jpg and others", "Results of run3.txt from pairs.csv"])
def test_pair_reader_skips_title_with_file_names(tmp_path, title):
    assert read_verify_pairs(write_text(tmp_path / "p.txt", f"{title}\na/1.jpg a/2.jpg\n")) == [["a/1.jpg", "a/2.jpg"]]


@pytest.mark.parametrize(
    "row_format", ["{}\t{} {} {}", "{}, {} {} {}", "{} {} {} {},,", '"{},{},{},{}"', "{}\xa0{} {} {}"]
)
def test_pair_reader_accepts_mixed_delimiters(tmp_path, row_format):
    text = "".join(row_format.format(*row) + "\n" for row in PAIRS)
    assert read_verify_pairs(write_text(tmp_path / "p.txt", text)) == [row[:2] for row in PAIRS]
    assert read_eval_pairs(tmp_path / "p.txt") == PAIRS


def test_list_reader_skips_title_above_images_without_suffix(tmp_path):
    path = write_text(tmp_path / "list.txt", "Experiment 1\na/1 0\nb/1 1\n")
    entries = read_labelled_images(path, IDENTITY_COLUMN, lambda name: "/" in name)
    assert [(image, label) for _, image, label in entries] == [("a/1", 0), ("b/1", 1)]


def test_pair_reader_accepts_label_word_in_header(tmp_path):
    path = write_text(tmp_path / "p.csv", "first,second,same\na/1.jpg,a/2.jpg,1\n")
    assert read_verify_pairs(path) == [["a/1.jpg", "a/2.jpg"]]


def test_pair_reader_accepts_unquoted_spaces_in_existing_names(tmp_path):
    create_images(tmp_path, ["Ada King/a 1.jpg", "Ada King/2.jpg"])
    path = write_text(tmp_path / "p.txt", "Ada King/a 1.jpg Ada King/2.jpg 1\n")
    assert read_verify_pairs(path) == [["Ada King/a 1.jpg", "Ada King/2.jpg"]]


def test_lfw_reader_infers_folds_without_count_row(tmp_path):
    _, header, rows, expected = FORMATS["lfw"]
    assert read_lfw_pairs(write_text(tmp_path / "pairs.txt", format_csv([header, *rows[1:]]))) == expected


@pytest.mark.parametrize(
    ("format_name", "text", "message"),
    [
        ("eval_pairs", "a/1.jpg,a/2.jpg,1\na/1.jpg,b/2.jpg,\n", ":2: the label must be"),
        ("eval_pairs", "a/1.jpg,a/2.jpg,1\na/1.jpg,,0\n", ":2: expected two images"),
        ("verify", "a/1.jpg a/2.jpg\na/1.jpg a/2.jpg b/1.jpg\n", ":2: expected two images"),
        ("verify", "first,second\n", "no row has the form"),
        ("lfw", format_plain_text(LFW_ROWS[:-1]), ":1: the header declares 4 pairs, but 3 follow"),
        ("lfw", format_plain_text(LFW_ROWS[1:-1]), ":1: expected the number of folds"),
        ("cfp pairs", "l,7\n2,8\n", ":1: an image number must be an integer, not 'l'"),
        ("cfp pairs", "1,7\n2,8,3\n", ":2: expected two image numbers"),
        ("celeba", "0,000001.jpg,7\n", ":1: .* several numbers"),
        ("celeba", "000001.jpg,7\n000002.jpg,2,880\n", ":2: expected an image and its label"),
        ("celeba", "000001.jpg;7\n000002.jpg;2.880\n", ":2: the label must be an integer"),
        ("celeba", "image,label,identity\n000001.jpg,7,8\n", ":1: several columns"),
        ("celeba", "000001.jpg,7\nTotal,7\n", ":2: expected an image and its label"),
        ("identity labels", "7\n10-12\n", ":2: expected an identity label"),
    ],
)
def test_readers_reject_ambiguous_lists(tmp_path, format_name, text, message):
    with pytest.raises(InputError, match=message):
        FORMATS[format_name][0](write_text(tmp_path / "pairs.txt", text))


@pytest.mark.parametrize("suffix", [".png", ".JPG", ".bmp"])
def test_image_lookup_finds_converted_benchmark_images(tmp_path, suffix):
    pair_set = lfw.read_lfw(write_text(tmp_path / "pairs.txt", format_plain_text(LFW_ROWS)).parent)
    paths = [f"aligned/{image.removesuffix('.jpg')}{suffix}" for image in pair_set.images]
    create_images(tmp_path, paths)
    root = find_image_root(tmp_path, pair_set)
    assert [locate_image(tmp_path, root + image) for image in pair_set.images] == [tmp_path / path for path in paths]
    assert pair_set.find_feature_rows(paths[::-1]).tolist() == list(reversed(range(len(paths))))


def test_verify_does_not_substitute_image_format(tmp_path):
    create_images(tmp_path, ["x.png"])
    assert read_verify_pairs(write_text(tmp_path / "p.txt", "x.jpg a/1.jpg")) == [["x.jpg", "a/1.jpg"]]


def test_cfp_reader_finds_archive_directory(faces, tmp_path):
    (tmp_path / "cfp-dataset").symlink_to(faces / "cfp-mini")
    pair_set, _ = cfp.read_cfp(tmp_path)
    assert (len(pair_set.same), find_image_root(tmp_path, pair_set)) == (1400, "cfp-dataset/Data/Images/")


@pytest.mark.parametrize("pair_count", [0, 10])
def test_pack_reader_rejects_too_few_pairs(tmp_path, pair_count):
    path = tmp_path / "small.bin"
    path.write_bytes(pickle.dumps(([b"image"] * 2 * pair_count, [True] * pair_count)))
    with pytest.raises(InputError, match=rf"small\.bin has {pair_count} pairs, too few .* at least 20"):
        read_packed_pairs(path)


def test_ms_celeb_reader_accepts_titles_and_quotes(tmp_path):
    records = [[f"m.0{index}", "0.0", "http://a/b.jpg", "http://a", "FaceId-0", "", "QUJD" * 30] for index in range(2)]
    text = "Experiment 1\n\n" + format_csv([["MID", "Rank"], *records], delimiter="\t", quoting=csv.QUOTE_ALL)
    source = open_dataset(write_text(tmp_path / "faces.tsv", text))
    assert (source.identity_labels, source.aliases) == (["m.00", "m.01"], {})
    with pytest.raises(InputError, match="looks like MS-Celeb, but needs 6 or 7 tab-separated columns"):
        open_dataset(write_text(tmp_path / "faces.csv", format_csv(records)))


@pytest.mark.parametrize(("first_label", "identity_count"), [(2880, 430), (0, 0)])
def test_celeba_test_identities_require_published_labels(tmp_path, first_label, identity_count):
    create_images(tmp_path, ["img_align_celeba/000001.jpg"])
    write_text(tmp_path / "identity_CelebA.txt", f"000001.jpg {first_label}\n")
    assert len(open_dataset(tmp_path).test_identities) == identity_count


def mutate_bytes(content, tokens, rng):
    for _ in range(rng.randint(1, 4)):
        start = rng.randrange(len(content) + 1)
        content = content[:start] + rng.choice(tokens) + content[start + rng.choice([0, 0, 1, 3, 20, 10_000]) :]
    return content


def collect_errors(read_file, path, contents):
    messages = []
    for content in contents:
        path.write_bytes(content)
        try:
            read_file(path)
        except InputError as error:
            messages.append(str(error))
    return messages


@pytest.mark.parametrize("format_name", [*FORMATS, "names"])
def test_readers_return_result_or_input_error_for_mutated_lists(tmp_path, format_name):
    names_format = (lambda path: list(read_name_list(path)), ["name"], [["King, Ada", "3"], ["a/1.jpg"]], None)
    read, header, rows, _ = FORMATS.get(format_name, names_format)
    tokens = [*"\t\n\r ,;\"'#./\\-01²٣\xa0\x1c\0", "", '""', "1e9", "nan", ".jpg", "label", "9" * 5000, "\ufeff"]
    encoded_tokens = [b"\xff", *(token.encode() for token in tokens)]
    rng = random.Random(0)
    samples = [write(header, rows).encode() for write in VARIANTS.values()]
    contents = [mutate_bytes(rng.choice(samples), encoded_tokens, rng) for _ in range(300)]
    messages = collect_errors(read, tmp_path / "pairs.txt", contents)
    assert 0 < len(messages) < len(contents)
    assert all(len(message) < 6000 for message in messages)


@pytest.mark.parametrize("protocol", range(6))
def test_pack_reader_returns_result_or_input_error_for_mutated_files(tmp_path, protocol):
    rng = random.Random(protocol)
    images = [np.full(2, index, np.uint8) for index in range(20)] + [b"image"] * 20
    samples = [pickle.dumps((images, labels), protocol) for labels in ([True] * 20, np.ones(20), list(np.ones(20)))]
    tokens = [b"", b"\xff" * 8, *(bytes([value]) for value in range(256))]
    contents = [mutate_bytes(rng.choice(samples), tokens, rng) for _ in range(300)]
    messages = collect_errors(read_packed_pairs, tmp_path / "pack.bin", contents)
    assert messages
    assert all("pack.bin" in message for message in messages)
