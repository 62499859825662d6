"""CosineMargin and the solver features that BVLC Caffe lacks, compared with NumPy and PyTorch's optimisers."""

import math

import numpy as np
import pytest
import torch

import caffe
from caffe.core.graph import Graph
from caffe.executors.fused import FastExecutor
from caffe.proto import caffe_pb2 as pb
from caffe.solvers.lr_policy import LearningRateSchedule
from caffe.solvers.solver import Solver
from support.net_runs import assert_close, format_input_layer, format_layer, write_net
from support.training import BATCH_NORM, write_records, write_solver
from support.training import write_net as write_training_net

SCALE = """layer { name: "scale" type: "Scale" bottom: "pool" top: "pool"
  scale_param { bias_term: true filler { type: "gaussian" } bias_filler { type: "gaussian" } } }
layer { name: "after" type: "ReLU" bottom: "pool" top: "pool" }"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    caffe.set_random_seed(0)


@pytest.mark.parametrize(("phase", "margins"), [(caffe.TRAIN, [0.2, 0.4, 0.4]), (caffe.TEST, [0, 0])])
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.1)])
def test_cosine_margin_matches_numpy(tmp_path, phase, margins, precision, tolerance):
    x = np.random.default_rng(0).standard_normal((3, 6), np.float32)
    labels = [0, 257, 299]  # bfloat16 cannot represent 257
    settings = "cosine_margin_param { num_output: 300 margin: 0.4 scale: 8 ramp: 2 }"
    text = format_input_layer(x=x.shape, label=(3,)) + format_layer("CosineMargin", "x label", "y", settings)
    graph = Graph.from_file(write_net(tmp_path, text), phase)
    weights = graph.nodes[-1].layer.blobs[0].data
    executor = FastExecutor(graph, torch.device("cpu"), precision)
    cosines = np.array([[row @ w / math.sqrt((row @ row) * (w @ w)) for w in weights] for row in x])
    for margin in margins:
        scores = executor.run(inputs={"x": torch.tensor(x), "label": torch.tensor(labels).float()})[1]["y"]
        np.testing.assert_allclose(scores, 8 * (cosines - margin * np.eye(300)[labels]), atol=tolerance)


def test_cosine_policy_applies_warm_up():
    schedule = LearningRateSchedule(pb.SolverParameter(base_lr=2, lr_policy="cosine", max_iter=600, warmup_iter=4))
    rates = [schedule.compute_rate(iteration) for iteration in (0, 1, 3, 200, 300, 600)]
    assert rates == pytest.approx([0.5, 1, 2, 1.5, 1, 0], abs=1e-3)


@pytest.mark.parametrize("solver_type", ["AdamW", "Muon"])
def test_update_rule_matches_pytorch_optimizer(solver_type):
    write_records()
    write_training_net()
    solver = Solver(write_solver(type=solver_type, momentum=0.9, weight_decay=0.5, base_lr=0.01))
    blobs = [solver.net.params["conv"][0], *solver.net.params["fc"]]
    initial_weights = [blob.data.copy() for blob in blobs]
    *matrices, bias = copies = [torch.tensor(x.reshape(len(x), -1)) for x in initial_weights]
    options = {"lr": 0.01, "weight_decay": 0.5}
    optimizers = [torch.optim.AdamW(copies if solver_type == "AdamW" else [bias], **options)]
    if solver_type == "Muon":
        optimizers.append(torch.optim.Muon(matrices, momentum=0.9, adjust_lr_fn="match_rms_adamw", **options))

    rng = np.random.default_rng(0)

    def step_reference_optimizers():
        for copy, blob in zip(copies, blobs, strict=True):
            blob.diff[...] = rng.normal(size=blob.shape)  # of full rank, or Muon would magnify rounding errors
            copy.grad = torch.tensor(blob.diff).reshape(copy.shape)
        for optimizer in optimizers:
            optimizer.step()

    solver.add_callback(lambda: None, step_reference_optimizers)
    solver.step(6)
    for copy, blob, initial in zip(copies, blobs, initial_weights, strict=True):
        error = np.linalg.norm(blob.data - copy.numpy().reshape(initial.shape)) / np.linalg.norm(blob.data - initial)
        assert error < (1e-3 if solver_type == "AdamW" or copy is bias else 0.05)  # PyTorch's Muon works in bfloat16


def test_fused_batch_norm_and_scale_match_separate_layers():
    write_records()
    write_training_net(extra_layers=BATCH_NORM + SCALE)
    separate, fused = (Solver(write_solver(momentum=0.9)) for _ in range(2))
    fused.use_fast_executor("float32")
    plan = FastExecutor(fused.net.graph, torch.device("cpu")).plan
    assert "scale" not in [step.node.name for step in plan.steps]
    for solver in (separate, fused):
        solver.step(5)
    for name, blobs in separate.net.params.items():
        for blob, other in zip(blobs, fused.net.params[name], strict=True):
            assert_close(other.data, blob.data)
