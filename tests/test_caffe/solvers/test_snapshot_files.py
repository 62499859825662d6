"""Training overwrites neither its inputs nor an earlier run's snapshots."""

from pathlib import Path

import numpy as np
import pytest

import caffe
from caffe.cli import main
from caffe.formats.upgrade import read_solver
from caffe.solvers.snapshot_files import reserve_snapshot_prefix
from support.bvlc import run_bvlc
from support.training import read_weights, write_net, write_records, write_solver

EARLY_STOPPING = {"text": "# early_stopping: 5", "test_iter": 1, "test_interval": 5}


@pytest.fixture(autouse=True)
def net_in_work_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_records()
    write_net()


def run_training(*flags, **fields):
    main(["train", "-solver", write_solver(**{"snapshot": 5} | fields), *flags])


def read_files(pattern, directory="."):
    return {path.name: path.read_bytes() for path in Path(directory).glob(pattern)}


@pytest.mark.parametrize(
    ("flags", "fields"),
    [
        (["-weights", "out_iter_10.caffemodel"], {}),
        (["-weights", "./db/../out_iter_5.caffemodel"], {}),
        (["-weights", "link.caffemodel"], {}),
        (["-weights", "out_iter_5.caffemodel,out_iter_10.caffemodel"], {}),
        ([], {"weights": "out_iter_10.caffemodel"}),
        (["-weights", "out_best.caffemodel"], EARLY_STOPPING),
    ],
)
def test_fine_tuning_changes_prefix_to_preserve_input(flags, fields):
    run_training(**EARLY_STOPPING)
    Path("link.caffemodel").symlink_to("out_iter_10.caffemodel")
    expected = read_files("out_*")
    run_training(*flags, **fields)
    assert read_files("out_[ib]*") == expected
    assert set(read_files("out_run2_*.caffemodel")) >= {"out_run2_iter_5.caffemodel", "out_run2_iter_10.caffemodel"}


def test_fine_tuning_preserves_prefix_without_name_collision():
    run_training(snapshot=0)
    run_training("-weights", "out_iter_10.caffemodel", max_iter=7, snapshot=0)
    assert sorted(read_files("*.caffemodel")) == ["out_iter_10.caffemodel", "out_iter_7.caffemodel"]


def test_fine_tuning_accepts_path_with_comma():
    run_training(snapshot=0)
    expected = read_weights("out_iter_10.caffemodel")
    Path("out_iter_10.caffemodel").rename("lr=0.1,seed=0.caffemodel")
    run_training("-weights", "lr=0.1,seed=0.caffemodel", base_lr=0, snapshot=0)
    np.testing.assert_equal(read_weights("out_iter_10.caffemodel"), expected)


def test_unscheduled_snapshot_preserves_input():
    run_training(max_iter=3)
    expected = read_files("out_iter_3.*")
    solver = caffe.get_solver(write_solver(weights="out_iter_3.caffemodel"))
    solver.step(3)
    solver.snapshot()
    assert read_files("out_iter_3.*") == expected
    assert Path("out_run2_iter_3.solverstate").exists()


def test_resumed_fine_tuning_preserves_run_prefix():
    run_training()
    original = read_files("out_iter_*")
    run_training("-weights", "out_iter_10.caffemodel")
    expected = read_weights("out_run2_iter_10.caffemodel")
    Path("out_run2_iter_10.caffemodel").unlink()
    run_training("-snapshot", "out_run2_iter_5.solverstate")
    np.testing.assert_equal(read_weights("out_run2_iter_10.caffemodel"), expected)
    assert read_files("out_iter_*") == original


@pytest.mark.parametrize(("text", "suffix"), [("", ""), ("snapshot_format: HDF5", ".h5")])
def test_rerun_archives_earlier_snapshots_with_resumable_solverstates(text, suffix):
    runs = []
    for seed in (1, 2, 3):
        run_training(random_seed=seed, text=text)
        runs.append(read_files("out_iter_*"))
    assert [read_files("*", f"out_earlier_{number}") for number in (1, 2)] == runs[:2]
    assert runs[0] != runs[1] != runs[2]
    run_training("-snapshot", f"out_earlier_1/out_iter_5.solverstate{suffix}", text=text)
    name = f"out_iter_10.caffemodel{suffix}"
    np.testing.assert_equal(read_weights(name), read_weights(f"out_earlier_1/{name}"))


@pytest.mark.parametrize(
    ("flags", "fields"),
    [
        ([], {}),
        (["-snapshot", "out_iter_5.solverstate"], {}),
        (["-snapshot", "out_iter_10.solverstate"], {}),
        (["-snapshot", "out_iter_10.solverstate"], EARLY_STOPPING),
    ],
)
def test_repeated_or_resumed_run_adds_no_files(flags, fields):
    run_training(**fields)
    expected = sorted(Path().iterdir())
    run_training(*flags, **fields)
    assert sorted(Path().iterdir()) == expected


def test_weights_edited_after_restore_are_saved_under_new_prefix():
    run_training()
    expected = read_files("out_iter_*")
    solver = caffe.get_solver("solver.prototxt")
    solver.restore("out_iter_5.solverstate")
    solver.net.params["fc"][1].data[...] = 7
    solver.snapshot()
    assert read_files("out_iter_*") == expected
    assert (read_weights("out_run2_iter_5.caffemodel")["fc/1"] == 7).all()


@pytest.mark.parametrize(
    ("flags", "expected_prefix", "archived_iterations"),
    [
        ({}, "out", [5, 10]),
        ({"weights": "out_iter_10.caffemodel"}, "out_run2", []),
        ({"snapshot": "out_iter_5.solverstate"}, "out", [10]),
    ],
)
def test_reserved_prefix_prevents_bvlc_overwrites(bvlc_prefix, flags, expected_prefix, archived_iterations):
    run_training()
    expected = read_files("out_iter_*")
    prefix = reserve_snapshot_prefix(read_solver("solver.prototxt"), flags.get("weights"), flags.get("snapshot"))
    assert prefix == expected_prefix
    solver = write_solver(snapshot=5, snapshot_prefix=prefix)
    run_bvlc(bvlc_prefix, "caffe", "train", f"-solver={solver}", *(f"-{name}={path}" for name, path in flags.items()))
    archived = read_files("*", "out_earlier_1")
    assert len(archived) == 2 * len(archived_iterations)
    assert read_files("out_iter_*") | archived == expected
