"""The layers of CTPN, caffe_ocr and CRNN, compared with naive loops."""

import itertools

import numpy as np
import pytest

import caffe
from caffe.fast import FastNet
from support.export_nets import build_net as build_export_net
from support.net_runs import assert_close, format_input_layer, format_layer, get_net_error


def test_transpose_and_reverse_match_numpy(build_net, rng):
    x = rng.normal(size=(2, 3, 4, 5))
    net = build_net("Transpose", "transpose_param { dim: [3, 2, 0, 1] }", x=x)
    assert_close(net.forward()["y"], x.transpose(3, 2, 0, 1))
    assert_close(build_net("Reverse", "", x=x).forward()["y"], x[::-1])
    assert_close(build_net("Reverse", "reverse_param { axis: 2 }", x=x).forward()["y"], x[:, :, ::-1])


@pytest.mark.parametrize("step_count", [3, 9])
def test_lstm_matches_naive_loop_in_every_pass(build_net, rng, step_count):
    x = rng.normal(size=(step_count, 2, 5))
    net = build_net("Lstm", "lstm_param { num_output: 3 }", x=x)
    input_weight, hidden_weight, bias = (blob.data for blob in net.params["tested"])
    hidden = cell = np.zeros((2, 3))
    expected = []
    for step_input in x:
        gates = step_input @ input_weight.T + hidden @ hidden_weight.T + bias
        input_gate, forget_gate, output_gate = np.split(1 / (1 + np.exp(-gates[:, :9])), 3, 1)
        cell = forget_gate * cell + input_gate * np.tanh(gates[:, 9:])
        hidden = output_gate * np.tanh(cell)
        expected.append(hidden)
    for _ in range(2):
        assert_close(net.forward()["y"], expected)


def test_continuation_indicator_is_zero_at_first_step(build_net):
    net = build_net("ContinuationIndicator", "continuation_indicator_param { time_step: 3 batch_size: 2 }")
    assert net.forward()["y"].tolist() == [[0, 0], [1, 1], [1, 1]]


@pytest.mark.parametrize(
    ("settings", "blank_index"), [("", 0), ("blank_index: -1", 2), ("blank_index: 1 ctc_merge_repeated: false", 1)]
)
def test_ctc_greedy_decoder_matches_naive_loop(build_net, rng, settings, blank_index):
    x = rng.normal(size=(12, 4, 3))
    expected = np.full((4, 12, 1, 1), -1)
    for stream, path in enumerate(x.argmax(2).T):
        labels = path if "false" in settings else [label for label, _ in itertools.groupby(path)]
        labels = [label for label in labels if label != blank_index]
        expected[stream, : len(labels), 0, 0] = labels
    assert_close(build_net("CTCGreedyDecoder", f"ctc_decoder_param {{ {settings} }}", x=x).forward()["y"], expected)


@pytest.mark.parametrize(
    ("layer_type", "settings", "expected_message"),
    [
        ("Transpose", "transpose_param { dim: [1, 0] }", "expected a permutation"),
        ("Lstm", "lstm_param { num_output: 2 clipping_threshold: 1 }", "clipping_threshold is 1"),
        ("CTCGreedyDecoder", "ctc_decoder_param { blank_index: 4 }", "blank_index is 4"),
    ],
)
def test_sequence_layers_reject_invalid_settings(tmp_path, layer_type, settings, expected_message):
    text = format_input_layer(x=(2, 3, 4)) + format_layer(layer_type, settings=settings)
    assert expected_message in get_net_error(tmp_path, text)


def test_sequence_layers_run_on_fast_net_and_export_to_onnx(tmp_path, rng):
    layers = [
        ("steps", "Transpose", "x", "transpose_param { dim: [2, 0, 1] }"),
        ("hidden", "Lstm", "steps", "lstm_param { num_output: 3 }"),
        ("indicators", "ContinuationIndicator", "", "continuation_indicator_param { time_step: 3 batch_size: 2 }"),
        ("scores", "LSTM", "hidden indicators", "recurrent_param { num_output: 4 }"),
        ("labels", "CTCGreedyDecoder", "scores", ""),
    ]
    net = build_export_net(tmp_path, layers, {"x": (2, 5, 3)})
    x = rng.standard_normal((2, 5, 3), np.float32)
    expected = net.forward(x=x)["labels"]
    net.save(str(tmp_path / "net.caffemodel"))
    fast_net = FastNet(tmp_path / "net.prototxt", tmp_path / "net.caffemodel")
    assert_close(fast_net(x=x)["labels"].numpy(), expected)
    caffe.to_onnx(net, tmp_path / "net.onnx")

    import onnxruntime  # after an export, which disables its telemetry

    inputs = {"x": x, "indicators": net.blobs["indicators"].data}
    assert_close(onnxruntime.InferenceSession(tmp_path / "net.onnx").run(None, inputs)[0], expected)
