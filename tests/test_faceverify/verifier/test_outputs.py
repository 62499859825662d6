"""What `fit` and `export` replace, and what they leave after a signal or on a full disk."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from faceverify.verifier.model_directory import COMPACT_DIRECTORY
from support.verifier_data import PIXEL_FLAGS, get_exit_status, run_fit, write_foreign_net, write_identities

# Blocks inside training, when the face crops and their LMDB both exist.
PAUSED_FIT = """
import sys, time
from faceverify.cli import main
from faceverify.verifier.fitting import training

def block_training(solver, solver_path):
    print("training", flush=True)
    time.sleep(600)

training.train_solver = block_training
main(sys.argv[1:])
"""


@pytest.fixture
def net_options(tmp_path):
    return [*write_foreign_net(tmp_path), *PIXEL_FLAGS]


@pytest.fixture
def source(tmp_path):
    return write_identities(tmp_path / "images", 4, 2)


def read_tree(directory):
    return {path.relative_to(directory): path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("signals", "status"),
    [([signal.SIGKILL], -9), ([signal.SIGTERM], 143), ([signal.SIGHUP], 129), ([signal.SIGINT] * 5, 130)],
)
def test_fit_leaves_no_face_crops_after_signal(source, net_options, tmp_path, signals, status):
    parent = tmp_path / "models"
    output_directory = run_fit(source, parent / "model", *net_options)
    expected_tree = read_tree(parent)
    arguments = ["fit", source, "--out", output_directory, "--from-scratch", "--detector", "none"]
    command = [sys.executable, "-c", PAUSED_FIT, *arguments]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, start_new_session=True) as process:
        assert "training\n" in process.stdout
        assert list(parent.rglob("data.mdb"))
        for number in signals:
            os.killpg(process.pid, number)
            time.sleep(0.02)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode in (status, -signals[0])
    wait_until(lambda: os.listdir(parent) == ["model"])  # noqa: PTH208
    assert read_tree(parent) == expected_tree


def test_fit_removes_crops_of_earlier_release(source, net_options, tmp_path):
    parent = tmp_path / "models"
    for name in (
        "a/other.work/faces.bin",
        "a/other/report.html",
        "b/model.work/faces.bin",
        "b/model.old/verifier.json",
    ):
        path = parent / f".partial-{name}"
        path.parent.mkdir(parents=True)
        path.touch()
    run_fit(source, parent / "model", *net_options)
    remaining = [path.relative_to(parent).as_posix() for path in parent.glob(".partial-*/*/*")]
    assert remaining == [".partial-b/model.old/verifier.json"]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_fit_reports_full_disk_and_preserves_earlier_output(source, net_options, tmp_path, monkeypatch):
    output_directory = run_fit(source, tmp_path / "models/model", *net_options)
    expected_tree = read_tree(tmp_path / "models")
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: Path("/dev/full").open("r+b"))  # noqa: SIM115
    message = get_exit_status("fit", source, *net_options, "--out", output_directory)
    assert message.endswith(f"{output_directory}: No space left on device")
    assert read_tree(tmp_path / "models") == expected_tree


def test_fit_does_not_replace_inputs_or_fit_of_other_directory(source, net_options, tmp_path):
    output_directory = run_fit(source, tmp_path / "model", *net_options)
    expected_tree = read_tree(output_directory)
    other_source = write_identities(tmp_path / "others", 3, 2, first_label=10)
    assert "not an earlier result" in get_exit_status("fit", other_source, *net_options, "--out", output_directory)
    output_net_options = [
        "--model",
        output_directory / "deploy.prototxt",
        "--weights",
        output_directory / "weights.caffemodel",
    ]
    assert "contains the input" in get_exit_status("fit", source, *output_net_options, "--out", output_directory)
    assert read_tree(output_directory) == expected_tree


def test_fit_does_not_replace_default_initial_model(source, tmp_path, monkeypatch):
    default_directory = shutil.copytree(COMPACT_DIRECTORY, tmp_path / "compact")
    monkeypatch.setattr("faceverify.verifier.model_directory.COMPACT_DIRECTORY", default_directory)
    expected_tree = read_tree(default_directory)
    assert "is an input" in get_exit_status("fit", source, "--out", default_directory)
    assert read_tree(default_directory) == expected_tree


def test_fit_can_be_repeated_into_source_directory(source, net_options):
    run_fit(source, source / "model", *net_options)
    assert get_exit_status("fit", source, *net_options, "--out", source / "model") == 0


def test_export_replaces_only_export_of_same_model_directory(source, net_options, tmp_path):
    def run_export(model_directory, *options):
        return get_exit_status("export", "--verifier", model_directory, "--out", tmp_path / "exported", *options)

    def list_suffixes():
        return sorted(path.suffix for path in (tmp_path / "exported").iterdir())

    model_directory = run_fit(source, tmp_path / "model", *net_options)
    assert run_export(model_directory, "--format", "onnx") == 0
    assert list_suffixes() == [".onnx"]
    assert run_export(model_directory, "--format", "caffe") == 0
    assert list_suffixes() == [".caffemodel", ".onnx", ".prototxt"]

    run_fit(source, model_directory, *net_options, "--far", "5%")
    assert run_export(model_directory, "--format", "caffe") == 0
    assert list_suffixes() == [".caffemodel", ".prototxt"]  # the ONNX file had the earlier thresholds

    assert "not an earlier result" in run_export(shutil.copytree(model_directory, tmp_path / "other"))
    (tmp_path / "exported/verifier.prototxt").write_text('name: "written by hand"')
    assert "not an earlier result" in run_export(model_directory)
