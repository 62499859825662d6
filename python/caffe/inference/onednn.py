"""The oneDNN operators that PyTorch's compiler emits, which accept prepacked weights."""

from collections.abc import Callable
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from caffe.blob import Shape
from caffe.inference.ops import Kernel, create_shape_dispatcher
from caffe.layer_types.convolution import Window
from caffe.system.cpu_features import has_cpu_feature, has_onednn_bfloat16


def is_available(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether the oneDNN operators run on `device` with `dtype`.

    They are private PyTorch APIs, so each is tested on a small input.
    """
    return (
        device.type == "cpu"
        and torch.backends.mkldnn.is_available()
        and has_cpu_feature("avx2")
        and (dtype == torch.float32 or has_onednn_bfloat16())
        and run_probe(lambda: _probe_operators(dtype))
    )


def run_probe(probe: Callable[[], bool]) -> bool:
    """Return the result of `probe`, or False if a private operator that it calls is missing or has a new signature."""
    try:
        return probe()
    except AttributeError, RuntimeError, TypeError:
        return False


def _probe_operators(dtype: torch.dtype) -> bool:
    ones = torch.ones(2, 2, 1, 1, dtype=dtype)
    rows, bias = ones.flatten(1), torch.ones(2, dtype=dtype)
    convolved = create_convolution(ones, bias, Window())(ones)
    return convolved.flatten().tolist() == compute_inner_product(rows, rows, bias).flatten().tolist() == [3] * 4


def create_convolution(weights: Tensor, bias: Tensor, window: Window) -> Kernel:
    """Return a convolution kernel for `weights`, `bias` and `window`.

    The weights' packed layout depends on the bottom's shape, and oneDNN converts any other layout on every call, which
    can take fifty times as long as the convolution. So they are packed for each shape, and equal layouts are shared.
    """
    geometry = list(window.pad), list(window.stride), list(window.dilation), window.groups
    weights_by_layout: WeakValueDictionary[bytes, Tensor] = WeakValueDictionary()
    convolve = torch.ops.mkldnn._convolution_pointwise.default

    def create_for_shape(shape: Shape) -> Kernel:
        packed = torch.ops.mkldnn._reorder_convolution_weight(weights, *geometry, list(shape))
        layout = torch.ops.mkldnn._get_mkldnn_serialized_md(packed).numpy().tobytes()
        packed = weights_by_layout.setdefault(layout, packed)
        return lambda bottom: convolve(bottom, packed, bias, *geometry, "none", [], "")

    return create_shape_dispatcher(create_for_shape)


def compute_inner_product(rows: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `rows @ weights.T + bias`, computed by oneDNN.

    PyTorch's float32 matmul uses MKL, which is half as fast on AMD CPUs.
    """
    return torch.ops.mkldnn._linear_pointwise.default(rows, weights, bias, "none", [], "")
