"""List files are parsed as BVLC Caffe parses them."""

import os
import random

import cv2
import numpy as np
import pytest

import caffe
from caffe.commands import convert_imageset
from caffe.formats.database import open_database
from caffe.formats.lists import read_file_list, read_image_list
from support.bvlc import run_bvlc
from support.bvlc_comparison import assert_same_as_bvlc

NAMES = ["a.png", "b c.png", " d.png", "e.png ", "12.png", "f\tg.png", "#h.png", os.fsdecode(b"caf\xe9.png")]
# Each line, and the label that C's atoi returns.
LINES = {
    "a.png 2.0": 2,
    "a.png 2.7": 2,
    "a.png 3.000000000000000000e+00": 3,
    "a.png -1": -1,
    "a.png +007": 7,
    "a.png 4,5": 4,
    "a.png 5\t6": 5,
    "a.png \t6": 6,
    "a.png 8\r": 8,
    "a.png cat": 0,
    "a.png ": 0,
    "a.png": 0,
    "a.png 1073741824": 2**30,
    "a.png 4294967299": 3,
    "a.png " + "9" * 30: -1,
    "12.png": 12,
    "b c.png 1": 1,
    " d.png 2": 2,
    "e.png  3": 3,
    "f\tg.png 4": 4,
    "#h.png 5": 5,
    f"{NAMES[-1]} 6": 6,
}


@pytest.fixture
def list_path(tmp_path):
    for index, name in enumerate(NAMES):
        (tmp_path / name).write_bytes(cv2.imencode(".png", np.full((2, 2, 3), index, np.uint8))[1].tobytes())
    (tmp_path / "list.txt").write_bytes(os.fsencode("\n".join(LINES)))
    return tmp_path / "list.txt"


def run_forward(prototxt_path):
    net = caffe.Net(prototxt_path, caffe.TEST)
    outputs = net.forward()
    return {name: outputs[name].copy() for name in ("data", "label")}


def test_image_list_labels_match_atoi(list_path, tmp_path):
    assert [label for _, label in read_image_list(list_path, f"{tmp_path}/")] == list(LINES.values())


def test_image_data_output_matches_bvlc(bvlc_prefix, list_path, tmp_path):
    settings = f'source: "{list_path}" root_folder: "{tmp_path}/" batch_size: {len(LINES)}'
    layer = f'layer {{ name: "data" type: "ImageData" top: "data" top: "label" image_data_param {{ {settings} }} }}'
    (tmp_path / "net.prototxt").write_text(layer)
    assert_same_as_bvlc(bvlc_prefix, run_forward, str(tmp_path / "net.prototxt"), tolerance=0)


def test_convert_imageset_output_matches_bvlc(bvlc_prefix, list_path, tmp_path):
    list_path.write_bytes(list_path.read_bytes() + b"\n\nimage label\n# a comment\na.png 9\n")
    run_bvlc(bvlc_prefix, "convert_imageset", f"{tmp_path}/", list_path, tmp_path / "expected")
    convert_imageset.main([f"{tmp_path}/", str(list_path), str(tmp_path / "actual")])
    expected, actual = (list(open_database(tmp_path / name).iterate_records()) for name in ("expected", "actual"))
    assert len(expected) == len(LINES) + 1
    assert actual[:-1] == expected[:-1]
    assert actual[-1][1] == expected[-1][1]  # BVLC's key also counts the skipped lines


def test_hdf5_source_list_parsing_matches_bvlc(bvlc_prefix, tmp_path):
    h5py = pytest.importorskip("h5py")
    for index in range(3):
        with h5py.File(tmp_path / f"{index}.h5", "w") as file:
            file["data"] = file["label"] = np.full((1, 1), index, np.float32)
    (tmp_path / "list.txt").write_text(f" {tmp_path}/2.h5 \t{tmp_path}/0.h5\r\n\n{tmp_path}/1.h5")
    settings = f'source: "{tmp_path}/list.txt" batch_size: 3'
    layer = f'layer {{ name: "data" type: "HDF5Data" top: "data" top: "label" hdf5_data_param {{ {settings} }} }}'
    (tmp_path / "net.prototxt").write_text(layer)
    outputs = assert_same_as_bvlc(bvlc_prefix, run_forward, str(tmp_path / "net.prototxt"))
    assert outputs["label"].ravel().tolist() == [2, 0, 1]


def test_read_file_list_accepts_name_with_spaces(tmp_path):
    (tmp_path / "list.txt").write_text(f"{tmp_path}/my data.h5\n")
    assert read_file_list(tmp_path / "list.txt") == [f"{tmp_path}/my data.h5"]


def test_read_image_list_parses_random_input_or_reports_path(list_path, tmp_path):
    rng = random.Random(0)
    tokens = [b"a.png", b"a.png ", b" ", b"\t", b"\n", b"\r", b"1", b"-", b"."]
    tokens += [b"\xff", b"\0", b"9" * 5000, b"\xc2\xa0"]
    messages = []
    for _ in range(500):
        list_path.write_bytes(b"".join(rng.choices(tokens, k=rng.randrange(6))))
        try:
            entries = read_image_list(list_path, f"{tmp_path}/")
        except caffe.CaffeError as error:
            messages.append(str(error))
        else:
            assert all(name and -(2**31) <= label < 2**31 for name, label in entries)
    assert 0 < len(messages) < 500
    assert all(message.startswith(str(list_path)) for message in messages)
