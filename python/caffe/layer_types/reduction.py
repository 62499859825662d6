"""Reduction layers: Eltwise, Reduction and ArgMax."""

import functools
import math

import torch

from caffe.layer_types.base import Layer, Pass, PrecisionPolicy, Shapes, Tensors, register, require
from caffe.layer_types.validation import normalize_axis, require_field, require_same_shapes, require_value_count


@register
class Eltwise(Layer):
    bottom_count_range = (2, math.inf)
    precision_policy = PrecisionPolicy.MATCH_INPUT

    def setup(self) -> None:
        settings = self.settings = self.spec.eltwise_param
        require_value_count("coeff", settings.coeff, (0, len(self.spec.bottom)), "bottom")
        require_field(settings, "coeff", not settings.coeff or settings.operation != settings.PROD, "no value for PROD")

    def shapes(self, bottoms: Shapes) -> Shapes:
        require_same_shapes(bottoms)
        return bottoms[:1]

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        settings = self.settings
        if settings.operation == settings.MAX:
            # In a tie, bottom 1 receives the gradient if it is a maximum; otherwise the first maximum does.
            ordered = [bottoms[1], bottoms[0], *bottoms[2:]]
            return [functools.reduce(lambda best, x: torch.where(x > best, x, best), ordered)]
        if settings.coeff:
            bottoms = [x if coeff == 1 else x * coeff for x, coeff in zip(bottoms, settings.coeff, strict=True)]
        return [functools.reduce(torch.mul if settings.operation == settings.PROD else torch.add, bottoms)]


@register
class Reduction(Layer):
    def shapes(self, bottoms: Shapes) -> Shapes:
        self.axis = normalize_axis(self.spec.reduction_param.axis, bottoms[0])
        return [bottoms[0][: self.axis]]

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        settings = self.spec.reduction_param
        x = bottoms[0].flatten(self.axis)
        terms = x.abs() if settings.operation == settings.ASUM else x * x if settings.operation == settings.SUMSQ else x
        return [(terms.mean(-1) if settings.operation == settings.MEAN else terms.sum(-1)) * settings.coeff]


@register
class ArgMax(Layer):
    """Indices or values of the `top_k` largest elements. Propagates no gradient."""

    def shapes(self, bottoms: Shapes) -> Shapes:
        (shape,) = bottoms
        settings = self.spec.argmax_param
        if settings.HasField("axis"):
            self.axis = normalize_axis(settings.axis, shape)
            candidate_count = shape[self.axis]
            top = (*shape[: self.axis], settings.top_k, *shape[self.axis + 1 :])
        else:
            require(shape, "the bottom is a scalar; expected at least 1 axis")
            self.axis = 1
            candidate_count = math.prod(shape[1:])
            top = (shape[0], 2 if settings.out_max_val else 1, settings.top_k, *[1] * (len(shape) - 3))
        require_field(settings, "top_k", 1 <= settings.top_k <= candidate_count, f"1 to {candidate_count}")
        self.sample_shape = top[1:]
        return [top]

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        settings = self.spec.argmax_param
        x = bottoms[0].detach()
        if not settings.HasField("axis"):
            x = x.reshape(x.shape[0], -1)
        # Reversed, because Caffe ranks the highest index first in a tie.
        if settings.top_k == 1:
            values, order = x.flip(self.axis).max(self.axis, keepdim=True)
        else:
            ranked = x.flip(self.axis).sort(dim=self.axis, descending=True, stable=True)
            values, order = (part.narrow(self.axis, 0, settings.top_k) for part in ranked)
        indices = (x.shape[self.axis] - 1 - order).to(x.dtype)
        if settings.HasField("axis"):
            return [values if settings.out_max_val else indices]
        top = torch.stack([indices, values] if settings.out_max_val else [indices], 1)
        return [top.reshape(-1, *self.sample_shape)]
