"""Reading and writing of valid and corrupt cascade files."""

import hashlib
import pickle
import zipfile
from dataclasses import replace

import h5py
import numpy as np
import pytest

from faceverify.detection import Cascade, NPDDetector, load_cascade, save_cascade
from faceverify.detection.npd.formats import MAX_BYTES, SHIPPED_CASCADE, serialize_cascade
from faceverify.errors import InputError

NOISE = np.random.default_rng(0).integers(256, size=(64, 64), dtype=np.uint8)
TWO_SPLITS = Cascade(
    side=24,
    roots=np.array([0]),
    thresholds=np.float32([0]),
    pixels=np.array([[0, 575], [574, 575]]),
    intervals=np.array([[0, 120], [100, 140]]),
    children=np.array([[-1, 1], [-2, -3]]),
    leaves=np.float32([-1, -0.5, 1]),
)
TWO_SPLITS_BINARY = b"".join(
    [
        np.int32([24, 1, 2, 0]).tobytes(),
        np.float32([0]).tobytes(),
        np.int32([574, 165_599, -1, -2, 1, -3]).tobytes(),
        bytes([0, 120, 100, 140]),
        np.float32([-1, -0.5, 1]).tobytes(),
    ]
)


def assert_cascades_equal(cascade, other_cascade):
    np.testing.assert_equal(serialize_cascade(cascade), serialize_cascade(other_cascade))


@pytest.mark.parametrize(
    ("name", "sizes", "points", "interval"),
    [
        ("liao/model_frontal.mat", (20, 72, 1018, 4), [(9, 4), (4, 5)], [138, 252]),
        ("liao/1226model", (24, 1226, 46401, 8), [(5, 0), (15, 7)], [0, 108]),
        ("wincle/620model", (24, 620, 30292, 8), [(3, 9), (6, 8)], [133, 254]),
    ],
)
def test_load_cascade_reads_published_models(models, tmp_path, name, sizes, points, interval):
    (tmp_path / "renamed.é").write_bytes((models / "npd" / name).read_bytes())
    cascade = load_cascade(tmp_path / "renamed.é")
    assert (cascade.side, len(cascade), len(cascade.pixels), cascade.program.depths.max()) == sizes
    assert [divmod(pixel, cascade.side) for pixel in cascade.pixels[0]] == points
    assert cascade.intervals[0].tolist() == interval
    save_cascade(cascade, tmp_path / "copy")
    assert_cascades_equal(load_cascade(tmp_path / "copy"), cascade)


def test_load_cascade_reads_binary_layout(tmp_path):
    (tmp_path / "model").write_bytes(TWO_SPLITS_BINARY)
    assert_cascades_equal(replace(load_cascade(tmp_path / "model"), min_score=0), replace(TWO_SPLITS, truncates=True))


def test_model_card_matches_packaged_cascade():
    card = SHIPPED_CASCADE.with_name("CARD.md").read_text()
    cascade = load_cascade()
    assert hashlib.sha256(SHIPPED_CASCADE.read_bytes()).hexdigest() in card
    assert f"{len(cascade)} trees" in card
    assert f"{len(cascade.pixels):,} splits" in card


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"npd_version": 2}, "version 2"),
        ({"side": 9}, "template side"),
        ({"side": 20}, "pixels contains 575; expected values from 0 to 399"),
        ({"pixels": [[0, -1], [1, 2]]}, "pixels contains -1; expected"),
        ({"pixels": [[0.5, 1], [1, 2]]}, "pixels is float64 .* expected integer"),
        ({"roots": [2]}, "roots contains 2; expected"),
        ({"children": [[-1, 1], [-2, -4]]}, "children contains -4; expected"),
        ({"children": [[-1, 1], [-2, 0]]}, "do not form trees"),
        ({"intervals": [[9, 8], [0, 1]]}, "expected low <= high"),
        ({"leaves": [0.0, np.nan, 0.0]}, "leaves contains nan"),
        ({"leaves": [0.0, 0.0]}, r"leaves is float64 of shape \(2,\); expected float of \(3,\)"),
        ({"thresholds": [np.nan]}, "thresholds contains nan"),
        ({"min_score": np.nan}, "min_score is nan"),
        ({"framing": [0, 0]}, "framing"),
        ({"roots": np.array([0], object)}, "allow_pickle=False"),
    ],
)
def test_load_cascade_rejects_invalid_arrays(tmp_path, overrides, message):
    np.savez(tmp_path / "bad.npz", **serialize_cascade(TWO_SPLITS) | overrides)
    with pytest.raises(InputError, match=f"bad.npz is not a usable NPD cascade: .*{message}"):
        load_cascade(tmp_path / "bad.npz")


def test_cascade_rejects_tree_above_max_depth():
    children = np.column_stack([-np.arange(1, 41), [*range(1, 40), -41]])
    zeros = np.zeros((40, 2), int)
    with pytest.raises(InputError, match="deeper than 32"):
        replace(TWO_SPLITS, pixels=zeros, intervals=zeros, children=children, leaves=np.zeros(41))


def test_load_cascade_rejects_unknown_formats(tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "haar.xml").write_text('<?xml version="1.0"?>\n<opencv_storage></opencv_storage>')
    (tmp_path / "pickle").write_bytes(pickle.dumps(TWO_SPLITS))
    (tmp_path / "old.mat").write_bytes(b"MATLAB 5.0 MAT-file")
    (tmp_path / "treeless").write_bytes(np.int32([24, 0, 0]).tobytes())
    np.savez(tmp_path / "features.npz", fc7=np.zeros(3))
    h5py.File(tmp_path / "other.mat", "w", userblock_size=512).close()
    with (tmp_path / "other.mat").open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
    with zipfile.ZipFile(tmp_path / "large.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("leaves.npy", bytes(MAX_BYTES + 1))
    for name, message in [
        *((name, "unknown format") for name in ("empty", "haar.xml", "pickle")),
        ("old.mat", "-v7.3"),
        ("treeless", "tree count is 0"),
        ("features.npz", "no npd_version"),
        ("other.mat", "no npdModel.objSize"),
        ("large.npz", "limit of 64 MB"),
    ]:
        with pytest.raises(InputError, match=f"{name} .*{message}"):
            load_cascade(tmp_path / name)


def count_rejected_corruptions(content, file, trial_count):
    """Return how many of `trial_count` random corruptions of `content`, written to `file`, are rejected.

    Assert that every accepted one yields valid boxes.
    """
    rng = np.random.default_rng(0)
    rejected_count = 0
    for trial in range(trial_count):
        corrupted = np.frombuffer(content, np.uint8).copy()
        corrupted[rng.integers(len(content), size=2)] = rng.integers(256, size=2)
        file.write_bytes(corrupted[: rng.integers(len(content))] if trial % 10 == 0 else corrupted)
        try:
            detector = NPDDetector(file, min_score=0)
        except InputError:
            rejected_count += 1
        else:
            assert all(0 <= x < x + w <= 64 and 0 <= y < y + h <= 64 for x, y, w, h, _ in detector.detect(NOISE))
    return rejected_count


def test_corrupt_cascade_is_rejected_or_scans_safely(tmp_path):
    save_cascade(TWO_SPLITS, tmp_path / "model")
    assert count_rejected_corruptions((tmp_path / "model").read_bytes(), tmp_path / "corrupt", 200) > 100
    assert 200 < count_rejected_corruptions(TWO_SPLITS_BINARY, tmp_path / "corrupt", 400) < 400


def test_corrupt_matlab_cascade_is_rejected_or_scans_safely(models, tmp_path):
    assert (
        count_rejected_corruptions((models / "npd/liao/model_frontal.mat").read_bytes(), tmp_path / "corrupt", 50) >= 5
    )
