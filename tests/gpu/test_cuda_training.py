"""Tests that solvers on CUDA match Caffe's update formulas and the CPU, and resume from snapshots."""

from pathlib import Path

import numpy as np
import pytest

import caffe
from caffe.cli import main
from caffe.system import runtime
from support.net_runs import format_layer
from support.residual_net import compute_relative_error, write_training_net
from support.solver_formulas import ALL_FEATURES, SOLVER_TYPES, check_training, write_training_files
from support.training import read_weights, write_initial_weights, write_solver

pytestmark = pytest.mark.gpu

EXECUTORS = ["inspect", "fast"]
EXECUTION_MODES = [("inspect", "float32"), ("fast", "float32"), ("fast", "auto")]
SETTINGS = {"max_iter": 6, "base_lr": 0.005, "momentum": 0.9, "weight_decay": 0.01, "display": 2}
TEST_NET_SETTINGS = {"test_iter": 1, "test_interval": 3}
RANDOM_LAYERS = format_layer(
    "Augment", "data", "data", "augment_param { shift: 0.1 rotation: 10 contrast: 0.2 erase: 0.5 }"
) + format_layer("Dropout", "data", "data", "dropout_param { dropout_ratio: 0.1 }")


def run_training(flags, **settings):
    """Run `caffe train` with `flags` and the solver fields `settings`, and return the final weights."""
    main(["train", "-solver", write_solver(**SETTINGS | TEST_NET_SETTINGS | settings), *flags])
    (path,) = Path().glob(f"out_iter_{SETTINGS['max_iter']}.caffemodel*")
    weights = read_weights(path)
    path.unlink()
    return weights


def compute_update_error(actual, expected):
    """Return the maximum relative error between the `actual` and `expected` changes from start.caffemodel."""
    initial = read_weights("start.caffemodel")
    return np.max(
        [compute_relative_error(actual[name] - array, expected[name] - array) for name, array in initial.items()]
    )


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("regularization_type", ["L1", "L2"])
@pytest.mark.parametrize("solver_type", SOLVER_TYPES)
def test_update_and_resume_match_formula(solver_type, regularization_type, executor, device_flags):
    write_training_files()
    settings = {"type": solver_type, "regularization_type": regularization_type}
    settings |= SOLVER_TYPES[solver_type] | ALL_FEATURES
    flags = ["-executor", executor, *device_flags]
    check_training(settings | {"snapshot": 3}, flags)
    check_training(settings, flags, snapshot="out_iter_3.solverstate")


def test_muon_in_bfloat16_is_close_to_formula(device_flags):
    write_training_files()
    check_training({"type": "Muon", **SOLVER_TYPES["Muon"], "max_iter": 2}, device_flags, tolerance=0.15)


@pytest.mark.parametrize(("executor", "precision"), EXECUTION_MODES)
def test_training_matches_cpu(executor, precision, device, device_flags, capsys):
    write_training_net()
    start = ["-weights", write_initial_weights()]
    expected = run_training(start)
    capsys.readouterr()
    actual = run_training([*start, "-executor", executor, "-precision", precision, *device_flags])
    log = capsys.readouterr().err
    assert f"Device: {device}" in log
    assert f"Precision: {runtime.resolve_precision(precision, device)}" in log
    assert compute_update_error(actual, expected) < (1e-3 if precision == "float32" else 0.2)


@pytest.mark.parametrize(("executor", "precision"), EXECUTION_MODES)
@pytest.mark.parametrize(("solver_type", "snapshot_format"), [("SGD", "BINARYPROTO"), ("Muon", "HDF5")])
def test_resumed_run_equals_uninterrupted_run(solver_type, snapshot_format, executor, precision, device_flags):
    write_training_net(RANDOM_LAYERS)
    settings = {"type": solver_type, "snapshot": 3, "iter_size": 2, "text": f"snapshot_format: {snapshot_format}"}
    flags = ["-executor", executor, "-precision", precision, "-deterministic", *device_flags]
    expected = run_training(flags, **settings)
    (snapshot,) = Path().glob("out_iter_3.solverstate*")
    actual = run_training(["-snapshot", str(snapshot), *device_flags], **settings)
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, err_msg=name)


@pytest.mark.parametrize("starts_on_gpu", [True, False])
def test_snapshot_resumes_across_devices(starts_on_gpu, device_flags):
    write_training_net()
    first_flags, second_flags = (device_flags, []) if starts_on_gpu else ([], device_flags)
    expected = run_training(["-weights", write_initial_weights(), *first_flags], snapshot=3)
    actual = run_training(["-snapshot", "out_iter_3.solverstate", *second_flags])
    assert compute_update_error(actual, expected) < 1e-3


def test_early_stopping_best_weights_match_cpu(device_flags):
    write_training_net()
    start = ["-weights", write_initial_weights()]
    best_weights = []
    for flags in ([], device_flags):
        run_training([*start, *flags], text="# early_stopping: 2", test_initialization=False)
        best_weights.append(read_weights("out_best.caffemodel"))
    assert compute_update_error(best_weights[1], best_weights[0]) < 1e-3


def test_pycaffe_solver_with_live_views_matches_cpu(select_device):
    """Compare a script that holds views of a parameter's data and diff, and writes the data between steps."""
    write_training_net()

    def run_script():
        solver = caffe.get_solver(write_solver(**SETTINGS | TEST_NET_SETTINGS))
        blob = solver.net.params["conv2"][0]
        weights, update = blob.data, blob.diff
        for _ in range(4):
            solver.step(1)
            weights[0] = 0
        return weights.copy(), update.copy(), solver.test_nets[0].forward()["loss"].copy()

    expected = run_script()
    select_device()
    for actual_array, expected_array in zip(run_script(), expected, strict=True):
        assert compute_relative_error(actual_array, expected_array) < 1e-3


def test_divergence_stops_training(device_flags):
    write_training_files()
    solver = write_solver(base_lr=1e20, max_iter=20, snapshot=10)
    with pytest.raises(SystemExit):
        main(["train", "-solver", solver, "-weights", "initial.caffemodel", *device_flags])
    assert not list(Path().glob("out_iter_*"))
