"""For invalid input, `caffe` exits with a nonzero status and a one-line message that names the cause."""

import subprocess
import sys
from pathlib import Path

import pytest

from caffe.cli import main
from caffe.formats import binary
from caffe.solvers import monitor
from caffe.system import memory
from support.training import write_initial_weights, write_net, write_records, write_solver

TRAIN = ["train", "-solver", "solver.prototxt"]


@pytest.fixture(autouse=True)
def work_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_records()
    write_initial_weights(write_net())
    write_solver()


def run_failing_command(*argv):
    with pytest.raises(SystemExit) as raised:
        main(list(argv))
    message = raised.value.code
    assert isinstance(message, str) and "\n" not in message and len(message) < 500
    return message


def replace_in_file(path, old_text, new_text):
    text = Path(path).read_text()
    assert old_text in text
    Path(path).write_text(text.replace(old_text, new_text, 1))


def truncate_file(path):
    Path(path).write_bytes(Path(path).read_bytes()[:-700])


@pytest.mark.parametrize(
    ("file", "old", "new", "expected"),
    [
        ("net", "num_output: 4", "num_outptu: 4", ["net.prototxt, line 7", 'Did you mean "num_output"']),
        ("net", "kernel_size: 3", "kernel_size: three", ["net.prototxt, line 7", "three"]),
        ("net", '"ReLU"', '"Relu"', ["net.prototxt, line 8", 'Did you mean "ReLU"']),
        ("net", '"msra"', '"mrsa"', ["line 5", 'unknown filler "mrsa"']),
        ("net", 'bottom: "pool"', 'bottom: "pol"', ['layer "fc"', 'blob "pol"', 'Did you mean "pool"']),
        ("net", 'top: "loss" }', 'top: "loss"', ["net.prototxt, line", 'Expected "}"']),
        ("net", "num_output: 5", "num_output: 3", ['layer "loss"', "label 3 is outside the range 0 to 2"]),
        ("net", 'name: "fc"', 'name: "conv"', ['layer "conv"', "an earlier layer has this name"]),
        ("net", '"db"', '"bd"', ["cannot open the database bd: no such directory"]),
        ("net", "backend: LMDB", "", ["backend defaults to LEVELDB", "set `backend: LMDB`"]),
        ("net", "mean_value: 100", 'mean_file: "absent"', ["absent: No such file"]),
        ("net", "mean_value: 100", "crop_size: 11", ["crop_size 11 is larger", "10x10"]),
        ("net", "num_output: 5", "num_output: 2000000000", ["GiB of memory"]),
        ("net", "batch_size: 4", "batch_size: 2000000000", ["GiB of memory", "batch_size"]),
        ("solver", "net.prototxt", "absent.prototxt", ["absent.prototxt does not exist"]),
        ("solver", "base_lr", "base_rl", ["solver.prototxt, line 2", 'Did you mean "base_lr"']),
        ("solver", '"fixed"', '"cyclic"', ['unknown lr_policy "cyclic"', "multistep"]),
        ("solver", '"fixed"', '"exp" gamma: 1e35', ["the learning rate is 2e+33 at iteration 1"]),
        ("solver", "max_iter", "\n# sampling: shuffled\nmax_iter", ['unknown sampling "shuffled"']),
        ("solver", '"fixed"', '"step"', ["positive stepsize"]),
        ("solver", "max_iter", 'type: "AdaGrad" momentum: 0.9 max_iter', ["momentum is 0.9; expected 0 for AdaGrad"]),
        ("solver", "max_iter", "test_iter: 1 max_iter", ["test_interval"]),
        ("solver", '"out"', '"net.prototxt/out"', ["cannot write snapshots to net.prototxt"]),
        ("solver", "max_iter", "\n# precision: half\nmax_iter", ['unknown precision "half"']),
    ],
)
def test_train_reports_invalid_prototxt(file, old, new, expected):
    replace_in_file(f"{file}.prototxt", old, new)
    message = run_failing_command(*TRAIN)
    assert all(part in message for part in expected), message
    assert not list(Path().glob("out_*"))


@pytest.mark.parametrize(
    ("argv", "expected"),
    [
        (["train", "-solver", "absent"], "absent: No such file"),
        (["train", "-solver", "net.prototxt"], "line 1"),
        (["train", "-solver", "start.caffemodel"], "start.caffemodel is not a prototxt"),
        (["test", "-model", "solver.prototxt", "-weights", "start.caffemodel"], "looks like a solver"),
        ([*TRAIN, "-weights", "absent"], "absent: No such file"),
        ([*TRAIN, "-weights", "net.prototxt"], "net.prototxt is not a caffemodel"),
        ([*TRAIN, "-weights", "out_iter_10.solverstate"], "-snapshot"),
        ([*TRAIN, "-snapshot", "start.caffemodel"], "use -weights"),
        ([*TRAIN, "-snapshot", "a", "-weights", "b"], "not both"),
    ],
)
def test_command_reports_missing_or_wrong_file(argv, expected):
    main(TRAIN)
    assert expected in run_failing_command(*argv)


@pytest.mark.parametrize("suffix", ["", ".h5"])
@pytest.mark.parametrize("kind", ["caffemodel", "solverstate"])
def test_train_reports_truncated_snapshot(kind, suffix):
    write_solver(text="snapshot_format: HDF5" if suffix else "")
    main(TRAIN)
    truncate_file(f"out_iter_10.{kind}{suffix}")
    message = run_failing_command(*TRAIN, "-snapshot", f"out_iter_10.solverstate{suffix}")
    assert f"out_iter_10.{kind}{suffix}" in message and "truncated" in message


def test_train_reports_truncated_lmdb():
    truncate_file("db/data.mdb")
    write_records("other")
    Path("other/data.mdb").write_bytes(Path("other/data.mdb").read_bytes()[:12288])
    replace_in_file("net.prototxt", '"db"', '"other"')
    assert "the LMDB other is truncated" in run_failing_command(*TRAIN)


def test_train_rejects_state_of_other_solver_type():
    main(TRAIN)
    write_solver(type="Adam")
    assert "another net or solver type" in run_failing_command(*TRAIN, "-snapshot", "out_iter_10.solverstate")


def test_train_rejects_weights_without_matching_layers():
    replace_in_file("net.prototxt", 'name: "conv"', 'name: "first"')
    replace_in_file("net.prototxt", 'name: "fc"', 'name: "second"')
    message = run_failing_command(*TRAIN, "-weights", "start.caffemodel")
    assert "fits no layer" in message and "conv, fc" in message and "first, second" in message


def test_train_rejects_weights_with_mismatched_shape():
    replace_in_file("net.prototxt", "num_output: 5", "num_output: 6")
    message = run_failing_command(*TRAIN, "-weights", "start.caffemodel")
    assert 'layer "fc"' in message and "(6, 64)" in message and "(5, 64)" in message


@pytest.mark.parametrize("snapshot", [1, 1000])
def test_train_stops_on_divergence_without_overwriting_snapshots(snapshot):
    write_solver(snapshot=1)
    main(TRAIN)
    expected_snapshots = {path: path.read_bytes() for path in Path().glob("out_*")}
    write_solver(base_lr=1e20, weight_decay=1e30, snapshot=snapshot)
    message = run_failing_command(*TRAIN)
    assert ("no longer finite" if snapshot == 1 else "the loss is NaN") in message and "base_lr" in message
    assert {path: path.read_bytes() for path in Path().glob("out_*")} == expected_snapshots


def test_train_rejects_oversized_binary_snapshot_before_solving(monkeypatch, capsys):
    monkeypatch.setattr(binary, "MAX_MESSAGE_BYTES", (1 << 20) + 1000)
    assert "snapshot_format: HDF5" in run_failing_command(*TRAIN)
    assert "Solving" not in capsys.readouterr().err
    write_solver(text="snapshot_format: HDF5")
    main(TRAIN)
    assert Path("out_iter_10.caffemodel.h5").exists()


def test_time_reports_allocation_failure(monkeypatch):
    monkeypatch.setattr(memory, "get_memory_limit", lambda device: 1 << 80)
    Path("huge.prototxt").write_text("""layer { name: "x" type: "DummyData" top: "x"
        dummy_data_param { shape { dim: 1000000000 dim: 1000000 } data_filler { type: "gaussian" } } }""")
    assert "out of memory" in run_failing_command("time", "-model", "huge.prototxt")


@pytest.mark.parametrize(("base_lr", "expects_warning"), [(0, True), (0.02, False)])
def test_train_warns_when_loss_stays_at_chance_level(base_lr, expects_warning, monkeypatch, capsys):
    monkeypatch.setattr(monitor, "CHANCE_WINDOW", 30)
    replace_in_file("net.prototxt", '"xavier"', '"constant"')
    write_solver(base_lr=base_lr, max_iter=60)
    main(TRAIN)
    assert ("stayed near 1.609" in capsys.readouterr().err) == expects_warning


def test_train_subprocess_prints_error_without_traceback():
    replace_in_file("net.prototxt", "num_output: 5", "num_output: 3")
    result = subprocess.run([sys.executable, "-m", "caffe", *TRAIN], capture_output=True, text=True)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert result.stderr.splitlines()[-1].startswith("caffe train: error: net.prototxt, line")
