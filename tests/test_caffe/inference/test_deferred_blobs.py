"""Lazy evaluation of intermediate blobs is unobservable through pycaffe."""

import copy
import gc
import weakref

import numpy as np
import pytest

import caffe
from caffe.inference import deferred
from support.bvlc import call_in_bvlc
from support.deploy_nets import SHAPE, DeployNet, format_conv, save_random_weights
from support.net_runs import assert_close, format_input_layer, format_layer, write_net

SCRIPT_COUNT = 40
CHAIN = format_input_layer(x=(1, 4, 3, 3)) + format_conv("a", "x")
CHAIN += format_layer("BatchNorm", "a", "b") + format_conv("y", "b")


def run_scripts(jobs):
    """Run a random sequence of pycaffe calls per job, and return the arrays read. Also runs under BVLC Caffe."""
    results = []
    for seed, (model, weights) in enumerate(jobs):
        random = np.random.RandomState(seed)
        net = caffe.Net(model, weights, caffe.TEST)
        observations, live_views = [], []
        names = list(net.blobs)
        layers = [name for name in net._layer_names[1:] if "split" not in name]
        params = [blob for blobs in net.params.values() for blob in blobs]
        net.forward(x=random.randn(*net.blobs["x"].data.shape))
        for action in random.randint(12, size=40):
            blob, param = net.blobs[names[random.randint(len(names))]], params[random.randint(len(params))]
            if action < 3:
                observations += [top.copy() for _, top in sorted(net.forward().items())]
            elif action < 5:
                observations.append(blob.data.copy())
            elif action == 5:
                net.blobs["x"].data[...] = random.randn(*net.blobs["x"].data.shape)
            elif action == 6:
                param.data[...] *= 1.1
            elif action == 7:
                live_views = [[blob.data], [param.data], [net.blobs["x"].data], []][random.randint(4)]
            elif action == 8:
                for view in live_views:
                    observations.append(view.copy())
                    view *= 0.9
            elif action == 9:
                observations += [top.copy() for _, top in sorted(net.forward(end=random.choice(layers)).items())]
            elif action == 10:
                net.copy_from(weights)
            else:
                net.forward(start=layers[-1])
                observations.append(net.blobs[names[-1]].data.copy())
        results.append(observations)
    return results


def test_random_scripts_match_bvlc(bvlc_prefix, tmp_path):
    jobs = [
        (write_net(tmp_path, DeployNet(seed).text, seed), str(tmp_path / f"{seed}.w")) for seed in range(SCRIPT_COUNT)
    ]
    for job in jobs:
        save_random_weights(*job)
    bvlc_results = call_in_bvlc(bvlc_prefix, run_scripts, jobs)
    for seed, observations in enumerate(zip(run_scripts(jobs), bvlc_results, strict=True)):
        for index, (actual, expected) in enumerate(zip(*observations, strict=True)):
            assert_close(actual, expected, f"script {seed}, observation {index}")


@pytest.fixture
def model_files(tmp_path):
    model = write_net(tmp_path, CHAIN)
    save_random_weights(model, tmp_path / "weights")
    return model, tmp_path / "weights"


def record_calls(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or function(*arguments))
    return calls


def test_forward_replays_blob_once_and_rebuilds_only_modified_kernels(model_files, monkeypatch):
    replays = record_calls(monkeypatch, deferred._Replay, "compute_blob")
    kernel_calls = record_calls(monkeypatch, deferred, "create_kernel")
    net = caffe.Net(*model_files, caffe.TEST)
    for _ in range(3):
        net.forward()
        assert net.blobs["b"].data.any()
    assert (len(replays), len(kernel_calls)) == (1, 2)
    net.params["BatchNorm"][0].data[...] += 1
    net.forward()
    assert [op.node.name for op, *_ in kernel_calls] == ["a", "y", "a"]


def test_forward_propagates_input_reshape(model_files):
    net, eager_net = caffe.Net(*model_files, caffe.TEST), caffe.Net(*model_files, caffe.TEST)
    eager_net.after_forward(lambda position: None)
    for shape in [(2, 4, 9, 5), (1, 4, 2, 2), SHAPE, (2, 4, 9, 5)]:
        for current_net in (net, eager_net):
            current_net.blobs["x"].reshape(*shape)
            current_net.forward(x=np.random.default_rng(0).normal(size=shape))
        assert [blob.shape for blob in net.blobs.values()] == [shape] * 4
        assert_close(net.blobs["y"].data, eager_net.blobs["y"].data)
    assert_close(net.blobs["a"].data, eager_net.blobs["a"].data)
    net.blobs["x"].reshape(1, 5, 3, 3)
    with pytest.raises(caffe.CaffeError, match='layer "a": bottoms of shape'):
        net.forward()


def test_solver_step_preserves_blobs_of_net_with_shared_weights(model_files, tmp_path):
    train = write_net(tmp_path, CHAIN + format_layer("Reduction", "y", "loss", "loss_weight: 1"), "train")
    solver_text = f'net: "{train}" base_lr: 0.1 lr_policy: "fixed" weight_decay: 1'
    solver = caffe.SGDSolver(write_net(tmp_path, solver_text, "solver"))
    solver.net.copy_from(model_files[1])
    net, reference_net = caffe.Net(model_files[0], caffe.TEST), caffe.Net(*model_files, caffe.TEST)
    net.share_with(solver.net)
    for current_net in (net, reference_net):
        current_net.forward(x=np.ones((1, 4, 3, 3)))
    solver.step(1)
    assert_close(net.blobs["a"].data, reference_net.blobs["a"].data)
    assert not np.allclose(net.forward(["a"])["a"], reference_net.blobs["a"].data)


def test_deepcopy_is_independent_of_existing_views(model_files):
    net, ones = caffe.Net(*model_files, caffe.TEST), np.ones((1, 4, 3, 3))
    expected = net.forward(x=-ones)["y"].copy()
    view = net.forward(x=ones)["y"]
    before, copied_net = view.copy(), copy.deepcopy(net)
    assert_close(copied_net.blobs["a"].data, net.blobs["a"].data)
    assert_close(copied_net.forward(x=-ones)["y"], expected)
    copied_net.params["y"][1].data[...] += 1
    assert_close(copied_net.forward()["y"], expected + 1)
    np.testing.assert_array_equal(view, before)
    assert_close(net.forward()["y"], before)


def test_forward_returns_loss_of_weighted_batch_norm(tmp_path):
    settings = "loss_weight: 2 batch_norm_param { eps: 0.25 }"
    text = format_input_layer(x=(1, 3)) + format_layer("BatchNorm", "x", "y", settings)
    net = caffe.Net(write_net(tmp_path, text), caffe.TEST)
    net.blobs["x"].data[...] = 1
    assert net._forward(0, 1) == pytest.approx(2 * 3 / 0.25**0.5)


def test_weights_are_freed_when_net_is_deleted(model_files):
    gc.disable()
    try:
        net = caffe.Net(*model_files, caffe.TEST)
        net.forward()
        weights = weakref.ref(net.params["a"][0].read())
        del net
        assert weights() is None
    finally:
        gc.enable()
