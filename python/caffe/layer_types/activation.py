"""Elementwise layers: activation functions and Dropout."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from caffe.layer_types.base import Layer, Parameter, Pass, PrecisionPolicy, Shapes, Tensors, register, require
from caffe.layer_types.fillers import get_filler
from caffe.layer_types.validation import require_axis_count, require_field
from caffe.proto import caffe_pb2 as pb


class Pointwise(Layer):
    def compute_top(self, bottom: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        return [self.compute_top(bottoms[0])]


@register
class ReLU(Layer):
    precision_policy = PrecisionPolicy.MATCH_INPUT

    def setup(self) -> None:
        self.negative_slope = self.spec.relu_param.negative_slope

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        if self.negative_slope:
            return [F.leaky_relu(bottoms[0], self.negative_slope)]
        return [F.relu(bottoms[0], inplace=context.may_overwrite)]


@register
class ReLU6(Pointwise):
    """ReLU with outputs of at most 6, from the forks of MobileNetV2."""

    precision_policy = PrecisionPolicy.MATCH_INPUT

    def setup(self) -> None:
        self.negative_slope = self.spec.relu6_param.negative_slope

    def compute_top(self, bottom: Tensor) -> Tensor:
        return F.leaky_relu(bottom, self.negative_slope).clamp(max=6) if self.negative_slope else F.relu6(bottom)


@register
class PReLU(Layer):
    def shapes(self, bottoms: Shapes) -> Shapes:
        require_axis_count(bottoms[0], 2)
        return bottoms

    def parameters(self, bottoms: Shapes) -> list[Parameter]:
        settings = self.spec.prelu_param
        filler = get_filler(settings, "filler", value=0.25)
        return [Parameter(() if settings.channel_shared else bottoms[0][1:2], filler)]

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        return [F.prelu(bottoms[0], params[0].reshape(-1))]


@register
class ELU(Pointwise):
    def compute_top(self, bottom: Tensor) -> Tensor:
        return F.elu(bottom, self.spec.elu_param.alpha)


@register
class Sigmoid(Pointwise):
    def compute_top(self, bottom: Tensor) -> Tensor:
        return bottom.sigmoid()


@register
class TanH(Pointwise):
    def compute_top(self, bottom: Tensor) -> Tensor:
        return bottom.tanh()


@register
class AbsVal(Pointwise):
    precision_policy = PrecisionPolicy.MATCH_INPUT

    def compute_top(self, bottom: Tensor) -> Tensor:
        return bottom.abs()


@register
class BNLL(Pointwise):
    def compute_top(self, bottom: Tensor) -> Tensor:
        return F.softplus(bottom)


@register
class Power(Pointwise):
    def compute_top(self, bottom: Tensor) -> Tensor:
        settings = self.spec.power_param
        if settings.scale == 0:  # a constant, whose derivative autograd would compute as 0 * inf
            return torch.full_like(bottom, settings.shift) ** settings.power
        return (bottom * settings.scale + settings.shift) ** settings.power


def _compute_log_base(settings: pb.ExpParameter | pb.LogParameter) -> float:
    base = settings.base
    require_field(settings, "base", base == -1 or (base > 0 and base != 1), "-1 (for e) or a positive value except 1")
    return 1 if base == -1 else math.log(base)


@register
class Exp(Pointwise):
    def setup(self) -> None:
        self.log_base = _compute_log_base(self.spec.exp_param)

    def compute_top(self, bottom: Tensor) -> Tensor:
        settings = self.spec.exp_param
        return torch.exp((bottom * settings.scale + settings.shift) * self.log_base)


@register
class Log(Pointwise):
    def setup(self) -> None:
        self.log_base = _compute_log_base(self.spec.log_param)

    def compute_top(self, bottom: Tensor) -> Tensor:
        settings = self.spec.log_param
        return torch.log(bottom * settings.scale + settings.shift) / self.log_base


@register
class Threshold(Pointwise):
    """Outputs 1 where the bottom exceeds `threshold`, and 0 elsewhere. Propagates no gradient."""

    def compute_top(self, bottom: Tensor) -> Tensor:
        return (bottom > self.spec.threshold_param.threshold).to(bottom.dtype)


@register
class Swish(Pointwise):
    """The activation `x * sigmoid(beta * x)`. Added to Caffe after 1.0."""

    def compute_top(self, bottom: Tensor) -> Tensor:
        return bottom * torch.sigmoid(bottom * self.spec.swish_param.beta)


@register
class Mish(Pointwise):
    """The activation `x * tanh(softplus(x))` (Misra, 2019), from the forks of YOLOv4."""

    def compute_top(self, bottom: Tensor) -> Tensor:
        return F.mish(bottom)


@register
class HardSwish(Pointwise):
    """The activation `x * relu6(x + 3) / 6` (Howard et al., 2019), from the forks of MobileNetV3."""

    def compute_top(self, bottom: Tensor) -> Tensor:
        return F.hardswish(bottom)


@register
class Insanity(Layer):
    """Randomized leaky ReLU (Xu et al., 2015), from happynear/caffe-windows.

    Negative values are divided by a uniform number in [`lb`, `ub`) in TRAIN, and by its harmonic mean in TEST.
    """

    def setup(self) -> None:
        settings = self.settings = self.spec.insanity_param
        require_field(settings, "lb", 0 < settings.lb < settings.ub, f"a positive value below ub, {settings.ub:g}")

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        (x,) = bottoms
        lower, upper = self.settings.lb, self.settings.ub
        if not self.training:
            return [F.leaky_relu(x, math.log(upper / lower) / (upper - lower))]
        return [torch.where(x > 0, x, x / (lower + (upper - lower) * context.draw_uniform(*x.shape)))]


@register
class Clip(Pointwise):
    """Clamps the bottom to [`min`, `max`] of `clip_param`. Added to Caffe after 1.0."""

    def setup(self) -> None:
        for name in ("min", "max"):
            require(self.spec.clip_param.HasField(name), f"clip_param has no {name}; expected both min and max")

    def compute_top(self, bottom: Tensor) -> Tensor:
        return bottom.clamp(self.spec.clip_param.min, self.spec.clip_param.max)


@register
class Dropout(Layer):
    """Dropout, with Faster R-CNN's `scale_train` and Bayesian SegNet's `sample_weights_test`."""

    precision_policy = PrecisionPolicy.MATCH_INPUT

    def setup(self) -> None:
        self.settings = self.spec.dropout_param
        self.ratio = self.settings.dropout_ratio
        require_field(self.settings, "dropout_ratio", 0 <= self.ratio < 1, "a value in [0, 1)")

    @property
    def is_random(self) -> bool:
        return self.ratio > 0 and (self.training or self.settings.sample_weights_test)

    @property
    def is_identity(self) -> bool:
        return self.settings.scale_train and not self.is_random

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        (x,) = bottoms
        if not self.is_random:
            return [x if self.is_identity else x * (1 - self.ratio)]
        # Drawn in float32 and row-major order, so that the mask depends on neither precision nor layout.
        mask = context.draw_uniform(*x.shape) >= self.ratio
        return [x * mask / (1 - self.ratio) if self.settings.scale_train else x * mask]
