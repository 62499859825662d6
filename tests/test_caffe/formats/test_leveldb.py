"""LevelDB databases, which BVLC Caffe writes and reads too."""

import gc
import hashlib
import tempfile
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

import caffe
from caffe.commands import compute_image_mean, convert_imageset
from caffe.core.graph import Graph
from caffe.formats.arrays import read_blob
from caffe.formats.database import create_database, open_database
from caffe.formats.upgrade import read_net
from support.bvlc import run_bvlc
from support.bvlc_comparison import assert_same_as_bvlc
from support.training import format_data_layer, write_records

plyvel = pytest.importorskip("plyvel_next")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_batches(source):
    with open("net.prototxt", "w") as file:  # noqa: PTH123
        file.write('layer { type: "Data" top: "x" top: "y" data_param { source: "%s" batch_size: 3 } }' % source)  # noqa: UP031
    net = caffe.Net("net.prototxt", caffe.TEST)
    return {name + str(index): top.copy() for index in range(3) for name, top in sorted(net.forward().items())}


def test_leveldb_passes_both_ways_between_bvlc_and_this_caffe(bvlc_prefix):
    for index, image in enumerate(np.random.default_rng(0).integers(0, 256, (4, 5, 6, 3), np.uint8)):
        cv2.imwrite(f"{index}.png", image)
    Path("list").write_text("".join(f"{index}.png {index}\n" for index in range(4)))
    run_bvlc(bvlc_prefix, "convert_imageset", "-backend=leveldb", "./", "list", "expected")
    convert_imageset.main(["-backend=leveldb", "./", "list", "actual"])
    assert list(open_database("actual").iterate_records()) == list(open_database("expected").iterate_records())
    assert assert_same_as_bvlc(bvlc_prefix, read_batches, "actual")["y1"].tolist() == [3, 0, 1]
    run_bvlc(bvlc_prefix, "compute_image_mean", "-backend=leveldb", "expected", "expected.mean")
    compute_image_mean.main(["-backend=leveldb", "expected", "actual.mean"])
    np.testing.assert_array_equal(read_blob("actual.mean"), read_blob("expected.mean"))


def write_tables(path="level"):
    """Write a LevelDB that has several tables and a log, and return its records."""
    records = [(b"%04d" % index, np.random.default_rng(index).bytes(3000)) for index in range(100)]
    with plyvel.DB(path, create_if_missing=True, write_buffer_size=1 << 16) as database:
        for key, value in records:
            database.put(key, value)
    return records


def hash_files(directory):
    return {path.name: hashlib.sha256(path.read_bytes()).digest() for path in Path(directory).iterdir()}


def test_readers_share_leveldb_and_leave_no_changes(tmp_path, monkeypatch):
    records = write_tables()
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    original_hashes = hash_files("level")
    first, second = open_database("level"), open_database("level")
    assert any(path.is_symlink() for path in Path("temporary").glob("*/*"))
    assert list(first.iterate_records()) == records
    assert list(second.iterate_records(97)) == records[97:]
    assert list(second.iterate_records_at([50, 2])) == [records[50], records[2]]
    del first, second
    gc.collect()
    assert hash_files("level") == original_hashes
    assert not list(Path("temporary").iterdir())


@pytest.mark.parametrize("uses_random_sampling", [False, True])
@pytest.mark.parametrize("pass_count", [0, 5])
def test_leveldb_batches_equal_lmdb_batches_after_resume_on_any_rank(pass_count, uses_random_sampling):
    write_records("db")
    with create_database("level", "leveldb") as add_records:
        add_records(list(open_database("db").iterate_records()))
    labels = []
    for text in (format_data_layer(), format_data_layer().replace('"db" backend: LMDB', '"level"')):
        Path("net.prototxt").write_text(text)
        caffe.set_random_seed(0)
        (node,) = Graph(read_net("net.prototxt"), shard=(2, 3)).nodes
        node.layer.uses_random_sampling = uses_random_sampling
        node.pass_count = pass_count
        labels.append(torch.cat([node.run([], torch.device("cpu"), torch.float32)[0][1] for _ in range(4)]).tolist())
    assert labels[0] == labels[1]
    assert uses_random_sampling or labels[0] == [(12 * pass_count + 2 + 3 * index) % 23 % 5 for index in range(16)]


@pytest.mark.parametrize("damage", ["remove", "truncate", "overwrite"])
def test_damaged_table_raises_error_that_names_database(damage):
    write_tables()
    table = min(Path("level").glob("*.ldb"))
    content = table.read_bytes()
    table.unlink()
    if damage != "remove":
        table.write_bytes(content[:5000] if damage == "truncate" else content[:5000] + bytes(9) + content[5009:])
    with pytest.raises(caffe.CaffeError, match=r"level is (corrupt|not a readable LevelDB)"):
        list(open_database("level").iterate_records())


def test_empty_leveldb_is_rejected():
    plyvel.DB("level", create_if_missing=True).close()
    with pytest.raises(caffe.CaffeError, match="has no records"):
        open_database("level")
