"""Devices, pipes and oversized files as inputs, and inputs named as outputs."""

import os
from pathlib import Path

import numpy as np
import pytest

import caffe
from caffe.commands import compute_image_mean, draw_net
from caffe.errors import CaffeError
from caffe.formats.arrays import read_blob
from caffe.formats.images import read_image
from caffe.formats.solverstate import read_solverstate
from caffe.formats.upgrade import read_net, read_solver
from caffe.system.input_files import read_input
from faceverify import images
from faceverify.errors import InputError
from support.training import write_net, write_records

READERS = {
    "net": (read_net, CaffeError),
    "solver": (read_solver, CaffeError),
    "weights": (lambda path: caffe.Net("net.prototxt", path, caffe.TEST), CaffeError),
    "solverstate": (read_solverstate, CaffeError),
    "mean": (read_blob, CaffeError),
    "listed image": (lambda path: read_image(path, True), CaffeError),
    "load_image": (caffe.io.load_image, OSError),
    "face image": (images.read_image, InputError),
}


@pytest.fixture(autouse=True)
def net_in_work_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_records()
    write_net()


@pytest.fixture
def create_pipe():
    descriptors = []

    def create_filled_pipe(content):
        read_descriptor, write_descriptor = os.pipe()
        os.write(write_descriptor, content)
        os.close(write_descriptor)
        descriptors.append(read_descriptor)
        return f"/dev/fd/{read_descriptor}"

    yield create_filled_pipe
    for descriptor in descriptors:
        os.close(descriptor)


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(("path", "cause"), [("/dev/zero", "device"), ("fifo", "pipe")])
def test_readers_reject_device_or_pipe_without_writer(reader, path, cause):
    os.mkfifo("fifo")
    read, error_type = READERS[reader]
    with pytest.raises(error_type, match=f"{path} is .*{cause}"):
        read(path)


def test_readers_accept_pipe_with_data(create_pipe):
    assert "fc" in caffe.Net(create_pipe(Path("net.prototxt").read_bytes()), caffe.TEST).blobs
    assert images.read_image(create_pipe(b"P5 1 1 255 \x07")).tolist() == [[[7, 7, 7]]]


def test_read_input_applies_size_limit_to_pipes(create_pipe):
    assert read_input(create_pipe(b"1234"), 4, "a test") == b"1234"
    with pytest.raises(CaffeError, match="over the limit"):
        read_input(create_pipe(b"12345"), 4, "a test")


def test_read_net_rejects_oversized_prototxt():
    with Path("net.prototxt").open("r+b") as file:
        file.truncate(52_000_000)
    with pytest.raises(CaffeError, match="over the limit of 8 MiB"):
        read_net("net.prototxt")


@pytest.mark.parametrize("output", ["db/data.mdb", "db", "net.prototxt"])
def test_compute_image_mean_preserves_other_file_types(output):
    expected = {path: path.read_bytes() for path in Path().rglob("*.*")}
    with pytest.raises(SystemExit, match="choose another output path"):
        compute_image_mean.main(["db", output])
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == expected


@pytest.mark.parametrize("output", ["mean.binaryproto", "db/mean.binaryproto"])
def test_compute_image_mean_replaces_previous_mean_file(output):
    pixels, _ = write_records()
    Path(output).write_bytes(caffe.io.array_to_blobproto(np.ones((1, 3, 2, 2))).SerializeToString())
    compute_image_mean.main(["db", output])
    np.testing.assert_allclose(read_blob(output)[0], pixels.mean(axis=0), rtol=1e-6)


def test_draw_net_rejects_output_linked_to_input():
    Path("net.raw").symlink_to("net.prototxt")
    expected = Path("net.prototxt").read_bytes()
    with pytest.raises(SystemExit, match="is an input"):
        draw_net.main(["net.prototxt", "net.raw"])
    assert Path("net.prototxt").read_bytes() == expected
