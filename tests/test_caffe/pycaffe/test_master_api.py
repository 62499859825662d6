"""The pycaffe features of BVLC's master branch, which the reference build of Caffe 1.0 lacks."""

from pathlib import Path

import numpy as np
import pytest

import caffe
from support.bvlc import call_in_bvlc
from support.net_runs import format_input_layer, format_layer
from support.training import write_net, write_records, write_solver


@pytest.fixture(autouse=True)
def training_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_records()
    write_net()


@pytest.mark.parametrize("solver_type", ["SGD", "Adam"])
def test_manual_passes_with_apply_update_equal_step(solver_type):
    settings = {"momentum": 0.9, "weight_decay": 0.1, "clip_gradients": 1, "iter_size": 2, "gamma": 0.5, "stepsize": 2}
    path = write_solver(type=solver_type, lr_policy="step", **settings)
    expected, solver = caffe.get_solver(path), caffe.get_solver(path)
    expected.step(5)
    for _ in range(5):
        solver.net.clear_param_diffs()
        for _ in range(2):
            solver.net.forward()
            solver.net.backward()
        solver.apply_update()
    assert solver.iter == 5
    for name, blobs in expected.net.params.items():
        np.testing.assert_allclose(solver.net.params[name][0].data, blobs[0].data, atol=1e-6)


def test_apply_update_uses_assigned_diffs_and_updates_live_views():
    solver = caffe.SGDSolver(write_solver(base_lr=0.5))
    weights = solver.net.params["fc"][0].data
    weights[...] = 0
    solver.net.params["fc"][0].diff[...] = 1
    solver.apply_update()
    np.testing.assert_array_equal(weights, -0.5)


def test_reading_lr_does_not_advance_multistep_schedule():
    solver = caffe.get_solver(write_solver(base_lr=1 / 64, lr_policy="multistep", gamma=0.5, stepvalue=[1, 1]))
    rates = []
    for _ in range(4):
        rates.append([64 * solver.lr for _ in range(2)])
        solver.step(1)
    assert rates == [[1, 1], [0.5, 0.5], [0.25, 0.25], [0.25, 0.25]]


def test_snapshot_prefix_defaults_to_solver_path_without_extension():
    Path("models").mkdir()
    caffe.get_solver(write_solver("models/small.v2.prototxt", snapshot_prefix=None, max_iter=1)).solve()
    assert Path("models/small.v2_iter_1.caffemodel").is_file()


def resize_mean_as_master_branch(mean, size):
    low, high = mean.min(), mean.max()
    resized = caffe.io.resize_image(((mean - low) / (high - low)).transpose(1, 2, 0), size)
    return resized.transpose(2, 0, 1) * (high - low) + low


def test_classifier_resizes_mean(bvlc_prefix):
    Path("deploy.prototxt").write_text(format_input_layer(x=(1, 3, 7, 9)) + format_layer("Bias"))
    caffe.Net("deploy.prototxt", caffe.TEST).save("net.caffemodel")
    mean = np.random.default_rng(0).uniform(50, 200, (3, 12, 12))
    classifier = caffe.Classifier("deploy.prototxt", "net.caffemodel", mean=mean)
    (output,) = classifier.predict([np.zeros((7, 9, 3))], oversample=False)
    np.testing.assert_allclose(
        -output, call_in_bvlc(bvlc_prefix, resize_mean_as_master_branch, mean, (7, 9)), atol=1e-3
    )
