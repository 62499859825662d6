"""Normalisation layers, Scale and Bias."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from caffe.blob import Shape
from caffe.layer_types.base import Layer, Parameter, Pass, PrecisionPolicy, Shapes, Tensors, register, require
from caffe.layer_types.fillers import get_filler
from caffe.layer_types.tensor_ops import constrain_weights, substitute_gradient
from caffe.layer_types.validation import (
    normalize_axis,
    require_axis_count,
    require_field,
    require_same_shapes,
    require_standard_softmax,
)
from caffe.proto import caffe_pb2 as pb


@register
class BatchNorm(Layer):
    """Batch normalisation. NVIDIA's variant, selected by `scale_bias` or a filler, also learns a scale and a bias.

    The first three parameters are weighted sums of the means and variances, and the sum of the weights. NVIDIA's
    variant stores moving averages instead, and its third parameter remains 1.
    """

    updates_statistics = True

    def setup(self) -> None:
        settings = self.settings = self.spec.batch_norm_param
        self.is_nvidia = settings.scale_bias or settings.HasField("scale_filler") or settings.HasField("bias_filler")
        for param in () if self.is_nvidia else self.spec.param:
            require_field(param, "lr_mult", not param.lr_mult, "0 or no `param`, as the statistics are not learned")

    def is_learned(self, param_index: int) -> bool:
        return param_index >= 3

    @property
    def uses_stored_statistics(self) -> bool:
        return self.settings.use_global_stats if self.settings.HasField("use_global_stats") else not self.training

    def shapes(self, bottoms: Shapes) -> Shapes:
        require_axis_count(bottoms[0], 1)
        return bottoms

    def parameters(self, bottoms: Shapes) -> list[Parameter]:
        channels = bottoms[0][1:2] or (1,)
        weight = Parameter((1,), pb.FillerParameter(value=float(self.is_nvidia)))
        fillers = get_filler(self.settings, "scale_filler", value=1), self.settings.bias_filler
        affine = [Parameter(channels, filler) for filler in fillers] if self.is_nvidia else []
        return [Parameter(channels), Parameter(channels), weight, *affine]

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        x = bottoms[0] if bottoms[0].ndim > 1 else bottoms[0][:, None]
        means, variances, weight = (param.detach() for param in params[:3])
        gain, bias = params[3:] or (None, None)
        if self.uses_stored_statistics:
            factor = torch.where(weight == 0, 0, 1 / weight)
            top = torch.batch_norm(x, gain, bias, means * factor, variances * factor, False, 0, self.settings.eps, True)
        elif self.is_nvidia:
            top, mean, variance = self._normalize_by_batch(x, gain, bias)
            # As in the fork: the variance is biased and includes eps, and the first two passes overwrite the averages.
            rate = context.compute_scalar(lambda index: 1 if index < 2 else 1 - self.settings.moving_average_fraction)
            means.lerp_(mean, rate)
            variances.lerp_(variance * (1 - x.shape[1] / x.numel()) + self.settings.eps, rate)
        else:
            top, mean, variance = self._normalize_by_batch(x, gain, bias)
            for total, term in zip((means, variances, weight), (mean, variance, torch.ones_like(weight)), strict=True):
                total.mul_(self.settings.moving_average_fraction).add_(term)
        return [top if bottoms[0].ndim > 1 else top[:, 0]]

    def _normalize_by_batch(self, bottom: Tensor, gain: Tensor | None, bias: Tensor | None) -> Tensors:
        """Normalize `bottom` by its batch statistics, and apply the optional `gain` and `bias`.

        Return the result, the batch mean and the unbiased batch variance.
        """
        mean, variance = ((bottom if gain is None else gain).new_zeros(bottom.shape[1]) for _ in range(2))
        if bottom.numel() == bottom.shape[1]:  # one value per channel, for which PyTorch would divide by 0
            return bottom * 0 + (0 if bias is None else bias.view_as(bottom)), bottom.detach().flatten(), variance
        return torch.batch_norm(bottom, gain, bias, mean, variance, True, 1, self.settings.eps, True), mean, variance


class ScaledBatchNorm(BatchNorm):
    """BatchNorm fused with the following Scale layer: one pass over the bottom, in the bottom's dtype."""

    precision_policy = PrecisionPolicy.MATCH_INPUT


class _Broadcast(Layer):
    """Base class of Scale and Bias, which broadcast a second bottom or a parameter over the first bottom."""

    bottom_count_range = (1, 2)
    settings: pb.ScaleParameter | pb.BiasParameter

    def shapes(self, bottoms: Shapes) -> Shapes:
        shape = bottoms[0]
        axis_count = len(bottoms[1]) if len(bottoms) == 2 else self.settings.num_axes
        self.axis = normalize_axis(self.settings.axis, shape) if axis_count else 0
        trailing = shape[self.axis :]
        problem = f"{axis_count} operand axes (num_axes) from axis {self.axis} do not fit in bottom shape {shape}"
        require(-1 <= axis_count <= len(trailing), f"{problem}; expected -1 to {len(trailing)}")
        self.operand_shape: Shape = trailing if axis_count == -1 else trailing[:axis_count]
        for other in bottoms[1:]:
            require(other == self.operand_shape, f"the second bottom has shape {other}; expected {self.operand_shape}")
        return [shape]

    def _align_operand(self, operand: Tensor, bottom: Tensor) -> Tensor:
        return operand.reshape([*operand.shape, *[1] * (bottom.ndim - self.axis - operand.ndim)])


@register
class Scale(_Broadcast):
    def setup(self) -> None:
        settings = self.settings = self.spec.scale_param
        # From the NormFace fork: each pass first clamps the stored factor to these bounds.
        self.bounds = {
            name: getattr(settings, f"{name}_value") for name in ("min", "max") if settings.HasField(f"{name}_value")
        }
        require(not self.bounds or len(self.spec.bottom) == 1, "min_value and max_value require a layer with 1 bottom")

    def parameters(self, bottoms: Shapes) -> list[Parameter]:
        settings = self.spec.scale_param
        factor = [Parameter(self.operand_shape, get_filler(settings, "filler", value=1))] if len(bottoms) == 1 else []
        return [*factor, Parameter(self.operand_shape, settings.bias_filler)] if settings.bias_term else factor

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        x = bottoms[0]
        if self.bounds:
            params = [constrain_weights(params[0], params[0].detach().clamp(**self.bounds), self.training), *params[1:]]
        factor, *bias = (self._align_operand(operand, x) for operand in (*bottoms[1:], *params))
        return [torch.addcmul(bias[0], x, factor) if bias else x * factor]


@register
class Bias(_Broadcast):
    def setup(self) -> None:
        self.settings = self.spec.bias_param

    def parameters(self, bottoms: Shapes) -> list[Parameter]:
        return [Parameter(self.operand_shape, self.settings.filler)] if len(bottoms) == 1 else []

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        x, bias = *bottoms, *params
        return [x + self._align_operand(bias, x)]


@register
class Axpy(Layer):
    """`scales * x + y` with one scale per sample and channel, from the SENet fork (Hu et al., 2018)."""

    bottom_count_range = (3, 3)
    precision_policy = PrecisionPolicy.MATCH_INPUT

    def shapes(self, bottoms: Shapes) -> Shapes:
        scales, shape, _ = bottoms
        require_same_shapes(bottoms[1:])
        require_axis_count(shape, 2)
        is_per_channel = scales[:2] == shape[:2] and math.prod(scales[2:]) == 1
        require(is_per_channel, f"the scales (the first bottom) have shape {scales}; expected {shape[:2]}")
        return [shape]

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        scales, x, y = bottoms
        return [torch.addcmul(y, x, scales.reshape(*x.shape[:2], *[1] * (x.ndim - 2)))]


@register
class ChannelScale(Layer):
    """Multiplies all channels by the second bottom, which has one value per sample and position (AM-Softmax)."""

    bottom_count_range = (2, 2)

    def shapes(self, bottoms: Shapes) -> Shapes:
        shape, scales = bottoms
        require_axis_count(shape, 2)
        expected = (shape[0], 1, *shape[2:])
        is_per_position = scales[:1] == shape[:1] and math.prod(scales) == math.prod(expected)
        require(is_per_position, f"the scales (the second bottom) have shape {scales}; expected {expected}")
        return [shape]

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        x, scales = bottoms
        return [x * scales.reshape(x.shape[0], 1, *x.shape[2:])]


@register
class LRN(Layer):
    def setup(self) -> None:
        self.settings = self.spec.lrn_param
        require_field(self.settings, "local_size", self.settings.local_size % 2, "an odd value")

    def shapes(self, bottoms: Shapes) -> Shapes:
        require_axis_count(bottoms[0], 4, 4)
        return bottoms

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        (x,) = bottoms
        settings = self.settings
        size = settings.local_size
        if settings.norm_region == settings.WITHIN_CHANNEL:
            squares = F.pad(x * x, [size // 2] * 4)  # on CUDA, the gradient of a padded average can be wrong
            base = F.avg_pool2d(squares, size, 1) * settings.alpha + 1  # Caffe ignores k here
        else:
            squares = F.pad(x * x, (0, 0, 0, 0, size // 2, size // 2))
            total = sum((squares[:, start : start + x.shape[1]] for start in range(1, size)), squares[:, : x.shape[1]])
            base = total * (settings.alpha / size) + settings.k
        return [x * base.pow(-settings.beta)]


@register
class MVN(Layer):
    def shapes(self, bottoms: Shapes) -> Shapes:
        require_axis_count(bottoms[0], 0, 4)
        return [(*bottoms[0], 1, 1, 1, 1)[:4]]

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        (x,) = bottoms
        settings = self.spec.mvn_param
        rows = x.reshape(-1, math.prod(x.shape[1 if settings.across_channels else 2 :]))
        rows = rows - rows.mean(1, keepdim=True)
        if settings.normalize_variance:
            std = rows.detach().square().mean(1, keepdim=True).sqrt() + settings.eps
            # Caffe differentiates as if eps were part of the standard deviation.
            rows = rows / substitute_gradient(std, (rows * rows.detach() / std).mean(1, keepdim=True))
        return [rows.reshape((*x.shape, 1, 1, 1, 1)[:4])]


@register
class Softmax(Layer):
    def shapes(self, bottoms: Shapes) -> Shapes:
        require_standard_softmax(self.spec.softmax_param)
        self.axis = normalize_axis(self.spec.softmax_param.axis, bottoms[0])
        return bottoms

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        return [bottoms[0].softmax(self.axis)]
