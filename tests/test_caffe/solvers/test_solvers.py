"""Tests that the solver types and settings match BVLC Caffe, through pycaffe and through `caffe train`."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import caffe
from caffe.cli import main
from caffe.solvers import updater
from support.bvlc import call_in_bvlc, run_bvlc
from support.training import (
    BATCH_NORM,
    compute_max_relative_error,
    read_weights,
    write_initial_weights,
    write_net,
    write_records,
    write_solver,
)

COMMON_SETTINGS = {"momentum": 0.9, "weight_decay": 0.01, "max_iter": 12}
CASES = {
    "fixed": {},
    "no momentum": {"momentum": None},
    "step": {"lr_policy": "step", "stepsize": 5, "gamma": 0.3},
    "multistep": {"lr_policy": "multistep", "gamma": 0.5, "text": "stepvalue: 3 stepvalue: 3 stepvalue: 8"},
    "exp": {"lr_policy": "exp", "gamma": 0.8},
    "inv": {"lr_policy": "inv", "gamma": 0.5, "power": 0.75},
    "poly": {"lr_policy": "poly", "power": 2},
    "sigmoid": {"lr_policy": "sigmoid", "gamma": -0.7, "stepsize": 6},
    "L1": {"regularization_type": "L1"},
    "iter_size": {"iter_size": 3},
    "clipping": {"clip_gradients": 2.5, "iter_size": 2},
    "Nesterov": {"type": "Nesterov", "lr_policy": "exp", "gamma": 0.9},
    "AdaGrad": {"type": "AdaGrad", "momentum": None, "delta": 1e-3},
    "RMSProp": {"type": "RMSProp", "momentum": None, "rms_decay": 0.9, "base_lr": 0.005},
    "AdaDelta": {"type": "AdaDelta", "base_lr": 0.8, "delta": 1e-5},
    "Adam": {"type": "Adam", "momentum2": 0.99, "base_lr": 0.005, "iter_size": 2},
    "old enum": {"text": "solver_type: NESTEROV"},
    "BatchNorm": {"net": "normalized.prototxt"},
}


def train_cases(names):
    results = {}
    for name in names:
        solver = caffe.get_solver(name + ".prototxt")
        solver.net.copy_from("start.caffemodel")
        solver.step(12)
        results[name] = [
            {
                layer + "/" + str(index): getattr(blob, part).copy()
                for layer, blobs in solver.net.params.items()
                for index, blob in enumerate(blobs)
            }
            for part in ("data", "diff")
        ]
    return results


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("solvers"))
        write_records()
        write_initial_weights(write_net())
        write_net("normalized.prototxt", extra_layers=BATCH_NORM)
        for name, fields in CASES.items():
            write_solver(f"{name}.prototxt", **COMMON_SETTINGS | fields)
        yield Path.cwd()


@pytest.fixture(scope="module")
def expected(working_directory, bvlc_prefix):
    return call_in_bvlc(bvlc_prefix, train_cases, list(CASES), cwd=working_directory)


@pytest.mark.parametrize("name", CASES)
def test_pycaffe_solver_matches_bvlc(name, expected):
    weights, steps = train_cases([name])[name]
    assert compute_max_relative_error(weights, expected[name][0]) < 2e-5
    for blob, step in expected[name][1].items():
        np.testing.assert_allclose(steps[blob], step, atol=2e-6, rtol=1e-3)


@pytest.mark.parametrize("name", CASES)
def test_caffe_train_matches_bvlc(name, expected, monkeypatch):
    monkeypatch.setattr(updater, "BLOCK_SIZE_PER_THREAD", 50 // torch.get_num_threads() + 1)  # several blocks per blob
    main(["train", "-solver", f"{name}.prototxt", "-weights", "start.caffemodel"])
    assert compute_max_relative_error(read_weights("out_iter_12.caffemodel"), expected[name][0]) < 2e-5


def test_solver_case_results_differ_by_more_than_tolerance(expected):
    for name in CASES.keys() - {"fixed", "BatchNorm"}:
        assert compute_max_relative_error(expected[name][0], expected["fixed"][0]) > 1e-2, name


def test_solver_class_overrides_type_field(working_directory):
    assert caffe.SGDSolver("Adam.prototxt").param.type == "SGD"


def parse_progress_lines(log):
    """Return the text templates and the numbers of the training lines of `log`, without the timings."""
    lines = [re.sub(r" \(\S+ iter/s.*?\)", "", line.partition("] ")[2]) for line in log.splitlines()]
    prefixes = r"Iteration|    T\w+ net out|Test loss|MultiStep|Snapshotting|Solving"
    lines = [line for line in lines if re.match(prefixes, line)]
    number = re.compile(r"-?\d+\.?\d*(?:e[-+]\d+)?")
    return [number.sub("N", line) for line in lines], [float(x) for line in lines for x in number.findall(line)]


@pytest.mark.parametrize("executor", ["fast", "inspect"])
def test_training_log_matches_bvlc(executor, working_directory, bvlc_prefix, capsys):
    settings = {"test_iter": 3, "test_interval": 4, "display": 2, "average_loss": 3, "snapshot": 5}
    write_solver("logged.prototxt", **COMMON_SETTINGS | CASES["multistep"] | settings, test_compute_loss=True)
    command = ["train", "-solver", "logged.prototxt", "-weights", "start.caffemodel"]
    expected_templates, expected_numbers = parse_progress_lines(run_bvlc(bvlc_prefix, "caffe", *command))
    main([*command, "-executor", executor])
    templates, numbers = parse_progress_lines(capsys.readouterr().err)
    assert templates == expected_templates and len(expected_templates) > 40
    np.testing.assert_allclose(numbers, expected_numbers, rtol=1e-4)


def test_caffe_test_values_match_bvlc(working_directory, bvlc_prefix, capsys):
    def parse_results(log):
        return [float(x) for x in re.findall(r"\] (?:Batch \d+, \w+ =|Loss:|accuracy =|loss =) (\S+)", log)]

    command = ["test", "--model=net.prototxt", "--weights", "start.caffemodel", "-iterations", "7"]
    main(command)
    actual = parse_results(capsys.readouterr().err)
    assert len(actual) == 17
    np.testing.assert_allclose(actual, parse_results(run_bvlc(bvlc_prefix, "caffe", *command)), rtol=1e-4)


def test_caffe_time_lines_match_bvlc(working_directory, bvlc_prefix, capsys):
    def parse_timing_labels(log):
        return re.findall(r"\] (.*(?:ward|Time|pass|time)): \S+ ms\.", log)

    command = ["time", "-model", "net.prototxt", "-iterations", "2"]
    main(command)
    *actual, extra = parse_timing_labels(capsys.readouterr().err)
    assert actual == parse_timing_labels(run_bvlc(bvlc_prefix, "caffe", *command))
    assert extra.startswith("Fast executor")
