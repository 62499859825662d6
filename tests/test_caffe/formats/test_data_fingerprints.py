"""A data source's fingerprints are copied into every caffemodel that is trained on it."""

from pathlib import Path

import pytest

import caffe
from caffe.cli import main
from caffe.errors import CaffeError
from caffe.formats import fingerprints
from caffe.formats.database import FINGERPRINTS_FILE
from caffe.formats.fingerprints import UNKNOWN_DATA, read_data_fingerprints
from caffe.proto import caffe_pb2 as pb
from faceverify.cli import main as faceverify_main
from support.bvlc import run_bvlc
from support.training import BODY_TEMPLATE, write_initial_weights, write_net, write_records, write_solver

FIRST = b"first" * 50_000  # far above the size limit of the data notes
SECOND = b"second"
FORMATS = {"": "", ".h5": "snapshot_format: HDF5"}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_records()
    write_net()


@pytest.fixture(params=["engine", "bvlc"])
def train(request):
    if request.param == "bvlc":
        request.getfixturevalue("bvlc_prefix")

    def run_training(prefix, fingerprint_bytes, *flags, suffix="", max_iter=2):
        Path("db", FINGERPRINTS_FILE).unlink(missing_ok=True)
        if fingerprint_bytes:
            Path("db", FINGERPRINTS_FILE).write_bytes(fingerprint_bytes)
        write_solver(text=FORMATS[suffix], snapshot_prefix=prefix, max_iter=max_iter)
        faceverify_main(["train", "--solver=solver.prototxt", f"--backend={request.param}", *flags])
        return read_data_fingerprints(f"{prefix}_iter_{max_iter}.caffemodel{suffix}")

    return run_training


@pytest.mark.parametrize("suffix", FORMATS)
def test_fine_tuning_and_resuming_accumulate_fingerprints(train, suffix):
    assert train("a", FIRST, suffix=suffix) == (FIRST,)
    assert train("b", SECOND, f"--weights=a_iter_2.caffemodel{suffix}", suffix=suffix) == (FIRST, SECOND)
    assert train("b", SECOND, f"--snapshot=b_iter_2.solverstate{suffix}", suffix=suffix, max_iter=4) == (FIRST, SECOND)


def test_source_without_fingerprints_yields_unknown_data_entry(train):
    assert train("a", None) == (UNKNOWN_DATA,)
    assert not pb.NetParameter.FromString(Path("a_iter_2.caffemodel").read_bytes()).data_fingerprints
    assert train("b", FIRST, "--weights=a_iter_2.caffemodel") == (UNKNOWN_DATA, FIRST)
    train("c", SECOND)
    assert train("d", None, "--weights=c_iter_2.caffemodel") == (UNKNOWN_DATA, SECOND)


@pytest.mark.parametrize("suffix", FORMATS)
def test_bvlc_caffe_loads_weights_with_fingerprints(bvlc_prefix, suffix):
    Path("db", FINGERPRINTS_FILE).write_bytes(FIRST)
    main(["train", "-solver", write_solver(text=FORMATS[suffix], max_iter=2)])
    write_solver(snapshot_prefix="tuned", max_iter=1)
    run_bvlc(bvlc_prefix, "caffe", "train", "-solver", "solver.prototxt", "-weights", f"out_iter_2.caffemodel{suffix}")
    assert Path("tuned_iter_1.caffemodel").is_file()


def test_deploy_net_saves_fingerprints_of_current_weights():
    for name, content in ("first", FIRST), ("second", SECOND):
        Path("db", FINGERPRINTS_FILE).write_bytes(content)
        write_initial_weights(path=name)
    backbone = (BODY_TEMPLATE % "").partition('layer { name: "accuracy"')[0]
    Path("deploy.prototxt").write_text(f'input: "data" input_shape {{ dim: [1, 3, 10, 10] }} {backbone}')
    net = caffe.Net("deploy.prototxt", caffe.TEST, weights="first")
    net.copy_from("second")
    net.save("saved")
    assert read_data_fingerprints("saved") == (SECOND,)


def test_net_omits_fingerprints_of_test_phase_data():
    Path("db", FINGERPRINTS_FILE).write_bytes(FIRST)
    write_initial_weights(path="trained")
    Path("db", FINGERPRINTS_FILE).write_bytes(SECOND)
    caffe.Net("net.prototxt", caffe.TEST, weights="trained").save("saved")
    assert read_data_fingerprints("saved") == (FIRST,)


def test_protobuf_reserialisation_preserves_fingerprints():
    Path("db", FINGERPRINTS_FILE).write_bytes(FIRST)
    path = Path(write_initial_weights())
    path.write_bytes(pb.NetParameter.FromString(path.read_bytes()).SerializeToString())
    assert read_data_fingerprints(path) == (FIRST,)


def test_net_rejects_oversized_fingerprint_file(monkeypatch):
    monkeypatch.setattr(fingerprints, "MAX_FINGERPRINT_BYTES", 5)
    Path("db", FINGERPRINTS_FILE).write_bytes(SECOND)
    with pytest.raises(CaffeError, match=f"{FINGERPRINTS_FILE} has 6 bytes; expected at most 5"):
        caffe.Net("net.prototxt", caffe.TRAIN)
