"""Post-training int8 quantization of convolutions: per-channel weight scales, and calibrated activation ranges."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from caffe.blob import Shape
from caffe.core.plan import is_nonleaky_relu
from caffe.inference import onednn
from caffe.inference.kernels import specialize_layer
from caffe.inference.ops import Kernel, Op, OpGraph, create_shape_dispatcher, fold_weights, is_convolution, is_max_pool
from caffe.layer_types.convolution import Window, get_safe_window
from caffe.system.memory_format import to_channels_last

# Clipping causes more error than rounding, and a calibration sample rarely has the extremes. Tuned on CelebA.
HEADROOM = 1.7
INPUT_HEADROOM = 1.1  # pixel values are bounded, and a few images reach the bounds
MIN_RANGE_FRACTION = 0.25  # of the largest channel range; the floor for channels that are nearly inactive


@dataclass
class _Observer:
    """A kernel wrapper that records the minimum, maximum and mean of every input channel, per sample."""

    kernel: Kernel
    statistics: list[Tensor] = field(default_factory=list)

    def __call__(self, bottom: Tensor) -> Tensor:
        values = bottom.float()
        self.statistics.append(torch.stack([values.amin((2, 3)), values.amax((2, 3)), values.mean((2, 3))], 2))
        return self.kernel(bottom)


@dataclass(frozen=True)
class _Quantizer:
    """Affine uint8 quantization: q represents (q - zero_point) * scales[channel]."""

    scales: Tensor
    zero_point: int

    @classmethod
    def from_observers(cls, observers: list[_Observer], headroom: float) -> _Quantizer:
        lows, highs, _ = torch.cat([values for observer in observers for values in observer.statistics]).unbind(2)
        low, high = min(lows.min().item(), 0), max(highs.max().item(), 0)
        span = high - low or 1
        used_fractions = torch.maximum(lows / (low or -1), highs / (high or 1)).amax(0)
        # A channel with a small range gets a finer scale, but only by the square root of the ratio:
        # the scales are folded into the weights, which lose the resolution that the channel gains.
        range_fractions = used_fractions.clamp(min=MIN_RANGE_FRACTION**2).sqrt()
        return cls(range_fractions * (headroom * span / 255), round(-255 * low / span))

    def quantize_tensor(self, values: Tensor) -> Tensor:
        return (values / self.scales[:, None, None]).add_(self.zero_point + 0.5).clamp_(0, 255).to(torch.uint8)


def is_available(device: torch.device) -> bool:
    """Return whether int8 is exact on `device`.

    Without VNNI, oneDNN accumulates pairs of products in 16 bits. VNNI can be disabled, so a probe tests it.
    """
    return onednn.is_available(device, torch.float32) and onednn.run_probe(_probe_convolution)


def _probe_convolution() -> bool:
    weights = torch.full((16, 16, 3, 3), 127, dtype=torch.int8)
    convolve = _create_packed_convolution(weights, torch.ones(16), torch.zeros(16), 0, (0, torch.float32), Window())
    return bool((convolve(torch.full((1, 16, 8, 8), 255, dtype=torch.uint8)) == 255 * weights[0].sum()).all())


def quantize_convolutions(op_graph: OpGraph, run_calibration: Callable[[], object], dtype: torch.dtype) -> bool:
    """Replace the kernels of the ungrouped convolutions in `op_graph` with int8 kernels, and return True.

    `run_calibration` runs the net on sample inputs; `dtype` is the dtype of the floating-point blobs. Return False and
    leave `op_graph` unchanged if the weights or the calibration activations are not finite.
    """
    convolutions = [op for op in op_graph.ops if is_convolution(op.node.layer) and op.node.layer.settings.group == 1]
    observers = {op: _Observer(op.kernel) for op in convolutions if op.kernel}
    for op, observer in observers.items():
        op.kernel = observer
    try:
        run_calibration()
    finally:
        for op, observer in observers.items():
            op.kernel = observer.kernel
    tensors = (values for op, observer in observers.items() for values in (*observer.statistics, *fold_weights(op)))
    if not all(math.isfinite(values.sum()) for values in tensors):
        return False

    input_quantizers = {}
    for op, observer in observers.items():
        headroom = INPUT_HEADROOM if op.inputs[0] in op_graph.inputs.values() else HEADROOM
        input_quantizers[op] = _Quantizer.from_observers([observer], headroom)
    output_quantizers: dict[Op, _Quantizer] = {}
    for op in observers:
        pools, consumers = _find_consumers(op_graph, op)
        if consumers and all(consumer in observers for consumer in consumers) and not op.residual_sum:
            quantizer = _Quantizer.from_observers([observers[consumer] for consumer in consumers if consumer], HEADROOM)
            activations = [fused_op.activation for fused_op in (op, *pools) if fused_op.activation]
            if not activations or (quantizer.zero_point == 0 and all(map(is_nonleaky_relu, activations))):
                output_quantizers[op] = quantizer
                input_quantizers.update({consumer: quantizer for consumer in consumers if consumer})
                for fused_op in (op, *pools):
                    fused_op.activation = None  # clamping at a zero point of 0 is the ReLU
    for op, observer in observers.items():
        input_means = torch.cat(observer.statistics)[..., 2].mean(0)
        op.kernel = _create_convolution(op, input_means, input_quantizers[op], output_quantizers.get(op), dtype)
    return True


def _find_consumers(op_graph: OpGraph, op: Op) -> tuple[list[Op], list[Op | None]]:
    """Return the max poolings that follow `op` in `op_graph`, and the consumers of the outputs of all of these.

    None represents a consumer that requires floating-point input.
    """
    value_ids = set(op.outputs)
    pools = []
    consumers: list[Op | None] = []
    for successor in op_graph.ops:
        if value_ids.intersection(successor.inputs[1:]):
            consumers.append(None)
        elif successor.inputs[0] in value_ids and is_max_pool(successor.node.layer):
            pools.append(successor)
            value_ids.update(successor.outputs)
        elif successor.inputs[0] in value_ids:
            consumers.append(successor)
    return pools, consumers + [None] * len(value_ids.intersection(op_graph.outputs.values()))


def _create_convolution(
    op: Op, means: Tensor, quantizer: _Quantizer, top_quantizer: _Quantizer | None, dtype: torch.dtype
) -> Kernel:
    node = op.node  # the kernel must not reference `op`, which references the kernel
    weights, bias = fold_weights(op)
    # Fold the input scales into the weights, so that the kernel's input scale is 1.
    weights, means = weights * quantizer.scales[:, None, None], means / quantizer.scales
    scales = (weights.abs().amax((1, 2, 3)) / 127).clamp_(min=1e-20)  # a pruned filter is all 0
    quantized_weights = round_weights(weights / scales.view(-1, 1, 1, 1))
    # Bias correction for the mean error of the rounded weights (Nagel et al., 2019).
    bias = bias + (weights.sum((2, 3)) - quantized_weights.sum((2, 3)) * scales[:, None]) @ means
    if top_quantizer:
        scales, bias = scales / top_quantizer.scales, bias / top_quantizer.scales
    output_format = (top_quantizer.zero_point, None) if top_quantizer else (0, dtype)
    arguments = quantized_weights.to(torch.int8), scales, bias, quantizer.zero_point, output_format
    get_packed_kernel = functools.cache(functools.partial(_create_packed_convolution, *arguments))

    def create_for_shape(shape: Shape) -> Kernel:
        layer, top = specialize_layer(node, shape)
        window, pad_bottom = get_safe_window(layer, shape, top, quantizer.zero_point)
        convolve = get_packed_kernel(window)
        return lambda bottom: convolve(pad_bottom(bottom))

    kernel = create_shape_dispatcher(create_for_shape)
    return lambda bottom: kernel(bottom if bottom.dtype == torch.uint8 else quantizer.quantize_tensor(bottom))


def round_weights(weights: Tensor) -> Tensor:
    """Round convolution `weights` up or down, so that the sum of each 2-D kernel changes by at most 0.5.

    Adjacent pixels are correlated, so the rounding errors of a kernel then mostly cancel (Guo et al., 2022, SQuant).
    """
    values = weights.flatten(2)
    fractions = values - values.floor()
    ranks = fractions.argsort(dim=2, descending=True, stable=True).argsort(dim=2)
    rounds_up = ranks < fractions.sum(2, keepdim=True).round()
    return (values.floor() + rounds_up).clamp_(-127, 127).view(weights.shape)


def _create_packed_convolution(
    weights: Tensor, scales: Tensor, bias: Tensor, zero_point: int, output_format: tuple, window: Window
) -> Kernel:
    """Return a oneDNN int8 convolution kernel with prepacked `weights`, their `scales`, `bias` and `window`.

    `zero_point` is that of the bottom. `output_format` is the top's (zero point, dtype); a dtype of None means uint8.
    """
    geometry = list(window.stride), list(window.pad), list(window.dilation), 1
    packed = torch.ops.onednn.qconv_prepack(weights, scales, 1.0, zero_point, *geometry)
    weight_arguments = packed, scales, torch.zeros(len(scales), dtype=torch.long), bias
    return lambda bottom: torch.ops.onednn.qconv_pointwise.default(
        to_channels_last(bottom), 1.0, zero_point, *weight_arguments, *geometry, 1.0, *output_format, "none", [], ""
    )
