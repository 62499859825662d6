"""The WindowData layer and its window file."""

from pathlib import Path

import cv2
import numpy as np
import pytest

import caffe
from support.bvlc import call_in_bvlc
from support.net_runs import format_layer, get_net_error, write_net

WINDOWS = [
    "1 0.9 0 0 30 22", "2 0.5 3 4 9 20", "3 0.7 25 15 30 22", "4 1 10 2 10 2", "9 0.4 1 1 5 5", "7 0.1 8 1 29 6",
    "0 0 0 12 13 21",
]  # fmt: skip
WINDOW_FILE = "".join(f"# {index}\n{index}.png\n3\n23\n31\n7\n{'\n'.join(WINDOWS)}\n" for index in range(2))
SETTINGS = [
    ("", ""),
    ("mirror: true mean_value: [10, 20, 30] scale: 3", "context_pad: 2 scale: 0.5 cache_images: true"),
    ('mirror: true mean_file: "mean.binaryproto"', 'crop_mode: "square"'),
    ("mean_value: 100", 'crop_mode: "square" context_pad: 3 fg_fraction: 0.7'),
]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    Path("images").mkdir()
    for index in range(2):
        cv2.imwrite(f"images/{index}.png", rng.integers(0, 256, (23, 31, 3), np.uint8))
    Path("mean.binaryproto").write_bytes(caffe.io.array_to_blobproto(rng.random((1, 3, 15, 15))).SerializeToString())
    Path("windows.txt").write_text(WINDOW_FILE)


def format_window_layer(transform="", settings=""):
    settings += ' source: "windows.txt" root_folder: "images/" batch_size: 90 bg_threshold: 0.3'
    text = f"transform_param {{ crop_size: 11 {transform} }} window_data_param {{ {settings} }}"
    return format_layer("WindowData", "", "data label", text)


def collect_distinct_samples(paths):
    """Return the background mask of a batch and the sorted distinct (label, pixels) rows, for each net of `paths`."""
    results = []
    for path in paths:
        caffe.set_random_seed(0)
        net = caffe.Net(path, caffe.TRAIN)
        rows = set()
        for _ in range(8):
            tops = net.forward()
            rows.update(map(tuple, np.column_stack([tops["label"], tops["data"].reshape(90, -1)]).tolist()))
        results.append(((tops["label"] == 0).tolist(), np.array(sorted(rows))))
    return results


def test_window_data_draws_same_samples_as_bvlc(bvlc_prefix, tmp_path):
    paths = [write_net(tmp_path, format_window_layer(*settings), index) for index, settings in enumerate(SETTINGS)]
    expected_results = call_in_bvlc(bvlc_prefix, collect_distinct_samples, paths)
    for (mask, rows), (expected_mask, expected) in zip(collect_distinct_samples(paths), expected_results, strict=True):
        assert mask == expected_mask
        assert len(rows) >= 12
        np.testing.assert_allclose(rows, expected, atol=1e-4)


def test_window_file_accepts_crlf_bom_and_spaces_in_paths(tmp_path):
    paths = [write_net(tmp_path, format_window_layer())]
    ((_, expected),) = collect_distinct_samples(paths)
    Path("images/0.png").rename("images/a b.png")
    text = WINDOW_FILE.replace("0.png", "a b.png").replace("3\n23\n", "3 23\t").replace("\n", " \r\n\r\n")
    Path("windows.txt").write_text(text, encoding="utf-8-sig", newline="")
    np.testing.assert_array_equal(collect_distinct_samples(paths)[0][1], expected)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (WINDOW_FILE, "", "lists no images"),
        ("# 0\n", "", "line 1: expected `# 0`"),
        ("31\n7\n", "31\n8\n", "line 1: 42 numbers follow the window count; expected 8 windows"),
        ("0.9", "0,9", "expected only numbers"),
        ("0.9", "nan", "has the value nan"),
        ("1 0.9", "0 0.9", "foreground window of class 0"),
        ("3 4 9 20", "40 4 50 20", "is (40, 4, 50, 20); expected pixels inside (31, 23)"),
        (WINDOW_FILE, "# 0\n0.png\n3 23 31 1\n1 1 0 0 5 5", "no window whose overlap is below bg_threshold 0.3"),
    ],
)
def test_window_data_rejects_invalid_window_file(tmp_path, old, new, message):
    Path("windows.txt").write_text(WINDOW_FILE.replace(old, new))
    caffe.set_random_seed(0)
    assert message in get_net_error(tmp_path, format_window_layer())
