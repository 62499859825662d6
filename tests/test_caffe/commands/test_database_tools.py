"""The `convert_imageset` and `compute_image_mean` commands."""

import subprocess
import sys

import cv2
import numpy as np
import pytest

from caffe.commands import compute_image_mean, convert_imageset
from caffe.formats.arrays import array_to_datum, read_blob
from caffe.formats.database import open_database, write_database
from caffe.formats.images import decode_image
from caffe.proto import caffe_pb2 as pb
from support.bvlc import run_bvlc

RESIZE = ["-resize_height", "13", "--resize_width=22"]
NAMES = ["0.png", "with space.PNG", "missing.png", "2.bmp", "broken.png", "é.png"]


@pytest.fixture(autouse=True)
def image_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    # The BMP is grey because BVLC's OpenCV 4.2 swaps red and blue when it converts a BMP to grey.
    for name, channels in [("0.png", 3), ("with space.PNG", 1), ("2.bmp", 1), ("é.png", 4)]:
        cv2.imwrite(name, rng.integers(0, 256, (20, 17, channels), np.uint8))
    (tmp_path / "broken.png").write_text("not an image")
    (tmp_path / "list").write_text("".join(f"{name} {index - 1}\n" for index, name in enumerate(NAMES)), "utf-8")


def read_records(path):
    return list(open_database(path).iterate_records())


@pytest.mark.parametrize(
    "flags", [[], ["-check_size", *RESIZE], ["-gray", *RESIZE], ["-encoded"], ["-encode_type=bmp"]]
)
def test_convert_imageset_records_match_bvlc(bvlc_prefix, flags):
    run_bvlc(bvlc_prefix, "convert_imageset", *flags, "./", "list", "expected")
    convert_imageset.main([*flags, "./", "list", "actual"])
    assert len(read_records("actual")) == 4
    assert read_records("actual") == read_records("expected")


@pytest.mark.parametrize("flags", [[], ["-gray"], ["-encoded", *RESIZE], ["-gray", "-encode_type", "png"]])
def test_compute_image_mean_matches_bvlc(bvlc_prefix, tmp_path, capsys, flags):
    run_bvlc(bvlc_prefix, "convert_imageset", *flags, "./", "list", "expected")
    log = run_bvlc(bvlc_prefix, "compute_image_mean", "expected", "expected_mean")
    convert_imageset.main([*flags, "./", "list", "actual"])
    compute_image_mean.main(["actual", "actual_mean"])
    assert (tmp_path / "actual_mean").read_bytes() == (tmp_path / "expected_mean").read_bytes()
    actual, expected = (
        [float(line.split()[-1]) for line in text.splitlines() if "mean_value channel" in line]
        for text in (capsys.readouterr().err, log)
    )
    assert actual and actual == pytest.approx(expected, rel=2e-5)


def test_compute_image_mean_matches_bvlc_for_float_data(bvlc_prefix, tmp_path):
    values = np.random.default_rng(1).normal(size=(50, 2, 3, 4))
    write_database("db", [(b"%03d" % i, array_to_datum(x).SerializeToString()) for i, x in enumerate(values)])
    run_bvlc(bvlc_prefix, "compute_image_mean", "db", "expected")
    compute_image_mean.main(["db", "actual"])
    assert (tmp_path / "actual").read_bytes() == (tmp_path / "expected").read_bytes()


def test_compute_image_mean_avoids_float32_rounding():
    white = array_to_datum(np.full((1, 1, 1), 255, np.uint8)).SerializeToString()
    write_database("db", ((b"%06d" % index, white) for index in range(70_000)))
    compute_image_mean.main(["db", "mean"])
    assert read_blob("mean").item() == 255


def test_convert_imageset_shuffle_preserves_labels(tmp_path):
    (tmp_path / "list").write_text("".join(f"{('0.png', '2.bmp')[label % 2]} {label}\n" for label in range(40)))
    convert_imageset.main(["--shuffle", "-encoded=true", "./", "list", "db"])
    datums = [pb.Datum.FromString(value) for _, value in read_records("db")]
    labels = [datum.label for datum in datums]
    assert labels != sorted(labels) == list(range(40))
    for datum in datums:
        assert (decode_image(datum.data, True) == cv2.imread(("0.png", "2.bmp")[datum.label % 2])).all()


def test_convert_imageset_accepts_bom_crlf_and_tabs(tmp_path):
    text = (tmp_path / "list").read_text("utf-8").replace("g ", "g\t").replace("\n", " \r\n\r\n")
    (tmp_path / "windows").write_bytes(text.encode("utf-8-sig"))
    for name in ("list", "windows"):
        convert_imageset.main(["./", name, f"{name}_db"])
    assert read_records("windows_db") == read_records("list_db")


def test_convert_imageset_preserves_existing_database():
    convert_imageset.main(["./", "list", "db"])
    before = read_records("db")
    with pytest.raises(SystemExit, match="db exists"):
        convert_imageset.main(["-gray", "./", "list", "db"])
    assert read_records("db") == before


@pytest.mark.parametrize(
    ("arguments", "lines", "cause"),
    [
        (["."], "0.png 1", "end it with /"),
        (["./"], "\n", "lists no images"),
        (["./", "-check_size"], "0.png 1\nsmall.png 2", "small.png has shape (2, 2, 3)"),
        (["./", "-encode_type=doc"], "0.png 1", "cannot encode"),
        (["./", "-resize_width=9"], "0.png 1", "set both"),
        (["./", "-resize_width=99999", "-resize_height=99999"], "0.png 1", "at most"),
        (["./", "-backend=sqlite"], "0.png 1", "invalid choice"),
    ],
)
def test_convert_imageset_reports_error_and_writes_no_output(tmp_path, capsys, arguments, lines, cause):
    cv2.imwrite("small.png", np.zeros((2, 2), np.uint8))
    (tmp_path / "list").write_text(lines)
    before = set(tmp_path.iterdir())
    with pytest.raises(SystemExit) as raised:
        convert_imageset.main([*arguments, "list", "db"])
    assert raised.value.code and cause in f"{raised.value.code} {capsys.readouterr().err}"
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize(
    ("second_record", "cause"),
    [(b"\xff", "record b: not a Datum"), (array_to_datum(np.zeros((1, 3, 2))).SerializeToString(), "-resize_height")],
)
def test_compute_image_mean_rejects_invalid_records(second_record, cause):
    write_database("db", [(b"a", array_to_datum(np.zeros((1, 2, 3))).SerializeToString()), (b"b", second_record)])
    with pytest.raises(SystemExit, match=cause):
        compute_image_mean.main(["db"])


@pytest.mark.parametrize("command", ["convert_imageset", "compute_image_mean", "draw_net"])
def test_help_imports_no_numerical_library(command):
    arguments = [sys.executable, "-X", "importtime", "-m", f"caffe.commands.{command}", "--help"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert f"usage: {command}" in result.stdout
    assert not {"torch", "numpy", "cv2"} & set(result.stderr.split())
