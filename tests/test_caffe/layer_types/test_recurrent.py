"""LSTM and RNN beyond one layer's pass: states, training, caffemodels and export. See also test_layers.py."""

import logging
from pathlib import Path

import h5py
import numpy as np
import pytest

import caffe
from caffe.cli import main
from caffe.fast import FastNet
from support.bvlc import run_bvlc
from support.net_runs import assert_close, format_input_layer, format_layer, get_net_error, write_net
from support.training import compute_max_relative_error, read_weights, write_initial_weights, write_solver

FILLERS = 'weight_filler { type: "gaussian" std: 0.5 } bias_filler { type: "gaussian" }'
RECURRENT_TYPES = ["LSTM", "RNN"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def format_recurrent_layer(layer_type, bottoms="x cont", tops="y", settings=""):
    return format_layer(layer_type, bottoms, tops, f"recurrent_param {{ num_output: 3 {FILLERS} {settings} }}")


def create_net(layer_type, step_count=10, prefix=""):
    inputs = format_input_layer(x=(step_count, 2, 4), cont=(step_count, 2))
    caffe.set_random_seed(0)
    return caffe.Net(write_net(Path(), prefix + inputs + format_recurrent_layer(layer_type)), caffe.TEST)


def draw_inputs(step_count=10):
    return {"x": np.random.default_rng(0).normal(size=(step_count, 2, 4)), "cont": np.ones((step_count, 2))}


@pytest.mark.parametrize("layer_type", RECURRENT_TYPES)
def test_single_step_passes_equal_one_pass_over_sequence(layer_type):
    inputs = draw_inputs()
    expected = create_net(layer_type).forward(**inputs)["y"]
    net = create_net(layer_type, step_count=1)
    steps = [net.forward(x=x[None], cont=np.ones((1, 2)))["y"].copy() for x in inputs["x"]]
    assert_close(np.concatenate(steps), expected)


@pytest.mark.parametrize("layer_type", RECURRENT_TYPES)
def test_backward_pass_that_repeats_forward_pass_leaves_states_unchanged(layer_type):
    inputs = draw_inputs(2)
    reference = create_net(layer_type, 2)
    net = create_net(layer_type, 2, prefix="force_backward: true\n")
    weights = net.params[layer_type][0].data  # a live view makes `backward` repeat the forward pass
    for _ in range(3):
        assert_close(net.forward(**inputs)["y"], reference.forward(**inputs)["y"])
        net.backward(y=np.ones((2, 2, 3)))
    assert weights.any()


def test_changed_stream_count_resets_states():
    inputs = {name: array[:, :1] for name, array in draw_inputs().items()}
    used_net, new_net = create_net("LSTM"), create_net("LSTM")
    used_net.forward(**draw_inputs())
    for net in (used_net, new_net):
        for name, array in inputs.items():
            net.blobs[name].reshape(*array.shape)
    assert_close(used_net.forward(**inputs)["y"], new_net.forward(**inputs)["y"])


def write_training_net(layer_type):
    rng = np.random.default_rng(0)
    with h5py.File("data.h5", "w") as file:
        file["words"], file["label"] = rng.integers(5, size=(2, 24, 2)).astype(np.float32)
        file["cont"] = (np.arange(48).reshape(24, 2) % 37 > 0).astype(np.float32)  # sequences span batches
    Path("files.txt").write_text("data.h5\n")
    layers = [
        format_layer("HDF5Data", "", "words cont label", 'hdf5_data_param { source: "files.txt" batch_size: 8 }'),
        format_layer("Embed", "words", "x", f"embed_param {{ input_dim: 5 num_output: 4 {FILLERS} }}"),
        format_recurrent_layer(layer_type),
        format_layer("InnerProduct", "y", "scores", f"inner_product_param {{ num_output: 5 axis: 2 {FILLERS} }}"),
        format_layer("SoftmaxWithLoss", "scores label", "loss", "softmax_param { axis: 2 }"),
    ]
    write_net(Path(), "".join(layers))


@pytest.mark.parametrize("layer_type", RECURRENT_TYPES)
def test_training_matches_bvlc(bvlc_prefix, layer_type, caplog):
    write_training_net(layer_type)
    flags = ["-weights", write_initial_weights(), "-solver", "solver.prototxt"]
    write_solver(base_lr=0.5, momentum=0.9, snapshot_prefix="bvlc")
    run_bvlc(bvlc_prefix, "caffe", "train", *flags)
    write_solver(base_lr=0.5, momentum=0.9)
    with caplog.at_level(logging.INFO, "caffe"):
        main(["train", *flags, "-executor", "captured"])
    expected = read_weights("bvlc_iter_10.caffemodel")
    assert compute_max_relative_error(read_weights("out_iter_10.caffemodel"), expected) < 1e-4
    assert compute_max_relative_error(read_weights("start.caffemodel"), expected) > 0.1
    assert f'runs eagerly, because the {layer_type} layer "{layer_type}" cannot be traced' in caplog.text
    assert not caffe.Net("net.prototxt", caffe.TEST).copy_from("bvlc_iter_10.caffemodel").missing


def test_captured_step_with_exposed_states_matches_fast_executor():
    sources = "dummy_data_param { shape { dim: [9, 2, 4] } shape { dim: [9, 2] } shape { dim: [1, 2, 3] }"
    sources += ' shape { dim: [1, 2, 3] } data_filler { type: "uniform" } }'
    layers = [
        format_layer("DummyData", "", "x cont h0 c0", sources),
        format_recurrent_layer("LSTM", "x cont h0 c0", "y h c", "expose_hidden: true"),
        format_layer("Reduction", "y", "loss", "loss_weight: 1"),
    ]
    write_net(Path(), "".join(layers))
    for executor in ("fast", "captured"):
        main(["train", "-solver", write_solver(max_iter=3, snapshot_prefix=executor), "-executor", executor])
    weights = [read_weights(f"{executor}_iter_3.caffemodel") for executor in ("fast", "captured")]
    assert compute_max_relative_error(*weights) < 1e-5
    state = caffe.proto.caffe_pb2.SolverState.FromString(Path("captured_iter_3.solverstate").read_bytes())
    assert state.continuation.executor == "captured"


def test_onnx_file_and_fast_net_match_first_pass():
    shapes = {"x": (3, 2, 4), "cont": (3, 2), "static": (2, 5), "h0": (1, 2, 3), "gates": (1, 2, 12), "flags": (1, 2)}
    layers = [
        format_input_layer(**shapes),
        format_recurrent_layer("LSTM", "x cont static", "hidden"),
        format_recurrent_layer("RNN", "hidden cont h0", "y h", "expose_hidden: true"),
        format_layer("LSTMUnit", "h gates flags", "unit_c unit_h"),
    ]
    net = caffe.Net(write_net(Path(), "".join(layers)), caffe.TEST)
    rng = np.random.default_rng(0)
    inputs = {name: rng.integers(2, size=shape).astype(np.float32) for name, shape in shapes.items()}
    expected = net.forward(**inputs)
    caffe.to_onnx(net, "net.onnx")
    net.save("net.caffemodel")
    import onnxruntime  # after an export, which disables its telemetry

    results = onnxruntime.InferenceSession("net.onnx").run(net.outputs, inputs)
    fast_results = FastNet("net.prototxt", "net.caffemodel")(**inputs)
    for name, result in zip(net.outputs, results, strict=True):
        assert_close(result, expected[name], name)
        assert_close(fast_results[name].numpy(), expected[name], name)


@pytest.mark.parametrize(
    ("bottoms", "tops", "settings", "message"),
    [
        ("x x", "y", "", "(the continuation indicators) has shape (3, 2, 4); expected (3, 2)"),
        ("x cont x", "y", "", "(the static input) has shape (3, 2, 4); expected (2, 2, 4)"),
        ("x cont", "y h c", "expose_hidden: true", "expected 4 or 5 bottoms and 3 top(s)"),
        ("x cont x x", "y h c", "expose_hidden: true", "(an initial state) has shape (3, 2, 4); expected (1, 2, 3)"),
    ],
)
def test_lstm_rejects_invalid_bottoms(tmp_path, bottoms, tops, settings, message):
    text = format_input_layer(x=(3, 2, 4), cont=(3, 2)) + format_recurrent_layer("LSTM", bottoms, tops, settings)
    assert message in get_net_error(tmp_path, text)
