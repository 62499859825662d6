"""Convolution, Deconvolution and Im2col."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from caffe.blob import Shape
from caffe.cpu_kernels.convolution import WinogradConvolution, is_winograd_profitable
from caffe.layer_types.base import Layer, Parameter, Pass, PrecisionPolicy, Shapes, Tensors, register, require
from caffe.layer_types.fillers import describe_weight_and_bias
from caffe.layer_types.validation import normalize_axis, require_positive, require_same_shapes, require_value_count

PadFunction = Callable[[Tensor], Tensor]


class _SlidingWindow(Layer):
    """Base class that computes the window geometry from `convolution_param`."""

    def _configure_window(self, shape: Shape) -> Shape:
        """Resolve the window geometry for a bottom of `shape`, and return the spatial sizes of the top."""
        self.axis = normalize_axis(self.spec.convolution_param.axis, shape)
        sizes = shape[self.axis + 1 :]
        self.kernel = self._read_spatial_field("kernel_size", len(sizes), default=0)
        self.stride = self._read_spatial_field("stride", len(sizes), default=1)
        self.pad = self._read_spatial_field("pad", len(sizes), default=0)
        self.dilation = self._read_spatial_field("dilation", len(sizes), default=1)
        for name, values in {"kernel_size": self.kernel, "stride": self.stride, "dilation": self.dilation}.items():
            require(all(values), f"{name} is {values}; expected positive values")
        self.spans = [dilation * (kernel - 1) + 1 for kernel, dilation in zip(self.kernel, self.dilation, strict=True)]
        output_sizes = tuple(map(self._compute_output_size, sizes, self.spans, self.stride, self.pad))
        require(min(output_sizes, default=1) > 0, f"bottom shape {shape} is too small for kernel_size {self.kernel}")
        axes = zip(sizes, self.spans, self.pad, strict=True)
        self.extra_padding = [max(0, span - size - 2 * pad) for size, span, pad in axes]
        return output_sizes

    def _pad_to_kernel(self, bottom: Tensor) -> Tensor:
        """Zero-pad `bottom` if it is smaller than the kernel. Caffe accepts a difference of less than one stride."""
        if not any(self.extra_padding):
            return bottom
        return F.pad(bottom, [width for padding in reversed(self.extra_padding) for width in (0, padding)])

    def _read_spatial_field(self, field: str, axis_count: int, default: int) -> Shape:
        settings = self.spec.convolution_param
        values = tuple(getattr(settings, field))
        hw_fields = [f"{field.removesuffix('_size')}_{axis}" for axis in "hw"]
        if any(descriptor.name in hw_fields for descriptor, _ in settings.ListFields()):
            require(axis_count == 2, f"{' and '.join(hw_fields)} require 2 spatial axes; the bottom has {axis_count}")
            require(not values, f"{field} is {values}; set either {field} or {' and '.join(hw_fields)}, not both")
            return tuple(getattr(settings, name) for name in hw_fields)
        require_value_count(field, values, (0, 1, axis_count), "spatial axis")
        return (values or (default,)) * axis_count if len(values) < 2 else values

    @staticmethod
    def _compute_output_size(size: int, span: int, stride: int, pad: int) -> int:
        return math.trunc((size + 2 * pad - span) / stride) + 1


@register
class Convolution(_SlidingWindow):
    """Convolution over at most three spatial axes. All bottoms share the weights."""

    bottom_count_range = top_count_range = (1, math.inf)
    precision_policy = PrecisionPolicy.REDUCED
    channels_last = True
    functions: tuple[Callable[..., Tensor], ...] = (F.conv1d, F.conv2d, F.conv3d)

    def setup(self) -> None:
        self.settings = self.spec.convolution_param
        require_positive(self.settings, "num_output", "group")
        require_value_count("top", self.spec.top, [len(self.spec.bottom)], "bottom")

    def shapes(self, bottoms: Shapes) -> Shapes:
        require_same_shapes(bottoms)
        shape = bottoms[0]
        sizes = self.sizes = self._configure_window(shape)
        require(len(sizes) <= 3, f"a bottom of shape {shape} has {len(sizes)} spatial axes; expected at most 3")
        counts = shape[self.axis], self.settings.num_output
        group = self.settings.group
        require(math.gcd(*counts) % group == 0, f"group is {group}; expected a divisor of (channels, outputs) {counts}")
        return [(*shape[: self.axis], self.settings.num_output, *sizes)] * len(bottoms)

    def _get_weight_channels(self, channel_count: int) -> Shape:
        return self.settings.num_output, channel_count // self.settings.group

    def parameters(self, bottoms: Shapes) -> list[Parameter]:
        return describe_weight_and_bias(self.settings, self._get_weight_channels(bottoms[0][self.axis]) + self.kernel)

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        return [self._convolve_bottom(bottom, params, context) for bottom in bottoms]

    def _convolve_bottom(self, bottom: Tensor, params: Tensors, context: Pass) -> Tensor:
        batch = bottom if self.axis == 1 else bottom.reshape(-1, *bottom.shape[self.axis :])
        groups = self.settings.group
        if len(self.kernel) == 2 and self.functions[1] is F.conv2d:
            window, pad_input = get_safe_window(self, batch.shape, (*batch.shape[:2], *self.sizes))
            bias = params[1] if self.settings.bias_term else None
            is_supported = context.use_cpu_kernels and window == SAME_SIZE_WINDOW
            if is_supported and is_winograd_profitable(batch.shape, params[0].shape):
                top = WinogradConvolution.apply(batch, params[0], bias)
            else:
                top = F.conv2d(pad_input(batch), params[0], bias, window.stride, window.pad, self.dilation, groups)
        elif self.kernel:
            function = self.functions[len(self.kernel) - 1]
            batch = self._pad_to_kernel(batch)
            top = function(batch, *params, stride=self.stride, padding=self.pad, dilation=self.dilation, groups=groups)
        else:  # zero spatial axes are equivalent to one of size 1
            top = self.functions[0](batch[..., None], params[0][..., None], *params[1:], groups=groups)[..., 0]
        return top if self.axis == 1 else top.reshape(*bottom.shape[: self.axis], *top.shape[1:])


@register
class Deconvolution(Convolution):
    """Transposed convolution over at most three spatial axes. All bottoms share the weights."""

    functions = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)

    @staticmethod
    def _compute_output_size(size: int, span: int, stride: int, pad: int) -> int:
        return stride * (size - 1) + span - 2 * pad

    def _pad_to_kernel(self, bottom: Tensor) -> Tensor:
        return bottom

    def _get_weight_channels(self, channel_count: int) -> Shape:
        return channel_count, self.settings.num_output // self.settings.group


@register
class Im2col(_SlidingWindow):
    """Extracts sliding-window patches over exactly two spatial axes."""

    precision_policy = PrecisionPolicy.MATCH_INPUT

    def shapes(self, bottoms: Shapes) -> Shapes:
        (shape,) = bottoms
        sizes = self._configure_window(shape)
        require((len(shape), self.axis) == (4, 1), f"got shape {shape} and axis {self.axis}; expected NCHW and axis 1")
        self.sample_shape = (shape[1] * math.prod(self.kernel), *sizes)
        return [(shape[0], *self.sample_shape)]

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        columns = F.unfold(self._pad_to_kernel(bottoms[0]), self.kernel, self.dilation, self.pad, self.stride)
        return [columns.reshape(-1, *self.sample_shape)]


@dataclass(frozen=True)
class Window:
    stride: Shape = (1, 1)
    pad: Shape = (0, 0)
    dilation: Shape = (1, 1)
    groups: int = 1


SAME_SIZE_WINDOW = Window(pad=(1, 1))  # of a 3x3 kernel


def get_safe_window(layer: Any, bottom: Shape, top: Shape, pad_value: int = 0) -> tuple[Window, PadFunction]:
    """Return a window equivalent to that of `layer`, and a function that pads a bottom for that window.

    oneDNN 3.12 can crash or return wrong values if a window lies entirely in the padding, or if a strided top is one
    column wide. In those cases the bottom is padded explicitly and cropped to the region that the windows read.
    `layer.shapes` must have been called with the shape `bottom`, and returned `top`. The padding is `pad_value`.
    """
    axes = zip(layer.pad, layer.spans, layer.dilation, bottom[2:], strict=True)
    may_miss_bottom = any(pad >= span or dilation > size for pad, span, dilation, size in axes)
    if not (may_miss_bottom or any(layer.extra_padding) or top[3] == 1 < layer.stride[1]):
        return Window(layer.stride, layer.pad, layer.dilation, layer.settings.group), lambda values: values

    strides = tuple(stride if count > 1 else 1 for stride, count in zip(layer.stride, top[2:], strict=True))
    height, width = ((n - 1) * stride + span for n, stride, span in zip(top[2:], strides, layer.spans, strict=True))
    pad_h, pad_w = layer.pad
    extra_h, extra_w = layer.extra_padding
    margins = pad_w, pad_w + extra_w, pad_h, pad_h + extra_h
    window = Window(strides, (0, 0), layer.dilation, layer.settings.group)
    return window, lambda values: F.pad(values, margins, value=pad_value)[:, :, :height, :width]
