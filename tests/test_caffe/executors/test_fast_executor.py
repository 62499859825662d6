"""Features of FastExecutor and FastNet: bfloat16, pruning, layer reordering and device independence."""

from pathlib import Path

import numpy as np
import pytest
import torch

import caffe
from caffe.cli import main
from caffe.core.graph import Graph
from caffe.executors.fused import FastExecutor
from caffe.fast import FastNet
from caffe.proto import caffe_pb2 as pb
from caffe.solvers.solver import Solver
from caffe.solvers.update_rules import UPDATE_RULES
from caffe.solvers.updater import Updater
from caffe.system import runtime
from support.training import BATCH_NORM, DROPOUT, read_weights, write_net, write_records, write_solver

DEPLOY = """
layer { name: "data" type: "Input" top: "data" input_param { shape { dim: [2, 3, 9, 9] } } }
layer { name: "conv" type: "Convolution" bottom: "data" top: "conv"
  convolution_param { num_output: 4 kernel_size: 3 weight_filler { type: "msra" } } }
layer { name: "relu" type: "ReLU" bottom: "conv" top: "rectified" }
layer { name: "pool" type: "Pooling" bottom: "rectified" top: "pool" pooling_param { kernel_size: 2 stride: 2 } }
layer { name: "fc" type: "InnerProduct" bottom: "pool" top: "fc"
  inner_product_param { num_output: 6 weight_filler { type: "msra" } } }
layer { name: "relu2" type: "ReLU" bottom: "fc" top: "fc" }
"""
HEAD = """layer { name: "head" type: "InnerProduct" bottom: "fc" top: "head"
  inner_product_param { num_output: 3 weight_filler { type: "msra" } } }"""


@pytest.fixture(autouse=True)
def net(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    caffe.set_random_seed(0)
    Path("deploy.prototxt").write_text(DEPLOY)
    net = caffe.Net("deploy.prototxt", caffe.TEST)
    net.save("weights")
    return net


@pytest.mark.parametrize("outputs", [["fc"], ["conv", "fc"], ["rectified", "pool"], ["data", "conv", "rectified"]])
@pytest.mark.parametrize("batch", [1, 5])
def test_fast_net_matches_pycaffe_for_any_outputs_and_batch_size(net, outputs, batch):
    data = np.random.default_rng(0).standard_normal((batch, 3, 9, 9), np.float32)
    results = FastNet("deploy.prototxt", "weights", outputs)(data=data.copy())
    net.blobs["data"].reshape(*data.shape)
    expected = net.forward(outputs, data=data)
    assert list(results) == outputs
    for name in outputs:
        np.testing.assert_allclose(results[name], expected[name], atol=1e-6)


def test_fast_net_requires_weights_only_for_required_layers():
    Path("longer.prototxt").write_text(DEPLOY + HEAD)
    assert FastNet("longer.prototxt", "weights", ["fc"])(data=np.ones((1, 3, 9, 9)))["fc"].shape == (1, 6)
    with pytest.raises(caffe.CaffeError, match=r"no weights for these layers of longer\.prototxt: head"):
        FastNet("longer.prototxt", "weights")


def test_bfloat16_approximates_float32():
    data = np.random.default_rng(0).standard_normal((8, 3, 9, 9), np.float32)
    exact, reduced = (FastNet("deploy.prototxt", "weights", precision=p)(data=data)["fc"] for p in runtime.PRECISIONS)
    assert reduced.dtype == torch.float32
    assert 1e-4 < (reduced - exact).norm() / exact.norm() < 1e-2


def test_bfloat16_training_updates_float32_weights_and_cached_copy():
    write_records(image_size=10, record_count=600, class_count=300)  # bfloat16 cannot represent all labels above 256
    net_path = Path(write_net(batch_size=50))
    net_path.write_text(net_path.read_text().replace("num_output: 5", "num_output: 300"))
    weights = {}
    for precision in runtime.PRECISIONS:
        solver = Solver(write_solver(momentum=0.9, base_lr=1e-4))
        solver.use_fast_executor(precision)
        initial_weights = solver.net.params["fc"][0].data.copy()
        solver.step(12)
        blob = solver.net.params["fc"][0]
        if precision == "bfloat16":
            assert torch.equal(blob.values.bfloat16_copy, blob.read().bfloat16())
        weights[precision] = blob.data - initial_weights
    # bfloat16 weights would round these updates away.
    assert np.median(np.abs(weights["float32"] / initial_weights)) < 2**-9
    assert np.linalg.norm(weights["bfloat16"] - weights["float32"]) < 0.02 * np.linalg.norm(weights["float32"])


@pytest.mark.parametrize(
    ("line", "flags", "expected"),
    [
        ("", [], "float32"),
        ("# precision: auto", [], "bfloat16"),
        ("# precision: auto", ["-precision", "float32"], "float32"),
        ("", ["-precision=auto"], "bfloat16"),
    ],
)
@pytest.mark.parametrize("has_bfloat16", [True, False])
def test_train_uses_bfloat16_only_if_requested_and_supported(line, flags, expected, has_bfloat16, monkeypatch, capsys):
    monkeypatch.setattr(runtime, "_has_bfloat16", lambda device: has_bfloat16)
    write_records()
    write_net(extra_layers=BATCH_NORM + DROPOUT)
    main(["train", "-solver", write_solver(text=line), *flags])
    assert f"Precision: {expected if has_bfloat16 else 'float32'}" in capsys.readouterr().err
    assert all(np.isfinite(blob).all() for blob in read_weights("out_iter_10.caffemodel").values())


@pytest.mark.parametrize("solver_type", UPDATE_RULES)
def test_solver_step_uses_only_device_tensors(solver_type, monkeypatch):
    """Run a step on the meta device, which, like a GPU, rejects operations with CPU tensors."""
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda device_type: False)  # it raises an error for meta
    write_records()
    text = Path(write_net(transform="crop_size: 8", extra_layers=BATCH_NORM)).read_text()
    text = text.replace("SoftmaxWithLoss", "EuclideanLoss").replace("num_output: 5", "num_output: 1")
    Path("net.prototxt").write_text(text)
    graph, device = Graph.from_file("net.prototxt", caffe.TRAIN), torch.device("meta")
    updater = Updater(pb.SolverParameter(type=solver_type, weight_decay=0.1), graph.parameters.learnables)
    for _ in range(2):
        loss, _ = FastExecutor(graph, device, "bfloat16").run(backward=True)
        updater.apply_update(0.1, 1, 0, device, store_updates=False)
    blobs = [learnable.blob for learnable in graph.parameters.learnables]
    assert {loss.device, *(blob.read().device for blob in blobs)} == {device}
