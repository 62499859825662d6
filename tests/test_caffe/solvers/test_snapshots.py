"""Snapshots: compatibility with BVLC Caffe, exact resumption, signal handling and atomic writes."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import caffe
from caffe.cli import main
from caffe.formats.solverstate import read_solverstate
from caffe.solvers import snapshots
from support.bvlc import run_bvlc
from support.training import (
    BATCH_NORM,
    DROPOUT,
    compute_max_relative_error,
    read_weights,
    write_initial_weights,
    write_net,
    write_records,
    write_solver,
)

FORMATS = {"": "", ".h5": "snapshot_format: HDF5"}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_records()
    write_net()


def run_training(*flags):
    main(["train", "-solver", "solver.prototxt", *flags])


def assert_same_weights(path, expected_path):
    actual, expected = read_weights(path), read_weights(expected_path)
    assert actual.keys() == expected.keys() and actual
    for name in actual:
        np.testing.assert_array_equal(actual[name], expected[name])


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("solver_type", ["SGD", "Adam"])
def test_solverstates_are_interchangeable_with_bvlc(solver_type, suffix, bvlc_prefix):
    write_records(record_count=20)  # BVLC Caffe restarts its data on resuming, and 5 batches are one epoch
    start = write_initial_weights()
    settings = {
        "type": solver_type,
        "momentum": 0.9,
        "snapshot": 5,
        "lr_policy": "multistep",
        "gamma": 0.5,
        "stepvalue": 2,
    }
    for prefix in ("bvlc", "engine", "bvlc_resumed", "engine_resumed"):
        write_solver(prefix, FORMATS[suffix], snapshot_prefix=prefix, **settings)
    run_bvlc(bvlc_prefix, "caffe", "train", "-solver", "bvlc", "-weights", start)
    main(["train", "-solver", "engine", "-weights", start])
    run_bvlc(bvlc_prefix, "caffe", "train", "-solver=bvlc_resumed", "-snapshot", f"engine_iter_5.solverstate{suffix}")
    main(["train", "-solver", "engine_resumed", "-snapshot", f"bvlc_iter_5.solverstate{suffix}"])
    expected = read_weights(f"bvlc_iter_10.caffemodel{suffix}")
    for prefix in ("engine", "bvlc_resumed", "engine_resumed"):
        assert compute_max_relative_error(read_weights(f"{prefix}_iter_10.caffemodel{suffix}"), expected) < 1e-4


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("flags", [[], ["-precision", "auto"], ["-executor", "inspect"]], ids=" ".join)
def test_resumed_run_equals_uninterrupted_run(flags, suffix, capsys):
    write_net(transform="crop_size: 8 mirror: true", extra_layers=BATCH_NORM + DROPOUT)
    settings = {"momentum": 0.9, "iter_size": 2, "snapshot": 7, "max_iter": 16, "test_iter": 2, "test_interval": 4}
    write_solver(text=FORMATS[suffix], random_seed=None, **settings)
    run_training(*flags)
    uninterrupted = capsys.readouterr().err
    Path(f"out_iter_16.caffemodel{suffix}").rename("uninterrupted")
    run_training("-snapshot", f"out_iter_7.solverstate{suffix}")  # the flags and the seed come from the snapshot
    resumed = capsys.readouterr().err
    assert_same_weights(f"out_iter_16.caffemodel{suffix}", "uninterrupted")
    for part in ("Executor", "Test net output"):
        expected = [line.partition("]")[2] for line in uninterrupted.splitlines() if part in line]
        actual = [line.partition("]")[2] for line in resumed.splitlines() if part in line]
        assert actual and actual == expected[-len(actual) :]


def test_random_sampling_is_uniform_and_resumes_exactly():
    write_records(record_count=6, class_count=5)
    solver = caffe.SGDSolver(write_solver(text="# sampling: random", snapshot=5))
    batches = np.array([solver.net.forward(["label"])["label"].copy() for _ in range(300)], int)
    np.testing.assert_allclose(np.bincount(batches.ravel()), [400, 200, 200, 200, 200], atol=50)
    assert len(np.unique(batches, axis=0)) > 150  # in key order there would be three
    run_training()
    Path("out_iter_10.caffemodel").rename("uninterrupted")
    run_training("-snapshot", "out_iter_5.solverstate")
    assert_same_weights("out_iter_10.caffemodel", "uninterrupted")


def test_unseeded_runs_produce_different_weights():
    write_solver(random_seed=None)
    run_training()
    first = read_weights("out_iter_10.caffemodel")
    run_training()
    assert compute_max_relative_error(read_weights("out_iter_10.caffemodel"), first) > 0.1


def test_restore_includes_manual_forward_passes_in_data_position():
    write_net(transform="crop_size: 8", extra_layers=DROPOUT)
    uninterrupted, resumed = (caffe.SGDSolver(write_solver(momentum=0.9)) for _ in range(2))
    uninterrupted.step(2)
    uninterrupted.net.forward()
    uninterrupted.snapshot()
    resumed.restore("out_iter_2.solverstate")
    for solver in (uninterrupted, resumed):
        solver.step(3)
    np.testing.assert_array_equal(resumed.net.params["fc"][0].data, uninterrupted.net.params["fc"][0].data)


def test_training_resumes_from_moved_snapshot_files():
    write_solver(snapshot=5, snapshot_prefix="new/nested/directory/out")
    run_training()
    shutil.move("new/nested/directory", "moved")
    run_training("-snapshot", "moved/out_iter_5.solverstate")
    assert_same_weights("new/nested/directory/out_iter_10.caffemodel", "moved/out_iter_10.caffemodel")


def test_snapshot_diff_stores_last_update():
    write_solver(snapshot=9, snapshot_diff=True)
    run_training()
    net = caffe.proto.caffe_pb2.NetParameter.FromString(Path("out_iter_10.caffemodel").read_bytes())
    (stored,) = (layer.blobs[0] for layer in net.layer if layer.name == "fc")
    step = read_weights("out_iter_9.caffemodel")["fc/0"] - read_weights("out_iter_10.caffemodel")["fc/0"]
    np.testing.assert_allclose(np.reshape(stored.diff, step.shape), step, atol=1e-7)


def test_failed_snapshot_preserves_existing_files(monkeypatch):
    write_solver()
    run_training()
    expected_files = {path: path.read_bytes() for path in Path().glob("out_*")}

    def raise_disk_full(path, *_):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(snapshots, "write_binary_state", raise_disk_full)
    write_solver(random_seed=2)
    with pytest.raises(SystemExit, match="No space left"):
        run_training()
    assert {path: path.read_bytes() for path in Path().glob("out_*")} == expected_files
    assert not list(Path().glob(".partial*"))


KILLED_WHILE_WRITING = """
import os, signal
from caffe.cli import main
from caffe.solvers import snapshots

def kill_process(path, *_):
    path.write_bytes(b"half")
    os.kill(os.getpid(), signal.SIGKILL)

snapshots.write_binary_state = kill_process
main(["train", "-solver", "solver.prototxt"])
"""


def test_sigkill_during_snapshot_preserves_existing_files():
    write_solver(random_seed=None)
    run_training()
    expected_files = {path: path.read_bytes() for path in Path().glob("out_*")}
    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING]).returncode == -signal.SIGKILL
    assert {path: path.read_bytes() for path in Path().glob("out_*")} == expected_files and len(expected_files) == 2


class SignalLayer(caffe.Layer):
    """Python layer that sends the signal `param_str` to this process in its third forward pass."""

    pass_count = 0

    def forward(self, bottom, top):
        self.pass_count += 1
        if self.pass_count == 3:
            os.kill(os.getpid(), getattr(signal, self.param_str))


@pytest.mark.parametrize(
    ("name", "phase", "flags", "expected_iterations"),
    [
        ("SIGINT", "TRAIN", [], [3]),
        ("SIGINT", "TEST", [], [4]),
        ("SIGHUP", "TRAIN", [], [3, 10]),
        ("SIGTERM", "TRAIN", [], [3]),
        ("SIGTERM", "TEST", [], [4]),
        ("SIGINT", "TRAIN", ["-sigint_effect", "none"], [10]),
        ("SIGHUP", "TRAIN", ["--sighup_effect=stop"], [3]),
    ],
)
def test_signal_triggers_configured_action(name, phase, flags, expected_iterations, monkeypatch):
    monkeypatch.setitem(sys.modules, "signal_layer", sys.modules[__name__])
    layer = f"""layer {{ name: "signal" type: "Python" include {{ phase: {phase} }}
        python_param {{ module: "signal_layer" layer: "SignalLayer" param_str: "{name}" }} }}"""
    write_net(extra_layers=layer)
    write_solver(test_iter=5, test_interval=4, test_initialization=False)
    handler = signal.getsignal(signal.SIGINT)
    run_training(*flags)
    assert sorted(read_solverstate(path)[0].iter for path in Path().glob("*.solverstate")) == expected_iterations
    assert signal.getsignal(signal.SIGINT) is handler


def test_sigint_writes_snapshot_when_stderr_is_closed():
    write_solver(max_iter=10**9, display=1)
    command = [sys.executable, "-m", "caffe", "train", "-solver", "solver.prototxt"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "lr = " in line)
        process.stderr.close()
        process.send_signal(signal.SIGINT)
    assert process.returncode == 0 and len(list(Path().glob("out_iter_*"))) == 2


def test_hdf5_snapshot_supports_nested_layer_names():
    Path("net.prototxt").write_text(Path("net.prototxt").read_text().replace('name: "conv"', 'name: "fc/before"'))
    write_solver(text=FORMATS[".h5"])
    run_training()
    assert sorted(read_weights("out_iter_10.caffemodel.h5")) == ["fc/0", "fc/1", "fc/before/0", "fc/before/1"]
