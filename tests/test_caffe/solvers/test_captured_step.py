"""Tests that the traced step matches the fast executor, on the CPU and, under `-m gpu`, as a CUDA graph."""

import re
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

import caffe
from caffe.core.graph import Graph
from caffe.formats.arrays import array_to_datum
from caffe.layer_types.base import LAYER_TYPES
from caffe.solvers import captured_step
from caffe.solvers.solver import Solver
from caffe.solvers.update_rules import UPDATE_RULES
from caffe.system import runtime
from support.training import (
    BATCH_NORM,
    DROPOUT,
    format_data_layer,
    write_datums,
    write_net,
    write_records,
    write_solver,
)

SCALE = 'layer { name: "scale" type: "Scale" bottom: "pool" top: "pool" scale_param { bias_term: true } }'
SHARED_CONVOLUTIONS = "".join(
    f"""layer {{ name: "{name}" type: "Convolution" bottom: "{bottom}" top: "{top}" param {{ name: "shared" }}
      convolution_param {{ num_output: 4 kernel_size: 3 pad: 1 bias_term: false
        weight_filler {{ type: "msra" }} }} }}"""
    for name, bottom, top in (("first", "pool", "middle"), ("second", "middle", "shared_top"))
)
AUGMENT = """layer { name: "augment" type: "Augment" bottom: "data" top: "data" augment_param { rotation: 10 zoom: 0.1
  brightness: 0.2 erase: 0.5 blur: 0.5 low_resolution: 0.5 noise: 0.5 missing_border: 0.5 grey_level: 0.02
  occlusion: 0.5 overlay: 0.5 } }"""
PYTHON_MODULE = """
import caffe
class Identity(caffe.Layer):
    def reshape(self, bottom, top): top[0].reshape(*bottom[0].shape)
    def forward(self, bottom, top): top[0].data[...] = bottom[0].data
    def backward(self, top, propagate_down, bottom): bottom[0].diff[...] = top[0].diff
"""


@pytest.fixture(autouse=True, params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, tmp_path, monkeypatch):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    write_records()
    (caffe.set_mode_gpu if request.param == "cuda" else caffe.set_mode_cpu)()
    yield runtime.get_current_device()
    caffe.set_mode_cpu()


def write_full_net():
    """Write a net with random crops, BatchNorm, Scale, dropout and shared weights."""
    layers = BATCH_NORM + SCALE + DROPOUT + SHARED_CONVOLUTIONS
    path = Path(write_net(transform="crop_size: 8 mirror: true", extra_layers=layers))
    path.write_text(path.read_text().replace('"InnerProduct" bottom: "pool"', '"InnerProduct" bottom: "shared_top"'))


def write_head_net(head_layers):
    Path("net.prototxt").write_text(f"""{format_data_layer()} {AUGMENT}
      layer {{ name: "fc" type: "InnerProduct" bottom: "data" top: "fc"
        inner_product_param {{ num_output: 8 weight_filler {{ type: "xavier" }} }} }}
      layer {{ name: "head" bottom: "fc" bottom: "label" top: "scores" {head_layers} }}
      layer {{ name: "loss" type: "SoftmaxWithLoss" bottom: "scores" bottom: "label" top: "loss" }}""")


def get_weights(solver):
    return [learnable.blob.read().cpu().numpy().copy() for learnable in solver.net.graph.parameters.learnables]


def run_training(executor, precision="float32", resume_path=None, **fields):
    solver = Solver(write_solver(**{"max_iter": 30} | fields))
    solver.use_fast_executor(precision, executor)
    solver.solve(resume_path)
    return solver


def assert_same_training(executor, capsys, tolerance=1e-4, **fields):
    actual = get_weights(run_training(executor, **fields))
    log = capsys.readouterr().err
    assert f"The training step is {executor}." in log and "The step runs without" not in log
    expected = get_weights(run_training("fast", **fields))
    for actual_blob, expected_blob in zip(actual, expected, strict=True):
        assert np.linalg.norm(actual_blob - expected_blob) <= tolerance * np.linalg.norm(expected_blob)


@pytest.mark.parametrize("solver_type", UPDATE_RULES)
def test_captured_step_matches_fast_executor(solver_type, capsys):
    write_full_net()
    momentum = 0.9 if UPDATE_RULES[solver_type].supports_momentum else None
    fields = {"type": solver_type, "momentum": momentum, "base_lr": 0.005, "weight_decay": 0.01, "delta": 1e-4}
    assert_same_training("captured", capsys, iter_size=2, clip_gradients=20, lr_policy="poly", power=1, **fields)


def test_captured_step_matches_fast_executor_in_bfloat16(capsys):
    write_full_net()
    assert_same_training("captured", capsys, precision="bfloat16", type="Nesterov", momentum=0.9, tolerance=0.05)


def test_compiled_step_matches_fast_executor(capsys):
    write_full_net()
    assert_same_training("compiled", capsys, momentum=0.9, base_lr=0.005, weight_decay=0.01, clip_gradients=10)


@pytest.mark.parametrize(
    "head",
    [
        'type: "CosineMargin" cosine_margin_param { num_output: 5 ramp: 20 scale: 4 }',
        """type: "MarginInnerProduct" margin_inner_product_param { num_output: 5 type: DOUBLE base: 10 gamma: 0.5
          power: 1 weight_filler { type: "xavier" } }""",
    ],
    ids=["CosineMargin", "MarginInnerProduct"],
)
def test_captured_step_advances_random_numbers_and_layer_schedules(head, capsys):
    write_head_net(head)
    assert_same_training("captured", capsys, base_lr=0.005)


def test_captured_step_log_matches_fast_executor(capsys):
    write_full_net()
    logs = []
    for executor in ("fast", "captured"):
        run_training(executor, display=7, average_loss=3, clip_gradients=3, test_iter=2, test_interval=10)
        logs.append(re.findall(r"(clipping|loss|lr|accuracy)(?::.*?| = )(\d[\d.e-]*)", capsys.readouterr().err))
    (expected_names, expected_values), (names, values) = (zip(*log, strict=True) for log in logs)
    assert names == expected_names and {"clipping", "loss", "lr", "accuracy"} == set(names)
    np.testing.assert_allclose(np.float64(values), np.float64(expected_values), rtol=1e-3)


@pytest.mark.parametrize("precision", runtime.PRECISIONS)
def test_resumed_run_equals_uninterrupted_run(precision):
    write_full_net()
    fields = {"type": "Adam", "momentum": 0.9, "snapshot": 13, "test_iter": 1, "test_interval": 5, "iter_size": 2}
    expected = get_weights(run_training("captured", precision, **fields))
    resumed = run_training("captured", precision, "out_iter_13.solverstate", snapshot_prefix="resumed", **fields)
    for actual_blob, expected_blob in zip(get_weights(resumed), expected, strict=True):
        np.testing.assert_array_equal(actual_blob, expected_blob)


def test_captured_step_uses_weights_written_between_steps():
    write_full_net()
    weights = []
    for executor in ("fast", "captured"):
        solver = Solver(write_solver(momentum=0.9))
        solver.use_fast_executor("float32", executor)
        solver.step(5)
        solver.net.params["fc"][0].data[...] = 0.01
        solver.step(5)
        weights.append(solver.net.params["fc"][0].data.copy())
    np.testing.assert_allclose(*weights, atol=1e-5)


def hold_parameter_array(solver):
    weights = solver.net.params["fc"][0].data
    solver.step(4)
    return weights


def scale_weights_in_callback(solver):
    def scale_weights():
        solver.net.params["fc"][0].data[...] *= 0.5

    solver.add_callback(scale_weights)
    solver.step(4)


def add_gradient_callback_later(solver):
    def scale_gradient():
        solver.net.params["fc"][0].diff[...] *= 10

    solver.step(1)
    solver.add_callback(lambda: None, scale_gradient)
    solver.step(3)


def change_settings_later(solver):
    solver.step(1)
    solver.param.momentum = solver.param.weight_decay = 0.5
    solver.step(3)


def write_input_batches(solver):
    for batch in np.random.default_rng(0).normal(size=(4, *solver.net.blobs["data"].shape)):
        solver.net.blobs["data"].data[...] = batch
        solver.step(1)


@pytest.mark.parametrize(
    "run_script",
    [
        hold_parameter_array,
        scale_weights_in_callback,
        add_gradient_callback_later,
        change_settings_later,
        write_input_batches,
    ],
)
def test_scripted_training_matches_fast_executor(run_script):
    path = Path(write_net())
    if run_script is write_input_batches:
        path.write_text("""
          layer { name: "in" type: "Input" top: "data" top: "label"
            input_param { shape { dim: 4 dim: 3 } shape { dim: 4 } } }
          layer { name: "fc" type: "InnerProduct" bottom: "data" top: "fc" inner_product_param { num_output: 2 } }
          layer { name: "loss" type: "SoftmaxWithLoss" bottom: "fc" bottom: "label" top: "loss" }""")
    weights = []
    for executor in ("fast", "captured"):
        solver = Solver(write_solver(momentum=0.9))
        solver.use_fast_executor("float32", executor)
        run_script(solver)
        weights.append(solver.net.params["fc"][0].data.copy())
    np.testing.assert_allclose(*weights, atol=1e-5)
    if run_script is write_input_batches:
        assert solver._runner.executor_name == "captured"


def test_snapshot_before_first_iteration_records_requested_executor():
    write_net()
    solver = Solver(write_solver())
    solver.use_fast_executor("float32", "captured")
    solver.snapshot()
    assert solver.restore("out_iter_0.solverstate").executor == "captured"


def test_invalid_label_raises_before_next_snapshot():
    image = np.zeros((3, 10, 10), np.uint8)
    write_datums("db", (array_to_datum(image, 7 if index == 30 else 1) for index in range(40)))
    write_net()
    with pytest.raises(caffe.CaffeError, match='layer "loss": label 7 is outside the range 0 to 4'):
        run_training("captured", snapshot=5)
    assert [path.name for path in Path().glob("*.caffemodel")] == ["out_iter_5.caffemodel"]


def test_nan_loss_error_matches_fast_executor():
    write_net()
    messages = []
    for executor in ("fast", "captured"):
        with pytest.raises(caffe.CaffeError, match=r"the loss is \w+ at iteration") as error:
            run_training(executor, base_lr=1e20)
        messages.append(str(error.value))
    assert messages[0] == messages[1] and not list(Path().glob("*.caffemodel"))


def test_results_are_collected_only_when_queue_is_full(monkeypatch):
    write_net()
    monkeypatch.setattr(captured_step, "MAX_PENDING_ITERATIONS", 12)
    collect_results = captured_step.CapturedStep.collect_results
    batch_sizes = []

    def count_results(step):
        results = list(collect_results(step))
        batch_sizes.append(len(results))
        return results

    monkeypatch.setattr(captured_step.CapturedStep, "collect_results", count_results)
    run_training("captured")
    assert [size for size in batch_sizes if size] == [12, 12, 6]


def test_stop_request_snapshots_queued_iterations():
    write_net()
    solver = Solver(write_solver(max_iter=30))
    solver.use_fast_executor("float32", "captured")
    solver.report_progress = lambda: setattr(solver, "stop_requested", solver.iter == 6)
    solver.solve()
    stopped = caffe.Net("net.prototxt", "out_iter_7.caffemodel", caffe.TRAIN)
    expected = run_training("fast", max_iter=7, snapshot_prefix="expected")
    np.testing.assert_allclose(stopped.params["fc"][0].data, expected.net.params["fc"][0].data, atol=1e-5)


def test_python_layer_triggers_logged_eager_fallback(capsys, monkeypatch):
    Path("identity_layer.py").write_text(PYTHON_MODULE)
    monkeypatch.syspath_prepend(Path.cwd())
    layer = """layer { name: "identity" type: "Python" bottom: "pool" top: "copy"
      python_param { module: "identity_layer" layer: "Identity" } }"""
    write_net(extra_layers=layer)
    assert run_training("captured").iter == 30
    assert 'runs eagerly, because the Python layer "identity" cannot be traced' in capsys.readouterr().err
    untraceable_types = {name for name, layer_type in LAYER_TYPES.items() if not layer_type.is_traceable}
    detection_types = {"DetectionOutput", "Proposal", "ROIPooling", "YoloDetectionOutput", "Yolov3DetectionOutput"}
    assert untraceable_types == {"Filter", "HDF5Output", "MemoryData", "Python", "BoxGroupOutput"} | detection_types


def test_batch_shape_change_triggers_eager_fallback(capsys):
    images = [np.full((3, size, size), size, np.uint8) for size in (10, 10, 12)]
    write_datums("db", (array_to_datum(image, 1) for image in images))
    path = Path(write_net(batch_size=1))
    path.write_text(path.read_text().replace("kernel_size: 2 stride: 2", "global_pooling: true"))
    assert_same_training("captured", capsys)


@pytest.mark.parametrize("uses_random_sampling", [False, True])
@pytest.mark.parametrize("phase", [caffe.TRAIN, caffe.TEST])
@pytest.mark.parametrize("transform", ["", "mirror: true", "crop_size: 7 mirror: true"])
def test_resident_batches_equal_streamed_batches(device, transform, phase, uses_random_sampling):
    Path("net.prototxt").write_text(format_data_layer(5, transform))
    batches = []
    for max_bytes, expected_bytes in ((6899, 0), (6900, 6900)):
        caffe.set_random_seed(0)
        (node,) = Graph(caffe.formats.upgrade.read_net("net.prototxt"), shard=(1, 3)).nodes
        node.layer.transform.training, node.layer.uses_random_sampling = phase == caffe.TRAIN, uses_random_sampling
        assert node.layer.load_onto_device(device, max_bytes) == expected_bytes
        batches.append([top for _ in range(8) for top in node.run([], device, torch.float32, with_grad=False)[0]])
    assert all(torch.equal(streamed, resident) for streamed, resident in zip(*batches, strict=True))


@pytest.mark.parametrize("order", ["", "shuffle: true rand_skip: 4"])
def test_resident_image_list_equals_streamed_image_list(device, order):
    for index, image in enumerate(np.random.default_rng(0).integers(256, size=(4, 9, 8, 3), dtype=np.uint8)):
        cv2.imwrite(f"{index}.png", image)
    Path("list.txt").write_text("".join(f"{label * 3 % 4}.png {label}\n" for label in range(11)))
    Path("net.prototxt").write_text(
        f"""layer {{ name: "data" type: "ImageData" top: "data" top: "label"
          transform_param {{ crop_size: 7 mirror: true }}
          image_data_param {{ source: "list.txt" batch_size: 5 {order} }} }}"""
    )
    batches = []
    for max_bytes, expected_bytes in ((863, 0), (864, 864)):  # a repeated file is stored once
        caffe.set_random_seed(0)
        (node,) = Graph(caffe.formats.upgrade.read_net("net.prototxt"), shard=(1, 3)).nodes
        node.layer.transform.training = True
        assert node.layer.load_onto_device(device, max_bytes) == expected_bytes
        batches.append([top for _ in range(8) for top in node.run([], device, torch.float32, with_grad=False)[0]])
    assert all(torch.equal(streamed, resident) for streamed, resident in zip(*batches, strict=True))
