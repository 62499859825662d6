"""The logic around CUDA graphs and cuDNN's fused kernel, with CPU substitutes for both. tests/gpu has the rest."""

import pytest
import torch
import torch.nn.functional as F

from caffe.fast import FastNet
from caffe.inference import cudnn
from caffe.inference.program import Program
from caffe.system import cuda_graphs
from caffe.system.cuda_graphs import MAX_GRAPH_COUNT, WARM_UP_CALLS, CapturedFunction
from caffe.system.runtime import CPU
from support.deploy_nets import format_conv, format_pool, save_random_weights
from support.net_runs import format_input_layer, format_layer, write_net

NET = "".join([
    format_input_layer(x=(2, 3, 8, 8)),
    format_conv("a", "x"), format_layer("ReLU", "a", "a", name="relu_a"),
    format_conv("b", "a", stride=2), format_layer("ReLU", "b", "b", name="relu_b"), format_pool("pool", "b"),
    format_conv("y", "pool"),
])  # fmt: skip


@pytest.fixture
def recordings(monkeypatch):
    """Replace CUDA graphs by functions that, like them, overwrite one result. Return the list of those results."""
    results = []

    def record_graph(function, device, description):
        results.append(result := function())
        return lambda: [output.copy_(values) for output, values in zip(result, function(), strict=True)]

    monkeypatch.setattr(cuda_graphs, "record_cuda_graph", record_graph)
    return results


def test_captured_function_records_recurring_shapes_and_preserves_earlier_results(recordings):
    function = CapturedFunction(lambda inputs: [2 * inputs[0]], CPU)
    sizes = [9, *list(range(1, MAX_GRAPH_COUNT + 2)) * (WARM_UP_CALLS + 3)]
    inputs = [torch.full((size,), float(index)) for index, size in enumerate(sizes)]
    outputs = [function([tensor])[0] for tensor in inputs]
    assert [output.tolist() for output in outputs] == [[2 * index] * size for index, size in enumerate(sizes)]
    assert [tensor[0] for tensor in inputs] == list(range(len(sizes)))
    assert [len(output) for (output,) in recordings] == list(range(1, MAX_GRAPH_COUNT + 1))


def test_captured_function_runs_eagerly_after_failed_recording(monkeypatch, capsys):
    def raise_error(device):
        raise RuntimeError("operation not permitted\nwhen stream is capturing")

    monkeypatch.setattr(torch.cuda, "device", raise_error)
    function = CapturedFunction(lambda inputs: [inputs[0] + 1], CPU)
    assert [function([torch.tensor(value)])[0].item() for value in range(8)] == list(range(1, 9))
    assert capsys.readouterr().err.count("without a CUDA graph, which failed: RuntimeError: operation not") == 1


def convolve_like_cudnn(*arguments):
    return F.conv2d(*arguments).relu().nan_to_num(0)


def raise_unsupported(*arguments):
    raise RuntimeError("no engine")


@pytest.mark.parametrize(
    ("convolve", "fused_seconds", "first_value", "reason"),
    [
        (convolve_like_cudnn, 1, 0, None),
        (convolve_like_cudnn, 3, 0, "that is slower"),
        (convolve_like_cudnn, 1, torch.nan, "the result differs by nan"),
        (F.conv2d, 1, 0, "the result differs"),
        (raise_unsupported, 1, 0, "RuntimeError: no engine"),
    ],
)
def test_fused_convolution_is_used_only_if_correct_and_faster(
    tmp_path, monkeypatch, capsys, convolve, fused_seconds, first_value, reason
):
    calls = []
    monkeypatch.setattr(torch, "cudnn_convolution_relu", lambda *arguments: calls.append(1) or convolve(*arguments))
    monkeypatch.setattr(cudnn, "_time_kernel", lambda kernel, _: fused_seconds if "fused" in kernel.__name__ else 2)
    model = write_net(tmp_path, NET)
    save_random_weights(model, tmp_path / "weights")
    net = FastNet(model, tmp_path / "weights", device=CPU)
    program = Program(cudnn.fuse_convolution_activations(net._runner.op_graph, torch.float32), CPU, torch.float32)
    x = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    x[0, 0, 0, 0] = first_value
    for _ in range(2):
        calls.clear()
        torch.testing.assert_close(program([x])[0], net(x=x)["y"], equal_nan=True)
    assert len(calls) == (0 if reason else 2)
    log = capsys.readouterr().err
    assert log.count("is not fused with its ReLU") == log.count(f"): {reason}") == (2 if reason else 0)
