"""Tests of the compiled 1x1 and depthwise convolutions against direct convolution in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from caffe.cpu_kernels import depthwise, pointwise
from caffe.cpu_kernels.depthwise import DepthwiseConvolution
from caffe.cpu_kernels.pointwise import PointwiseConvolution
from caffe.cpu_kernels.thread_pool import can_run_kernels, run_on_threads
from caffe.fast import FastNet
from support.deploy_nets import save_random_weights
from support.net_runs import assert_close, format_input_layer, format_layer, write_net

pytestmark = pytest.mark.skipif(not can_run_kernels(), reason="needs AVX2 and GNU OpenMP")


@pytest.mark.parametrize("seed", range(20))
def test_pointwise_convolution_matches_direct_convolution(seed):
    rng = np.random.default_rng(seed)
    group_count, tap_count, group_size, height, width = rng.integers((1, 1, 16, 2, 3), (4, 40, 60, 25, 25)).tolist()
    output_count = group_count * group_size
    shapes = (1, group_count * tap_count, height, width), (output_count, tap_count, 1, 1), (output_count,)
    bottom, weights, bias = (torch.tensor(rng.normal(size=shape)) for shape in shapes)
    convolve = PointwiseConvolution(weights.float(), bias.float(), group_count)
    actual = convolve(bottom.float().contiguous(memory_format=torch.channels_last))
    np.testing.assert_allclose(actual, F.conv2d(bottom, weights, bias, groups=group_count), atol=2e-5)


@pytest.mark.parametrize("seed", range(20))
def test_depthwise_convolution_matches_direct_convolution(seed):
    rng = np.random.default_rng(seed)
    channel_count, stride, height, width = rng.integers((16, 1, 1, 1), (70, 4, 12, 12)).tolist()
    shapes = (1, channel_count, height, width), (channel_count, 1, 3, 3), (channel_count,)
    bottom, weights, bias = (torch.tensor(rng.normal(size=shape)) for shape in shapes)
    convolve = DepthwiseConvolution(weights.float(), bias.float(), stride)
    actual = convolve(bottom.float().contiguous(memory_format=torch.channels_last))
    np.testing.assert_allclose(actual, F.conv2d(bottom, weights, bias, stride, 1, groups=channel_count), atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "expected_call_count"),
    [
        ("kernel_size: 1 num_output: 36 group: 2", 1),
        ("kernel_size: 1 num_output: 28 group: 2", 0),
        ("kernel_size: 1 num_output: 36 pad: 1", 1),
        ("kernel_size: 1 num_output: 36 stride: 2", 0),
        ("kernel_size: 3 num_output: 40 group: 40 pad: 1 stride: 2", 1),
        ("kernel_size: 3 num_output: 80 group: 40 pad: 1", 0),
        ("kernel_size: 3 num_output: 40 group: 40 pad: 1 stride_h: 1 stride_w: 2", 0),
        ("kernel_size: 3 num_output: 40 group: 40 pad: 1 dilation: 2", 0),
    ],
)
def test_fast_net_uses_compiled_kernel_only_for_supported_layer(settings, expected_call_count, tmp_path, monkeypatch):
    calls = []
    for module in (pointwise, depthwise):
        monkeypatch.setattr(module, "run_on_threads", lambda *arguments: calls.append(run_on_threads(*arguments)))
    layer = format_layer("Convolution", "x", "y", f"convolution_param {{ {settings} }}")
    model = write_net(tmp_path, format_input_layer(x=(1, 40, 30, 29)) + layer)
    save_random_weights(model, tmp_path / "weights")
    net = FastNet(model, tmp_path / "weights")
    batch = np.random.default_rng(0).standard_normal((2, 40, 30, 29), np.float32)
    assert_close(net(x=batch[1:])["y"].numpy(), net(x=batch)["y"][1:].numpy())
    assert len(calls) == expected_call_count
