"""cuDNN's fused convolution, bias and ReLU, which saves two passes over each convolution's top.

The fused kernel maps NaN to 0, and is slow or missing for some shapes. So it replaces the separate kernels only for an
input shape on whose first batch it gives the same finite result in less time.
"""

import functools
import math
import time
from dataclasses import replace

import torch
from torch import Tensor

from caffe.core.plan import is_nonleaky_relu
from caffe.errors import summarize_error
from caffe.inference.ops import Kernel, Op, OpGraph, count_consumers, fold_weights, is_convolution, is_max_pool
from caffe.system.log import logger
from caffe.system.memory_format import to_channels_last

MAX_RELATIVE_ERROR = 0.02  # several times bfloat16's rounding error
TIMED_CALL_COUNT = 3


def fuse_convolution_activations(graph: OpGraph, dtype: torch.dtype) -> OpGraph:
    """Return a copy of `graph` in which each convolution before a ReLU computes that ReLU, in `dtype`."""
    consumer_counts = count_consumers(graph.ops, graph.outputs)
    pooled_ids = {op.inputs[0] for op in graph.ops if is_max_pool(op.node.layer) and is_nonleaky_relu(op.activation)}

    def is_fusable(op: Op) -> bool:
        # A ReLU that follows a max pooling can also precede it.
        precedes_pooled_relu = not op.activation and op.outputs[0] in pooled_ids and consumer_counts[op.outputs[0]] == 1
        has_relu = is_nonleaky_relu(op.activation) or precedes_pooled_relu
        return is_convolution(op.node.layer) and has_relu and not op.residual_sum

    ops = [replace(op, activation=None, kernel=_create_kernel(op, dtype)) if is_fusable(op) else op for op in graph.ops]
    return replace(graph, ops=ops)


def _create_kernel(op: Op, dtype: torch.dtype) -> Kernel:
    layer, convolve = op.node.layer, op.kernel
    assert is_convolution(layer) and convolve
    kernels: dict[torch.Size, Kernel] = {}
    get_parameters = functools.cache(lambda: [to_channels_last(tensor.to(dtype)) for tensor in fold_weights(op)])

    def run_separately(bottom: Tensor) -> Tensor:
        return convolve(bottom).relu_()

    def run_fused(bottom: Tensor) -> Tensor:
        weights, bias = get_parameters()
        geometry = layer.stride, layer.pad, layer.dilation, layer.settings.group
        return torch.cudnn_convolution_relu(to_channels_last(bottom.to(dtype)), weights, bias, *geometry)

    def run_selected_kernel(bottom: Tensor) -> Tensor:
        if bottom.shape not in kernels:
            problem = _find_problem(run_fused, run_separately, bottom)
            if problem:
                logger.info(f'Layer "{op.node.name}" is not fused with its ReLU at {tuple(bottom.shape)}: {problem}')
            kernels[bottom.shape] = run_separately if problem else run_fused
        return kernels[bottom.shape](bottom)

    return run_selected_kernel


def _find_problem(kernel: Kernel, reference_kernel: Kernel, bottom: Tensor) -> str | None:
    """Return the reason why `kernel` should not replace `reference_kernel` for `bottom`, or None if there is none."""
    expected = reference_kernel(bottom)
    try:
        kernel(bottom)  # prepares the weights, and selects an algorithm
        # PyTorch passes the uninitialized top to cuDNN as an addend with the factor 0. The next top reuses this memory.
        torch.full_like(expected, math.nan)
        error = torch.dist(kernel(bottom).float(), expected.float()).item()
    except RuntimeError as failure:
        return summarize_error(failure)
    if not error <= MAX_RELATIVE_ERROR * expected.float().norm().item() < math.inf:
        return f"the result differs by {error:g}"
    return "that is slower" if _time_kernel(kernel, bottom) > _time_kernel(reference_kernel, bottom) else None


def _time_kernel(kernel: Kernel, bottom: Tensor) -> float:
    """Return the shortest of TIMED_CALL_COUNT durations of `kernel(bottom)`, in seconds."""
    synchronize = torch.get_device_module(bottom.device).synchronize
    durations = []
    for _ in range(TIMED_CALL_COUNT):
        synchronize(bottom.device)
        start_time = time.perf_counter()
        kernel(bottom)
        synchronize(bottom.device)
        durations.append(time.perf_counter() - start_time)
    return min(durations)
