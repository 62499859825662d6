"""The rounding of int8 weights, which needs no VNNI."""

import pytest
import torch

from caffe.inference.int8 import round_weights


@pytest.mark.parametrize("kernel_shape", [(1, 1), (3, 3), (1, 7)])
def test_round_weights_preserves_kernel_sums_with_adjacent_integers(kernel_shape):
    weights = torch.rand(32, 8, *kernel_shape, generator=torch.Generator().manual_seed(0)) * 254 - 127
    weights[0], weights[1] = 127.00001, -127.00001  # the division by the scale can exceed the range
    rounded = round_weights(weights.contiguous(memory_format=torch.channels_last))
    assert torch.equal(rounded, rounded.to(torch.int8).float())
    assert rounded.abs().max() == 127
    assert (rounded - weights).abs().max() < 1
    assert (rounded - weights).sum((2, 3)).abs().max() <= 0.501


def test_round_weights_moves_weight_closest_to_halfway():
    assert round_weights(torch.tensor([[[[0.3, 1.4, -2.8]]]])).flatten().tolist() == [0, 2, -3]
